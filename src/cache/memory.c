#include "cache/memory.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

enum { ARENA_ALIGNMENT = 256 };

void *arena_take(arena *memory, size_t bytes) {
    void *address = memory->base + memory->used;
    memory->used += ROUND_UP(bytes, ARENA_ALIGNMENT);
    return address;
}

/* ---- The layout ---- */

static size_t unit_bytes(const region *part) {
    return part->n_unit_rows * part->rows.row_bytes;
}

static char *unit_address(const region *part, int32_t index) {
    return (char *)part->rows.data + index * unit_bytes(part);
}

/* Of a page, only the rows that its first n_positions complete are stored. */
static size_t stored_bytes(const region *part, int32_t n_positions) {
    if (part->unit != UNIT_PAGE)
        return unit_bytes(part);
    return n_positions * part->n_unit_rows / PAGE_ROWS * part->rows.row_bytes;
}

static const region *add_region(cache_memory *self, arena *memory, region added, int32_t n_units) {
    added.rows.row_bytes = quant_row_bytes(added.rows.type, added.rows.width);
    added.rows.data = arena_take(memory, n_units * unit_bytes(&added));
    self->regions[self->n_regions] = added;
    return &self->regions[self->n_regions++];
}

static size_t n_table_entries(const cache_shape *shape) {
    return (size_t)cache_n_slots(shape) * cache_table_length(shape);
}

void cache_memory_begin(cache_memory *self, arena *memory, backend *device, cache_shape shape,
                        int32_t width) {
    self->backend = device;
    self->shape = shape;
    self->sizes = (cache_sizes){0};
    self->n_regions = 0;
    self->page_tables = arena_take(memory, n_table_entries(&shape) * sizeof(int32_t));
    const region stream = {
        {.type = TYPE_F32, .width = width}, UNIT_STREAM, .n_unit_rows = STREAM_ROWS};
    if (shape.has_stream)
        self->stream = add_region(self, memory, stream, cache_n_slots(&shape))->rows.data;
}

cache_rows cache_memory_add(cache_memory *self, arena *memory, region_shape declared, bool is_mtp) {
    const cache_shape *shape = &self->shape;
    cache_rows rows = {.type = declared.type, .width = declared.width, .rotated = declared.rotated};
    if (declared.width == 0)
        return (cache_rows){0};
    if (declared.kind == REGION_STATE) {
        rows.width += shape->undo_rows * declared.undo_width;
        const region *state =
            add_region(self, memory, (region){rows, UNIT_STATE, 1, is_mtp, declared},
                       cache_n_slots(shape) + shape->n_checkpoints);
        self->sizes.state += unit_bytes(state);
        return state->rows;
    }
    rows.pooled = declared.kind == REGION_GROUPS && declared.group_size == POOL_SIZE;
    const int32_t group_size = declared.kind == REGION_GROUPS ? declared.group_size : 1;
    assert(PAGE_ROWS % group_size == 0);
    const region *paged = add_region(
        self, memory, (region){rows, UNIT_PAGE, PAGE_ROWS / group_size, is_mtp, declared},
        shape->n_pages + shape->has_null_slot);
    for (int32_t n = 1; n <= PAGE_ROWS; n++)
        self->sizes.page[n] += stored_bytes(paged, n);
    return paged->rows;
}

gloam_status cache_memory_clear(const cache_memory *self, gloam_error *error) {
    const cache_shape *shape = &self->shape;
    const size_t n_entries = n_table_entries(shape);
    int32_t *entries = calloc(n_entries, sizeof *entries);
    if (!entries)
        return FAIL_MEMORY(error);
    for (size_t i = (size_t)shape->n_sequences * cache_table_length(shape); i < n_entries; i++)
        entries[i] = shape->n_pages; /* This is the null slot's page. */
    self->backend->write(self->backend, self->page_tables, entries, n_entries * sizeof *entries);
    free(entries);
    return GLOAM_OK;
}

/* ---- Random contents, which give a benchmark a deep cache without a prefill ---- */

/* Large enough that few of an indexer's top_k keys are copies of each other. */
enum { SAMPLE_VALUES = 1 << 23, LEAST_SAMPLE_ROWS = 2 * PAGE_ROWS };

/* About normal, with the unit variance that rows have after their norm. */
static float random_normal(uint64_t *random) {
    const uint64_t bits = random_next(random);
    uint32_t total = 0;
    for (int shift = 0; shift < 48; shift += 16)
        total += bits >> shift & 0xFFFF;
    return (float)total * 0x1p-15F - 3;
}

/* Writes rows in the format of `rows` to `address`. Without `random`, they are zeros. */
static gloam_status write_rows(backend *device, void *address, const cache_rows *rows,
                               size_t n_rows, uint64_t *random, gloam_error *error) {
    float *row = calloc(rows->width, sizeof *row);
    char *encoded = malloc(n_rows * rows->row_bytes);
    const bool allocated = row && encoded;
    for (size_t r = 0; allocated && r < n_rows; r++) {
        for (int32_t i = 0; random && i < rows->width; i++)
            row[i] = random_normal(random);
        quant_format_of(rows->type)->encode(encoded + r * rows->row_bytes, row, rows->width);
    }
    if (allocated)
        device->write(device, address, encoded, n_rows * rows->row_bytes);
    free(row);
    free(encoded);
    return allocated ? GLOAM_OK : FAIL_MEMORY(error);
}

/* Each run of adjacent pages starts at a random row of the sample, so that copies of a row recur at
 * no fixed distance, and layers differ. */
static void spread_sample(backend *device, const region *part, const cache_command *fill,
                          const char *sample, size_t n_sample_rows, uint64_t *random) {
    const int32_t *pages = fill->from;
    for (int32_t i = 0, n_pages; i < fill->count; i += n_pages) {
        const size_t start = random_next(random) % (n_sample_rows / 4);
        const int32_t n_most =
            (int32_t)MIN((n_sample_rows - start) / part->n_unit_rows, (size_t)(fill->count - i));
        for (n_pages = 1; n_pages < n_most; n_pages++)
            if (pages[i + n_pages] != pages[i] + n_pages)
                break;
        device->copy(device, unit_address(part, pages[i]), sample + start * part->rows.row_bytes,
                     n_pages * unit_bytes(part));
    }
}

static bool same_format(const region *a, const region *b) {
    return a->unit == b->unit && a->rows.type == b->rows.type && a->rows.width == b->rows.width;
}

/* Fills every region that has the format of `first` from one sample of random rows. */
static gloam_status fill_alike(const cache_memory *self, const region *first,
                               const cache_command *fill, uint64_t *random, gloam_error *error) {
    backend *device = self->backend;
    const size_t n_wanted =
        MIN((size_t)fill->count * PAGE_ROWS, (size_t)SAMPLE_VALUES / first->rows.width);
    const size_t n_rows = MAX(n_wanted, LEAST_SAMPLE_ROWS);
    void *sample;
    TRY(device->allocate(device, &sample, n_rows * first->rows.row_bytes, error));
    gloam_status status = write_rows(device, sample, &first->rows, n_rows, random, error);
    for (const region *part = first; part < self->regions + self->n_regions; part++)
        if (status == GLOAM_OK && same_format(part, first))
            spread_sample(device, part, fill, sample, n_rows, random);
    if (status == GLOAM_OK)
        status = device->finish(device, error);
    device->release(device, sample);
    return status;
}

static gloam_status fill_regions(const cache_memory *self, const cache_command *fill,
                                 gloam_error *error) {
    uint64_t random = fill->seed;
    for (const region *part = self->regions; part < self->regions + self->n_regions; part++) {
        const region *first = self->regions;
        while (!same_format(first, part))
            first++;
        if (part->unit == UNIT_PAGE && part == first)
            TRY(fill_alike(self, part, fill, &random, error));
        if (part->unit == UNIT_STATE)
            TRY(write_rows(self->backend, unit_address(part, fill->index), &part->rows, 1, NULL,
                           error));
    }
    return GLOAM_OK;
}

/* ---- Commands ---- */

/* The row before it stands in, which disturbs attention less than zeros would. */
static void hide_last_row(char *rows, size_t bytes, size_t row_bytes) {
    char *last = rows + bytes - row_bytes;
    if (last > rows)
        memcpy(last, last - row_bytes, row_bytes);
    else
        memset(last, 0, row_bytes);
}

static void hide_other_tokens(char *unit, size_t bytes, const region *part, int32_t undo_rows,
                              int32_t position) {
    if (part->is_mtp && part->unit == UNIT_PAGE)
        hide_last_row(unit, bytes, part->rows.row_bytes);
    else if (part->is_mtp)
        memset(unit, 0, bytes);
    else if (part->declared.scrub)
        part->declared.scrub(unit, &part->declared, undo_rows, position);
}

gloam_status cache_memory_apply(const cache_memory *self, cache_command command,
                                gloam_error *error) {
    backend *device = self->backend;
    if (command.action == CACHE_FILL)
        return fill_regions(self, &command, error);
    if (command.action == CACHE_SET_TABLE) {
        device->write(device, self->page_tables + command.index, command.from,
                      cache_command_bytes(&command, &self->sizes));
        return GLOAM_OK;
    }
    size_t offset = 0;
    for (const region *part = self->regions; part < self->regions + self->n_regions; part++) {
        if (part->unit != command.unit)
            continue;
        char *address = unit_address(part, command.index);
        const size_t bytes = stored_bytes(part, command.count);
        if (command.action == CACHE_COPY)
            device->copy(device, address, unit_address(part, command.source), unit_bytes(part));
        else if (command.action == CACHE_WRITE && bytes > 0)
            device->write(device, address, (const char *)command.from + offset, bytes);
        else if (bytes > 0)
            TRY((command.read_options & READ_CONCURRENTLY
                     ? device->read_concurrently
                     : device->read)(device, (char *)command.to + offset, address, bytes, error));
        if (command.read_options & READ_HIDING_NEXT_TOKEN && bytes > 0)
            hide_other_tokens((char *)command.to + offset, bytes, part, self->shape.undo_rows,
                              command.count);
        offset += bytes;
    }
    return GLOAM_OK;
}
