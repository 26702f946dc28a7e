/* Where a worker's activations, inputs and cache lie in the back end's memory. */
#ifndef GLOAM_EXECUTOR_BUFFERS_H
#define GLOAM_EXECUTOR_BUFFERS_H

#include "cache/memory.h"
#include "executor/plan.h"
#include "model/vision_forward.h"

typedef struct {
    int32_t *positions, *tables;
    int32_t *predicted; /* where the row's chosen token will stand */
    int32_t *token_sources, *stream_sources;
    sampling *how;
} row_inputs;

/* All that changes between two runs of a program, as arrays with an entry for each row. They lie in
 * this order, so that one write and one read serve any pass. In a round, `confidences`, `tokens`
 * and `drafts` go step by step, with a row for each sequence. */
typedef struct {
    float *confidences;
    int32_t *chosen, *tokens;
    row_inputs trunk;
    row_inputs drafts, checked; /* the MTP block's rows, before the check and after it */
    int32_t *ignored;           /* drafts in whose place others were given */
    char *end;
} pass_io;

/* The arrays for n_rows rows in a block, of the host or of the back end. */
pass_io pass_io_at(void *block, int32_t n_rows);
size_t pass_io_bytes(int32_t n_rows);

typedef struct {
    network network;
    region_declarer *declare_regions;
    cache_memory cache;
    activations activations;
    vision_activations
        vision; /* They overlap attention's, so only an image's programs keep them. */
    /* A batch's passes share the other activations. These are read after both have run. The two
     * streams are adjacent, and a mixed pass has its decode rows at the end of the first. */
    float *streams[2]; /* [rows, width], by pass */
    void *io[2];       /* a block of pass_io, by pass */
    float *head_rows;  /* [decode_rows, width]: the prefill rows whose outputs are wanted */
} worker_buffers;

/* Gives everything its address in two allocations, and tells the plan their sizes. Any address will
 * do until the load, since choosing a kernel follows no pointer. */
void buffers_lay_out(worker_buffers *, engine_plan *, backend *, void *activation_block,
                     void *cache_block);

#endif
