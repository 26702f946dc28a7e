#include "cache/store.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/os/clock.h"
#include "base/os/thread.h"
#include "base/pool.h"

enum { MAX_QUEUED_BYTES = 256 << 20, N_READERS = 4 };

/* How long the writer rests after a failure, and how long it is idle before it frees its spares. */
static const double REST_SECONDS = 0.9;
/* The longest time between two searches for expired pages. */
static const double MAX_SWEEP_SECONDS = 3600;

typedef struct task {
    stored_page page;
    size_t room; /* For its contents. A task without any only records a use. */
    STAILQ_ENTRY(task) link;
    _Alignas(16) uint8_t contents[];
} task;

typedef STAILQ_HEAD(, task) task_list;

struct store {
    page_folder *folder;
    size_t max_page_bytes;
    double sweep_seconds;
    logger log;
    thread_pool *readers;
    page_file *read_files[MAX_PAGES_READ];
    task *next_write; /* The task whose buffer store_buffer has handed out. */
    os_thread *writer;
    page_file *written_file; /* Only the writing thread uses this. */

    os_mutex lock;
    os_condition changed;
    task_list queue;  /* The first task stays in the queue until it is done. */
    task_list spares; /* Finished writes are reused, since fresh memory faults on every 4 KB. */
    task_list lost;
    size_t queued_bytes, n_queued_writes, n_failures;
    bool is_failing, is_closing;
};

/* NULL if the list is empty. */
static task *take_first(task_list *list) {
    task *first = STAILQ_FIRST(list);
    if (first)
        STAILQ_REMOVE_HEAD(list, link);
    return first;
}

static void free_tasks(task_list *list) {
    for (task *first; (first = take_first(list));)
        free(first);
}

/* Called with the lock, which it releases meanwhile. A write that fails stays in the queue. */
static void run_first_task(store *self) {
    task *next = STAILQ_FIRST(&self->queue);
    const stored_page *page = &next->page;
    const bool writes = next->room > 0;
    gloam_error error;
    os_unlock(&self->lock);
    const bool is_done =
        writes ? folder_write(self->folder, self->written_file, page->id, next->contents,
                              page->bytes, page->last_use, &error) == GLOAM_OK
               : folder_touch(self->folder, page->id, page->last_use);
    os_lock(&self->lock);
    if (writes && !is_done && !self->is_failing)
        self->log("cannot write to the cache folder, and will keep trying: %s", error.message);
    if (writes)
        self->is_failing = !is_done;
    os_wake_all(&self->changed);
    if (self->is_failing) {
        self->n_failures++;
        return;
    }
    take_first(&self->queue);
    self->queued_bytes -= sizeof *next + next->room;
    self->n_queued_writes -= writes;
    if (writes || !is_done)
        STAILQ_INSERT_HEAD(writes ? &self->spares : &self->lost, next, link);
    else
        free(next);
}

static void run_writer(void *argument) {
    store *self = argument;
    double next_sweep = clock_seconds() + self->sweep_seconds, last_work = 0;
    os_lock(&self->lock);
    while (!self->is_closing) {
        if (!STAILQ_EMPTY(&self->queue)) {
            run_first_task(self);
            last_work = clock_seconds();
        } else if (clock_seconds() > last_work + REST_SECONDS) {
            free_tasks(&self->spares);
        }
        if ((STAILQ_EMPTY(&self->queue) || self->is_failing) && !self->is_closing)
            os_wait_for(&self->changed, &self->lock, REST_SECONDS);
        if (clock_seconds() > next_sweep) {
            os_unlock(&self->lock);
            folder_sweep(self->folder, NULL);
            next_sweep = clock_seconds() + self->sweep_seconds;
            os_lock(&self->lock);
        }
    }
    os_unlock(&self->lock);
}

static void enqueue(store *self, task *added, const stored_page *page) {
    added->page = *page;
    os_lock(&self->lock);
    STAILQ_INSERT_TAIL(&self->queue, added, link);
    self->queued_bytes += sizeof *added + added->room;
    self->n_queued_writes += added->room > 0;
    if (!self->is_failing)
        os_wake_all(&self->changed);
    os_unlock(&self->lock);
}

/* Called with the lock. NULL if none has that room. */
static task *take_spare(store *self, size_t room) {
    task *spare = STAILQ_FIRST(&self->spares);
    while (spare && spare->room != room)
        spare = STAILQ_NEXT(spare, link);
    if (spare)
        STAILQ_REMOVE(&self->spares, spare, task, link);
    return spare;
}

/* NULL while the queue is full. Writes leave a part of it to the records of use. */
static task *new_task(store *self, size_t room) {
    const size_t reserved = room > 0 ? 0 : self->max_page_bytes + MAX_QUEUED_BYTES / 4;
    os_lock(&self->lock);
    const bool is_full = self->queued_bytes >= MAX_QUEUED_BYTES + reserved;
    task *made = is_full || room == 0 ? NULL : take_spare(self, room);
    os_unlock(&self->lock);
    if (!made && !is_full && (made = malloc(sizeof *made + room)))
        made->room = room;
    return made;
}

void *store_buffer(store *self, size_t room) {
    assert(room > 0 && room <= self->max_page_bytes);
    free(self->next_write);
    self->next_write = new_task(self, room);
    return self->next_write ? self->next_write->contents : NULL;
}

void store_write(store *self, const stored_page *page) {
    assert(self->next_write && page->bytes <= self->next_write->room);
    enqueue(self, self->next_write, page);
    self->next_write = NULL;
}

void store_touch(store *self, const stored_page *page) {
    task *added = new_task(self, 0);
    if (added)
        enqueue(self, added, page);
}

bool store_take_lost(stored_page *page, store *self) {
    os_lock(&self->lock);
    task *lost = take_first(&self->lost);
    os_unlock(&self->lock);
    if (!lost)
        return false;
    *page = lost->page;
    free(lost);
    return true;
}

/* Whether the page still waits to be written. If so, and `contents` is given, it is copied. */
static bool read_queued(void *contents, store *self, stored_page *page) {
    os_lock(&self->lock);
    const task *found = self->n_queued_writes > 0 ? STAILQ_FIRST(&self->queue) : NULL;
    while (found && !(found->room > 0 && digest_equals(found->page.id, page->id)))
        found = STAILQ_NEXT(found, link);
    if (found && contents) {
        page->bytes = found->page.bytes;
        memcpy(contents, found->contents, page->bytes);
    }
    os_unlock(&self->lock);
    return found != NULL;
}

bool store_may_have(store *self, digest id) {
    return read_queued(NULL, self, &(stored_page){.id = id}) || folder_may_have(self->folder, id);
}

typedef struct {
    store *store;
    stored_page *pages;
} read_batch;

static void read_one(void *context, size_t index, int thread) {
    (void)thread;
    read_batch *batch = context;
    stored_page *page = &batch->pages[index];
    store *self = batch->store;
    page_file *file = self->read_files[index];
    if (!read_queued(file->contents, self, page))
        page->bytes = folder_read(file, self->max_page_bytes, self->folder, page->id);
}

int32_t store_read(const void **contents, store *self, stored_page *pages, int32_t n_pages) {
    assert(n_pages <= MAX_PAGES_READ);
    read_batch batch = {.store = self, .pages = pages};
    pool_for(self->readers, (size_t)n_pages, read_one, &batch);
    int32_t n_read = 0;
    for (; n_read < n_pages && pages[n_read].bytes > 0; n_read++)
        contents[n_read] = self->read_files[n_read]->contents;
    return n_read;
}

bool store_flush(store *self) {
    os_lock(&self->lock);
    const size_t n_earlier_failures = self->n_failures;
    os_wake_all(&self->changed);
    while (!STAILQ_EMPTY(&self->queue) && self->n_failures == n_earlier_failures)
        os_wait(&self->changed, &self->lock);
    const bool is_empty = STAILQ_EMPTY(&self->queue);
    os_unlock(&self->lock);
    return is_empty;
}

store_state store_state_of(store *self) {
    os_lock(&self->lock);
    const store_state state = {self->n_queued_writes, folder_bytes(self->folder), self->is_failing};
    os_unlock(&self->lock);
    return state;
}

static gloam_status start(store *self, const disk_options *options, gloam_error *error) {
    TRY(folder_open(&self->folder, options, error));
    TRY(pool_open(&self->readers, N_READERS, error));
    for (int i = 0; i <= MAX_PAGES_READ; i++) {
        page_file **file = i < MAX_PAGES_READ ? &self->read_files[i] : &self->written_file;
        *file = malloc(sizeof(page_file) + self->max_page_bytes);
        if (!*file)
            return FAIL_MEMORY(error);
    }
    return os_thread_start(&self->writer, run_writer, self, error);
}

gloam_status store_open(store **opened, const disk_options *options, size_t max_page_bytes,
                        logger log, gloam_error *error) {
    store *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (store){.max_page_bytes = max_page_bytes,
                    .sweep_seconds = fmin(options->max_age_seconds, MAX_SWEEP_SECONDS),
                    .log = log,
                    .queue = STAILQ_HEAD_INITIALIZER(self->queue),
                    .spares = STAILQ_HEAD_INITIALIZER(self->spares),
                    .lost = STAILQ_HEAD_INITIALIZER(self->lost)};
    os_mutex_init(&self->lock);
    os_condition_init(&self->changed);
    const gloam_status status = start(self, options, error);
    if (status == GLOAM_OK)
        *opened = self;
    else
        store_close(self);
    return status;
}

void store_close(store *self) {
    if (!self)
        return;
    if (self->writer) {
        store_flush(self);
        os_lock(&self->lock);
        self->is_closing = true;
        os_wake_all(&self->changed);
        os_unlock(&self->lock);
        os_thread_join(self->writer);
    }
    free_tasks(&self->queue);
    free_tasks(&self->spares);
    free_tasks(&self->lost);
    free(self->next_write);
    free(self->written_file);
    for (int i = 0; i < MAX_PAGES_READ; i++)
        free(self->read_files[i]);
    pool_close(self->readers);
    folder_close(self->folder);
    os_condition_destroy(&self->changed);
    os_mutex_destroy(&self->lock);
    free(self);
}
