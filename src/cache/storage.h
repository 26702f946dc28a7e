/* The seam between the cache's bookkeeping and its memory. The bookkeeping issues commands, and the
 * memory may be that of one back end (memory.h) or be spread over the stages of a pipeline. */
#ifndef GLOAM_CACHE_STORAGE_H
#define GLOAM_CACHE_STORAGE_H

#include "base/error.h"
#include "base/sizes.h"
#include "ops/ops.h"

/* Rows of the trunk's stream that a sequence holds while their MTP rows wait to be computed. */
enum { STREAM_ROWS = 32 };

/* How much a cache holds. Each sequence has a slot, which numbers its page table, its states and
 * its stream. */
typedef struct {
    int32_t context; /* The most positions of one sequence. */
    int32_t n_sequences, n_pages, n_checkpoints;
    int32_t undo_rows; /* How many rows a state can go back; see model/regions.h. */
    bool has_stream;   /* Set for an MTP block, whose rows lag behind the trunk's. */
    /* One more slot and page, of no sequence. They take the rows of a cancelled segment that the
     * executor has still to run. */
    bool has_null_slot;
} cache_shape;

static inline int32_t cache_n_slots(const cache_shape *shape) {
    return shape->n_sequences + shape->has_null_slot;
}

/* Entries of one slot's page table. */
static inline int32_t cache_table_length(const cache_shape *shape) {
    return CEIL_DIV(shape->context, PAGE_ROWS);
}

/* What is copied or stored as a whole. Each region belongs to one kind of unit. */
typedef enum {
    UNIT_PAGE,  /* PAGE_ROWS positions of every paged region. */
    UNIT_STATE, /* One row of every state region. The slots' units precede the checkpoints'. */
    UNIT_STREAM /* A slot's STREAM_ROWS rows. */
} cache_unit;

/* Bytes of stored units. Regions follow each other in the order of the layers, so the bytes of a
 * pipeline's stages can be joined, and do not depend on where the layers were divided. */
typedef struct {
    size_t page[PAGE_ROWS + 1]; /* Indexed by the page's number of positions. */
    size_t state;
} cache_sizes;

typedef enum {
    /* Copies `count` entries from `from` into the page tables, starting at entry `index`. */
    CACHE_SET_TABLE,
    CACHE_COPY, /* Copies the unit `source` to the unit `index`. */
    /* Writes the unit `index` from `from`. Of a page, only the first `count` positions. */
    CACHE_WRITE,
    CACHE_READ, /* Reads the unit `index` into `to`, in the same way. */
    /* For benchmarks: random rows in the `count` pages listed in `from`, and zeros in the states of
     * the slot `index`. */
    CACHE_FILL
} cache_action;

/* Options of CACHE_READ. */
enum {
    /* An MTP block's last row tells which token follows the page. This replaces it, which can
     * change later drafts, but never the text. Of states that have seen `count` positions, it also
     * zeroes what other tokens have left in them. */
    READ_HIDING_NEXT_TOKEN = 1,
    /* Does not wait for the batch that is running, so all earlier writes to the page must have
     * ended. It needs backend.read_concurrently. */
    READ_CONCURRENTLY = 2
};

typedef struct {
    cache_action action;
    cache_unit unit;
    int32_t index, source, count;
    uint32_t seed;
    unsigned read_options;
    const void *from;
    void *to;
} cache_command;

/* The size of the command's `from` or `to`. */
static inline size_t cache_command_bytes(const cache_command *command, const cache_sizes *sizes) {
    if (command->action == CACHE_WRITE || command->action == CACHE_READ)
        return command->unit == UNIT_PAGE ? sizes->page[command->count] : sizes->state;
    return command->count * sizeof(int32_t);
}

typedef struct cache_storage {
    cache_sizes sizes;
    /* Commands take effect in order. Only CACHE_READ and CACHE_FILL wait, or can fail. */
    gloam_status (*apply)(struct cache_storage *, cache_command, gloam_error *);
} cache_storage;

#endif
