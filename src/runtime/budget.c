#include "runtime/budget.h"

#include <math.h>
#include <stdbool.h>

/* Prefill may take MOST_STEPS times as long as the decoding beside it, as long as that is a pause
 * that nobody notices, and LEAST_STEPS times in any case. */
static const double MOST_STEPS = 6, LEAST_STEPS = 3, UNNOTICED_SECONDS = 0.035;

static const double FIRST_WORK = 64; /* before any prefill has been timed */

enum { MAX_MIXED_PASSES = 32 };

double budget_work(const prefill_budget *self, int32_t first_position, int32_t n_rows) {
    return n_rows * (1 + (first_position + n_rows / 2.0) / self->doubling_depth);
}

int32_t budget_rows(const prefill_budget *self, int32_t first_position, double work) {
    const double depth = self->doubling_depth + first_position;
    const double n_rows = sqrt(depth * depth + 2 * self->doubling_depth * fmax(work, 0)) - depth;
    return (int32_t)fmin(n_rows + 0.5, INT32_MAX);
}

static bool knows_decode_time(const prefill_budget *self, int32_t n_decoding) {
    return n_decoding <= 2 * self->n_decoding && self->n_decoding <= 2 * n_decoding;
}

double budget_allowance(const prefill_budget *self, int32_t n_decoding, int32_t n_reading) {
    if (n_decoding == 0)
        return INFINITY;
    if (!knows_decode_time(self, n_decoding) || self->n_mixed_passes >= MAX_MIXED_PASSES)
        return 0;
    if (self->seconds_per_work == 0)
        return FIRST_WORK;
    const double seconds = fmax(fmin(MOST_STEPS * self->decode_seconds, UNNOTICED_SECONDS),
                                LEAST_STEPS * self->decode_seconds);
    /* When more requests wait for a first token than for a further one, they get more time. */
    return seconds * fmax((double)n_reading / n_decoding, 1) / self->seconds_per_work;
}

static double blend(double known, double measured, double weight) {
    return known == 0 ? measured : known + weight * (measured - known);
}

double budget_record(prefill_budget *self, int32_t n_decoding, double work, double seconds) {
    if (work == 0) {
        if (n_decoding > 0) {
            const double known = knows_decode_time(self, n_decoding) ? self->decode_seconds : 0;
            self->decode_seconds = blend(known, seconds, seconds < known ? 0.5 : 0.25);
            self->n_decoding = n_decoding;
            self->n_mixed_passes = 0;
        }
        return 0;
    }
    /* Decode rows can ride on the weights that prefill reads, so they may have cost less. */
    const double prefill_seconds =
        n_decoding > 0 ? fmax(seconds - self->decode_seconds, seconds / 2) : seconds;
    /* A short prompt's time is mostly that of any pass, which must not be charged to its rows. So
     * the estimate rises only after a pass that took too long, or was large. */
    const double measured = prefill_seconds / work;
    const bool is_typical = prefill_seconds > LEAST_STEPS * self->decode_seconds;
    if (is_typical || measured < self->seconds_per_work || self->seconds_per_work == 0)
        self->seconds_per_work = blend(self->seconds_per_work, measured, 0.5);
    self->n_mixed_passes += n_decoding > 0;
    return prefill_seconds;
}
