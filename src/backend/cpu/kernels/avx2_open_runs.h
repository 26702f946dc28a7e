/* Open runs times one input on AVX2, for open_runs.h to include.
 *
 * A shift is not added to each level. Its product with the inputs' sum is added to the dot product,
 * which is as exact. As in avx2_dots.h, some scales multiply as integers. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_AVX2_OPEN_RUNS_H
#define GLOAM_BACKEND_CPU_KERNELS_AVX2_OPEN_RUNS_H

#include "backend/cpu/kernels/avx2_dots.h"

/* With five and six bits, it is faster to multiply the weights as they lie and to transpose their
 * sums: by 7 to 10 % on Zen 3. With fewer bits it is no faster. */
INLINE bool slices_are_rows(const block_stream *s) {
    return !s->unpacking && table_format_of(s->type).code_bits > 4;
}

/* The step that widens pairs can apply a scale too, if the scaled sums stay below 2^23. That takes
 * a step from each part. */
INLINE bool scales_pairs(const block_stream *s) {
    return s->type == TYPE_IQ4_K;
}

/* 256 times the scale, in both halves of each word. The high byte keeps its sign. */
INLINE words short_scale(const open_runs *runs, int j, int part) {
    return byte_in(&runs->scales[part], j, 0x1000100);
}

/* No level is -128, so wide levels may change places with the inputs. Then it is the inputs whose
 * magnitudes are taken, which need not wait for the levels. */
INLINE shorts multiply_levels(words levels, words inputs, byte_range range) {
    return range == WIDE ? multiply_pairs(inputs, levels, WIDE)
                         : multiply_pairs(levels, inputs, range);
}

/* At most two runs are at hand, so `dots` has room for the sums of rows 4 to 7 too. Each half of a
 * vector has one part. */
INLINE void dot_row(const block_stream *s, open_runs *runs, words levels, int i, int row) {
    ints *dots = runs->dots[i], *later = runs->dots[2 + i];
    add_row(row < 4 ? dots : later, row % 4,
            multiply_levels(levels, (words)load(s->input[i].bytes), WIDE), WIDE);
    if (row < N_SLICES - 1)
        return;
    dots[1] = join_halves(dots[0], later[0], 1);
    dots[0] = join_halves(dots[0], later[0], 0);
    if (s->shape.n_parts == 1)
        dots[0] += dots[1];
}

INLINE void dot_slice(const block_stream *s, open_runs *runs, words levels, int i, int j, int k) {
    if (slices_are_rows(s)) {
        dot_row(s, runs, levels, i, k);
        return;
    }
    const run_shape shape = s->shape;
    const int n_words = RUN_WORDS / shape.n_parts, part = k / n_words;
    const int bias = shape.has_mins ? shape.bias : 0; /* Otherwise it joins the shift. */
    const words inputs = splat_word(s->input[i].bytes + 4 * (ptrdiff_t)k);
    const shorts pairs = multiply_levels(levels, inputs, shape.range);
    ints dots = k % n_words == 0
                    ? dot_begin(offsets_of(s->input + i, shape, part), bias, shape.range)
                    : runs->dots[i][part];
    dots = scales_pairs(s) ? dot_shorts(dots, (words)pairs, short_scale(runs, j, part))
                           : add_products(dots, pairs, shape.range);
    SETTLE(dots);
    runs->dots[i][part] = dots;
}

INLINE void add_to_term(open_runs *runs, int i, int part, ints dots, floats scale) {
    runs->terms[i] =
        part == 0 ? to_floats(dots) * scale : multiply_add(to_floats(dots), scale, runs->terms[i]);
}

/* A part's offsets count `bias - shift` times. This is the size of that in both halves of each
 * word. It is positive if the bias is, and otherwise not. */
INLINE words offset_factor(const block_stream *s, const open_runs *runs, int j, int part,
                           int bias) {
    const words shifts = shift_of(s) ? runs->shifts[part] : repeat_byte(0);
    const words sizes = bias > 0 ? repeat_byte(bias) - shifts : repeat_byte(-bias) + shifts;
    return byte_in(&sizes, j, 0x10001);
}

/* This rounds d * scale once, and needs no step to extend the scale's sign. */
INLINE floats float_scale(const open_runs *runs, int j, int part) {
    const words raised = runs->scales[part] ^ repeat_byte(128);
    return multiply_add(to_floats((ints)byte_in(&raised, j, 1)), runs->d, -128 * runs->d);
}

INLINE void add_open_part(const block_stream *s, open_runs *runs, int i, int j, int part) {
    const int bias = s->shape.has_mins ? -IQ2_LOWEST - 2 * s->shape.bias : s->shape.bias;
    const words offsets = splat_word(offsets_of(s->input + i, s->shape, part));
    const words factor = offset_factor(s, runs, j, part, bias);
    const ints dots = runs->dots[i][part];
    if (!s->shape.has_mins && !scales_pairs(s)) {
        const ints offset = dot_halves(offsets, factor);
        add_to_term(runs, i, part, bias > 0 ? dots + offset : dots - offset,
                    float_scale(runs, j, part));
        return;
    }
    const words scale = short_scale(runs, j, part);
    const ints offset =
        dot_halves((words)((unsigned_shorts)offsets * (unsigned_shorts)factor), scale);
    if (scales_pairs(s)) {
        add_to_term(runs, i, part, dots - offset, runs->d * 0x1p-8F);
        return;
    }
    add_to_term(runs, i, part, dot_halves((words)dots, scale), runs->d * 0x1p-7F);
    runs->terms[i] =
        multiply_add(to_floats(offset), runs->d * (bias > 0 ? 0x1p-8F : -0x1p-8F), runs->terms[i]);
}

#endif
