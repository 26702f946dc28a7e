#include "executor/images.h"

#include <stdlib.h>

#define VISION_ROPE_BASE 10000.0F

/* The first half of a head's pairs turns with the patch's row, and the second with its column. */
static void fill_rotations(float *rotations, int32_t head_dims, patch_place place) {
    const int32_t n_each = head_dims / 4;
    for (int32_t i = 0; i < 2 * n_each; i++) {
        const float frequency = 1 / powf(VISION_ROPE_BASE, (float)(i % n_each) / (float)n_each);
        const float angle = (float)(i < n_each ? place.row : place.column) * frequency;
        *rotations++ = cosf(angle);
        *rotations++ = sinf(angle);
    }
}

/* One image on its way through the encoder. */
typedef struct {
    worker *worker;
    const image_processor *processor;
    canvas canvas;
    int32_t n_patches;
    void *staging; /* A chunk's inputs are made here. */
} encoding;

static gloam_status run_stage(const encoding *e, vision_stage stage, int32_t first,
                              gloam_error *error) {
    const program_shape shape = {PROGRAM_VISION, .vision = {stage, e->n_patches, first}};
    return programs_run(&e->worker->programs, shape, error);
}

static void write_numbers(const encoding *e, int32_t *address, int32_t count, int32_t first,
                          int32_t step) {
    int32_t *numbers = e->staging;
    for (int32_t i = 0; i < count; i++)
        numbers[i] = first + i * step;
    e->worker->backend->write(e->worker->backend, address, numbers, count * sizeof *numbers);
}

static void write_chunk(const encoding *e, int32_t first, int32_t n_rows) {
    backend *device = e->worker->backend;
    const vision_activations *buffers = &e->worker->buffers.vision;
    const size_t head_dims = e->worker->model->config.vision.head_dims;
    float *values = memset(e->staging, 0, sizeof(float) * n_rows * PATCH_INPUTS);
    for (int32_t r = 0; r < n_rows; r++)
        canvas_read_patch(values + (size_t)r * PATCH_INPUTS, &e->canvas, e->processor, first + r);
    device->write(device, buffers->work[0], values, sizeof(float) * n_rows * PATCH_INPUTS);
    for (int32_t r = 0; r < n_rows; r++)
        fill_rotations(values + r * head_dims, (int32_t)head_dims,
                       canvas_place_of(&e->canvas, first + r));
    device->write(device, buffers->rotations + first * head_dims, values,
                  sizeof(float) * n_rows * head_dims);
    write_numbers(e, buffers->numbers + first, n_rows, first, 1);
}

static gloam_status encode(float *embeddings, const encoding *e, gloam_error *error) {
    backend *device = e->worker->backend;
    const vision_activations *buffers = &e->worker->buffers.vision;
    const size_t width = e->worker->model->config.width;
    const int32_t chunk_rows = MIN(buffers->chunk_rows, e->n_patches);
    write_numbers(e, buffers->zeros, chunk_rows, 0, 0);
    write_numbers(e, buffers->last_positions, chunk_rows, e->n_patches - 1, 0);
    for (int32_t first = 0; first < e->n_patches; first += chunk_rows) {
        write_chunk(e, first, MIN(chunk_rows, e->n_patches - first));
        TRY(run_stage(e, VISION_PATCHES, first, error));
    }
    TRY(run_stage(e, VISION_BLOCKS, 0, error));
    for (int32_t first = 0; first < e->n_patches; first += chunk_rows) {
        const size_t n_tokens = MIN(chunk_rows, e->n_patches - first) / TOKEN_PATCHES;
        TRY(run_stage(e, VISION_MERGER, first, error));
        TRY(device->read(device, embeddings + first / TOKEN_PATCHES * width, buffers->work[0],
                         n_tokens * width * sizeof(float), error));
    }
    return GLOAM_OK;
}

gloam_status images_encode(float *embeddings, worker *owner, const image *picture,
                           gloam_error *error) {
    const size_t row_floats = MAX(PATCH_INPUTS, owner->model->config.vision.head_dims);
    encoding e = {owner, &owner->model->config.vision.processor,
                  .n_patches = picture->summary.n_tokens * TOKEN_PATCHES,
                  .staging = malloc(sizeof(float) * row_floats * owner->buffers.vision.chunk_rows)};
    gloam_status status =
        e.staging ? canvas_open(&e.canvas, e.processor, picture->file, picture->size, error)
                  : FAIL_MEMORY(error);
    if (status == GLOAM_OK)
        status = encode(embeddings, &e, error);
    bitmap_free(&e.canvas.picture);
    free(e.staging);
    return status;
}

static gloam_status gather_rows(buffer *rows, worker *owner, const segment *seg, image_entry *entry,
                                gloam_error *error) {
    const size_t width = owner->model->config.width;
    const int32_t n_tokens = entry->image->summary.n_tokens;
    const int32_t first = MAX(seg->first - entry->position, 0);
    const int32_t end = MIN(seg->first + seg->n_rows - entry->position, n_tokens);
    if (first >= end)
        return GLOAM_OK;
    gloam_status status = GLOAM_OK;
    if (!entry->embeddings) {
        entry->embeddings = malloc(n_tokens * width * sizeof(float));
        status = entry->embeddings ? images_encode(entry->embeddings, owner, entry->image, error)
                                   : FAIL_MEMORY(error);
    }
    if (status == GLOAM_OK)
        buffer_append(rows, entry->embeddings + first * width,
                      (end - first) * width * sizeof(float));
    if (status != GLOAM_OK || end == n_tokens) {
        free(entry->embeddings);
        entry->embeddings = NULL;
    }
    return status;
}

gloam_status images_gather(worker *owner, batch *current, gloam_error *error) {
    for (const segment *seg = current->segments; seg < current->segments + current->n_segments;
         seg++)
        for (size_t i = 0; seg->images && i < seg->images->count; i++)
            TRY(gather_rows(&current->embeddings, owner, seg, &seg->images->at[i], error));
    return buffer_status(&current->embeddings, error);
}
