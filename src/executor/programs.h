/* The programs that a worker runs: building them, keeping those that repeat, and running them. */
#ifndef GLOAM_EXECUTOR_PROGRAMS_H
#define GLOAM_EXECUTOR_PROGRAMS_H

#include "executor/buffers.h"
#include "executor/observer.h"

typedef enum {
    PROGRAM_DECODE,  /* the trunk, and perhaps the head; with drafts, a whole round */
    PROGRAM_DRAFTS,  /* in a pipeline, a round's drafts, which PROGRAM_DECODE then leaves out */
    PROGRAM_PREFILL, /* the trunk */
    PROGRAM_HEAD,    /* the head over head_rows, with the inputs of decode */
    PROGRAM_VISION,  /* a step of the vision encoder */
    PROGRAM_MTP_ROWS /* the MTP block's cache rows for `stream`, with the inputs of prefill */
} program_kind;

/* Everything that a program depends on. */
typedef struct program_shape {
    program_kind kind;
    int32_t n_rows;
    int32_t length; /* the last position + 1 */
    int32_t n_drafts;
    bool with_head, short_head, drafts_given;
    const float *stream;
    const prefill_segment *segments;
    int32_t n_segments;
    int32_t n_unread_rows; /* See forward_pass. */
    const int32_t *tokens; /* The host's copy, if a prefill's images are already in its stream. */
    vision_step vision;
    const struct program_shape *prefill; /* that goes through the trunk with these decode rows */
    double mean_length;                  /* that decode rows see; only for their cost */
} program_shape;

enum { MAX_KEPT_PROGRAMS = 96 };

/* Starts as its first four fields and zeros. */
typedef struct {
    backend *backend;
    selector selector;
    const engine_plan *plan;
    const worker_buffers *buffers;
    observer observer;
    struct kept_program {
        program_shape shape;
        program program;
        uint64_t last_use, n_uses;
    } kept[MAX_KEPT_PROGRAMS];
    uint64_t n_uses;
    uint64_t n_prepared; /* counts the builds and recordings of kept programs */
    program transient;
    size_t reserved_bytes;
} program_store;

/* Starts a program whose inputs have been written. */
gloam_status programs_run(program_store *, program_shape, gloam_error *);

/* Gets ready for one sequence to decode at that length. Recording a step takes as long as running
 * several, and this lets it overlap the end of a prompt. */
gloam_status programs_expect_decode(program_store *, int32_t length, gloam_error *);

/* The operations of a pass with its head, as they would run. They last until the next call. */
gloam_status programs_describe(const op **ops, size_t *n_ops, program_store *, pass_kind,
                               int32_t n_rows, int32_t length, gloam_error *);

/* The scratch memory that the plan's largest passes need. Fails if an operation has no kernel. */
gloam_status programs_scratch_bytes(size_t *bytes, program_store *, gloam_error *);

/* Makes sure of that much scratch memory. */
gloam_status programs_reserve(program_store *, size_t bytes, gloam_error *);

void programs_free(program_store *);

#endif
