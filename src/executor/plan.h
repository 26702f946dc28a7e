/* What is asked of an engine, and the plan that answers it. A plan is computed once, before
 * anything is loaded, and is constant from then on. */
#ifndef GLOAM_EXECUTOR_PLAN_H
#define GLOAM_EXECUTOR_PLAN_H

#include "backend/backend.h"
#include "base/digest.h"
#include "cache/storage.h"
#include "model/regions.h"

enum { DRAFT_AUTO = -1, POOL_AUTO = -1, SEQUENCES_AUTO = -1, MAX_DRAFTS = 15 };

struct engine_options;
struct executor;
struct worker;

typedef gloam_status executor_opener(struct executor **, const gloam_model *,
                                     const struct engine_options *, gloam_error *);

/* A worker's place in a pipeline. With no stages, it holds the whole model. */
typedef struct {
    int32_t n_stages;
    layer_range layers;
    int gpu;                                   /* as in backend_options */
    int32_t n_beside_on_host, n_beside_on_gpu; /* other stages, which take equal shares of memory */
} stage_options;

/* Zero, or NULL, is the default of every field. Strings are used only during engine_create. */
typedef struct engine_options {
    const char *backend; /* "auto", "ref", "cpu", "cuda" or "metal" */
    int n_threads;
    int32_t context;     /* positions of one sequence; 0: the model's, cut to what fits */
    int32_t n_sequences; /* that exist at once; 0: one; or SEQUENCES_AUTO */
    /* 0: every sequence can fill the context. Else they share a pool (cache/cache.h) of this many
     * positions, a context at least; POOL_AUTO is what the memory can spare. */
    int32_t pool_tokens;
    int32_t n_checkpoints;                     /* of a model with states; 0: a few a sequence */
    int32_t chunk_rows;                        /* of a prefill pass; 0: what suits the back end */
    const char *cache_type, *index_cache_type; /* "Q8_0"; F32 on ref, else F16 */
    int32_t max_experts;
    float min_expert_weight;
    const char *const *kernels; /* "OP=VARIANT" */
    size_t n_kernels;
    int32_t draft;                /* 0: off; N MTP drafts a round; or DRAFT_AUTO */
    size_t vram_bytes, ram_bytes; /* caps on all that the process takes; 0: what is free */
    bool fixed_placement;         /* as in expert_split */
    int32_t n_absent_experts;     /* at least this many are kept off a GPU, though they would fit */
    region_declarer *regions;     /* in place of model_regions, for tests of the cache */
    /* Tries the kernels of a back end that has a self_test_key. Its failure is the engine's. */
    gloam_status (*self_test)(struct worker *planned, gloam_error *);
    executor_opener *open_executor; /* NULL: one worker, in this process */
    void *executor_context;         /* for that function; it must outlive the engine */
    stage_options stage;            /* that function sets it for its worker */
    /* Called as bytes of weights are uploaded. Returning false cancels the load. */
    bool (*progress)(void *user, size_t done, size_t total);
    void *user;
} engine_options;

typedef struct {
    size_t limit;  /* what is free, or the cap */
    size_t margin; /* of that, left to the driver, the program itself or the system */
    bool capped;
} memory_budget;

/* Bytes are the back end's memory, so mapped weights count nothing. */
typedef struct {
    gloam_error passed_over; /* why "auto" found no GPU; empty if it did, or was not asked */
    char memory_advice[96];  /* the back end's; empty if a cap is what limits the memory */
    layer_range layers;      /* of the trunk, that the worker holds */
    int32_t n_stages;        /* 1 unless it is one of a pipeline */
    int32_t context, n_sequences;
    int32_t decode_rows, chunk_rows; /* the most that a batch has, in decode and in prefill */
    bool shares_chunks;              /* a prefill pass may hold segments of several sequences */
    bool mixes_passes;               /* a batch's decode and prefill rows may share one program */
    int32_t max_drafts;              /* of a sequence in a round */
    bool chooses_drafts;             /* their number and source follow what pays: DRAFT_AUTO */
    int32_t n_pages, n_checkpoints;  /* of the cache */
    int32_t n_experts_used;
    tensor_type cache_type, index_cache_type;
    bool mtp;                  /* an MTP block is loaded, and drafts */
    int32_t vision_chunk_rows; /* of the vision encoder; 0 if the worker has none */
    memory_budget memory;
    size_t weight_bytes, cache_bytes, activation_bytes, scratch_bytes;
    size_t cache_bytes_per_token;
    int32_t n_routed_experts, n_resident_experts; /* of all layers; the CPU has the others */
    size_t split_bytes;                           /* for their way to the back end and back */

    /* The host's memory, which may be the back end's too. */
    memory_budget host;
    size_t host_bytes;               /* allocated there */
    size_t mapped_bytes, held_bytes; /* the weights' files, and how much of them at a time */
    bool locks_weights;              /* if the driver agrees */
} engine_plan;

/* What the other stages of a pipeline, and the user, are told about a worker. It has no pointers.
 */
typedef struct {
    engine_plan plan;
    cache_sizes cache_sizes;
    char backend[16], device[128];
    bool host_memory;
    /* A pipeline adds these. */
    int32_t rank;
    char host[64];
    digest copy;        /* identifies its copy of the model's file */
    double bytes_per_s; /* as measured; 0 if the layers were divided without that */
} stage_summary;

/* Checks the options, and settles what does not depend on memory. placement.h does the rest. */
gloam_status plan_begin(engine_plan *, const model_config *, backend *, const engine_options *,
                        gloam_error *);

cache_shape plan_cache_shape(const engine_plan *);
int32_t plan_most_patches(const engine_plan *, const model_config *); /* of an image */
size_t plan_own_bytes(const engine_plan *); /* all that is allocated on the back end */

#endif
