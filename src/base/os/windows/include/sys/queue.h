/* The macros of queue(3) that gloam uses. */
#ifndef GLOAM_BASE_OS_WINDOWS_SYS_QUEUE_H
#define GLOAM_BASE_OS_WINDOWS_SYS_QUEUE_H

#include <stddef.h>

// clang-format off
#define LIST_HEAD(name, type) struct name { struct type *first; }
#define LIST_ENTRY(type) struct { struct type *next, **back; }
#define LIST_FIRST(head) ((head)->first)
#define LIST_EMPTY(head) ((head)->first == NULL)
#define LIST_NEXT(item, link) ((item)->link.next)
#define LIST_FOREACH(item, head, link) for ((item) = (head)->first; (item); (item) = (item)->link.next)

#define LIST_INSERT_HEAD(head, item, link) do {                                                    \
    (item)->link.next = (head)->first;                                                             \
    (item)->link.back = &(head)->first;                                                            \
    if ((head)->first)                                                                             \
        (head)->first->link.back = &(item)->link.next;                                             \
    (head)->first = (item);                                                                        \
} while (0)

#define LIST_REMOVE(item, link) do {                                                               \
    if ((item)->link.next)                                                                         \
        (item)->link.next->link.back = (item)->link.back;                                          \
    *(item)->link.back = (item)->link.next;                                                        \
} while (0)

#define TAILQ_HEAD(name, type) struct name { struct type *first, *last; }
#define TAILQ_ENTRY(type) struct { struct type *next, *previous; }
#define TAILQ_HEAD_INITIALIZER(head) {NULL, NULL}
#define TAILQ_INIT(head) ((head)->first = (head)->last = NULL)
#define TAILQ_LAST(head, name) ((head)->last)
#define TAILQ_PREV(item, name, link) ((item)->link.previous)
#define TAILQ_FIRST LIST_FIRST
#define TAILQ_EMPTY LIST_EMPTY
#define TAILQ_NEXT LIST_NEXT

#define TAILQ_JOIN(head, left, right, link) do {                                                   \
    *((left) ? &(left)->link.next : &(head)->first) = (right);                                     \
    *((right) ? &(right)->link.previous : &(head)->last) = (left);                                 \
} while (0)

#define TAILQ_INSERT_BETWEEN(head, before, item, after, link) do {                                 \
    __typeof__((head)->first) tailq_before = (before), tailq_new = (item), tailq_after = (after);  \
    TAILQ_JOIN(head, tailq_before, tailq_new, link);                                               \
    TAILQ_JOIN(head, tailq_new, tailq_after, link);                                                \
} while (0)

#define TAILQ_INSERT_HEAD(head, item, link) TAILQ_INSERT_BETWEEN(head, NULL, item, (head)->first, link)
#define TAILQ_INSERT_TAIL(head, item, link) TAILQ_INSERT_BETWEEN(head, (head)->last, item, NULL, link)

#define TAILQ_REMOVE(head, item, link) do {                                                        \
    __typeof__((head)->first) tailq_before = (item)->link.previous, tailq_after = (item)->link.next;\
    TAILQ_JOIN(head, tailq_before, tailq_after, link);                                             \
} while (0)

#define STAILQ_HEAD TAILQ_HEAD
#define STAILQ_HEAD_INITIALIZER TAILQ_HEAD_INITIALIZER
#define STAILQ_ENTRY TAILQ_ENTRY
#define STAILQ_FIRST TAILQ_FIRST
#define STAILQ_EMPTY TAILQ_EMPTY
#define STAILQ_NEXT TAILQ_NEXT
#define STAILQ_INSERT_HEAD TAILQ_INSERT_HEAD
#define STAILQ_INSERT_TAIL TAILQ_INSERT_TAIL
#define STAILQ_REMOVE_HEAD(head, link) TAILQ_REMOVE(head, (head)->first, link)
#define STAILQ_REMOVE(head, item, type, link) TAILQ_REMOVE(head, item, link)
// clang-format on

#endif
