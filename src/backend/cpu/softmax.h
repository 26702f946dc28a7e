/* What both kinds of attention are made of: softmaxes of groups of heads over the cache. */
#ifndef GLOAM_BACKEND_CPU_SOFTMAX_H
#define GLOAM_BACKEND_CPU_SOFTMAX_H

#include "backend/cpu/keys.h"

/* A cache row has two parts for each group of heads. They are the key and the value, except in
 * latent attention, where both are the key and the first is also the value. */
enum { N_KEY_PARTS = 2 };

typedef struct {
    const cache_rows *cache;
    const row_places *places;
    selection selected;               /* no positions: dense */
    size_t n_rows, n_groups, n_heads; /* `n_heads` in each group */
    int32_t widths[N_KEY_PARTS];
    pass_kind pass;
    bool is_latent;
    float scale;
    const float *queries; /* [n_rows, n_groups, n_heads, the key's width] */
    /* Takes the result of a head, counted over all groups, and may overwrite it. */
    void (*finish)(void *context, size_t row, size_t head, float *values);
    void *context;

    /* What follows is set by softmax_plan. */
    const cpu_context *cpu;
    size_t block_rows, block_heads; /* of a task; the heads are of each row */
    size_t n_spans;                 /* in decode, the most that a row has */
    float *states;
    size_t state_heads, sum_floats; /* of each state; of each head's sums */
    term_room query_terms[N_KEY_PARTS], key_terms[N_KEY_PARTS], scores;
    thread_floats spare;
} softmax_args;

void softmax_plan(softmax_args *, cpu_context *);
void softmax_run(softmax_args *);

#endif
