#include "model/device_weights.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "model/rearranged.h"
#include "model/tensors.h"
#include "ops/matrices.h"

enum { VECTOR_ALIGNMENT = 256 };

struct device_matrix {
    matrix *field;
    matrix host;
    int32_t n_kept; /* How many of its planes are uploaded. */
};

struct device_vector {
    const float **field;
    size_t bytes;
};

static size_t host_bytes_from(const device_weights *resident, size_t first) {
    size_t bytes = 0;
    for (size_t i = first; i < resident->n_matrices; i++)
        bytes += matrix_bytes(&resident->matrices[i].host);
    return bytes;
}

static void list_tensor(device_weights *resident, const tensor_spec *spec, void *weights) {
    if (spec->presence == UNUSED)
        return;
    if (spec->role == ROLE_FLOATS) {
        const float **field = tensor_field(spec, weights);
        if (*field)
            resident->vectors[resident->n_vectors++] = (struct device_vector){
                field, spec->shape[0] * tensor_rows(spec) * tensor_planes(spec) * sizeof(float)};
        return;
    }
    matrix *field = tensor_field(spec, weights);
    if (!field->data)
        return;
    resident->matrices[resident->n_matrices++] =
        (struct device_matrix){field, *field, field->n_planes};
    resident->largest_part_bytes = MAX(resident->largest_part_bytes, matrix_bytes(field));
    if (rearranged_holds(resident->model, field))
        resident->rearranged_bytes += matrix_bytes(field);
}

static void list_table(device_weights *resident, tensor_table table, void *weights) {
    const size_t first = resident->n_matrices;
    for (size_t i = 0; i < table.count; i++)
        list_tensor(resident, &table.rows[i], weights);
    const size_t bytes = host_bytes_from(resident, first);
    resident->largest_part_bytes = MAX(resident->largest_part_bytes, bytes);
}

gloam_status device_weights_create(device_weights *resident, const gloam_model *model,
                                   layer_range held, bool with_mtp, gloam_error *error) {
    const model_config *config = &model->config;
    const size_t n_layers = (size_t)config->n_layers + with_mtp;
    *resident = (device_weights){.model = model, .weights = model->weights};
    model_weights *weights = &resident->weights;
    weights->layers = calloc(n_layers, sizeof *weights->layers);
    const size_t n_blocks = held.end == config->n_layers ? config->vision.n_blocks : 0;
    const size_t n_tables = n_layers + n_blocks + 2;
    weights->vision.blocks = calloc(n_blocks + 1, sizeof *weights->vision.blocks);
    resident->matrices = calloc(n_tables * MAX_TABLE_ROWS, sizeof *resident->matrices);
    resident->vectors = calloc(n_tables * MAX_TABLE_ROWS, sizeof *resident->vectors);
    if (!weights->layers || !weights->vision.blocks || !resident->matrices || !resident->vectors)
        return FAIL_MEMORY(error);

    for (int32_t i = held.first; i < held.end + with_mtp; i++) {
        weights->layers[i] = model->weights.layers[i];
        list_table(resident, layer_tensors(config, i), &weights->layers[i]);
    }
    weights->embedding.is_table = true;
    const tensor_table ends = model_tensors(config);
    for (const tensor_spec *spec = ends.rows; spec < ends.rows + ends.count; spec++)
        if ((spec->role != ROLE_HEAD || held.end == config->n_layers) &&
            (spec->role != ROLE_EMBEDDING || held.first == 0 || with_mtp))
            list_tensor(resident, spec, weights);
    if (with_mtp)
        list_table(resident, mtp_tensors(config), &weights->mtp);
    if (n_blocks > 0)
        list_table(resident, vision_tensors(&config->vision), &weights->vision);
    for (size_t i = 0; i < n_blocks; i++) {
        weights->vision.blocks[i] = model->weights.vision.blocks[i];
        list_table(resident, vision_block_tensors(&config->vision), &weights->vision.blocks[i]);
    }
    return GLOAM_OK;
}

void device_weights_free(device_weights *resident, backend *device) {
    if (resident->vector_memory)
        device->release(device, resident->vector_memory);
    free(resident->weights.layers);
    free(resident->weights.vision.blocks);
    free(resident->matrices);
    free(resident->vectors);
}

static size_t vector_bytes(const device_weights *resident) {
    size_t bytes = 0;
    for (size_t i = 0; i < resident->n_vectors; i++)
        bytes += ROUND_UP(resident->vectors[i].bytes, VECTOR_ALIGNMENT);
    return bytes;
}

void device_weights_keep_experts(device_weights *resident, const ffn *routed, int32_t n_kept) {
    for (size_t i = 0; i < resident->n_matrices; i++) {
        const matrix *field = resident->matrices[i].field;
        if (field == &routed->gate || field == &routed->up || field == &routed->down)
            resident->matrices[i].n_kept = n_kept;
    }
}

static matrix kept_part(const struct device_matrix *entry) {
    matrix part = entry->host;
    part.n_planes = entry->n_kept;
    part.is_table |= entry->n_kept < entry->host.n_planes; /* So it keeps its rows. */
    return part;
}

size_t device_weights_host_bytes(const device_weights *resident) {
    return host_bytes_from(resident, 0);
}

size_t device_weights_bytes(const device_weights *resident, const backend *device) {
    size_t bytes = device->host_memory ? 0 : vector_bytes(resident);
    for (size_t i = 0; i < resident->n_matrices; i++) {
        const matrix part = kept_part(&resident->matrices[i]);
        bytes += device->upload_bytes(device, &part);
    }
    return bytes;
}

static gloam_status upload_vectors(device_weights *resident, backend *device, gloam_error *error) {
    TRY(device->allocate(device, &resident->vector_memory, vector_bytes(resident), error));
    char *next = resident->vector_memory;
    for (size_t i = 0; i < resident->n_vectors; i++) {
        const struct device_vector *vector = &resident->vectors[i];
        device->write(device, next, *vector->field, vector->bytes);
        *vector->field = (const float *)next;
        next += ROUND_UP(vector->bytes, VECTOR_ALIGNMENT);
    }
    return GLOAM_OK;
}

gloam_status device_weights_upload(device_weights *resident, backend *device,
                                   upload_progress *progress, void *user, gloam_error *error) {
    const size_t total = device_weights_host_bytes(resident);
    size_t done = 0;
    for (size_t i = 0; i < resident->n_matrices; i++) {
        const struct device_matrix *entry = &resident->matrices[i];
        const matrix part = kept_part(entry);
        TRY(rearranged_fill(resident->model, &entry->host, error));
        if (!device->host_memory)
            page_in_matrix(device->pager, &part);
        TRY(device->upload(device, entry->field, &part, error));
        entry->field->n_planes = entry->host.n_planes;
        entry->field->is_table = entry->host.is_table;
        done += matrix_bytes(&entry->host);
        if (progress && !progress(user, done, total))
            return FAIL(error, GLOAM_ERROR_CANCELLED, "the load was cancelled");
    }
    return device->host_memory ? GLOAM_OK : upload_vectors(resident, device, error);
}

matrix device_weights_host_matrix(const device_weights *resident, const matrix *uploaded) {
    for (size_t i = 0; i < resident->n_matrices; i++)
        if (resident->matrices[i].field->data == uploaded->data &&
            resident->matrices[i].host.is_table == uploaded->is_table) {
            matrix host = resident->matrices[i].host;
            host.n_out = uploaded->n_out;
            return host;
        }
    return (matrix){0};
}
