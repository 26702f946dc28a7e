/* Routed experts that a GPU holds only some of: the host's side, and the CPU's part of the work.
 *
 * In an `experts` operation of a split layer, `routed` says how many experts there are, but has
 * planes only for the resident ones, as the layer's residency lists them. They keep their GGUF
 * rows. */
#ifndef GLOAM_BACKEND_SPLIT_SPLIT_H
#define GLOAM_BACKEND_SPLIT_SPLIT_H

#include "backend/backend.h"
#include "backend/split/division.h"
#include "backend/split/residency.h"
#include "base/pager.h"

/* In prefill, the CPU works on at most this many rows at a time. */
enum { MOST_CPU_ROWS = 2048 };

typedef struct {
    ffn host;        /* All of the experts, where they are mapped. */
    const ffn *held; /* The GPU's planes, or NULL unless the layer is split. */
    residency residents;
    op on_cpu[2]; /* The CPU's operation for each pass, without rows and routes. */
} split_layer;

/* Counts since the load. A use is a pair of a row and one of its experts, in a split layer. */
typedef struct {
    uint64_t n_uses, n_absent_uses;
    uint64_t n_computed_uses; /* The CPU computed these. The other absent experts were sent. */
    uint64_t n_swaps;
} split_counts;

typedef struct expert_split {
    split_layer *layers; /* Indexed by an operation's `layer`. */
    int32_t n_layers;
    int32_t width, n_slots, chunk_rows, decode_rows;
    bool fixed;         /* If set, nothing depends on earlier passes or on a clock. */
    size_t spare_bytes; /* How much of the back end's scratch memory is free for this. */

    /* Whether a GPU can give the CPU's very bits, and the lanes in which the CPU adds up floats. */
    bool sides_agree;
    int32_t float_lanes;

    const mapped_file *files; /* The back end may lock these in memory, to send from them. */
    size_t n_files;
    pager *pager; /* May be NULL. */

    backend *cpu;
    size_t cpu_scratch_bytes;
    float *ones; /* [split_cpu_rows] */
    split_pace pace;
    split_counts counts;
} expert_split;

/* Completes one whose sizes and `fixed` are set. Close it after a failure too. */
gloam_status split_open(expert_split *, int n_threads, gloam_error *);
void split_close(expert_split *); /* Accepts {0}. */

/* Gives a layer its experts, and the host's form of the norm before them. */
gloam_status split_add_layer(expert_split *, int32_t index, const ffn *host, rms_norm,
                             gloam_error *);

/* The operation's layer if it is a split `experts`, else NULL. Both arguments may be NULL. */
split_layer *split_layer_of(const expert_split *, const op *);

/* The most rows that split_compute is given. */
int32_t split_cpu_rows(const expert_split *);

/* The size of one expert in the host's memory. */
size_t split_expert_bytes(const split_layer *);

/* Takes note of a pass's routes, which are in the host's memory, and starts to fetch the absent
 * experts among them from the disk. Returns whether there are any. */
bool split_note(expert_split *, split_layer *, const routing *, int32_t n_rows);

/* x += the weighted outputs of the routes' experts, on the CPU. */
void split_compute(expert_split *, const split_layer *, pass_kind, float *x, routing,
                   int32_t n_rows);

/* Row i of x += expert i of that row, with no norm and no weight, on the CPU. */
void split_compute_pairs(expert_split *, const split_layer *, pass_kind, float *x, int32_t *experts,
                         int32_t n_rows);

/* Fetches the absent ones among the experts that a layer will probably choose into the CPU's
 * caches, until `stop` is not 0. */
void split_prefetch(expert_split *, const split_layer *, const int32_t *likely,
                    const uint32_t *stop);

#endif
