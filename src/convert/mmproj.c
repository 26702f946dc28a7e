#include "convert/mmproj.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "format/gguf_writer.h"
#include "model/tensors.h"
#include "model/vision.h"
#include "text/json.h"

enum { PATCH_PLANE = PATCH_SIDE * PATCH_SIDE };

/* The settings of config.json's vision_config and of the image processor. Only the first failure is
 * kept. */
typedef struct {
    const json_t *encoder, *processor;
    metadata *keys;
    gloam_status status;
    gloam_error *error;
} settings;

static void refuse(settings *self, const char *name, const char *wanted) {
    if (self->status == GLOAM_OK)
        self->status = FAIL(self->error, GLOAM_ERROR_UNSUPPORTED,
                            "the vision encoder's %s must be %s", name, wanted);
}

static double get_number(settings *self, const json_t *from, const char *name, double fallback,
                         double most) {
    const json_t *given = member_of(from, name);
    const double value = given ? json_number_value(given) : fallback;
    if (value > 0 && value <= most)
        return value;
    refuse(self, name, "a positive number within gloam's limits");
    return 1;
}

static int32_t put_count(settings *self, const char *key, const char *name, int32_t most) {
    const int32_t count = (int32_t)ceil(get_number(self, self->encoder, name, 0, most));
    if (key)
        metadata_add_count(self->keys, key, count);
    return count;
}

static void put_real(settings *self, const char *key, const char *name, double fallback) {
    const float real = (float)get_number(self, self->encoder, name, fallback, 1e30);
    metadata_add_number(self->keys, key, GGUF_F32, &real);
}

static void put_pixels(settings *self, const char *key, const char *name, int32_t fallback) {
    const double n_tokens = get_number(self, self->processor, name, fallback, MAX_IMAGE_TOKENS);
    metadata_add_count(self->keys, key, (uint32_t)n_tokens * TOKEN_PIXELS);
}

static void put_channels(settings *self, const char *key, const char *name,
                         const float fallback[RGB]) {
    const json_t *given = member_of(self->processor, name);
    buffer values = {0};
    for (size_t c = 0; c < RGB; c++) {
        const json_t *item = json_array_get(given, c);
        const float value = given ? (float)json_number_value(item) : fallback[c];
        if (given && (!json_is_number(item) || json_array_size(given) != RGB))
            refuse(self, name, "three numbers");
        buffer_append(&values, &value, sizeof value);
    }
    metadata_add_array(self->keys, key, GGUF_F32, RGB, &values);
    buffer_free(&values);
}

/* Any other value would change the embeddings, and a file has no key for it. */
static void check_fixed_settings(settings *self) {
    const json_t *encoder = self->encoder, *processor = self->processor;
    const struct {
        const json_t *from;
        const char *name, *value;
    } fixed[] = {{encoder, "patch_size", "14"},
                 {encoder, "temporal_patch_size", "2"},
                 {encoder, "spatial_merge_size", "2"},
                 {encoder, "in_channels", "3"},
                 {encoder, "hidden_act", "\"silu\""},
                 {encoder, "rope_theta", "10000"},
                 {member_of(encoder, "rope_parameters"), "rope_theta", "10000"},
                 {processor, "patch_size", "14"},
                 {processor, "merge_size", "2"},
                 {processor, "patch_expand_factor", "1"},
                 {processor, "resample", "3"},
                 {processor, "rescale_factor", "0.00392156862745098"},
                 {processor, "do_resize", "true"},
                 {processor, "do_rescale", "true"},
                 {processor, "do_normalize", "true"}};
    for (size_t i = 0; i < COUNT_OF(fixed); i++) {
        const json_t *given = member_of(fixed[i].from, fixed[i].name);
        json_t *wanted = json_loads(fixed[i].value, JSON_DECODE_ANY, NULL);
        if (given && !json_equal(given, wanted) &&
            !(json_is_number(wanted) && json_number_value(given) == json_number_value(wanted)))
            refuse(self, fixed[i].name, fixed[i].value);
        json_decref(wanted);
    }
}

static vision_config read_settings(settings *self, const char *name) {
    static const float clip_mean[] = {0.48145466F, 0.4578275F, 0.40821073F};
    static const float clip_deviation[] = {0.26862954F, 0.26130258F, 0.27577711F};
    metadata *keys = self->keys;
    check_fixed_settings(self);
    metadata_add_text(keys, "general.architecture", view_of("clip"));
    metadata_add_text(keys, "general.type", view_of("mmproj"));
    if (name)
        metadata_add_text(keys, "general.name", view_of(name));
    metadata_add_text(keys, "clip.projector_type", view_of(MMPROJ_PROJECTOR));
    metadata_add_number(keys, "clip.has_vision_encoder", GGUF_BOOL, &(bool){true});
    metadata_add_number(keys, "clip.use_silu", GGUF_BOOL, &(bool){true});
    metadata_add_count(keys, "clip.vision.patch_size", PATCH_SIDE);
    metadata_add_count(keys, "clip.vision.spatial_merge_size", MERGE_SIDE);
    metadata_add_count(keys, "clip.vision.image_size",
                       (uint32_t)get_number(self, self->encoder, "image_size", 448, MAX_DIMENSION));
    vision_config c = {.has_biases = !json_is_false(member_of(self->encoder, "attention_bias"))};
    c.n_blocks = put_count(self, "clip.vision.block_count", "depth", MAX_LAYERS);
    c.width = put_count(self, "clip.vision.embedding_length", "hidden_size", MAX_DIMENSION);
    c.n_heads = put_count(self, "clip.vision.attention.head_count", "num_heads", c.width);
    c.head_dims = c.width / c.n_heads;
    c.ffn_width =
        put_count(self, "clip.vision.feed_forward_length", "intermediate_size", MAX_DIMENSION);
    c.out_width = put_count(self, "clip.vision.projection_dim", "out_hidden_size", MAX_DIMENSION);
    c.merger_width = put_count(self, NULL, "projection_intermediate_size", MAX_DIMENSION);
    put_real(self, "clip.vision.attention.layer_norm_epsilon", "rms_norm_eps", 1e-5);
    put_real(self, "clip.vision.swiglu_clamp", "swiglu_limit", 10);
    put_pixels(self, "clip.vision.image_min_pixels", "min_image_tokens", DEFAULT_MIN_IMAGE_TOKENS);
    put_pixels(self, "clip.vision.image_max_pixels", "max_image_tokens", DEFAULT_MAX_IMAGE_TOKENS);
    put_channels(self, "clip.vision.image_mean", "image_mean", clip_mean);
    put_channels(self, "clip.vision.image_std", "image_std", clip_deviation);
    return c;
}

/* ---- Tensors ---- */

typedef struct {
    mmproj *plan;
    checkpoint *from;
    char prefix[32], stored_prefix[48];
    gloam_error *error;
} listing;

static gguf_tensor *tensors_of(const mmproj *self) {
    return (gguf_tensor *)self->tensors.data;
}

static size_t count_tensors(const mmproj *self) {
    return self->tensors.length / sizeof(gguf_tensor);
}

/* The last dimension of `tensor` counts the checkpoint's rows, each of which holds n_frames of its
 * own. Vectors and the patch kernel become F32, as llama.cpp needs; the rest keep their types. */
static gloam_status add(const listing *list, const char *name, const char *stored_name,
                        gguf_tensor tensor, size_t n_frames) {
    mmproj *plan = list->plan;
    size_t n_values = 1;
    for (int i = 0; i < GGUF_MAX_DIMS; i++)
        n_values *= tensor.ne[i] = MAX(tensor.ne[i], 1);
    const size_t n_rows = tensor.n_dims == 1 ? 1 : tensor.ne[tensor.n_dims - 1];
    char full[128];
    snprintf(full, sizeof full, "%s%s", list->stored_prefix, stored_name);
    TRY(checkpoint_take(&plan->pieces, list->from, full,
                        (stored_shape){1, n_rows, n_values / n_rows * n_frames}, list->error));
    const stored_matrix *stored = &((scaled_matrix *)plan->pieces.data)[count_tensors(plan)].values;
    tensor.type = tensor.n_dims == 1 || n_frames > 1 ? TYPE_F32
                  : stored->is_fp8                   ? TYPE_BF16
                                                     : stored->type;
    snprintf(full, sizeof full, "%s%s", list->prefix, name);
    char *own_name = strdup(full);
    gguf_tensor *added = own_name ? buffer_extend(&plan->tensors, sizeof tensor) : NULL;
    if (!added) {
        free(own_name);
        return FAIL_MEMORY(list->error);
    }
    tensor.name = gguf_string_of(own_name);
    *added = tensor;
    plan->bytes += quant_row_bytes(tensor.type, n_values);
    return GLOAM_OK;
}

/* Queries, keys and values stay in one tensor. */
static gloam_status add_table(const listing *list, tensor_table table) {
    for (const tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++) {
        const fused_tensor *fused = &spec->fused;
        gguf_tensor tensor = {.n_dims = spec->shape[1] ? 2 : 1,
                              .ne = {spec->shape[0], spec->shape[1]}};
        if (spec->name)
            TRY(add(list, spec->name, spec->checkpoint_name, tensor, 1));
        tensor.ne[tensor.n_dims - 1] = fused->n_rows;
        if (fused->name && fused->first_row == 0)
            TRY(add(list, fused->name, fused->checkpoint_name, tensor, 1));
    }
    return GLOAM_OK;
}

gloam_status mmproj_plan(mmproj *self, checkpoint *from, const char *name, gloam_error *error) {
    if (!checkpoint_has(from, VISION_ROOT CHECKPOINT_PATCH_KERNEL))
        return GLOAM_OK;
    const json_t *nested = member_of(from->processor_config, "image_processor");
    settings given = {member_of(from->config, "vision_config"),
                      nested ? nested : from->preprocessor_config, &self->keys, .error = error};
    const vision_config c = read_settings(&given, name);
    TRY(given.status);
    listing list = {self, from, "", VISION_ROOT, error};
    const gguf_tensor frame = {.n_dims = 4, .ne = {PATCH_SIDE, PATCH_SIDE, RGB, c.width}};
    const gguf_tensor merge = {.n_dims = 4, .ne = {MERGE_SIDE, MERGE_SIDE, c.width, c.out_width}};
    TRY(add(&list, MMPROJ_PATCH_KERNEL, CHECKPOINT_PATCH_KERNEL, frame, PATCH_FRAMES));
    TRY(add(&list, MMPROJ_PATCH_KERNEL ".1", CHECKPOINT_PATCH_KERNEL, frame, PATCH_FRAMES));
    TRY(add(&list, MMPROJ_MERGE_KERNEL, CHECKPOINT_MERGE_KERNEL, merge, 1));
    TRY(add_table(&list, vision_tensors(&c)));
    for (int32_t block = 0; block < c.n_blocks; block++) {
        snprintf(list.prefix, sizeof list.prefix, "v.blk.%d.", block);
        snprintf(list.stored_prefix, sizeof list.stored_prefix, VISION_ROOT "blocks.%d.", block);
        TRY(add_table(&list, vision_block_tensors(&c)));
    }
    TRY(checkpoint_check_taken(from, true, error));
    return metadata_status(&self->keys, error);
}

void mmproj_free(mmproj *self) {
    for (size_t i = 0; i < count_tensors(self); i++)
        free((char *)tensors_of(self)[i].name.data);
    metadata_free(&self->keys);
    buffer_free(&self->tensors);
    buffer_free(&self->pieces);
    *self = (mmproj){0};
}

/* ---- Writing ---- */

/* The first two tensors are the patch kernel's frames, which a checkpoint has side by side within
 * each colour. `values` has room for two stored rows. */
static gloam_status write_rows(gguf_writer *writer, const mmproj *self, size_t index, float *values,
                               gloam_error *error) {
    const gguf_tensor *tensor = &tensors_of(self)[index];
    const scaled_matrix *piece = (const scaled_matrix *)self->pieces.data + index;
    const bool is_frame = index < PATCH_FRAMES;
    const size_t n = is_frame ? PATCH_VALUES : piece->values.n_columns;
    for (size_t row = 0; row < piece->values.n_rows; row++) {
        scaled_matrix_read(values, piece, row, 0, piece->values.n_columns);
        for (size_t c = 0; is_frame && c < RGB; c++)
            memmove(values + c * PATCH_PLANE, values + (c * PATCH_FRAMES + index) * PATCH_PLANE,
                    PATCH_PLANE * sizeof *values);
        for (size_t i = 0; i < n; i++)
            if (!isfinite(values[i]))
                return FAIL(error, GLOAM_ERROR_NUMERIC, "tensor %.*s holds a NaN or an infinity",
                            GGUF_PRINTED(tensor->name));
        quant_format_of(tensor->type)->encode(values + n, values, n);
        TRY(gguf_writer_append(writer, values + n, quant_row_bytes(tensor->type, n), error));
    }
    return GLOAM_OK;
}

gloam_status mmproj_write(const mmproj *self, const checkpoint *from, const char *path,
                          gloam_error *error) {
    gguf_writer *writer = NULL;
    gloam_status status =
        gguf_writer_open(&writer, path, metadata_values(&self->keys), metadata_count(&self->keys),
                         tensors_of(self), count_tensors(self), error);
    for (size_t i = 0; i < count_tensors(self) && status == GLOAM_OK; i++) {
        const size_t n_columns = ((const scaled_matrix *)self->pieces.data)[i].values.n_columns;
        float *values = malloc(2 * n_columns * sizeof *values);
        status = values ? write_rows(writer, self, i, values, error) : FAIL_MEMORY(error);
        free(values);
    }
    if (checkpoint_check_unchanged(from, error) != GLOAM_OK)
        status = GLOAM_ERROR_IO;
    if (status == GLOAM_OK)
        status = gguf_writer_commit(writer, error);
    gguf_writer_close(writer);
    return status;
}
