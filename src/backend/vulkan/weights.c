#include "backend/vulkan/weights.h"

#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/arguments.h"
#include "base/sizes.h"
#include "quant/codebooks.h"

enum { TASK_BYTES = 256 << 10, MIN_PARALLEL_BYTES = 2 << 20 };

/* ---- Rearranging rows ---- */

/* The bytes of a block that are its body. shaders/decoders.glsl has the same sizes. */
typedef struct {
    size_t first, bytes;
} block_body;

static block_body body_of(tensor_type type) {
    const size_t size = quant_format_of(type)->block_bytes, odd = size % ROW_ALIGNMENT;
    switch (type) {
    case TYPE_Q2_K:
    case TYPE_Q3_K:
    case TYPE_Q6_K:
    case TYPE_IQ1_M: return (block_body){0, size - odd};
    case TYPE_IQ2_XS: return (block_body){2, 64};
    case TYPE_IQ3_S: return (block_body){2, 104};
    default: return (block_body){odd, size - odd};
    }
}

static size_t row_stride(const matrix *m) {
    return ROUND_UP(quant_row_bytes(m->type, m->n_in), ROW_ALIGNMENT);
}

size_t vulkan_plane_bytes(const matrix *m) {
    return row_stride(m) * m->n_out;
}

/* The target may be write-combined memory, so it is written in order. */
static void rearrange_row(char *to, const char *from, const matrix *m) {
    const quant_format *format = quant_format_of(m->type);
    const size_t size = format->block_bytes, n_blocks = m->n_in / format->block_weights;
    const block_body body = body_of(m->type);
    const size_t body_end = body.first + body.bytes;
    const char *blocks = from + format->row_scale_bytes;
    if (body.bytes == 0 || body.bytes == size) {
        memcpy(to, blocks, n_blocks * size);
        to += n_blocks * size;
    } else {
        for (size_t i = 0; i < n_blocks; i++, to += body.bytes)
            memcpy(to, blocks + i * size + body.first, body.bytes);
        for (size_t i = 0; i < n_blocks; i++, to += size - body.bytes) {
            memcpy(to, blocks + i * size, body.first);
            memcpy(to + body.first, blocks + i * size + body_end, size - body_end);
        }
    }
    memcpy(to, from, format->row_scale_bytes);
}

/* Rows of a host matrix, counted through its planes. */
typedef struct {
    const matrix *host;
    size_t first, count, task_rows;
    char *to;
} row_range;

static void rearrange_some(void *context, size_t task, int thread) {
    (void)thread;
    const row_range *rows = context;
    const matrix *m = rows->host;
    const size_t row_bytes = quant_row_bytes(m->type, m->n_in), stride = row_stride(m);
    for (size_t i = task * rows->task_rows; i < MIN((task + 1) * rows->task_rows, rows->count);
         i++) {
        const size_t plane = (rows->first + i) / m->n_out, row = (rows->first + i) % m->n_out;
        rearrange_row(rows->to + i * stride,
                      (const char *)m->data + plane * m->plane_bytes + row * row_bytes, m);
    }
}

static void rearrange(vulkan_weights *self, row_range rows) {
    const size_t stride = row_stride(rows.host);
    const bool is_large = rows.count * stride >= MIN_PARALLEL_BYTES;
    if (is_large && !self->pool)
        pool_open(&self->pool, self->n_threads, NULL);
    rows.task_rows = is_large && self->pool ? CEIL_DIV(TASK_BYTES, stride) : rows.count;
    if (is_large && self->pool)
        pool_for(self->pool, CEIL_DIV(rows.count, rows.task_rows), rearrange_some, &rows);
    else
        rearrange_some(&rows, 0, 0);
}

/* Memory that the host can see is written directly, so the weights are copied only once. */
static void write_rows(vulkan_weights *self, char *address, const matrix *host, size_t first,
                       size_t count) {
    const allocation *target = vulkan_allocation_at(self->queue->memory, address);
    if (target->mapped) {
        vulkan_wait(self->queue);
        rearrange(self, (row_range){host, first, count,
                                    .to = target->mapped + (address - target->address)});
        return;
    }
    const size_t stride = row_stride(host), max_rows = MAX_STAGED_BYTES / stride;
    for (size_t done = 0; done < count; done += max_rows) {
        const size_t n = MIN(count - done, max_rows);
        char *staged = vulkan_stage(self->queue, address + done * stride, n * stride);
        rearrange(self, (row_range){host, first + done, n, .to = staged});
    }
}

/* ---- Matrices in several allocations ---- */

/* Such a matrix points one byte past the start of a table of its planes' addresses, which a null
 * address ends. The host can read the table too. */
static char **plane_table(const vulkan_weights *self, const matrix *uploaded) {
    if ((uintptr_t)uploaded->data % 2 == 0)
        return NULL;
    return (char **)(void *)vulkan_allocation_at(self->queue->memory, uploaded->data)->mapped;
}

static gloam_status upload_planes(char **address, vulkan_weights *self, const matrix *host,
                                  int32_t first, int32_t count, gloam_error *error) {
    allocation made;
    TRY(vulkan_allocate(&made, self->queue->memory, count * vulkan_plane_bytes(host), MEMORY_DEVICE,
                        error));
    write_rows(self, made.address, host, (size_t)first * host->n_out, (size_t)count * host->n_out);
    *address = made.address;
    return GLOAM_OK;
}

static gloam_status upload_in_parts(vulkan_weights *self, matrix *placed, const matrix *host,
                                    int32_t part_planes, gloam_error *error) {
    allocation table;
    TRY(vulkan_allocate(&table, self->queue->memory, (host->n_planes + 1) * sizeof(char *),
                        MEMORY_ARGUMENTS, error));
    char **planes = memset(table.mapped, 0, table.bytes);
    placed->data = table.address + 1;
    for (int32_t first = 0; first < host->n_planes; first += part_planes) {
        const int32_t count = MIN(host->n_planes - first, part_planes);
        char *part;
        const gloam_status status = upload_planes(&part, self, host, first, count, error);
        if (status != GLOAM_OK) {
            vulkan_discard(self, placed);
            return status;
        }
        for (int32_t i = 0; i < count; i++)
            planes[first + i] = part + i * placed->plane_bytes;
    }
    return GLOAM_OK;
}

gloam_status vulkan_upload(vulkan_weights *self, matrix *uploaded, const matrix *host,
                           gloam_error *error) {
    matrix placed = *host;
    placed.plane_bytes = vulkan_plane_bytes(host);
    const size_t part_planes =
        MAX(self->queue->device->max_allocation_bytes / placed.plane_bytes, 1);
    if (part_planes < (size_t)host->n_planes)
        TRY(upload_in_parts(self, &placed, host, (int32_t)part_planes, error));
    else
        TRY(upload_planes((char **)&placed.data, self, host, 0, host->n_planes, error));
    *uploaded = placed;
    return GLOAM_OK;
}

void vulkan_discard(vulkan_weights *self, const matrix *uploaded) {
    vulkan_memory *memory = self->queue->memory;
    vulkan_wait(self->queue);
    char **planes = plane_table(self, uploaded);
    for (size_t i = 0; planes && planes[i];) {
        const char *part = planes[i];
        while (planes[i] && vulkan_allocation_at(memory, planes[i])->address == part)
            i++;
        vulkan_release(memory, part);
    }
    vulkan_release(memory, uploaded->data);
}

void vulkan_write_plane(vulkan_weights *self, const matrix *uploaded, int32_t plane,
                        const matrix *host, int32_t host_plane) {
    char **table = plane_table(self, uploaded);
    char *address = table ? table[plane] : (char *)uploaded->data + plane * uploaded->plane_bytes;
    write_rows(self, address, host, (size_t)host_plane * host->n_out, host->n_out);
}

/* ---- Codebooks ---- */

gloam_status vulkan_weights_open(vulkan_weights *self, gloam_error *error) {
    allocation made;
    TRY(vulkan_allocate(&made, self->queue->memory, sizeof(codebook_tables), MEMORY_DEVICE, error));
    self->codebooks = made.address;
    codebook_tables *t = vulkan_stage(self->queue, made.address, sizeof *t);
#define COPY_TABLE(to, table) memcpy(to, table, sizeof(table))
    COPY_TABLE(t->levels + LEVELS_IQ4, iq4_levels);
    COPY_TABLE(t->levels + LEVELS_MXFP4, mxfp4_levels);
    COPY_TABLE(t->levels + LEVELS_IQ2_K, iq2_k_levels);
    COPY_TABLE(t->levels + LEVELS_IQ3_K, iq3_k_levels);
    COPY_TABLE(t->levels + LEVELS_IQ5_K, iq5_k_levels);
    COPY_TABLE(t->levels + LEVELS_IQ6_K, iq6_k_levels);
    COPY_TABLE(t->grids + GRID_IQ1, iq1_grid);
    COPY_TABLE(t->grids + GRID_IQ2_XXS, iq2_xxs_grid);
    COPY_TABLE(t->grids + GRID_IQ2_XS, iq2_xs_grid);
    COPY_TABLE(t->grids + GRID_IQ2_S, iq2_s_grid);
    COPY_TABLE(t->grids + GRID_IQ3_XXS, iq3_xxs_grid);
    COPY_TABLE(t->grids + GRID_IQ3_S, iq3_s_grid);
    for (size_t i = 0; i < COUNT_OF(iq2_kl_pairs); i++)
        t->grids[GRID_IQ2_KL + i] = (uint16_t)((uint8_t)iq3_k_levels[iq2_kl_pairs[i] & 15] |
                                               (uint8_t)iq3_k_levels[iq2_kl_pairs[i] >> 4] << 8);
    return GLOAM_OK;
}

void vulkan_weights_close(vulkan_weights *self) {
    pool_close(self->pool);
}
