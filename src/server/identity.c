#include "server/identity.h"

#include "base/sizes.h"
#include "engine/stage.h"

enum { SAMPLE_BYTES = 1024, CONTENTS_BYTES = 128 << 20 };

#define MIX(id, value) prefix_id_of(id, &(value), sizeof(value))

static prefix_id mix_text(prefix_id id, const char *text) {
    return prefix_id_of(id, text, strlen(text));
}

/* Reading all of the weights would take minutes. The start of each tensor tells models apart. */
static prefix_id mix_contents(prefix_id id, const gguf *file, size_t sample_bytes) {
    for (const gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        id = prefix_id_of(id, value->key.data, value->key.length);
        id = prefix_id_of(id, value->data, value->bytes);
    }
    for (const gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors;
         tensor++) {
        id = prefix_id_of(id, tensor->name.data, tensor->name.length);
        id = MIX(MIX(id, tensor->type), tensor->ne);
        id = prefix_id_of(id, tensor->data, MIN(tensor->bytes, sample_bytes));
    }
    return id;
}

prefix_id identity_of_contents(const gguf *file) {
    return mix_contents((prefix_id){0}, file, MAX(CONTENTS_BYTES / file->n_tensors, SAMPLE_BYTES));
}

/* The time of a file catches an edit past the samples. */
static prefix_id mix_file(prefix_id id, const gguf *file) {
    for (size_t i = 0; i < file->n_parts; i++)
        id = MIX(id, file->parts[i].info.modified_ns);
    return mix_contents(id, file, SAMPLE_BYTES);
}

/* Rows depend on where experts ran, which only a fixed placement promises to repeat. */
static int32_t placement_of(const engine_plan *plan, const engine_options *options) {
    const int32_t n_absent = plan->n_routed_experts - plan->n_resident_experts;
    return n_absent && !options->fixed_placement ? -1 : n_absent;
}

/* Where layers are cut changes no row, as long as all stages compute alike. */
static prefix_id mix_stages(prefix_id id, const engine *runner, const engine_options *options) {
    const ring *others = engine_ring(runner);
    for (int32_t i = 0; others && i < others->n_stages; i++) {
        const stage_summary *stage = &others->stages[i];
        const int32_t placement = placement_of(&stage->plan, options);
        if (strcmp(stage->backend, engine_backend(runner)->name) != 0 ||
            placement != placement_of(engine_plan_of(runner), options))
            id = MIX(MIX(mix_text(id, stage->backend), stage->layers), placement);
    }
    return id;
}

prefix_id identity_of(const gloam_model *model, const engine *runner,
                      const engine_options *options) {
    const engine_plan *plan = engine_plan_of(runner);
    const int32_t settings[] = {plan->cache_type, plan->index_cache_type, plan->mtp,
                                plan->n_experts_used, placement_of(plan, options)};
    prefix_id id = mix_file(mix_text((prefix_id){0}, GLOAM_VERSION), model->file);
    if (model->draft_file)
        id = mix_file(id, model->draft_file);
    for (size_t i = 0; i < options->n_kernels; i++)
        id = mix_text(id, options->kernels[i]);
    id = mix_stages(mix_text(id, engine_backend(runner)->name), runner, options);
    return MIX(MIX(id, settings), options->min_expert_weight);
}
