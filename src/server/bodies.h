/* The memory that the bodies of all requests may take together. A body is charged as it arrives, by
 * an estimate of its size once it is parsed, until its request has been answered. */
#ifndef GLOAM_SERVER_BODIES_H
#define GLOAM_SERVER_BODIES_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* One body's share of the total. Starts as {0}. */
typedef struct {
    size_t bytes;
    bool in_string, after_backslash; /* The state of the scan of its JSON. */
} body_charge;

/* Charges the next bytes of a body. False, with all of its charge released, if there is no room. */
bool body_charge_add(body_charge *, atomic_size_t *total, const char *bytes, size_t size);
void body_charge_release(body_charge *, atomic_size_t *total);

#endif
