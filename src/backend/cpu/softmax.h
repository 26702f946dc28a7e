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
    selection selected;               /* Without positions, attention is dense. */
    size_t n_rows, n_groups, n_heads; /* `n_heads` counts one group's. */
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
    size_t block_rows, block_heads; /* A task's rows, and its heads of each row. */
    size_t n_spans;                 /* The most spans that a decode row has. */
    float *states;
    size_t state_heads, sum_floats; /* The heads of a state, and the floats of a head's sums. */
    term_room query_terms[N_KEY_PARTS], key_terms[N_KEY_PARTS], scores;
    int32_t *n_visible; /* Each thread's causal mask, as `mix` takes it. */
    size_t visible_stride;
    thread_floats spare;
} softmax_args;

void softmax_plan(softmax_args *, cpu_context *);
void softmax_run(softmax_args *);

#endif
