/* Multiplies unpacked weights by many inputs on AVX2: a whole panel by two inputs at a time.
 *
 * Eight dot products fill half the registers, so the F32 sums stay in memory. Each step is taken
 * for all eight before the next, as a chain of steps that wait for each other would fill the
 * processor's queue. On Zen 3 that is 10 to 15 % faster than tiles.h with half a panel by three
 * inputs. The integer sums and the order of the F32 arithmetic are those of add_run, and so are the
 * bits. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_AVX2_TILES_H
#define GLOAM_BACKEND_CPU_KERNELS_AVX2_TILES_H

#include "backend/cpu/kernels/avx2_dots.h"
#include "backend/cpu/kernels/stretch.h"

/* The exact dot products of one part of a run. */
INLINE void dot_part_in_steps(tile_of_floats dots, const weight_run *w, const input_run *const *x,
                              int n_rows, run_shape shape, int part) {
    const ptrdiff_t n_words = RUN_WORDS / shape.n_parts;
    tile_of_ints sums;
    FOR_UNROLLED (int r = 0; r < n_rows; r++) {
        const ints start = dot_begin(offsets_of(x[r], shape, part), shape.bias, shape.range);
        FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = start;
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < n_words; k++) {
        const ptrdiff_t word = part * n_words + k;
        words inputs[TILE_ROWS];
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            inputs[r] = splat_word(x[r]->bytes + 4 * word);
        FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            words weights = w[v].bytes[word];
            SETTLE(weights);
            shorts pairs[TILE_ROWS];
            FOR_UNROLLED (int r = 0; r < n_rows; r++) {
                pairs[r] = multiply_pairs(weights, inputs[r], shape.range);
                SETTLE(pairs[r]);
            }
            FOR_UNROLLED (int r = 0; r < n_rows; r++) {
                sums[r][v] = add_products(sums[r][v], pairs[r], shape.range);
                SETTLE(sums[r][v]);
            }
        }
    }
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            sums[r][v] = dot_end(sums[r][v], shape.range);
            SETTLE(sums[r][v]);
        }
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            dots[r][v] = to_floats(sums[r][v]);
            SETTLE(dots[r][v]);
        }
}

/* add_part, in place. `before` has the terms of the part before this one, if there is one. */
INLINE void scale_in_steps(tile_of_floats terms, tile_of_floats before, const weight_run *w,
                           const input_run *const *x, int n_rows, run_shape shape, int part) {
    floats minus_sums[TILE_ROWS];
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        minus_sums[r] =
            shape.has_mins || shape.is_centred ? minus_sum_of(x[r], shape, part) : splat(0);
    FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
        floats scale = w[v].scales[part];
        SETTLE(scale);
        FOR_UNROLLED (int r = 0; r < n_rows; r++) {
            floats dot = terms[r][v];
            if (shape.is_centred)
                dot = multiply_add(minus_sums[r], splat(7.5F), dot);
            terms[r][v] = part == 0 ? dot * scale : multiply_add(dot, scale, before[r][v]);
            SETTLE(terms[r][v]);
        }
    }
    if (shape.has_mins)
        FOR_UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            floats min = w[v].mins[part];
            SETTLE(min);
            FOR_UNROLLED (int r = 0; r < n_rows; r++) {
                terms[r][v] = multiply_add(minus_sums[r], min, terms[r][v]);
                SETTLE(terms[r][v]);
            }
        }
}

INLINE void add_run_in_steps(float *tile, const weight_run *w, const input_run *const *x,
                             int n_rows, run_shape shape) {
    tile_of_floats terms[2];
    FOR_UNROLLED (int part = 0; part < shape.n_parts; part++) {
        dot_part_in_steps(terms[part], w, x, n_rows, shape, part);
        scale_in_steps(terms[part], terms[0], w, x, n_rows, shape, part);
    }
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++) {
        const floats scale = splat(x[r]->scale);
        FOR_UNROLLED (ptrdiff_t v = 0; v < TILE_VECTORS; v++) {
            float *sum = tile + r * PANEL + v * LANES;
            store(sum, multiply_add(terms[shape.n_parts - 1][r][v], scale, load(sum)));
        }
    }
    __asm__ volatile("" ::: "memory"); /* GCC would keep a copy of the sums on the stack. */
}

/* `later` are the inputs of the next tile, which are prefetched. */
INLINE void multiply_tile(float *tile, stretch *part, const input_row *rows, int n_rows,
                          const input_run *const later[TILE_ROWS], run_shape shape) {
    const input_run *x[TILE_ROWS];
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++)
        x[r] = rows[r].runs[part->order] + part->first_run;
    if (part->first_run == 0)
        FOR_UNROLLED (ptrdiff_t i = 0; i < (ptrdiff_t)n_rows * TILE_VECTORS; i++)
            store(tile + i * LANES, splat(0));
    const size_t ahead_bytes = part->ahead_bytes, stream_bytes = part->stream_bytes;
    const uintptr_t ahead_end = part->ahead_end;
    uintptr_t ahead = part->ahead, due = part->due;
    for (ptrdiff_t i = 0, n_runs = part->n_runs; i < n_runs; i++) {
        for (due = MIN(due + ahead_bytes, ahead_end); ahead < due; ahead += CACHE_LINE)
            FOR_UNROLLED (int stream = 0; stream < PANEL_STREAMS; stream++)
                prefetch(ahead + stream * stream_bytes);
        FOR_UNROLLED (int r = 0; r < TILE_ROWS; r++)
            __builtin_prefetch((const void *)((uintptr_t)later[r] + i * sizeof(input_run)));
        add_run_in_steps(tile, part->runs[i], x, n_rows, shape);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            x[r]++;
    }
    part->ahead = ahead;
    part->due = due;
}

INLINE void multiply_stretch(float *tile, stretch *part, const input_row *rows, int32_t n_rows,
                             run_shape shape) {
    for (ptrdiff_t r = 0; r < n_rows; r += TILE_ROWS) {
        const bool is_last = r + TILE_ROWS >= n_rows; /* The next stretch's first tile follows. */
        const input_run *later[TILE_ROWS];
        FOR_UNROLLED (ptrdiff_t i = 0; i < TILE_ROWS; i++)
            later[i] = rows[MIN((is_last ? 0 : r + TILE_ROWS) + i, n_rows - 1)].runs[part->order] +
                       part->first_run + (is_last ? part->n_runs : 0);
        prefetch_results(part, r, MIN(n_rows - r, TILE_ROWS));
        if (r + TILE_ROWS <= n_rows)
            multiply_tile(tile + r * PANEL, part, rows + r, TILE_ROWS, later, shape);
        else
            multiply_tile(tile + r * PANEL, part, rows + r, 1, later, shape);
    }
}

#endif
