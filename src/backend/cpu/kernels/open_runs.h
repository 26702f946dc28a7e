/* For decoders whose stored words each hold weights of several runs.
 *
 * To finish one run at a time, as `emit` needs, they would keep more vectors than AVX2 has
 * registers. Instead they open up to four runs, hand over each word as soon as it is decoded, and
 * then close the runs in order. The sums are those of add_run. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_OPEN_RUNS_H
#define GLOAM_BACKEND_CPU_KERNELS_OPEN_RUNS_H

#include "backend/cpu/kernels/runs.h"

typedef struct {
    ints dots[2]; /* for each part */
} open_run;

/* Takes word `k` of the open run `j`. Each run's words come in order. */
INLINE void put_word(block_stream *s, open_run *runs, ptrdiff_t j, ptrdiff_t k, words weights) {
    if (s->unpacking) {
        s->unpacked[j * TILE_VECTORS].bytes[k] = weights;
        return;
    }
    const run_shape shape = s->shape;
    const int n_words = RUN_WORDS / shape.n_parts, part = (int)k / n_words;
    ints *dots = &runs[j].dots[part];
    if (k == 2 * j) /* This spreads the runs' prefetches over their arithmetic. */
        prefetch_for_run(s);
    if (k % n_words == 0)
        *dots = dot_begin(offsets_of(s->input + j, shape, part), shape.bias, shape.range);
    *dots = dot_step(*dots, weights, s->input[j].bytes, k, shape.range);
}

/* Ends the first open run. Of `scaled`, only the scales and the mins are read. */
INLINE void close_run(block_stream *s, const open_run *run, const weight_run *scaled) {
    if (s->unpacking) {
        finish_unpacking(s, scaled);
        return;
    }
    floats term = splat(0);
    FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
        term = add_part(term, dot_end(run->dots[part], s->shape.range), scaled, s->input, s->shape,
                        part);
    s->sum = multiply_add(term, splat(s->input++->scale), s->sum);
}

#endif
