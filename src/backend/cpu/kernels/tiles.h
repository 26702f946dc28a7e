/* Multiplies unpacked weights by many inputs, a tile of TILE_ROWS inputs at a time. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TILES_H
#define GLOAM_BACKEND_CPU_KERNELS_TILES_H

#include "backend/cpu/kernels/stretch.h"

INLINE void multiply_tile(float *tile, stretch *part, const input_row *rows, int n_rows,
                          run_shape shape) {
    tile_of_floats sums;
    const input_run *x[TILE_ROWS];
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++) {
        x[r] = rows[r].runs[part->order] + part->first_run;
        FOR_UNROLLED (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = part->first_run ? load(tile + r * PANEL + v * LANES) : splat(0);
    }
    uintptr_t ahead = part->ahead, due = part->due;
    for (int32_t i = 0; i < part->n_runs; i++) {
        for (due = MIN(due + part->ahead_bytes, part->ahead_end); ahead < due; ahead += CACHE_LINE)
            FOR_UNROLLED (int stream = 0; stream < PANEL_STREAMS; stream++)
                prefetch(ahead + stream * part->stream_bytes);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            prefetch((uintptr_t)x[r] + MAX_STRETCH_RUNS * sizeof(input_run));
        add_run(sums, part->runs[i], TILE_VECTORS, x, n_rows, shape);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            x[r]++;
    }
    part->ahead = ahead;
    part->due = due;
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++)
        FOR_UNROLLED (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
            store(tile + r * PANEL + v * LANES, sums[r][v]);
}

INLINE void multiply_stretch(float *tile, stretch *part, const input_row *rows, int32_t n_rows,
                             run_shape shape) {
    for (ptrdiff_t r = 0, n = 0; r < n_rows; r += n) {
        n = MIN(n_rows - r, TILE_ROWS);
        n = n == 5 ? 3 : n; /* Each size is compiled for every shape, and this one is rare. */
        prefetch_results(part, r, n);
        if (n == TILE_ROWS)
            multiply_tile(tile + r * PANEL, part, rows + r, TILE_ROWS, shape);
        else if (TILE_ROWS > 4 && n == 4)
            multiply_tile(tile + r * PANEL, part, rows + r, 4, shape);
        else if (n == 3)
            multiply_tile(tile + r * PANEL, part, rows + r, 3, shape);
        else if (n == 2)
            multiply_tile(tile + r * PANEL, part, rows + r, 2, shape);
        else
            multiply_tile(tile + r * PANEL, part, rows + r, 1, shape);
    }
}

#endif
