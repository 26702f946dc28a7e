#include "engine/identity.h"

#include <xxhash.h>

#include "base/sizes.h"

enum { SAMPLE_BYTES = 1024, CONTENTS_BYTES = 128 << 20 };

#define MIX(id, value) digest_extend(id, &(value), sizeof(value))

/* Reading all of the weights would take minutes, so only the start of each tensor counts. */
static digest mix_contents(digest id, const gguf *file, size_t sample_bytes) {
    for (const gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        const XXH128_hash_t contents = XXH3_128bits(value->data, value->bytes);
        id = MIX(digest_extend(id, value->key.data, value->key.length), contents);
    }
    for (const gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors;
         tensor++) {
        const XXH128_hash_t sample = XXH3_128bits(tensor->data, MIN(tensor->bytes, sample_bytes));
        id = digest_extend(id, tensor->name.data, tensor->name.length);
        id = MIX(MIX(MIX(id, tensor->type), tensor->ne), sample);
    }
    return id;
}

digest identity_of_contents(const gguf *file) {
    return mix_contents((digest){0}, file, MAX(CONTENTS_BYTES / file->n_tensors, SAMPLE_BYTES));
}

/* A file's inode and change time catch an edit past the samples. Unlike the modification time, they
 * cannot be set back or copied to another file. */
digest identity_of_copy(const gguf *file) {
    digest id = {0};
    for (const mapped_file *part = file->parts; part < file->parts + file->n_parts; part++)
        id = MIX(MIX(MIX(id, part->info.inode), part->info.changed_ns), part->info.modified_ns);
    return id;
}

static digest mix_file(digest id, const gguf *file) {
    const digest copy = identity_of_copy(file);
    return mix_contents(MIX(id, copy), file, SAMPLE_BYTES);
}

/* Rows depend on where experts ran, which only a fixed placement promises to repeat. */
static int32_t placement_of(const engine_plan *plan, const engine_options *options) {
    const int32_t n_absent = plan->n_routed_experts - plan->n_resident_experts;
    return n_absent && !options->fixed_placement ? -1 : n_absent;
}

/* Where layers are cut changes no row, as long as all stages compute alike from the same file. The
 * last stage is this process. */
static digest mix_stages(digest id, const engine *eng, const engine_options *options) {
    const stage_summary *own = &engine_stages(eng)[engine_n_stages(eng) - 1];
    for (const stage_summary *stage = engine_stages(eng); stage < own; stage++) {
        if (!digest_equals(stage->copy, own->copy))
            id = MIX(id, stage->copy);
        const int32_t placement = placement_of(&stage->plan, options);
        if (strcmp(stage->backend, engine_backend(eng)->name) != 0 ||
            placement != placement_of(engine_plan_of(eng), options))
            id = MIX(MIX(digest_extend_text(id, stage->backend), stage->plan.layers), placement);
    }
    return id;
}

digest identity_of(const gloam_model *model, const engine *eng, const engine_options *options) {
    const engine_plan *plan = engine_plan_of(eng);
    const int32_t settings[] = {plan->cache_type, plan->index_cache_type, plan->mtp,
                                plan->n_experts_used, placement_of(plan, options)};
    digest id = mix_file(digest_extend_text((digest){0}, GLOAM_VERSION), model->file);
    if (model->vision_file)
        id = mix_file(id, model->vision_file);
    if (model->draft_file)
        id = mix_file(id, model->draft_file);
    for (size_t i = 0; i < options->n_kernels; i++)
        id = digest_extend_text(id, options->kernels[i]);
    id = mix_stages(digest_extend_text(id, engine_backend(eng)->name), eng, options);
    return MIX(MIX(id, settings), options->min_expert_weight);
}
