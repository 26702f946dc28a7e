#include "model/rearranged.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os/memory.h"

struct rearranged {
    struct rearranged *next;
    stored_tensor source;
    size_t mapped_bytes; /* The source's size, or 0 if it is in the caller's memory. */
    uint8_t *rows;
    size_t bytes;
    atomic_bool is_filled; /* Two engines that load at once would both write the same bytes. */
    float scales[];
};

const gguf_tensor *rearranged_companion(const gguf *file, const gguf_tensor *tensor,
                                        const char *suffix) {
    gguf_string stem = tensor->name;
    while (stem.length > 0 && stem.data[stem.length - 1] != '.')
        stem.length--;
    full_name name;
    snprintf(name.text, sizeof name.text, "%.*s%s", GGUF_PRINTED(stem), suffix);
    return tensor->type == TYPE_NVFP4 ? gguf_find_tensor(file, name.text) : NULL;
}

/* There is one for the tensor or one for each of its planes. */
static gloam_status read_scales(struct rearranged *self, const gguf_tensor *scales, size_t n_planes,
                                gloam_error *error) {
    const size_t n = scales->bytes / sizeof(float);
    if (scales->type != TYPE_F32 || (n != 1 && n != n_planes))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s must hold one F32 value, or one for each expert",
                    GGUF_PRINTED(scales->name));
    quant_format_of(TYPE_F32)->decode(self->scales, scales->data, n);
    self->source.scales = self->scales;
    self->source.n_scales = n;
    for (size_t i = 0; i < n; i++)
        if (!isfinite(self->scales[i]))
            return FAIL(error, GLOAM_ERROR_NUMERIC, "tensor %.*s holds a NaN or an infinity",
                        GGUF_PRINTED(scales->name));
    return GLOAM_OK;
}

gloam_status rearranged_reserve(const void **rows, const loader *load, const gguf_tensor *tensor) {
    const size_t n_in = tensor->ne[0], n_planes = tensor->ne[2], n_rows = tensor->ne[1] * n_planes;
    struct rearranged *self = calloc(1, sizeof *self + n_planes * sizeof *self->scales);
    if (!self)
        return FAIL_MEMORY(load->error);
    self->next = load->model->rearranged;
    load->model->rearranged = self;
    self->source = (stored_tensor){tensor->stored, tensor->data, n_in, n_rows, NULL, 0};
    self->mapped_bytes = load->file->n_parts ? tensor->bytes : 0;
    self->bytes = n_rows * quant_row_bytes(tensor->type, n_in);
    *rows = self->rows = os_allocate_pages(self->bytes);
    if (!self->rows)
        return FAIL_MEMORY(load->error);
    const gguf_tensor *scales = rearranged_companion(load->file, tensor, "scale");
    return scales ? read_scales(self, scales, n_planes, load->error) : GLOAM_OK;
}

void rearranged_free(gloam_model *model) {
    while (model->rearranged) {
        struct rearranged *first = model->rearranged;
        model->rearranged = first->next;
        if (first->rows)
            os_release_pages(first->rows, first->bytes);
        free(first);
    }
}

static struct rearranged *find(const gloam_model *model, const matrix *m) {
    struct rearranged *found = model->rearranged;
    while (found && (uintptr_t)m->data - (uintptr_t)found->rows >= found->bytes)
        found = found->next;
    return found;
}

bool rearranged_holds(const gloam_model *model, const matrix *m) {
    return find(model, m) != NULL;
}

gloam_status rearranged_fill(const gloam_model *model, const matrix *m, gloam_error *error) {
    struct rearranged *self = find(model, m);
    if (!self || self->is_filled)
        return GLOAM_OK;
    thread_pool *pool;
    TRY(pool_open(&pool, 0, error));
    stored_rearrange(self->rows, &self->source, pool);
    pool_close(pool);
    self->is_filled = true;
    const size_t into_page = (uintptr_t)self->source.data % os_page_bytes();
    if (self->mapped_bytes)
        os_evict((const uint8_t *)self->source.data - into_page, into_page + self->mapped_bytes);
    return GLOAM_OK;
}
