#include "convert/encoder.h"

#include <float.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/pool.h"
#include "base/sizes.h"
#include "quant/half.h"
#include "quant/search.h"

enum { TASK_WEIGHTS = 1 << 15, TASKS_PER_THREAD = 32 };

/* While the threads encode a batch of rows, one of them first writes the batch before it. */
struct tensor_encoder {
    const model_source *source;
    thread_pool *pool;
    search_isa isa;
    progress progress;
    size_t n_weights, n_weights_done;

    size_t task_weights; /* The most weights in one task, and at least a row of any tensor. */
    float *values;       /* [threads, task_weights] */

    const source_tensor *tensor;
    size_t first_row, n_rows, task_rows;
    char *encoded;
    atomic_bool has_bad_weight;

    gguf_writer *writer;
    char *waiting;
    size_t waiting_bytes;
    gloam_status write_status;
    gloam_error *error;
};

static size_t batch_tasks(const tensor_encoder *self) {
    return (size_t)pool_size(self->pool) * TASKS_PER_THREAD;
}

gloam_status encoder_open(tensor_encoder **opened, const model_source *source, int n_threads,
                          progress report, gloam_error *error) {
    tensor_encoder *self = *opened = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->source = source;
    self->isa = search_best_isa();
    self->progress = report;
    self->task_weights = TASK_WEIGHTS;
    for (size_t i = 0; i < source_count(source); i++) {
        const source_tensor *tensor = &source_tensors(source)[i];
        self->n_weights += tensor->n_columns * tensor->n_rows * tensor->n_planes;
        self->task_weights = MAX(self->task_weights, tensor->n_columns);
    }
    TRY(pool_open(&self->pool, n_threads, error));
    const size_t task_bytes = self->task_weights * sizeof(float);
    self->values = calloc(pool_size(self->pool), task_bytes);
    self->encoded = calloc(batch_tasks(self), task_bytes);
    self->waiting = calloc(batch_tasks(self), task_bytes);
    return self->values && self->encoded && self->waiting ? GLOAM_OK : FAIL_MEMORY(error);
}

void encoder_close(tensor_encoder *self) {
    if (!self)
        return;
    pool_close(self->pool);
    free(self->values);
    free(self->encoded);
    free(self->waiting);
    free(self);
}

/* The block types keep their scales in F16. */
static float largest_weight(tensor_type type) {
    return type == TYPE_F32 ? FLT_MAX : type == TYPE_BF16 ? bf16_to_f32(0x7F7F) : F16_LARGEST;
}

/* Compares the floats as integers, which vectorises and puts infinity and NaN above any limit. */
static bool all_fit(const float *values, size_t n, float limit) {
    uint32_t excess = 0;
    for (size_t i = 0; i < n; i++)
        excess |= f32_to_bits(limit) - (f32_to_bits(values[i]) & INT32_MAX);
    return excess <= INT32_MAX;
}

/* Encodes some rows of one plane. */
static void encode_rows(tensor_encoder *self, float *values, size_t first, size_t n_rows) {
    const source_tensor *tensor = self->tensor;
    const size_t n_columns = tensor->n_columns,
                 row_bytes = quant_row_bytes(tensor->type, n_columns);
    char *out = self->encoded + (first - self->first_row) * row_bytes;
    for (size_t r = 0; r < n_rows; r++)
        source_read_row(values + r * n_columns, self->source, tensor, first + r);
    const void *stored = source_stored_row(self->source, tensor, first);
    const float *importance =
        tensor->importance ? tensor->importance + first / tensor->n_rows * n_columns : NULL;
    if (!all_fit(values, n_rows * n_columns, largest_weight(tensor->type)))
        self->has_bad_weight = true;
    else if (stored)
        memcpy(out, stored, n_rows * row_bytes);
    else if (search_covers(tensor->type))
        search_encode(out, tensor->type, (search_rows){values, n_rows, n_columns, importance},
                      self->isa);
    else
        quant_format_of(tensor->type)->encode(out, values, n_rows * n_columns);
}

static void write_waiting(tensor_encoder *self) {
    self->write_status =
        gguf_writer_append(self->writer, self->waiting, self->waiting_bytes, self->error);
    self->waiting_bytes = 0;
}

static void run_task(void *context, size_t index, int thread) {
    tensor_encoder *self = context;
    if (index == 0) {
        write_waiting(self);
        return;
    }
    const size_t plane_rows = self->tensor->n_rows;
    const size_t end = self->first_row + MIN(index * self->task_rows, self->n_rows);
    for (size_t row = self->first_row + (index - 1) * self->task_rows; row < end;) {
        const size_t n_rows = MIN(end - row, plane_rows - row % plane_rows);
        encode_rows(self, self->values + (size_t)thread * self->task_weights, row, n_rows);
        row += n_rows;
    }
}

static gloam_status encode_batch(tensor_encoder *self) {
    const source_tensor *tensor = self->tensor;
    pool_for(self->pool, 1 + CEIL_DIV(self->n_rows, self->task_rows), run_task, self);
    TRY(self->write_status);
    if (self->has_bad_weight)
        return FAIL(self->error, GLOAM_ERROR_NUMERIC,
                    "tensor %s holds a NaN, an infinity, or a weight too large for %s",
                    tensor->name, quant_format_of(tensor->type)->name);
    char *written = self->waiting;
    self->waiting = self->encoded;
    self->waiting_bytes = self->n_rows * quant_row_bytes(tensor->type, tensor->n_columns);
    self->encoded = written;
    self->n_weights_done += self->n_rows * tensor->n_columns;
    return progress_report(self->progress, self->n_weights_done, self->n_weights, self->error);
}

gloam_status encoder_write(tensor_encoder *self, gguf_writer *writer, size_t first, size_t end,
                           gloam_error *error) {
    self->writer = writer;
    self->error = error;
    for (size_t i = first; i < end; i++) {
        const source_tensor *tensor = self->tensor = &source_tensors(self->source)[i];
        const size_t n_rows = tensor->n_rows * tensor->n_planes;
        self->task_rows = self->task_weights / tensor->n_columns;
        for (self->first_row = 0; self->first_row < n_rows; self->first_row += self->n_rows) {
            self->n_rows = MIN(n_rows - self->first_row, batch_tasks(self) * self->task_rows);
            TRY(encode_batch(self));
        }
    }
    write_waiting(self);
    return self->write_status;
}
