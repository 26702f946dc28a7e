/* The arithmetic of the table types, whose stored words each hold weights of up to four runs.
 *
 * To finish one run at a time, as `emit` needs, they would keep more vectors than AVX2 has
 * registers. Instead a decoder opens four runs with their scales. It then hands over one, two or
 * all of them side by side, a slice at a time. The sums are those of add_run.
 *
 * Slice k of a run is its word k in each lane's row, or else all of row k: see avx2_open_runs.h. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_OPEN_RUNS_H
#define GLOAM_BACKEND_CPU_KERNELS_OPEN_RUNS_H

#include "backend/cpu/kernels/runs.h"
#include "quant/subblocks.h"

enum { OPEN_RUNS = 4, N_SLICES = RUN_WORDS, IQ2_LOWEST = -31 };

/* A weight is d * scale * (level + shift), and its level is `byte - bias`. The types of two bits
 * have mins, which keeps their bytes narrow: their level is IQ2_LOWEST + 2 * byte.
 *
 * Set the first three fields one by one. With an initializer, GCC clears the rest in memory. */
typedef struct {
    floats d;
    words scales[2], shifts[2]; /* For each part. Byte j is run j's, and a scale is signed. */

    /* For the runs at hand: their dot products, and the terms of the parts so far. */
    ints dots[OPEN_RUNS][2];
    floats terms[OPEN_RUNS];
} open_runs;

/* What a part may add to its levels. If that is 0, `shifts` is not read. */
INLINE uint8_t shift_of(const block_stream *s) {
    return table_format_of(s->type).shift;
}

INLINE words shift_levels(const block_stream *s, const open_runs *runs, words levels, int j,
                          int part) {
    if (shift_of(s) == 0 || s->shape.has_mins)
        return levels;
    return add_bytes(levels, pick_in_words(runs->shifts[part], 0x01010101U * j));
}

INLINE void set_part_scales(weight_run *run, const open_runs *runs, int j, int part,
                            run_shape shape) {
    const floats scale = to_floats((ints)(runs->scales[part] << (24 - 8 * j)) >> 24);
    run->scales[part] = (shape.has_mins ? 2 * runs->d : runs->d) * scale;
    if (shape.has_mins)
        run->mins[part] =
            run->scales[part] * multiply_add(number_at(&runs->shifts[part], 8 * j, 8), splat(-0.5F),
                                             splat(-0.5F * IQ2_LOWEST - (float)shape.bias));
}

INLINE bool slices_are_rows(const block_stream *);
/* Adds slice `k` of the run at hand `i`, which is open run `j`, to its dot product. */
INLINE void dot_slice(const block_stream *, open_runs *, words levels, int i, int j, int k);
/* Adds that run's finished part to its term. */
INLINE void add_open_part(const block_stream *, open_runs *, int i, int j, int part);

#ifdef HAS_AVX2_DOTS
#include "backend/cpu/kernels/avx2_open_runs.h"
#else
INLINE bool slices_are_rows(const block_stream *s) {
    (void)s;
    return false;
}

INLINE void dot_slice(const block_stream *s, open_runs *runs, words levels, int i, int j, int k) {
    const run_shape shape = s->shape;
    const int n_words = RUN_WORDS / shape.n_parts, part = k / n_words;
    ints *dots = &runs->dots[i][part];
    if (k % n_words == 0)
        *dots = dot_begin(offsets_of(s->input + i, shape, part), shape.bias, shape.range);
    *dots =
        dot_step(*dots, shift_levels(s, runs, levels, j, part), s->input[i].bytes, k, shape.range);
}

INLINE void add_open_part(const block_stream *s, open_runs *runs, int i, int j, int part) {
    weight_run run;
    set_part_scales(&run, runs, j, part, s->shape);
    runs->terms[i] =
        add_part(part == 0 ? splat(0) : runs->terms[i],
                 dot_end(runs->dots[i][part], s->shape.range), &run, s->input + i, s->shape, part);
}
#endif

/* Slice `k` of the 32 bytes at `offset`, whose words have been read into `w`. */
INLINE words slice_of(const words w[8], const block_stream *s, size_t offset, ptrdiff_t k) {
    return slices_are_rows(s) ? (words)load(s->rows[k] + s->at + offset) : w[k];
}

/* The same, but it reads the words too. They are asked for in order. Where registers are few, the
 * second 16 bytes are read only once they are needed. */
INLINE words read_slice(words w[8], const block_stream *s, size_t offset, ptrdiff_t k) {
    if (N_REGISTERS > 16 && k == 0)
        read_8_words(w, s, offset);
    else if (N_REGISTERS <= 16 && k % 4 == 0)
        read_4_words(w + k, s, offset + 4 * k);
    return slice_of(w, s, offset, k);
}

INLINE void unpack_slices(block_stream *s, const open_runs *runs, const words *levels, int n,
                          int first, int k) {
    FOR_UNROLLED (int i = 0; i < n; i++)
        s->unpacked[(ptrdiff_t)i * TILE_VECTORS].bytes[k] =
            shift_levels(s, runs, levels[i], first + i, k * s->shape.n_parts / RUN_WORDS);
    if (k < N_SLICES - 1)
        return;
    FOR_UNROLLED (int i = 0; i < n; i++) {
        weight_run scaled;
        FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
            set_part_scales(&scaled, runs, first + i, part, s->shape);
        finish_unpacking(s, &scaled);
    }
}

/* Takes slice `k` of the `n` runs from `first` on. Slices come in order, and the last ends them. */
INLINE void put_slices(block_stream *s, open_runs *runs, const words *levels, int n, int first,
                       int k) {
    if (s->unpacking) {
        unpack_slices(s, runs, levels, n, first, k);
        return;
    }
    if (k % (N_SLICES / n) == 0) /* This spreads the runs' prefetches over their arithmetic. */
        prefetch_for_run(s);
    FOR_UNROLLED (int i = 0; i < n; i++)
        dot_slice(s, runs, levels[i], i, first + i, k);
    FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
        if (k + 1 == (slices_are_rows(s) ? N_SLICES : (part + 1) * N_SLICES / s->shape.n_parts))
            FOR_UNROLLED (int i = 0; i < n; i++)
                add_open_part(s, runs, i, first + i, part);
    if (k < N_SLICES - 1)
        return;
    FOR_UNROLLED (int i = 0; i < n; i++)
        s->sum = multiply_add(runs->terms[i], splat(s->input++->scale), s->sum);
}

#endif
