/* Which of a layer's routed experts the GPU holds, and which it should hold instead. */
#ifndef GLOAM_BACKEND_SPLIT_RESIDENCY_H
#define GLOAM_BACKEND_SPLIT_RESIDENCY_H

#include "ops/ops.h"

/* Where each expert lies among the planes on the GPU, or NO_EXPERT. */
typedef struct {
    int16_t of[MAX_EXPERTS];
} plane_table;

typedef struct {
    int32_t n_experts;
    plane_table planes;
    float uses[MAX_EXPERTS]; /* Each row that chose the expert adds 1, which then fades. */
} residency;

typedef struct {
    int32_t in, out; /* The expert `in` takes the plane of the expert `out`. */
} expert_swap;

/* The first n_resident experts lie in the planes of their own numbers. */
void residency_start(residency *, int32_t n_experts, int32_t n_resident);

static inline bool residency_lacks(const residency *self, int32_t expert) {
    return expert != NO_EXPERT && self->planes.of[expert] == NO_EXPERT;
}

/* Takes note of a pass's routes. Returns how many of their slots name an absent expert. */
int32_t residency_note(residency *, const routing *, int32_t n_rows);

/* Lists up to `most` absent experts, the most used first; returns their number. */
int32_t residency_likeliest_absent(int32_t *experts, int32_t most, const residency *);

/* Lists up to `most` swaps, the best first; returns their number. An expert comes in only if
 * chance cannot explain how much more it was used, so even routing moves next to nothing. */
int32_t residency_propose(expert_swap *, int32_t most, const residency *);

void residency_swap(residency *, expert_swap);

#endif
