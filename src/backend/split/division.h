/* In prefill, an absent expert is either sent to the GPU, which costs the same however many rows
 * chose it, or computed by the CPU, which costs more with each. Both work at once. */
#ifndef GLOAM_BACKEND_SPLIT_DIVISION_H
#define GLOAM_BACKEND_SPLIT_DIVISION_H

#include "ops/ops.h"

/* Seconds for each byte of an expert. */
typedef struct {
    double sending, computing_a_row;
} split_pace;

/* Eight AVX2 cores and a PCIe 4 link of 16 lanes, until there is a measurement. */
static const split_pace ASSUMED_PACE = {1 / 25e9, 1 / 400e9};

/* The CPU's work on some experts, in rows: reading an expert counts as a few. */
double division_work(int32_t n_experts, int32_t n_rows);

/* Moves a pace towards a new measurement. One slow moment does not throw it far. */
void pace_follow(double *pace, double measured);

typedef struct {
    int32_t experts[MAX_EXPERTS]; /* Those for the CPU come first, and then those to send. */
    int32_t n_experts, n_computed;
    int32_t n_computed_rows; /* The rows of all the CPU's experts together. */
} division;

/* Divides the experts that have rows so that the later of the two ends soonest. `n_on_the_way`
 * others keep the link busy already, and the CPU takes at most `most_rows`. */
void division_make(division *, const int32_t *rows_by_expert, int32_t n_experts,
                   int32_t n_on_the_way, int32_t most_rows, split_pace);

#endif
