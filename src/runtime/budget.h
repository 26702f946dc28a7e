/* How much prefill a batch may take on while other requests are decoding. The limit is a time,
 * which is turned into rows by what recent batches took, so it suits any machine, model and depth.
 */
#ifndef GLOAM_RUNTIME_BUDGET_H
#define GLOAM_RUNTIME_BUDGET_H

#include <stdint.h>

/* Prefill is counted in units of work: one for a row at the start of a text, and more for a row
 * that attends to many positions. Starts as {0} with `doubling_depth`. */
typedef struct {
    double doubling_depth;   /* The position at which a row is about twice the work. */
    double seconds_per_work; /* The pace of recent prefill, or 0 until it is measured. */
    double decode_seconds;   /* The time of a batch without prefill. */
    int32_t n_decoding;      /* The number of requests that it was measured with. */
    int32_t n_mixed_batches; /* The batches with prefill since then. */
    double allowed_seconds;  /* For the prefill of the present batch. */
    double debt_seconds;     /* What earlier batches took beyond that. */
} prefill_budget;

double budget_work(const prefill_budget *, int32_t first_position, int32_t n_rows);

/* How many rows from that position on are within `work`. */
int32_t budget_rows(const prefill_budget *, int32_t first_position, double work);

/* The work for the next batch. It is 0 if earlier ones took too long, or if a batch without prefill
 * is due to be timed. `least_work` is what the shortest prompt has left. */
double budget_allowance(prefill_budget *, int32_t n_decoding, int32_t n_prefills,
                        double least_work);

/* Allows the next batch that much time instead, and returns its work. Prefill must have been timed.
 */
double budget_grant(prefill_budget *, double seconds);

/* About the least time that such a batch takes, or 0 if that is not known. */
double budget_expected_seconds(const prefill_budget *, int32_t n_decoding, double work);

/* Takes the time of a batch, and returns the part of it that was prefill. */
double budget_record(prefill_budget *, int32_t n_decoding, double work, double seconds);

#endif
