#include "server/bodies.h"

#include "base/sizes.h"

enum {
    COST_OF_BYTE = 3,       /* A byte is in the body, in a parsed string and in the prompt. */
    COST_OF_VALUE = 128,    /* jansson takes from 40 bytes for a number to 230 for an object. */
    MAX_CHARGE = 128 << 20, /* The parser refuses a body whose values would cost more. */
    SMALL_CHARGE = 256 << 10,
    LARGE_CHARGE = 8 << 20,
    MAX_TOTAL = 1 << 30
};

static size_t count_values(body_charge *self, const char *bytes, size_t size) {
    size_t n = 0;
    for (const char *c = bytes; c < bytes + size; c++) {
        if (self->after_backslash)
            self->after_backslash = false;
        else if (*c == '"')
            self->in_string = !self->in_string;
        else if (self->in_string)
            self->after_backslash = *c == '\\';
        else
            n += *c == ',' || *c == ':' || *c == '[' || *c == '{';
    }
    return n;
}

/* Large bodies may fill only half of the total, and small ones are always let in, so that the
 * largest requests cannot keep out the usual ones. */
bool body_charge_add(body_charge *self, atomic_size_t *total, const char *bytes, size_t size) {
    const size_t cost = COST_OF_BYTE * size + COST_OF_VALUE * count_values(self, bytes, size);
    const size_t added = MIN(cost, MAX_CHARGE - self->bytes);
    self->bytes += added;
    const size_t sum = atomic_fetch_add(total, added) + added;
    if (self->bytes <= SMALL_CHARGE || sum <= MAX_TOTAL / (self->bytes > LARGE_CHARGE ? 2 : 1))
        return true;
    body_charge_release(self, total);
    return false;
}

void body_charge_release(body_charge *self, atomic_size_t *total) {
    atomic_fetch_sub(total, self->bytes);
    self->bytes = 0;
}
