/* Where a worker's activations, inputs and cache lie in the back end's memory. */
#ifndef GLOAM_EXECUTOR_BUFFERS_H
#define GLOAM_EXECUTOR_BUFFERS_H

#include "cache/memory.h"
#include "executor/plan.h"
#include "model/vision_forward.h"

typedef struct {
    int32_t *positions, *tables;
    int32_t *predicted; /* The position that the row's chosen token will have. */
    int32_t *token_sources, *stream_sources;
    sampling *how;
} row_inputs;

/* Holds everything that changes between two runs of a program, as arrays with an entry for each
 * row. They lie in this order so that one write and one read serve any pass. In a round,
 * `confidences`, `tokens` and `drafts` have one row for each sequence, one draft step after
 * another. */
typedef struct {
    float *confidences;
    int32_t *chosen, *tokens;
    row_inputs trunk;
    row_inputs drafts, checked; /* The MTP block's rows, while drafting and after the check. */
    int32_t *ignored;           /* Takes the block's drafts when forced_drafts replace them. */
    char *end;
} pass_io;

/* Lays out the arrays for n_rows rows in a block of the host's or the back end's memory. */
pass_io pass_io_at(void *block, int32_t n_rows);
size_t pass_io_bytes(int32_t n_rows);

enum { MAX_CACHE_BLOCKS = MAX_LAYERS + 2 };

typedef struct {
    network network;
    region_declarer *declare_regions;
    cache_memory cache;
    activations activations;
    /* These overlap attention's, so only an image's programs keep them. */
    vision_activations vision;
    /* A batch's two passes share the activations above, but each has its own of the next two, since
     * they are read after both have run. The streams are adjacent, so a mixed pass can put its
     * decode rows at the end of the first. */
    float *streams[2]; /* [rows, width], indexed by pass_kind. */
    void *io[2];       /* Blocks of pass_io, indexed by pass_kind. */
    float *head_rows;  /* [decode_rows, width]: the prefill rows whose outputs are wanted */
    /* The cache is one allocation, or one for its tables and then one for each layer. */
    size_t cache_block_bytes[MAX_CACHE_BLOCKS];
    int32_t n_cache_blocks;
} worker_buffers;

/* Gives everything its address in the allocations, and tells the plan their sizes. Until the load,
 * `cache_blocks` is NULL and any address will do, since choosing a kernel follows no pointer. */
void buffers_lay_out(worker_buffers *, engine_plan *, backend *, void *activation_block,
                     void *const *cache_blocks);

#endif
