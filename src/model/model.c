#include "model/model.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/family.h"
#include "model/loader.h"
#include "text/utf8.h"

void model_close(gloam_model *model) {
    if (!model)
        return;
    weights_free(model);
    tokenizer_close(model->tokenizer);
    gguf_close(model->vision_file);
    gguf_close(model->draft_file);
    gguf_close(model->file);
    free(model->path);
    free(model);
}

gloam_status model_check_files(const gloam_model *model, gloam_error *error) {
    TRY(gguf_check_unchanged(model->file, error));
    TRY(gguf_check_unchanged(model->vision_file, error));
    return gguf_check_unchanged(model->draft_file, error);
}

gloam_status model_check_architecture(text_view name, gloam_error *error) {
    return family_of_architecture(&(const model_family *){NULL}, name, error);
}

/* A name goes to terminals and into JSON, so it must be UTF-8 without control characters. */
static bool is_plain_text(gguf_string text) {
    for (size_t i = 0; i < text.length; i++)
        if (iscntrl((unsigned char)text.data[i]))
            return false;
    return utf8_is_valid((text_view){text.data, text.length});
}

static gloam_status read_name(gloam_model *model, gloam_error *error) {
    gguf_string name = {0};
    TRY(gguf_get_string(&name, model->file, "general.name", error));
    if (name.length == 0 || name.length >= sizeof model->name || !is_plain_text(name))
        name = gguf_string_of(model->config.architecture);
    snprintf(model->name, sizeof model->name, "%.*s", (int)name.length, name.data);
    return GLOAM_OK;
}

static gloam_status read_text_side(const loader *load) {
    gloam_model *model = load->model;
    gloam_error *error = load->error;
    TRY(tokenizer_open(&model->tokenizer, model->file, error));
    if (tokenizer_size(model->tokenizer) != model->config.n_vocabulary)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the vocabulary has %d tokens, but tensor token_embd.weight has %d rows",
                    tokenizer_size(model->tokenizer), model->config.n_vocabulary);
    model->chat_format = chat_format_of(model->file, model->config.family->chat_format);
    const char *tag = chat_format_rules(model->chat_format)->role_start;
    if (tag && tokenizer_find_added(model->tokenizer, tag) == NO_TOKEN)
        loader_warn(load, "the model was not made for ChatML or Granite's tags, so it may chat "
                          "poorly; its own format is not built in");
    return read_name(model, error);
}

static gloam_status read_model(gloam_model *model, bool with_own_mtp, gloam_error *error) {
    const loader load = {model, model->file, NO_LAYER, .error = error};
    loader of_keys = load;
    of_keys.is_key_read = calloc(model->file->n_values + 1, sizeof(bool));
    const gloam_status status = of_keys.is_key_read ? config_read(&of_keys) : FAIL_MEMORY(error);
    free(of_keys.is_key_read);
    TRY(status);
    TRY(weights_bind_trunk(&load));
    if (with_own_mtp)
        TRY(weights_bind_mtp(&load));
    return read_text_side(&load);
}

static gloam_status attach_draft(gloam_model *model, const char *path, gloam_error *error) {
    TRY(gguf_open(&model->draft_file, path, error));
    gloam_status status =
        weights_bind_mtp(&(loader){model, model->draft_file, NO_LAYER, .error = error});
    if (status == GLOAM_OK && !model->config.has_mtp)
        status = FAIL(
            error, GLOAM_ERROR_INPUT,
            "it has no MTP block for a model of %d layers (tensor blk.%d.nextn.eh_proj.weight)",
            model->config.n_layers, model->config.n_layers);
    if (status != GLOAM_OK)
        error_prefix(error, "%s cannot draft for this model", path);
    return status;
}

/* Takes over `file`. `path` is NULL if that is in memory. */
static gloam_status open_from(gloam_model **opened, gguf *file, const char *path,
                              const char *draft_path, gloam_error *error) {
    gloam_model *model = calloc(1, sizeof *model);
    if (!model) {
        gguf_close(file);
        return FAIL_MEMORY(error);
    }
    model->file = file;
    model->path = strdup(path ? path : "");
    gloam_status status = model->path ? read_model(model, !draft_path, error) : FAIL_MEMORY(error);
    if (status != GLOAM_OK)
        error_prefix(error, "%s", path ? path : "the model in memory");
    else if (draft_path)
        status = attach_draft(model, draft_path, error);
    if (model_check_files(model, error) != GLOAM_OK)
        status = GLOAM_ERROR_IO;
    if (status == GLOAM_OK)
        *opened = model;
    else
        model_close(model);
    return status;
}

gloam_status model_open(gloam_model **model, const char *path, const char *draft_path,
                        gloam_error *error) {
    gguf *file;
    *model = NULL;
    TRY(gguf_open(&file, path, error));
    return open_from(model, file, path, draft_path, error);
}

gloam_status model_open_memory(gloam_model **model, const void *bytes, size_t size,
                               const char *draft_path, gloam_error *error) {
    gguf *file;
    *model = NULL;
    TRY(gguf_open_memory(&file, bytes, size, error));
    return open_from(model, file, NULL, draft_path, error);
}
