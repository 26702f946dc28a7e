#include "model/vision.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "model/loader.h"

#define DS4_ARCHITECTURE "glm5-next-vision"

/* A vision file that is being read. ds4's has the checkpoint's tensors, under their own names. */
typedef struct {
    loader load;
    bool is_ds4;
    char prefix[48];
} vision_loader;

/* ---- Settings ---- */

/* Each setting has one key in llama.cpp's files, and another in ds4's. */
static full_name key_of(const vision_loader *self, const char *clip, const char *ds4) {
    full_name key;
    snprintf(key.text, sizeof key.text, self->is_ds4 ? DS4_ARCHITECTURE ".%s" : "clip.vision.%s",
             self->is_ds4 ? ds4 : clip);
    return key;
}

static gloam_status require_key(const loader *load, const char *key) {
    return gguf_find(load->file, key)
               ? GLOAM_OK
               : FAIL(load->error, GLOAM_ERROR_INPUT, "key %s is missing", key);
}

/* The key may be absent if `count` has a default. */
static gloam_status read_count(int32_t *count, const loader *load, full_name key, int64_t min,
                               int64_t max) {
    int64_t wide = *count;
    if (wide == 0)
        TRY(require_key(load, key.text));
    TRY(gguf_get_integer(&wide, load->file, key.text, min, max, load->error));
    *count = (int32_t)wide;
    return GLOAM_OK;
}

static gloam_status read_positive(float *real, const loader *load, full_name key) {
    TRY(require_key(load, key.text));
    return gguf_get_real(real, load->file, key.text, 1e-30F, 1e30F, load->error);
}

static gloam_status read_channels(float channels[RGB], const loader *load, full_name key,
                                  float above) {
    const gguf_value *value = gguf_find(load->file, key.text);
    bool is_sound = value && value->type == GGUF_F32 && value->count == RGB;
    if (is_sound)
        memcpy(channels, value->data, RGB * sizeof *channels);
    for (size_t c = 0; c < RGB; c++)
        is_sound &= channels[c] > above && isfinite(channels[c]);
    return is_sound ? GLOAM_OK
                    : FAIL(load->error, GLOAM_ERROR_INPUT,
                           "key %s must have a valid F32 value for each of 3 colours", key.text);
}

/* Unsloth's first files state no limits, so the defaults are those of the published processor. */
static gloam_status read_processor(image_processor *processor, const vision_loader *self) {
    const loader *load = &self->load;
    const int32_t unit = self->is_ds4 ? 1 : TOKEN_PIXELS;
    int32_t least = DEFAULT_MIN_IMAGE_TOKENS * unit, most = DEFAULT_MAX_IMAGE_TOKENS * unit;
    TRY(read_count(&most, load, key_of(self, "image_max_pixels", "image.max_tokens"), unit,
                   (int64_t)MAX_IMAGE_TOKENS * unit));
    TRY(read_count(&least, load, key_of(self, "image_min_pixels", "image.min_tokens"), unit,
                   (int64_t)MAX_IMAGE_TOKENS * unit));
    *processor = (image_processor){least / unit, .max_tokens = most / unit};
    TRY(read_count(&(int32_t){PATCH_SIDE}, load, key_of(self, "patch_size", "patch_size"),
                   PATCH_SIDE, PATCH_SIDE));
    TRY(read_count(&(int32_t){MERGE_SIDE}, load,
                   key_of(self, "spatial_merge_size", "spatial_merge_size"), MERGE_SIDE,
                   MERGE_SIDE));
    TRY(read_channels(processor->mean, load, key_of(self, "image_mean", "image.mean"), -INFINITY));
    return read_channels(processor->deviation, load, key_of(self, "image_std", "image.std"), 0);
}

/* Later tensors are looked for in that block, or outside the blocks. */
static void move_to(vision_loader *self, int32_t block) {
    if (block == NO_LAYER)
        snprintf(self->prefix, sizeof self->prefix, "%s", self->is_ds4 ? VISION_ROOT : "");
    else
        snprintf(self->prefix, sizeof self->prefix,
                 self->is_ds4 ? VISION_ROOT "blocks.%d." : "v.blk.%d.", block);
    self->load.prefix = self->prefix;
}

static gloam_status measure(int32_t *size, const vision_loader *self, const char *clip,
                            const char *ds4, int axis) {
    return loader_measure(size, &self->load, self->is_ds4 ? ds4 : clip, axis, NULL);
}

static gloam_status read_shape(vision_config *config, vision_loader *self) {
    const loader *load = &self->load;
    TRY(read_count(&config->n_blocks, load, key_of(self, "block_count", "block_count"), 1,
                   MAX_LAYERS));
    TRY(read_count(&config->n_heads, load,
                   key_of(self, "attention.head_count", "attention.head_count"), 1, MAX_DIMENSION));
    move_to(self, NO_LAYER);
    TRY(measure(&config->width, self, "v.post_ln.weight", "post_layernorm.weight", 0));
    TRY(measure(&config->out_width, self, "mm.gate.weight", "merger.gate_proj.weight", 0));
    TRY(measure(&config->merger_width, self, "mm.gate.weight", "merger.gate_proj.weight", 1));
    move_to(self, 0);
    TRY(measure(&config->ffn_width, self, "ffn_gate.weight", "mlp.gate_proj.weight", 1));
    config->has_biases = loader_find(load, self->is_ds4 ? "attn.qkv.bias" : "attn_qkv.bias");
    config->head_dims = config->width / config->n_heads;
    if (config->out_width != load->model->config.width)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "its embeddings have %d values, and the model's have %d", config->out_width,
                    load->model->config.width);
    if (config->width % (4 * config->n_heads) ||
        (config->out_width | config->merger_width | config->ffn_width) % 2)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "its heads must be multiples of 4, and its other widths even");
    return GLOAM_OK;
}

static gloam_status read_config(vision_config *config, vision_loader *self) {
    const loader *load = &self->load;
    TRY(read_shape(config, self));
    TRY(read_positive(
        &config->eps, load,
        key_of(self, "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")));
    const full_name clamp = key_of(self, "swiglu_clamp", "swiglu_limit");
    const full_name limit = key_of(self, "swiglu_limit", "swiglu_limit");
    TRY(read_positive(&config->ffn_limit, load, gguf_find(load->file, limit.text) ? limit : clamp));
    const tokenizer *vocab = load->model->tokenizer;
    config->placeholder = tokenizer_find_added(vocab, IMAGE_PLACEHOLDER);
    if (config->placeholder == NO_TOKEN || tokenizer_find_added(vocab, IMAGE_START) == NO_TOKEN ||
        tokenizer_find_added(vocab, IMAGE_END) == NO_TOKEN)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "the model lacks one of the tokens " IMAGE_START IMAGE_PLACEHOLDER IMAGE_END);
    return read_processor(&config->processor, self);
}

/* ---- Tensors ---- */

static gloam_status find_kernel(const gguf_tensor **kernel, bool *is_known, const loader *load,
                                const char *name, const int64_t ne[GGUF_MAX_DIMS]) {
    TRY(loader_require(kernel, load, name));
    if ((*kernel)->stored)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED, "tensor %s cannot be %s", name,
                    (*kernel)->stored->name);
    if (memcmp((*kernel)->ne, ne, sizeof(*kernel)->ne) != 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "tensor %s%s does not have the shape that the rest of the encoder needs",
                    load->prefix, name);
    is_known[*kernel - load->file->tensors] = true;
    return GLOAM_OK;
}

/* A patch is the same picture in both of the kernel's frames, so the two are added. ds4 keeps them
 * in one tensor, side by side within each colour. Rows are padded with zeros. */
static gloam_status bind_patch_kernel(matrix *bound, bool *is_known, const vision_loader *self,
                                      int32_t width) {
    enum { PLANE = PATCH_SIDE * PATCH_SIDE };
    const loader *load = &self->load;
    const int64_t apart[] = {PATCH_SIDE, PATCH_SIDE, RGB, width};
    const int64_t together[] = {PATCH_SIDE, PATCH_SIDE, PATCH_FRAMES, (int64_t)RGB * width};
    float *rows = weights_keep(load, sizeof(float) * PATCH_INPUTS * width), plane[PLANE];
    if (!rows)
        return FAIL_MEMORY(load->error);
    for (size_t frame = 0; frame < PATCH_FRAMES; frame++) {
        const gguf_tensor *kernel;
        TRY(find_kernel(&kernel, is_known, load,
                        self->is_ds4 ? CHECKPOINT_PATCH_KERNEL
                        : frame      ? MMPROJ_PATCH_KERNEL ".1"
                                     : MMPROJ_PATCH_KERNEL,
                        self->is_ds4 ? together : apart));
        for (size_t i = 0; i < (size_t)RGB * width; i++) {
            const size_t stored = self->is_ds4 ? i * PATCH_FRAMES + frame : i;
            quant_format_of(kernel->type)
                ->decode(plane,
                         (const char *)kernel->data + stored * quant_row_bytes(kernel->type, PLANE),
                         PLANE);
            for (size_t j = 0; j < PLANE; j++)
                rows[i / RGB * PATCH_INPUTS + i % RGB * PLANE + j] += plane[j];
        }
    }
    *bound = (matrix){rows,  TYPE_F32, PATCH_INPUTS,
                      width, 1,        .plane_bytes = sizeof(float) * PATCH_INPUTS * width};
    return GLOAM_OK;
}

/* A row of the kernel is [channel][patch], and its input is a token's patches one after another. */
static gloam_status bind_merge_kernel(matrix *bound, bool *is_known, const vision_loader *self,
                                      const vision_config *config) {
    const loader *load = &self->load;
    const gguf_tensor *kernel;
    TRY(find_kernel(&kernel, is_known, load,
                    self->is_ds4 ? CHECKPOINT_MERGE_KERNEL : MMPROJ_MERGE_KERNEL,
                    (int64_t[]){MERGE_SIDE, MERGE_SIDE, config->width, config->out_width}));
    char *to = weights_keep(load, kernel->bytes);
    if (!to)
        return FAIL_MEMORY(load->error);
    *bound = (matrix){to,
                      kernel->type,
                      TOKEN_PATCHES * config->width,
                      config->out_width,
                      1,
                      .plane_bytes = kernel->bytes};
    const size_t size = quant_row_bytes(kernel->type, 1), row_bytes = size * bound->n_in;
    for (size_t row = 0; row < (size_t)bound->n_out; row++)
        for (size_t patch = 0; patch < TOKEN_PATCHES; patch++)
            for (size_t at = patch * size; at < row_bytes; at += TOKEN_PATCHES * size, to += size)
                memcpy(to, (const char *)kernel->data + row * row_bytes + at, size);
    return GLOAM_OK;
}

/* The two kernels have no names in the table, since they are rearranged. */
static gloam_status bind_table(void *weights, bool *is_known, const vision_loader *self,
                               tensor_table table) {
    for (tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++) {
        if (self->is_ds4) {
            spec->name = spec->checkpoint_name;
            spec->fused.name = spec->fused.checkpoint_name;
        }
        if (!spec->name && spec->fused.name)
            TRY(loader_require(&(const gguf_tensor *){NULL}, &self->load, spec->fused.name));
        else if (!spec->name)
            spec->presence = UNUSED;
    }
    weights_mark_known(is_known, &self->load, table);
    return weights_bind_table(weights, &self->load, table);
}

static gloam_status bind_weights(vision_weights *bound, vision_loader *self,
                                 const vision_config *config) {
    const loader *load = &self->load;
    bool *is_known = weights_keep(load, load->file->n_tensors * sizeof *is_known);
    bound->blocks = weights_keep(load, config->n_blocks * sizeof *bound->blocks);
    if (!is_known || !bound->blocks)
        return FAIL_MEMORY(load->error);
    move_to(self, NO_LAYER);
    TRY(bind_table(bound, is_known, self, vision_tensors(config)));
    TRY(bind_patch_kernel(&bound->patch.weights, is_known, self, config->width));
    TRY(bind_merge_kernel(&bound->merge.weights, is_known, self, config));
    for (int32_t block = 0; block < config->n_blocks; block++) {
        move_to(self, block);
        TRY(bind_table(&bound->blocks[block], is_known, self, vision_block_tensors(config)));
    }
    for (size_t i = 0; i < load->file->n_tensors; i++)
        if (!is_known[i])
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                        "tensor %.*s is not supported, and the answers would be wrong without it",
                        GGUF_PRINTED(load->file->tensors[i].name));
    return GLOAM_OK;
}

/* ---- The whole ---- */

static bool has_text(const gguf *file, const char *key, const char *text) {
    gguf_string value = gguf_string_of("");
    (void)gguf_get_string(&value, file, key, NULL);
    return gguf_string_is(value, text);
}

bool vision_is_expected(const gguf *file) {
    gguf_string name = gguf_string_of("");
    const model_family *family;
    (void)gguf_get_string(&name, file, "general.architecture", NULL);
    return family_of_architecture(&family, (text_view){name.data, name.length}, NULL) == GLOAM_OK &&
           family->has_vision;
}

/* Unsloth's first files say "glm5next". Some of GLM-5.2's say "glm5v" too, with other tensors. */
bool vision_is_encoder(const gguf *file) {
    return has_text(file, "general.architecture", DS4_ARCHITECTURE) ||
           has_text(file, "clip.projector_type", MMPROJ_PROJECTOR) ||
           has_text(file, "clip.projector_type", "glm5next");
}

static gloam_status read_encoder(gloam_model *model, const gguf *file, gloam_error *error) {
    if (!model->config.family->has_vision)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "a %s model takes no images",
                    model->config.architecture);
    if (!vision_is_encoder(file))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "it is neither GLM-5.3-Flash's mmproj file nor ds4's vision encoder");
    vision_loader self = {{model, file, NO_LAYER, .error = error},
                          .is_ds4 = has_text(file, "general.architecture", DS4_ARCHITECTURE)};
    vision_config config = {0};
    vision_weights weights = {0};
    TRY(read_config(&config, &self));
    TRY(bind_weights(&weights, &self, &config));
    TRY(gguf_check_unchanged(file, error));
    model->config.vision = config;
    model->weights.vision = weights;
    return GLOAM_OK;
}

gloam_status vision_attach(gloam_model *model, const char *path, gloam_error *error) {
    gguf *file;
    TRY(gguf_open(&file, path, error));
    const gloam_status status = read_encoder(model, file, error);
    if (status == GLOAM_OK) {
        model->vision_file = file;
        return GLOAM_OK;
    }
    error_prefix(error, "%s cannot read images for this model", path);
    gguf_close(file);
    return status;
}

gloam_status vision_require(const gloam_model *model, gloam_error *error) {
    if (model->vision_file)
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the model %s cannot read an image: %s",
                model->name,
                model->config.family->has_vision
                    ? "its vision encoder is not loaded; name the mmproj file with --mmproj"
                    : "it has no vision encoder");
}
