#include "convert/checkpoint_source.h"

#include <stdio.h>

#include "convert/checkpoint.h"
#include "convert/checkpoint_config.h"
#include "convert/checkpoint_tokenizer.h"

typedef struct {
    model_source *source;
    const model_config *config;
    int32_t layer;
    bool is_dropped; /* Tensors are checked, and not added. */
    gloam_error *error;
} listing;

typedef struct {
    char text[160];
    bool is_present;
} stored_name;

/* The first of the family's names for it that the checkpoint has, or else the first of all. */
static stored_name find_stored(const listing *list, const char *name, int64_t plane) {
    stored_name first = {0};
    const char *spelling;
    for (size_t i = 0; name && (spelling = family_spelling(list->config->family, name, i)); i++) {
        /* In a model with a vision tower, the text model lies one level down. */
        const char *root = list->config->family->is_hybrid ? "model.language_model." : "model.";
        char block[48] = "";
        if (list->layer != NO_LAYER) {
            snprintf(block, sizeof block, "%slayers.%d.", root, list->layer);
        } else if (view_starts_with(view_of(spelling), view_of("model."))) {
            snprintf(block, sizeof block, "%s", root);
            spelling += strlen("model.");
        }
        stored_name found;
        const char *star = strchr(spelling, '*');
        if (star)
            snprintf(found.text, sizeof found.text, "%s%.*s%d%s", block, (int)(star - spelling),
                     spelling, (int)plane, star + 1);
        else
            snprintf(found.text, sizeof found.text, "%s%s", block, spelling);
        found.is_present = checkpoint_has(list->source->checkpoint, found.text);
        if (found.is_present)
            return found;
        if (i == 0)
            first = found;
    }
    return first;
}

/* Its pieces are the next that will be added to the source. */
static source_tensor tensor_of(const listing *list, const tensor_spec *spec) {
    source_tensor tensor = {.n_columns = spec->shape[0],
                            .n_rows = tensor_rows(spec),
                            .n_planes = tensor_planes(spec),
                            .n_dims = 1 + (spec->shape[1] > 0) + (spec->shape[2] > 0),
                            .role = spec->role,
                            .is_negated_exp = spec->is_negated_exp,
                            .first_piece = list->source->pieces.length / sizeof(scaled_matrix),
                            .stored_plane_rows = tensor_rows(spec)};
    if (spec->is_rotated && !list->config->family->rope_halves)
        tensor.paired_head_dims = list->config->value_dims;
    const char *name = family_spelling(list->config->family, spec->name, 0);
    if (list->layer == NO_LAYER)
        snprintf(tensor.name, sizeof tensor.name, "%s", name);
    else
        snprintf(tensor.name, sizeof tensor.name, "blk.%d.%s", list->layer, name);
    return tensor;
}

static gloam_status add(const listing *list, source_tensor tensor) {
    model_source *source = list->source;
    TRY(buffer_status(&source->pieces, list->error));
    const stored_matrix *stored =
        &((const scaled_matrix *)source->pieces.data)[tensor.first_piece].values;
    tensor.type = stored->is_fp8 ? TYPE_BF16 : stored->type;
    if (!list->is_dropped)
        buffer_append(&source->tensors, &tensor, sizeof tensor);
    return buffer_status(&source->tensors, list->error);
}

static gloam_status add_fused(const listing *list, const tensor_spec *spec, const char *name) {
    source_tensor tensor = tensor_of(list, spec);
    tensor.stored_plane_rows = spec->fused.n_rows;
    tensor.first_stored_row = spec->fused.first_row;
    tensor.is_transposed = spec->fused.is_transposed;
    const stored_shape shape = {tensor.n_planes, tensor.stored_plane_rows,
                                spec->shape[tensor.is_transposed]};
    TRY(checkpoint_take(&list->source->pieces, list->source->checkpoint, name, shape, list->error));
    return add(list, tensor);
}

/* Where a GGUF file is free to have a tensor or not, config.json may say which. */
static presence stored_presence(const json_t *config, const tensor_spec *spec) {
    if (spec->role == ROLE_HEAD)
        return json_is_true(json_object_get(config, "tie_word_embeddings")) ? OPTIONAL : REQUIRED;
    if (spec->presence == OPTIONAL && view_ends_with(view_of(spec->name), view_of(".bias")))
        return json_is_true(json_object_get(config, "attention_bias")) ? REQUIRED : ABSENT;
    return spec->presence;
}

static gloam_status add_stored(const listing *list, const tensor_spec *spec) {
    const stored_name own = find_stored(list, spec->checkpoint_name, 0);
    const stored_name fused = find_stored(list, spec->fused.checkpoint_name, 0);
    const presence wanted = stored_presence(list->source->checkpoint->config, spec);
    if (wanted == ABSENT || (wanted < EXPECTED && !own.is_present && !fused.is_present))
        return GLOAM_OK;
    if (!spec->checkpoint_name || (!own.is_present && fused.is_present))
        return add_fused(list, spec, fused.text);
    const source_tensor tensor = tensor_of(list, spec);
    const size_t n_together = strchr(spec->checkpoint_name, '*') ? 1 : tensor.n_planes;
    for (int64_t plane = 0; plane < tensor_planes(spec); plane += (int64_t)n_together)
        TRY(checkpoint_take(&list->source->pieces, list->source->checkpoint,
                            find_stored(list, spec->checkpoint_name, plane).text,
                            (stored_shape){n_together, tensor.n_rows, tensor.n_columns},
                            list->error));
    return add(list, tensor);
}

/* The one tensor that follows from config.json, and is not stored. */
static gloam_status add_rope_divisors(const listing *list, const tensor_spec *spec) {
    model_source *source = list->source;
    if (source->rope_divisors.length == 0)
        return GLOAM_OK;
    const source_tensor tensor = tensor_of(list, spec);
    const scaled_matrix piece = {.values = {.data = (const uint8_t *)source->rope_divisors.data,
                                            .n_rows = 1,
                                            .n_columns = tensor.n_columns,
                                            .type = TYPE_F32}};
    buffer_append(&source->pieces, &piece, sizeof piece);
    return add(list, tensor);
}

static gloam_status add_table(const listing *list, tensor_table table) {
    for (const tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++)
        TRY(spec->checkpoint_name || spec->fused.checkpoint_name ? add_stored(list, spec)
                                                                 : add_rope_divisors(list, spec));
    return GLOAM_OK;
}

/* Fine-tunes often declare an MTP block that they lack, so the tensors decide. */
static void count_blocks(model_source *source, model_config *config, mtp_choice mtp) {
    const listing block = {source, config, config->n_layers, false, NULL};
    config->has_mtp =
        config->family->has_mtp && find_stored(&block, "eh_proj.weight", 0).is_present;
    const bool writes_mtp = config->has_mtp && mtp != MTP_DROP;
    source->n_blocks = config->n_layers + writes_mtp;
    char key[96];
    snprintf(key, sizeof key, "%s.block_count", config->architecture);
    metadata_add_count(&source->keys, key, source->n_blocks);
    snprintf(key, sizeof key, "%s.nextn_predict_layers", config->architecture);
    if (writes_mtp)
        metadata_add_count(&source->keys, key, 1);
}

gloam_status source_open_checkpoint(model_source *source, const char *folder, mtp_choice mtp,
                                    gloam_error *error) {
    model_config config;
    TRY(checkpoint_open(&source->checkpoint, folder, error));
    TRY(checkpoint_read_config(&config, source, source->checkpoint->config, error));
    checkpoint_read_sampling(&source->keys, source->checkpoint->generation_config);
    count_blocks(source, &config, mtp);
    checkpoint_list_layers(source, &config);
    TRY(checkpoint_read_tokenizer(source, &config, error));
    TRY(metadata_status(&source->keys, error));
    if (mtp == MTP_ALONE && !config.has_mtp)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s has no MTP block", folder);

    listing list = {source, &config, NO_LAYER, false, error};
    TRY(add_table(&list, model_tensors(&config)));
    list.is_dropped = mtp == MTP_ALONE;
    for (list.layer = 0; list.layer < config.n_layers; list.layer++)
        TRY(add_table(&list, layer_tensors(&config, list.layer)));
    list.is_dropped = mtp == MTP_DROP;
    if (config.has_mtp) {
        TRY(add_table(&list, layer_tensors(&config, list.layer)));
        TRY(add_table(&list, mtp_tensors(&config)));
    }
    return checkpoint_check_taken(source->checkpoint, false, error);
}
