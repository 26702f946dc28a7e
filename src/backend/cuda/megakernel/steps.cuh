/* What the megakernel is told to do. An operation becomes a few steps, and a step is cut into jobs,
 * each for one block. Addresses of activations are those of mailboxes. */
#pragma once

#include "backend/cuda/attention/attend_split.cuh"
#include "backend/cuda/mailbox.cuh"
#include "backend/cuda/products/strip_layout.cuh"

constexpr int MEGA_WARPS = 16, MEGA_THREADS = MEGA_WARPS * 32;
constexpr int MOST_MEGA_ROWS = 4, MOST_MEGA_EXPERTS = 256;
constexpr int MOST_QUEUED_TILES = 4;       /* Each warp has its own queue. */
constexpr int MEGA_STATIC_BYTES = 5 << 10; /* This is shared memory. */
constexpr int SCORE_JOB_EXPERTS = 4;

/* The cards that run the megakernel have no bulk copies. */
DEVICE CopyMode without_bulk() {
    return {false, READ_ONCE};
}

/* Copies between a buffer of the program and a mailbox. A job has MEGA_THREADS values. */
struct CopyStep {
    const float *from;
    float *to;
    int count;
};

/* The mailbox of a row's slot. */
struct PostedSlot {
    float expert, weight;

    DEVICE void post(int its_expert, float its_weight) {
        ::post(&expert, (float)its_expert), ::post(&weight, its_weight);
    }
};

struct RoutesStep {
    routing from;
    PostedSlot *to;
    int count;
};

/* A job multiplies a few strips of one group's plane. A group is a head, or a row's slot. */
struct ProductStep {
    /* A job's plane is its group's number, or it chooses by `keys`, or it reads its slot. */
    enum Plane { OF_GROUP, TO_CHOOSE, CHOSEN };

    Plane plane;
    int n_matrices;             /* It is 2 for gate and up. */
    int job_tiles, plane_tiles; /* These count one matrix. */
    Weights weights[2];
    int depth, slot_bytes;
    int row_bytes, scales_at, sums_at, queues_at; /* The offsets are in shared memory. */
    Divisor n_rows, n_columns, groups_per_input;  /* A group's rows, and a strip's tiles. */
    const float *in, *residual;                   /* The residual may be NULL. */
    float *out;
    int in_stride, in_group_stride, out_stride, out_group_stride;
    rms_norm norm;
    int strips_per_job, most_prefetch_bytes;
    float limit;
    float query_scale; /* Unless it is 0, `out` takes attention's queries, as F16. */

    const PostedSlot *slots;
    const uint32_t *keys; /* [rows, n_experts], by which it chooses */
    int n_experts, down_job_bytes;
    const uint8_t *down; /* Each job prefetches down_job_bytes of this matrix. */
    size_t down_plane_bytes;
};

/* SCORE: a job scores a few experts for one row. CHOOSE: a job posts one row's slots. */
struct RouteStep {
    route_op route; /* Its routes are stored unless they are NULL. */
    float *scores;
    uint32_t *keys; /* The experts are ranked by these. */
    PostedSlot *slots;
};

/* out = x + the slots' weighted outputs + the shared expert's; a job has a stretch of one row. */
struct AddStep {
    const float *x, *routed, *shared;
    const PostedSlot *slots;
    float *out;
    int width, n_slots;
};

struct AttentionStep {
    attend_op what;
    DecodeAttention attention;
    split_attention::KeyStages stages;
    float *means; /* [queries, MOST_RANK] */
};

struct alignas(16) Step {
    enum Kind {
        END,
        IMPORT,
        IMPORT_ROUTES,
        EXPORT,
        PRODUCT,
        SCORE,
        CHOOSE,
        ADD,
        STORE_LATENT,
        ROTATE,
        ATTEND,
        MERGE
    };

    Kind kind;
    Counter after;  /* Its jobs wait for this, besides their mailboxes. */
    uint32_t *ends; /* NULL, or the counter that each of them adds to */
    union {
        CopyStep copy;
        RoutesStep routes;
        ProductStep product;
        RouteStep route;
        AddStep add;
        AttentionStep attend;
    };
};

/* Step 0 is an END. */
struct alignas(4) Job {
    static constexpr int MOST_STEPS = 1 << 12, MOST_GROUPS = 1 << 9, MOST_PARTS = 1 << 11;
    uint32_t step : 12, group : 9, part : 11;
};

/* A block requests a job's step this many jobs ahead, and each list ends with two more ENDs. */
constexpr int STEPS_AHEAD = 5;
