/* A back end owns memory and runs lists of operations. One thread uses it at a time. */
#ifndef GLOAM_BACKEND_BACKEND_H
#define GLOAM_BACKEND_BACKEND_H

#include "base/error.h"
#include "ops/cost.h"

typedef struct backend backend;

enum { SERVES_DECODE = 1 << PASS_DECODE, SERVES_PREFILL = 1 << PASS_PREFILL, SERVES_BOTH = 3 };

/* One way to run one kind of operation. A back end's table of these, best first, drives dispatch,
 * `gloam check` and `gloam info` alike. */
typedef struct variant {
    op_kind kind;
    const char *name;
    unsigned serves;
    /* Why it cannot run this operation on this machine, or NULL. It follows no pointer in the
     * operation, and in decode it looks at neither n_rows nor max_length. NULL: runs everything. */
    const char *(*unsupported)(const backend *, const op *);
    /* Scratch memory that `run` needs; it never shrinks as n_rows or max_length grow. NULL: 0. */
    size_t (*scratch_bytes)(const backend *, const op *);
    void (*run)(backend *, const op *);
} variant;

typedef struct {
    op *ops;
    size_t n_ops, capacity;
    bool replayed;   /* it will run many times unchanged, so recording it pays */
    void *recording; /* the back end's, until backend.forget */
} program;

/* Options of operations that only some models use. No variant of a back end is given one that the
 * back end does not declare. */
enum {
    FEATURE_CLAMP = 1,   /* ffn.limit */
    FEATURE_POOLS = 2,   /* cache.pooled, in `index` */
    FEATURE_NO_ROPE = 4, /* rope.n_dims of 0, in `attend` */
    ALL_FEATURES = 7
};

struct expert_split; /* split/split.h */

typedef struct {
    size_t own, host; /* in the back end's memory, and in the host's */
} split_bytes;

struct backend {
    const char *name; /* "ref", "cpu", "cuda", "metal" */
    char device[128]; /* "NVIDIA H100 80GB HBM3"; "8 threads, AVX2" */
    char driver[128]; /* "CUDA 12.8, compute capability 9.0"; may be empty */
    char card[16];    /* tells one GPU from another; zeros on the host */
    int n_devices;    /* How many GPUs of this kind there are to choose from. 0 counts as 1. */
    bool host_memory; /* its addresses are the host's, and it reads weights where they are mapped */
    int32_t prefill_rows; /* the chunk size that suits it */
    int32_t decode_rows;  /* the most rows that an operation may have in decode; 32 or more */
    /* Its `project` and `experts` give a row the same bits in decode and in prefill, so that a
     * batch's decode rows can share those operations with its prefill rows. */
    bool mixes_passes;
    /* Bit k is set if operations of kind k may round the inputs of quantised matrices to 8 bits.
     * Checks allow the others only the rounding of F16. */
    unsigned int8_ops;
    unsigned features;
    const variant *variants;
    size_t n_variants;
    size_t driver_bytes; /* of its own memory, what a program takes besides its allocations */
    struct pager *pager; /* or NULL; the engine's, to be told before mapped weights are read */

    /* Not 0 if its memory is taken from the host's, and one allocation may have only this much. */
    size_t most_allocation_bytes;
    /* Unless it is 0, a buffer may have only this much, and each layer's cache gets its own. */
    size_t max_buffer_bytes;
    char memory_advice[96]; /* How the user can give it more memory. It may be empty. */

    /* Not 0 if its kernels must pass a check before they are trusted. It changes with them, and
     * with the system that compiles them. */
    uint64_t self_test_key;

    void (*close)(backend *); /* also frees what `upload` and `reserve` hold */
    size_t (*free_bytes)(backend *);

    /* Aligned to 64 bytes or more, and not cleared. */
    gloam_status (*allocate)(backend *, void **address, size_t bytes, gloam_error *);
    void (*release)(backend *, void *address);

    /* Puts a host matrix in the back end's memory and layout; `discard` frees it early. The host's
     * bytes must outlive a back end with host_memory. */
    gloam_status (*upload)(backend *, matrix *uploaded, const matrix *host, gloam_error *);
    void (*discard)(backend *, matrix *uploaded);
    size_t (*upload_bytes)(const backend *, const matrix *host); /* what `upload` would take */

    /* May be NULL. Names a mapped file that outlives it, so that `upload` need not copy from it. */
    void (*share_file)(backend *, const void *bytes, size_t size);

    /* Makes the scratch memory at least this large, so that no run allocates. */
    gloam_status (*reserve)(backend *, size_t scratch_bytes, gloam_error *);

    /* These take effect in order, and may return before they have; `from` is free on return. A
     * failure among them is reported by the next `read` or `finish`, both of which wait. */
    void (*write)(backend *, void *address, const void *from, size_t bytes);
    void (*copy)(backend *, void *to, const void *from, size_t bytes);
    /* Every operation has its variant, and scratch is reserved. With `seconds`, [n_ops], it waits
     * and reports each operation's time. */
    void (*run)(backend *, program *, double *seconds);
    /* May be NULL. It sees a whole program before that runs, and may record it, fuse its operations
     * or compile their kernels. Calling it is optional: it lets that work overlap earlier programs,
     * and `run` does whatever has not been done. */
    void (*prepare)(backend *, program *);
    gloam_status (*read)(backend *, void *to, const void *address, size_t bytes, gloam_error *);
    gloam_status (*finish)(backend *, gloam_error *);
    /* May be NULL. Reads while earlier calls are still at work, so none of them may write there. */
    gloam_status (*read_concurrently)(backend *, void *to, const void *address, size_t bytes,
                                      gloam_error *);

    void (*forget)(backend *, program *); /* drops its recording */
    gloam_status (*measure_peak)(backend *, peak_rates *, gloam_error *);

    /* NULL if it cannot share experts with the CPU. After `start_split`, which takes `split_cost`
     * and comes after the uploads, `experts` runs as the split says. That must outlive the back
     * end. */
    split_bytes (*split_cost)(const backend *, const struct expert_split *);
    gloam_status (*start_split)(backend *, struct expert_split *, gloam_error *);
};

typedef struct {
    int n_threads;  /* 0: one per usable core */
    int gpu;        /* which one; past the last, the count starts again */
    bool needs_gpu; /* A device that software imitates will not do. */
} backend_options;

gloam_status ref_open(backend **, const backend_options *, gloam_error *);
gloam_status cpu_open(backend **, const backend_options *, gloam_error *);
/* Exists only when GLOAM_CUDA is defined. Fails, with the reason, without a driver or a card. */
gloam_status cuda_open(backend **, const backend_options *, gloam_error *);
/* Exists only when GLOAM_METAL is defined. Fails, with the reason, without Apple's own GPU.
 * Kernels that do not compile are reported by every `finish`. */
gloam_status metal_open(backend **, const backend_options *, gloam_error *);
/* Exists only in a build with Vulkan. Fails, with the reason, without a loader or a device. */
gloam_status vulkan_open(backend **, const backend_options *, gloam_error *);

#endif
