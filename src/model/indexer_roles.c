/* Finds which layers run an indexer of their own. Files say so in four ways, or not at all. */
#include "base/sizes.h"
#include "model/loader.h"
#include "model/tensors.h"

/* Some GLM-5.2 files differ from GLM-5.1's only in their context, which then implies the roles. */
enum { GLM_5_2_CONTEXT = 1 << 20, GLM_5_2_FREQUENCY = 4, GLM_5_2_OFFSET = 3 };

enum { DEFAULT_OFFSET = 2 };

/* Returns the name of a layer's first indexer tensor that is present, or absent, or else NULL. */
static const char *find_indexer_tensor(const loader *load, int32_t layer, bool is_present) {
    const loader block = loader_at(load, layer);
    const tensor_table table = layer_tensors(&load->model->config, layer);
    for (const tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++)
        if (view_starts_with(view_of(spec->name), view_of("indexer")) &&
            (loader_find(&block, spec->name) != NULL) == is_present)
            return spec->name;
    return NULL;
}

/* Returns INDEXER_NONE for an entry that means neither Full nor Shared. */
static indexer_role next_role(const gguf_value *list, const void **cursor, int32_t layer) {
    int64_t flag = -1;
    if (list->type == GGUF_STRING) {
        const gguf_string word = gguf_next_string(cursor);
        if (gguf_string_is(word, "full") || gguf_string_is(word, "shared"))
            flag = gguf_string_is(word, "full");
    } else if (!gguf_integer_at(&flag, list, layer)) {
        return INDEXER_NONE;
    }
    return flag == 1 ? INDEXER_FULL : flag == 0 ? INDEXER_SHARED : INDEXER_NONE;
}

static gloam_status follow_list(model_config *config, const gguf_value *list, gloam_error *error) {
    const size_t count = list->is_array ? list->count : 0, n_layers = config->n_layers;
    if (count != n_layers)
        return FAIL(
            error, GLOAM_ERROR_INPUT,
            "the indexer schedule %.*s lists %zu layers, but the model has %zu: layer %zu %s",
            GGUF_PRINTED(list->key), count, n_layers, MIN(count, n_layers),
            count < n_layers ? "has no entry" : "is not in the trunk");
    const void *cursor = list->data;
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        config->layers[layer].indexer = next_role(list, &cursor, layer);
        if (config->layers[layer].indexer == INDEXER_NONE)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "the indexer schedule %.*s makes layer %d neither Full nor Shared",
                        GGUF_PRINTED(list->key), layer);
    }
    return GLOAM_OK;
}

static void follow_formula(model_config *config, int32_t frequency, int32_t offset) {
    for (int32_t layer = 0; layer < config->n_layers; layer++)
        config->layers[layer].indexer =
            MAX(layer - offset + 1, 0) % frequency == 0 ? INDEXER_FULL : INDEXER_SHARED;
}

/* Layers without any indexer tensor are Shared. Returns whether there is one. */
static bool follow_tensors(const loader *load) {
    model_config *config = &load->model->config;
    bool any_shared = false;
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        config->layers[layer].indexer = INDEXER_SHARED;
        if (find_indexer_tensor(load, layer, true))
            config->layers[layer].indexer = INDEXER_FULL;
        any_shared |= config->layers[layer].indexer == INDEXER_SHARED;
    }
    return any_shared;
}

static gloam_status find_schedule(const loader *load) {
    model_config *config = &load->model->config;
    const gguf_value *list =
        gguf_find(load->file, loader_key(load, "attention.indexer.types").text);
    if (list)
        return follow_list(config, list, load->error);
    int32_t frequency = 0, offset = DEFAULT_OFFSET;
    TRY(loader_integer(&frequency, load, "attention.indexer.top_k_frequency", 1, MAX_LAYERS));
    TRY(loader_integer(&offset, load, "attention.indexer.skip_top_k_offset", 0, MAX_LAYERS));
    if (frequency > 0)
        follow_formula(config, frequency, offset);
    else if (!follow_tensors(load) && config->context >= GLM_5_2_CONTEXT)
        follow_formula(config, GLM_5_2_FREQUENCY, GLM_5_2_OFFSET);
    return GLOAM_OK;
}

/* Every latent layer of a hybrid is Full. Its list may have an entry for the MTP block too. */
static gloam_status check_hybrid(const loader *load) {
    const model_config *config = &load->model->config;
    const gguf_value *list =
        gguf_find(load->file, loader_key(load, "attention.indexer.types").text);
    const size_t count = list && list->is_array ? MIN(list->count, (size_t)config->n_layers) : 0;
    const void *cursor = list ? list->data : NULL;
    for (int32_t layer = 0; (size_t)layer < count; layer++)
        if (next_role(list, &cursor, layer) != INDEXER_FULL &&
            config->layers[layer].mixer != MIXER_LINEAR)
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                        "the indexer schedule %.*s does not make layer %d Full, as a model with "
                        "linear attention needs",
                        GGUF_PRINTED(list->key), layer);
    return GLOAM_OK;
}

gloam_status indexer_roles_read(const loader *load) {
    model_config *config = &load->model->config;
    if (config->family->is_hybrid)
        return check_hybrid(load);
    TRY(find_schedule(load));
    if (config->layers[0].indexer != INDEXER_FULL)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "the indexer schedule makes layer 0 Shared, but no layer below it has a "
                    "selection to share");
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        const char *missing = find_indexer_tensor(load, layer, false);
        if (config->layers[layer].indexer == INDEXER_SHARED)
            /* No file states this, but all such models do it. */
            config->mtp_shares_selection = true;
        else if (missing)
            return FAIL(load->error, GLOAM_ERROR_INPUT,
                        "the indexer schedule makes layer %d Full, but tensor blk.%d.%s is missing",
                        layer, layer, missing);
    }
    return GLOAM_OK;
}
