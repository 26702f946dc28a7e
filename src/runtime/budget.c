#include "runtime/budget.h"

#include <math.h>
#include <stdbool.h>

/* Prefill may take MOST_STEPS times as long as the decoding beside it, as long as that is a pause
 * that nobody notices, and LEAST_STEPS times in any case. */
static const double MOST_STEPS = 6, LEAST_STEPS = 2, UNNOTICED_SECONDS = 0.025;

/* When more requests wait for a first token than for a further one, that pause grows by their
 * ratio, up to this factor. */
static const double MOST_BACKLOG = 2;

/* While nobody decodes, a short prompt may have to wait this long for longer ones in its batch. */
static const double FIRST_TOKEN_SECONDS = 0.25;

static const double FIRST_WORK = 64; /* The work of a batch before any prefill has been timed. */

enum { MAX_MIXED_BATCHES = 32 };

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

double budget_allowance(prefill_budget *self, int32_t n_decoding, int32_t n_prefills,
                        double least_work) {
    const bool is_measured = self->seconds_per_work > 0;
    if (n_decoding == 0)
        return is_measured ? fmax(2 * least_work, FIRST_TOKEN_SECONDS / self->seconds_per_work)
                           : INFINITY;
    const double backlog = fmax((double)n_prefills / n_decoding, 1);
    self->allowed_seconds =
        fmax(fmin(MOST_STEPS * backlog * self->decode_seconds, UNNOTICED_SECONDS),
             LEAST_STEPS * self->decode_seconds) *
        fmin(backlog, MOST_BACKLOG);
    /* A backlog of prompts does not wait while each new number of decoding requests is timed. */
    const bool knows_enough =
        knows_decode_time(self, n_decoding) || (backlog > 1 && self->decode_seconds > 0);
    if (!knows_enough || self->n_mixed_batches >= MAX_MIXED_BATCHES ||
        self->debt_seconds > self->allowed_seconds)
        return 0;
    return is_measured ? self->allowed_seconds / self->seconds_per_work : FIRST_WORK;
}

double budget_grant(prefill_budget *self, double seconds) {
    self->allowed_seconds = seconds;
    self->debt_seconds = 0;
    return seconds / self->seconds_per_work;
}

double budget_expected_seconds(const prefill_budget *self, int32_t n_decoding, double work) {
    return fmax(knows_decode_time(self, n_decoding) ? self->decode_seconds : 0,
                work * self->seconds_per_work);
}

static double blend(double known, double measured, double weight) {
    return known == 0 ? measured : known + weight * (measured - known);
}

static void record_decode(prefill_budget *self, int32_t n_decoding, double seconds) {
    const double known = knows_decode_time(self, n_decoding) ? self->decode_seconds : 0;
    self->decode_seconds = blend(known, seconds, seconds < known ? 0.5 : 0.25);
    self->n_decoding = n_decoding;
    self->n_mixed_batches = 0;
}

/* A short prompt's time is mostly that of any batch, which must not be charged to its rows. So the
 * estimate rises only after a prefill that took a while, and a chunk that ran alone lowers it at
 * once. */
static void record_prefill(prefill_budget *self, double work, double seconds, bool is_alone) {
    const double measured = seconds / work;
    if (seconds > LEAST_STEPS * self->decode_seconds || measured < self->seconds_per_work ||
        self->seconds_per_work == 0)
        self->seconds_per_work = blend(self->seconds_per_work, measured, 0.5);
    if (is_alone)
        self->seconds_per_work = fmin(self->seconds_per_work, measured);
}

double budget_record(prefill_budget *self, int32_t n_decoding, double work, double seconds) {
    double prefill_seconds = work > 0 ? seconds : 0;
    if (work > 0 && n_decoding > 0) {
        /* Decode rows may share the reads of the weights with prefill, and so cost less than alone.
         */
        prefill_seconds = fmax(seconds - self->decode_seconds, seconds / 2);
        self->n_mixed_batches++;
    }
    if (work > 0)
        record_prefill(self, work, prefill_seconds, n_decoding == 0);
    else if (n_decoding > 0)
        record_decode(self, n_decoding, seconds);
    self->debt_seconds =
        n_decoding > 0 ? fmax(self->debt_seconds + prefill_seconds - self->allowed_seconds, 0) : 0;
    return prefill_seconds;
}
