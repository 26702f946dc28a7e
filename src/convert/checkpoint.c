#include "convert/checkpoint.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sizes.h"
#include "text/file.h"
#include "text/json.h"

enum { MAX_FILE_BYTES = 128 << 20, DEFAULT_FP8_BLOCK = 128 };

#define INDEX_FILE "model.safetensors.index.json"

typedef struct {
    char text[PATH_MAX + NAME_MAX];
} file_path;

static file_path path_of(const checkpoint *self, const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", buffer_text(&self->folder), name);
    return path;
}

static bool has_file(const checkpoint *self, const char *name) {
    return access(path_of(self, name).text, F_OK) == 0;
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
        if (json_object_set_new(self->untaken, tensor, json_integer((json_int_t)index)) != 0)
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
        if (!name || strchr(name, '/'))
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
    self->untaken = json_object();
    if (self->folder.failed || !self->untaken)
        return FAIL_MEMORY(error);
    TRY(read_json(&self->config, self, "config.json", error));
    TRY(add_shards(self, error));
    TRY(read_json(&self->tokenizer, self, "tokenizer.json", error));
    if (has_file(self, "tokenizer_config.json"))
        TRY(read_json(&self->tokenizer_config, self, "tokenizer_config.json", error));
    if (has_file(self, "generation_config.json"))
        TRY(read_json(&self->generation_config, self, "generation_config.json", error));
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
    json_decref(self->untaken);
    buffer_free(&self->folder);
    buffer_free(&self->chat_template);
    buffer_free(&self->shards);
    free(self);
}

bool checkpoint_has(const checkpoint *self, const char *name) {
    return json_object_get(self->untaken, name) != NULL;
}

static gloam_status take_matrix(stored_matrix *m, checkpoint *self, const char *name, size_t n_rows,
                                size_t n_columns, gloam_error *error) {
    const json_t *shard = json_object_get(self->untaken, name);
    if (!shard)
        return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s is missing", name);
    TRY(safetensors_get(m, &shards_of(self)[json_integer_value(shard)], name, error));
    if (m->n_rows != n_rows || m->n_columns != n_columns)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tensor %s has the shape [%zu, %zu], but config.json implies [%zu, %zu]", name,
                    m->n_rows, m->n_columns, n_rows, n_columns);
    json_object_del(self->untaken, name);
    return GLOAM_OK;
}

static size_t fp8_block_side(const checkpoint *self, size_t axis) {
    const json_t *sides =
        json_object_get(json_object_get(self->config, "quantization_config"), "weight_block_size");
    const json_int_t side = json_integer_value(json_array_get(sides, axis));
    return side > 0 ? (size_t)side : DEFAULT_FP8_BLOCK;
}

gloam_status checkpoint_take(source_piece *piece, checkpoint *self, const char *name, size_t n_rows,
                             size_t n_columns, gloam_error *error) {
    *piece = (source_piece){.block_rows = fp8_block_side(self, 0),
                            .block_columns = fp8_block_side(self, 1)};
    TRY(take_matrix(&piece->values, self, name, n_rows, n_columns, error));
    if (!piece->values.is_fp8)
        return GLOAM_OK;
    char scales[256];
    snprintf(scales, sizeof scales, "%s_scale_inv", name);
    return take_matrix(&piece->scales, self, scales, CEIL_DIV(n_rows, piece->block_rows),
                       CEIL_DIV(n_columns, piece->block_columns), error);
}

gloam_status checkpoint_check_taken(const checkpoint *self, gloam_error *error) {
    const char *name;
    json_t *shard;
    json_object_foreach(self->untaken, name, shard) {
        /* Older checkpoints store RoPE's frequencies, which follow from the configuration. */
        if (!view_ends_with(view_of(name), view_of(".inv_freq")))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "tensor %s has no place in the model that config.json describes", name);
    }
    return GLOAM_OK;
}
