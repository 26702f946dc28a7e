/* A back end owns memory and runs lists of operations. One thread uses it at a time. */
#ifndef GLOAM_BACKEND_BACKEND_H
#define GLOAM_BACKEND_BACKEND_H

#include "base/error.h"
#include "ops/cost.h"

typedef struct backend backend;

enum { SERVES_DECODE = 1 << PASS_DECODE, SERVES_PREFILL = 1 << PASS_PREFILL, SERVES_BOTH = 3 };

/* A variant is one kernel for one kind of operation. Each back end lists its variants best first,
 * and that table drives dispatch, `gloam check` and `gloam info`. */
typedef struct variant {
    op_kind kind;
    const char *name;
    unsigned serves;
    /* Returns why it cannot run this operation on this machine, or NULL if it can. It follows no
     * pointer in the operation, and in decode it ignores n_rows and max_length. It may be NULL. */
    const char *(*unsupported)(const backend *, const op *);
    /* Returns the scratch memory of `run`, never less as n_rows or max_length grow. May be NULL. */
    size_t (*scratch_bytes)(const backend *, const op *);
    void (*run)(backend *, const op *);
} variant;

typedef struct {
    op *ops;
    size_t n_ops, capacity;
    bool replayed;   /* It will run many times unchanged, so recording it pays. */
    void *recording; /* The back end owns this until backend.forget. */
} program;

/* These are options of operations that only some models use. A back end's kernels are never given
 * one that it does not declare. */
enum {
    FEATURE_CLAMP = 1,   /* Feed-forward networks may set ffn.limit. */
    FEATURE_POOLS = 2,   /* `index` may have a pooled cache. */
    FEATURE_NO_ROPE = 4, /* `attend` may have a rope.n_dims of 0. */
    ALL_FEATURES = 7
};

struct expert_split; /* See split/split.h. */

typedef struct {
    size_t own, host; /* In the back end's memory, and in the host's. */
} split_bytes;

struct backend {
    const char *name; /* "ref", "cpu", "cuda", "metal" */
    char device[128]; /* "NVIDIA H100 80GB HBM3"; "8 threads, AVX2" */
    char driver[128]; /* "CUDA 12.8, compute capability 9.0"; may be empty */
    char card[16];    /* Tells one GPU from another. It is all zeros for the host. */
    int n_devices;    /* How many GPUs of this kind there are to choose from. 0 counts as 1. */
    bool host_memory; /* It uses the host's addresses, and reads weights where they are mapped. */
    int32_t prefill_rows; /* The chunk size that suits it. */
    int32_t decode_rows;  /* The most rows in a decode operation, which is at least 32. */
    /* Its `project` and `experts` give a row the same bits in decode and in prefill, so that a
     * batch's decode rows can share those operations with its prefill rows. */
    bool mixes_passes;
    /* Bit k is set if operations of kind k may round the inputs of quantised matrices to 8 bits.
     * Checks allow the others only the rounding of F16. */
    unsigned int8_ops;
    unsigned features;
    const variant *variants;
    size_t n_variants;
    size_t driver_bytes; /* What the driver takes of the device's memory, besides allocations. */
    struct pager *pager; /* If not NULL, it must be told before mapped weights are read. */

    /* If not 0, the device shares the host's memory, and this is the limit on one allocation. */
    size_t most_allocation_bytes;
    /* Unless it is 0, a buffer may have only this much, and each layer's cache gets its own. */
    size_t max_buffer_bytes;
    char memory_advice[96]; /* How the user can give it more memory. It may be empty. */

    /* If not 0, the kernels must pass a self-test before their first use. The key changes with the
     * kernels, and with the system that compiles them. */
    uint64_t self_test_key;

    void (*close)(backend *); /* It also frees what `upload` and `reserve` hold. */
    size_t (*free_bytes)(backend *);

    /* The memory is aligned to at least 64 bytes, and is not cleared. */
    gloam_status (*allocate)(backend *, void **address, size_t bytes, gloam_error *);
    void (*release)(backend *, void *address);

    /* Puts a host matrix in the back end's memory and layout; `discard` frees it early. The host's
     * bytes must outlive a back end with host_memory. */
    gloam_status (*upload)(backend *, matrix *uploaded, const matrix *host, gloam_error *);
    void (*discard)(backend *, matrix *uploaded);
    size_t (*upload_bytes)(const backend *, const matrix *host); /* What `upload` would take. */

    /* May be NULL. Names a mapped file that outlives it, so that `upload` need not copy from it. */
    void (*share_file)(backend *, const void *bytes, size_t size);

    /* Makes the scratch memory at least this large, so that no run allocates. */
    gloam_status (*reserve)(backend *, size_t scratch_bytes, gloam_error *);

    /* These take effect in order, and may return before they do. `from` can be reused at once. A
     * failure among them is reported by the next `read` or `finish`, both of which wait. */
    void (*write)(backend *, void *address, const void *from, size_t bytes);
    void (*copy)(backend *, void *to, const void *from, size_t bytes);
    /* Runs a program whose operations have their variants, and whose scratch memory is reserved.
     * With `seconds`, [n_ops], it waits and reports each operation's time. */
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

    void (*forget)(backend *, program *); /* Drops the program's recording. */
    gloam_status (*measure_peak)(backend *, peak_rates *, gloam_error *);

    /* These are NULL if the back end cannot share experts with the CPU. `start_split` comes after
     * the uploads, and allocates what `split_cost` says. From then on `experts` follows the split,
     * which must outlive the back end. */
    split_bytes (*split_cost)(const backend *, const struct expert_split *);
    gloam_status (*start_split)(backend *, struct expert_split *, gloam_error *);
};

typedef struct {
    int n_threads;  /* 0 means one for each usable core. */
    int gpu;        /* Which GPU to use. The number wraps around after the last. */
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
