#include "convert/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/os/file.h"
#include "base/sizes.h"
#include "model/tensors.h"
#include "text/file.h"
#include "text/json.h"

enum { MAX_FILE_BYTES = 128 << 20, DEFAULT_FP8_BLOCK = 128 };

#define INDEX_FILE "model.safetensors.index.json"

typedef struct {
    char text[OS_MAX_PATH];
} file_path;

static file_path path_of(const checkpoint *self, const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", buffer_text(&self->folder), name);
    return path;
}

static bool has_file(const checkpoint *self, const char *name) {
    return os_exists(path_of(self, name).text);
}

static gloam_status read_json(json_t **object, const checkpoint *self, const char *name,
                              gloam_error *error) {
    const file_path path = path_of(self, name);
    buffer text = {0};
    gloam_status status = text_read_file(&text, path.text, MAX_FILE_BYTES, error);
    if (status == GLOAM_OK) {
        status = python_json_read(object, view_of_buffer(&text), error);
        if (status == GLOAM_OK && !json_is_object(*object))
            status = FAIL(error, GLOAM_ERROR_INPUT, "not a JSON object");
        if (status != GLOAM_OK)
            error_prefix(error, "%s", path.text);
    }
    buffer_free(&text);
    return status;
}

static safetensors *shards_of(const checkpoint *self) {
    return (safetensors *)self->shards.data;
}

static size_t count_shards(const checkpoint *self) {
    return self->shards.length / sizeof(safetensors);
}

static gloam_status add_shard(checkpoint *self, const char *name, gloam_error *error) {
    const size_t index = count_shards(self);
    buffer_append(&self->shards, &(safetensors){0}, sizeof(safetensors));
    TRY(buffer_status(&self->shards, error));
    TRY(safetensors_open(&shards_of(self)[index], path_of(self, name).text, error));
    const char *tensor;
    json_t *entry;
    json_object_foreach(shards_of(self)[index].header, tensor, entry) {
        if (checkpoint_has(self, tensor))
            return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s is in %s and in another shard", tensor,
                        name);
        if (json_object_set_new(self->places, tensor, json_integer((json_int_t)index)) != 0)
            return FAIL_MEMORY(error);
    }
    return GLOAM_OK;
}

/* A shard is opened for the first tensor that the index puts there. */
static gloam_status add_indexed_shards(checkpoint *self, json_t *index, gloam_error *error) {
    json_t *places = json_object_get(index, "weight_map"), *place;
    const char *tensor;
    json_object_foreach(places, tensor, place) {
        const char *name = json_string_value(place);
        if (!name || os_file_name(name) != name)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        INDEX_FILE " does not put tensor %s in a file of this folder", tensor);
        bool is_open = checkpoint_has(self, tensor);
        for (size_t i = 0; !is_open && i < count_shards(self); i++)
            is_open = os_mapping_is_of(&shards_of(self)[i].file, path_of(self, name).text);
        if (!is_open)
            TRY(add_shard(self, name, error));
        if (!checkpoint_has(self, tensor))
            return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s is missing from %s", tensor, name);
    }
    return GLOAM_OK;
}

static gloam_status add_shards(checkpoint *self, gloam_error *error) {
    if (!has_file(self, INDEX_FILE))
        return add_shard(self, "model.safetensors", error);
    json_t *index = NULL;
    gloam_status status = read_json(&index, self, INDEX_FILE, error);
    if (status == GLOAM_OK)
        status = add_indexed_shards(self, index, error);
    json_decref(index);
    return status;
}

gloam_status checkpoint_open(checkpoint **opened, const char *folder, gloam_error *error) {
    checkpoint *self = *opened = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    buffer_append_text(&self->folder, folder);
    self->places = json_object();
    if (self->folder.failed || !self->places)
        return FAIL_MEMORY(error);
    TRY(read_json(&self->config, self, "config.json", error));
    TRY(add_shards(self, error));
    self->untaken = json_copy(self->places);
    if (!self->untaken)
        return FAIL_MEMORY(error);
    TRY(read_json(&self->tokenizer, self, "tokenizer.json", error));
    if (has_file(self, "tokenizer_config.json"))
        TRY(read_json(&self->tokenizer_config, self, "tokenizer_config.json", error));
    if (has_file(self, "generation_config.json"))
        TRY(read_json(&self->generation_config, self, "generation_config.json", error));
    if (has_file(self, "processor_config.json"))
        TRY(read_json(&self->processor_config, self, "processor_config.json", error));
    if (has_file(self, "preprocessor_config.json"))
        TRY(read_json(&self->preprocessor_config, self, "preprocessor_config.json", error));
    if (has_file(self, "chat_template.jinja"))
        TRY(text_read_file(&self->chat_template, path_of(self, "chat_template.jinja").text,
                           MAX_FILE_BYTES, error));
    return GLOAM_OK;
}

void checkpoint_close(checkpoint *self) {
    if (!self)
        return;
    for (size_t i = 0; i < count_shards(self); i++)
        safetensors_close(&shards_of(self)[i]);
    json_decref(self->config);
    json_decref(self->tokenizer);
    json_decref(self->tokenizer_config);
    json_decref(self->generation_config);
    json_decref(self->processor_config);
    json_decref(self->preprocessor_config);
    json_decref(self->places);
    json_decref(self->untaken);
    buffer_free(&self->folder);
    buffer_free(&self->chat_template);
    buffer_free(&self->shards);
    free(self);
}

bool checkpoint_has(const checkpoint *self, const char *name) {
    return json_object_get(self->places, name) != NULL;
}

static gloam_status take_matrix(stored_matrix *m, checkpoint *self, const char *name,
                                gloam_error *error) {
    const json_t *shard = json_object_get(self->places, name);
    if (!shard)
        return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s is missing", name);
    json_object_del(self->untaken, name);
    return safetensors_get(m, &shards_of(self)[json_integer_value(shard)], name, error);
}

/* The rows (axis 0) or columns of a block that shares a scale, as either FP8 format states them. */
static size_t fp8_block_side(const checkpoint *self, size_t axis) {
    const json_t *settings = json_object_get(self->config, "quantization_config");
    const json_t *side = json_array_get(json_object_get(settings, "weight_block_size"), axis);
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(settings, "config_groups"), name, group) {
        const json_t *weights = json_object_get(group, "weights");
        if (!side)
            side = json_array_get(json_object_get(weights, "block_structure"), axis);
        if (!side && axis == 1)
            side = member_of(weights, "group_size");
    }
    return json_integer_value(side) > 0 ? (size_t)json_integer_value(side) : DEFAULT_FP8_BLOCK;
}

/* Each weight is multiplied by the scale of its block, its row, its plane or the whole tensor. The
 * two names mean the same: "inv" is from the quantiser's point of view. */
static gloam_status take_scales(scaled_matrix *piece, checkpoint *self, const char *name,
                                gloam_error *error) {
    char scales_name[256];
    snprintf(scales_name, sizeof scales_name, "%s_scale_inv", name);
    if (!checkpoint_has(self, scales_name))
        snprintf(scales_name, sizeof scales_name, "%s_scale", name);
    if (!checkpoint_has(self, scales_name))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tensor %s is FP8, but its _scale_inv is missing, and so is its _scale", name);
    const stored_matrix *values = &piece->values;
    stored_matrix *scales = &piece->scales;
    TRY(take_matrix(scales, self, scales_name, error));

    /* Scales with fewer dimensions than the weights lack the last ones. */
    const size_t n_scales = scales->n_rows * scales->n_columns;
    if (scales->n_dims < values->n_dims || n_scales == 0) {
        scales->n_rows = n_scales;
        scales->n_columns = 1;
    }
    scales->n_planes = n_scales == 1 ? 1 : values->n_planes;
    const size_t n_rows = values->n_rows / values->n_planes;
    const size_t n_scale_rows = scales->n_rows / scales->n_planes;
    piece->block_rows = n_scale_rows == 1        ? n_rows
                        : n_scale_rows == n_rows ? 1
                                                 : fp8_block_side(self, 0);
    piece->block_columns = scales->n_columns == 1 ? values->n_columns : fp8_block_side(self, 1);
    if (scales->n_rows != scales->n_planes * CEIL_DIV(n_rows, piece->block_rows) ||
        scales->n_columns != CEIL_DIV(values->n_columns, piece->block_columns))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tensor %s has neither one scale, one for each row, nor one for each block of "
                    "%zu x %zu",
                    scales_name, fp8_block_side(self, 0), fp8_block_side(self, 1));
    return GLOAM_OK;
}

static gloam_status check_shape(const stored_matrix *m, const char *name, stored_shape shape,
                                gloam_error *error) {
    if (m->n_columns == shape.n_columns && m->n_rows == shape.n_planes * shape.n_rows &&
        (m->n_dims < 3 || m->n_planes == shape.n_planes))
        return GLOAM_OK;
    if (m->n_dims < 3)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tensor %s has the shape [%zu, %zu], but config.json implies [%zu, %zu]", name,
                    m->n_rows, m->n_columns, shape.n_planes * shape.n_rows, shape.n_columns);
    return FAIL(error, GLOAM_ERROR_INPUT,
                "tensor %s has the shape [%zu, %zu, %zu], but config.json implies [%zu, %zu, %zu]",
                name, m->n_planes, m->n_rows / MAX(m->n_planes, 1), m->n_columns, shape.n_planes,
                shape.n_rows, shape.n_columns);
}

gloam_status checkpoint_take(buffer *pieces, checkpoint *self, const char *name, stored_shape shape,
                             gloam_error *error) {
    scaled_matrix whole = {0};
    TRY(take_matrix(&whole.values, self, name, error));
    TRY(check_shape(&whole.values, name, shape, error));
    if (whole.values.is_fp8)
        TRY(take_scales(&whole, self, name, error));
    if (!whole.values.is_fp8) /* Only scales keep planes apart. */
        whole.values.n_planes = 1;
    for (size_t plane = 0; plane < whole.values.n_planes; plane++) {
        scaled_matrix piece = whole;
        piece.values = stored_matrix_plane(&whole.values, plane);
        if (whole.scales.n_planes > 1)
            piece.scales = stored_matrix_plane(&whole.scales, plane);
        buffer_append(pieces, &piece, sizeof piece);
    }
    return buffer_status(pieces, error);
}

/* RoPE's frequencies follow from the
 * configuration. The rest say how to round activations and the cache to FP8, which gloam does not
 * do. */
static bool is_needless(const char *name) {
    static const char *const endings[] = {".inv_freq",        ".input_scale", ".input_scale_ub",
                                          "activation_scale", ".k_scale",     ".v_scale",
                                          ".kv_scale"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (view_ends_with(view_of(name), view_of(endings[i])))
            return true;
    return false;
}

gloam_status checkpoint_check_taken(const checkpoint *self, bool of_vision, gloam_error *error) {
    const char *name;
    json_t *shard;
    json_object_foreach(self->untaken, name, shard) {
        if (!is_needless(name) &&
            view_starts_with(view_of(name), view_of(VISION_ROOT)) == of_vision)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "tensor %s has no place in the model that config.json describes", name);
    }
    return GLOAM_OK;
}

gloam_status checkpoint_check_unchanged(const checkpoint *self, gloam_error *error) {
    for (size_t i = 0; i < count_shards(self); i++)
        TRY(os_check_mapping(&shards_of(self)[i].file, error));
    return GLOAM_OK;
}
