/* Weights that have been unpacked for many inputs, as tiles.h and avx2_tiles.h take them. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_STRETCH_H
#define GLOAM_BACKEND_CPU_KERNELS_STRETCH_H

#include "backend/cpu/kernels/runs.h"

enum { TILE_WIDTH = TILE_VECTORS * LANES, PANEL_STREAMS = 4 };

/* On Zen 3, a longer stretch of a whole panel is 3 % slower. */
enum { MAX_STRETCH_RUNS = TILE_VECTORS > 2 ? BLOCK_RUNS : 2 * BLOCK_RUNS };

/* Some consecutive runs of TILE_WIDTH rows. */
typedef struct {
    weight_run runs[MAX_STRETCH_RUNS][TILE_VECTORS];
    int32_t first_run, n_runs;
    run_order order;
    /* The next panel is prefetched in several streams. The first has come to `ahead`, and is `due`
     * to move by `ahead_bytes` with each run of each tile. */
    uintptr_t ahead, due, ahead_end;
    size_t ahead_bytes;
    size_t stream_bytes;
    uintptr_t results; /* as in panel; 0 once they have been prefetched */
    size_t result_stride_bytes;
} stretch;

/* Prefetches the next `n_bytes` of each of the next panel's streams. */
INLINE void prefetch_panel(stretch *part, size_t n_bytes) {
    part->due = MIN(part->due + n_bytes, part->ahead_end);
    for (; part->ahead < part->due; part->ahead += CACHE_LINE)
        FOR_UNROLLED (int stream = 0; stream < PANEL_STREAMS; stream++)
            prefetch(part->ahead + stream * part->stream_bytes);
}

/* Prefetches the places of `n` inputs' results, from input `first` on. */
INLINE void prefetch_results(const stretch *part, ptrdiff_t first, ptrdiff_t n) {
    for (ptrdiff_t i = first; part->results && i < first + n; i++) {
        prefetch_to_write(part->results + i * part->result_stride_bytes);
        prefetch_to_write(part->results + i * part->result_stride_bytes + CACHE_LINE);
    }
}

#endif
