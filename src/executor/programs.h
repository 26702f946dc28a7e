/* Builds a worker's programs, caches those that repeat, and runs them. */
#ifndef GLOAM_EXECUTOR_PROGRAMS_H
#define GLOAM_EXECUTOR_PROGRAMS_H

#include "executor/buffers.h"
#include "executor/observer.h"

typedef enum {
    PROGRAM_DECODE,  /* The trunk and perhaps the head. With drafts, it is a whole round. */
    PROGRAM_DRAFTS,  /* A round's drafts alone, which a pipeline runs before PROGRAM_DECODE. */
    PROGRAM_PREFILL, /* The trunk. */
    PROGRAM_HEAD,    /* The head, over head_rows. It uses the decode pass's inputs. */
    PROGRAM_VISION,  /* One step of the vision encoder. */
    PROGRAM_MTP_ROWS /* The MTP block's cache rows. It uses the prefill's inputs. */
} program_kind;

/* Everything that a program depends on. */
typedef struct program_shape {
    program_kind kind;
    int32_t n_rows;
    int32_t length; /* The last position plus one. */
    int32_t n_drafts;
    bool with_head, short_head, drafts_given;
    const float *stream; /* If it is NULL, the MTP block's rows are made from the slots' streams. */
    const prefill_segment *segments;
    int32_t n_segments;
    int32_t n_unread_rows; /* See forward_pass. */
    const int32_t *tokens; /* The host's copy, if a prefill's images are already in its stream. */
    vision_step vision;
    const struct program_shape *prefill; /* A prefill that shares the trunk with these rows. */
    double mean_length; /* The mean length of the decode rows, used only for costs. */
} program_shape;

enum { MAX_KEPT_PROGRAMS = 96 };

/* Set its first four fields, and zero the rest. */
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
    uint64_t n_prepared; /* Counts how often a cached program was built or recorded. */
    program transient;
    size_t reserved_bytes;
} program_store;

/* Starts a program whose inputs have been written. */
gloam_status programs_run(program_store *, program_shape, gloam_error *);

/* Gets ready for one sequence to decode at that length. Recording a step takes as long as running
 * several, and this lets it overlap the end of a prompt. */
gloam_status programs_expect_decode(program_store *, int32_t length, gloam_error *);

/* Lists the operations of a pass with its head. The list is valid until the next call. */
gloam_status programs_describe(const op **ops, size_t *n_ops, program_store *, pass_kind,
                               int32_t n_rows, int32_t length, gloam_error *);

/* Gives the scratch memory that the plan's largest passes need. Fails if an operation has no
 * kernel. */
gloam_status programs_scratch_bytes(size_t *bytes, program_store *, gloam_error *);

/* Grows the back end's scratch memory to at least that size. */
gloam_status programs_reserve(program_store *, size_t bytes, gloam_error *);

void programs_free(program_store *);

#endif
