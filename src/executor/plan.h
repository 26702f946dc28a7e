/* An engine's options, and the plan that follows from them. The plan is computed once, before
 * anything is loaded, and never changes afterwards. */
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

/* A worker's place in a pipeline. With n_stages of 0, the worker holds the whole model. */
typedef struct {
    int32_t n_stages;
    layer_range layers;
    int gpu;                                   /* See backend_options. */
    int32_t n_beside_on_host, n_beside_on_gpu; /* Other stages, which get equal shares of memory. */
} stage_options;

/* Zero, or NULL, is the default of every field. Strings are used only during engine_create. */
typedef struct engine_options {
    const char *backend; /* One of BACKEND_NAMES. */
    int n_threads;
    int32_t context; /* Positions in one sequence. The default is the model's, cut to what fits. */
    int32_t n_sequences; /* How many exist at once, or SEQUENCES_AUTO. The default is one. */
    /* By default every sequence has pages for the whole context. Otherwise they share a pool of
     * this many positions, and at least one context. POOL_AUTO takes what the memory can spare. */
    int32_t pool_tokens;
    int32_t n_checkpoints; /* For a model with states. By default they take up to 4 GiB. */
    int32_t chunk_rows;    /* Rows in a prefill pass. The default suits the back end. */
    /* Such as "Q8_0". The default is F16, or F32 on ref. */
    const char *cache_type, *index_cache_type;
    int32_t max_experts;
    float min_expert_weight;
    const char *const *kernels; /* Each is "OP=VARIANT". */
    size_t n_kernels;
    int32_t draft; /* The MTP drafts in each round, or DRAFT_AUTO. The default is none. */
    size_t vram_bytes, ram_bytes; /* Caps on all that the process takes. */
    bool fixed_placement;         /* See expert_split. */
    int32_t n_absent_experts;     /* At least this many stay off the GPU, even if they would fit. */
    region_declarer *regions;     /* Replaces model_regions, in tests of the cache. */
    /* Tests the kernels of a back end that has a self_test_key. If it fails, engine_create does. */
    gloam_status (*self_test)(struct worker *planned, gloam_error *);
    executor_opener *open_executor; /* The default is one worker in this process. */
    void *executor_context;         /* It is for that function, and must outlive the engine. */
    stage_options stage;            /* That function sets it for its worker. */
    /* Called as bytes of weights are uploaded. Returning false cancels the load. */
    bool (*progress)(void *user, size_t done, size_t total);
    void *user;
} engine_options;

typedef struct {
    size_t limit;  /* The free memory, or the cap. */
    size_t margin; /* The part of it that is left to the driver, the program or the system. */
    bool capped;
} memory_budget;

/* Sizes count the back end's own memory, so weights that stay mapped count nothing. */
typedef struct {
    gloam_error passed_over; /* Why "auto" found no GPU. Otherwise it is empty. */
    char memory_advice[96];  /* The back end's advice, or empty if a cap limits the memory. */
    layer_range layers;      /* The layers of the trunk that the worker holds. */
    int32_t n_stages;        /* It is 1 unless the worker is part of a pipeline. */
    int32_t context, n_sequences;
    int32_t decode_rows, chunk_rows; /* The most decode and prefill rows in a batch. */
    bool shares_chunks;              /* A prefill pass may hold segments of several sequences. */
    bool mixes_passes;               /* A batch's decode and prefill rows may share one program. */
    int32_t max_drafts;              /* The most that one sequence has in a round. */
    bool chooses_drafts; /* With DRAFT_AUTO, the drafter picks their number and source. */
    int32_t n_pages, n_checkpoints;
    int32_t n_experts_used;
    tensor_type cache_type, index_cache_type;
    bool mtp;                  /* The MTP block is loaded. */
    int32_t vision_chunk_rows; /* The vision encoder's chunk, or 0 if the worker has none. */
    memory_budget memory;
    size_t weight_bytes, cache_bytes, activation_bytes, scratch_bytes;
    size_t cache_bytes_per_token;
    int32_t n_routed_experts, n_resident_experts; /* In all layers. The CPU computes the rest. */
    size_t split_bytes; /* Buffers for moving experts and their results. */

    /* The fields below describe the host's memory, which may also be the back end's. */
    memory_budget host;
    size_t host_bytes;               /* What is allocated there. */
    size_t mapped_bytes, held_bytes; /* The size of the files, and how much stays in memory. */
    bool locks_weights;              /* They are locked in memory, if the driver agrees. */
} engine_plan;

/* Describes a worker to the user and to other stages. It has no pointers, so it can be sent. */
typedef struct {
    engine_plan plan;
    cache_sizes cache_sizes;
    char backend[16], device[128];
    bool host_memory;
    /* A pipeline adds these. */
    int32_t rank;
    char host[64];
    digest copy;        /* Identifies this rank's copy of the model's file. */
    double bytes_per_s; /* Its measured bandwidth, or 0 if --layers made that needless. */
} stage_summary;

/* Checks the options, and fills in what does not depend on memory. placement.h does the rest. */
gloam_status plan_begin(engine_plan *, const model_config *, backend *, const engine_options *,
                        gloam_error *);

cache_shape plan_cache_shape(const engine_plan *);
int32_t plan_most_patches(const engine_plan *, const model_config *); /* For one image. */
size_t plan_own_bytes(const engine_plan *); /* All that the back end allocates. */

#endif
