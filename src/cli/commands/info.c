#include <stdio.h>

#include "backend/open.h"
#include "base/sizes.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "engine/engine.h"
#include "model/tensors.h"
#include "text/chat/chat.h"

#define PRINT_ROW(label, format, ...) printf("  %-16s " format "\n", label, __VA_ARGS__)

typedef struct {
    char text[32];
} size_text;

static size_text readable(size_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1024;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, amount, units[unit]);
    return size;
}

static void print_indexer(const model_config *c) {
    if (c->n_index_heads == 0) {
        PRINT_ROW("indexer", "%s", "none: attention is dense");
        return;
    }
    static const char letters[] = {
        [INDEXER_NONE] = '-', [INDEXER_FULL] = 'F', [INDEXER_SHARED] = 's'};
    char schedule[MAX_LAYERS + 1] = {0};
    for (int32_t layer = 0; layer < c->n_layers; layer++)
        schedule[layer] = letters[c->layers[layer].indexer];
    PRINT_ROW("indexer", "%d heads of %d, selecting %d positions", c->n_index_heads, c->index_dims,
              c->index_top_k);
    if (c->n_linear_heads == 0) {
        PRINT_ROW("schedule", "%s (F: Full, s: Shared)", schedule);
        return;
    }
    PRINT_ROW("schedule", "%s (F: Full, over pools of %d; -: linear)", schedule, POOL_SIZE);
    PRINT_ROW("linear", "%d heads of %d; %d residual streams", c->n_linear_heads, c->linear_dims,
              c->n_streams);
}

static void print_shape(const gloam_model *model) {
    const model_config *c = &model->config;
    printf("%s\n", model->name);
    PRINT_ROW("architecture", "%s", c->architecture);
    PRINT_ROW("layers", "%d (%d dense), of width %d", c->n_layers, c->n_dense_layers, c->width);
    if (c->layers[0].mixer == MIXER_GROUPED)
        PRINT_ROW("attention", "%d heads of %d (%d rotated); keys and values for %d", c->n_heads,
                  c->value_dims, c->rope_dims, c->n_groups);
    else
        PRINT_ROW("attention", "%d heads of %d + %d, values of %d; query rank %d, latent rank %d",
                  c->n_heads, c->nope_dims, c->rope_dims, c->value_dims, c->query_rank,
                  c->latent_rank);
    print_indexer(c);
    if (c->n_experts == 0)
        PRINT_ROW("experts", "none; dense width %d", c->dense_width);
    else
        PRINT_ROW("experts", "%d of %d, of width %d; shared width %d, dense width %d",
                  c->n_experts_used, c->n_experts, c->expert_width, c->shared_width,
                  c->dense_width);
    PRINT_ROW("MTP block", "%s",
              !c->has_mtp         ? "none"
              : model->draft_file ? "from --draft-model"
                                  : "yes");
    if (model->vision_file)
        PRINT_ROW("vision encoder", "%d blocks of width %d; %d to %d tokens an image",
                  c->vision.n_blocks, c->vision.width, c->vision.processor.min_tokens,
                  c->vision.processor.max_tokens);
    PRINT_ROW("trained context", "%d tokens", c->context);
    PRINT_ROW("vocabulary", "%d tokens", c->n_vocabulary);
    PRINT_ROW("chat format", "%s", chat_format_name(model->chat_format));
    PRINT_ROW("sampling", "temperature %g, top-p %g, top-k %d, min-p %g", c->suggested.temperature,
              c->suggested.top_p, c->suggested.top_k, c->suggested.min_p);
}

static void print_types(const gguf *file) {
    size_t counts[TYPE_ID_LIMIT] = {0}, bytes[TYPE_ID_LIMIT] = {0};
    size_t role_bytes[ROLE_COUNT] = {0};
    double role_weights[ROLE_COUNT] = {0}, n_weights = 0;
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *t = &file->tensors[i];
        counts[t->type]++;
        bytes[t->type] += t->bytes;
        const tensor_role role = tensor_role_of((text_view){t->name.data, t->name.length});
        const double n = (double)(t->ne[0] * t->ne[1] * t->ne[2] * t->ne[3]);
        role_bytes[role] += t->bytes;
        role_weights[role] += n;
        n_weights += n;
    }
    const bool is_large = n_weights >= 1e9;
    printf("\nTensors: %.1f %s weights in %s\n", n_weights / (is_large ? 1e9 : 1e6),
           is_large ? "billion" : "million", readable(file->bytes).text);
    for (uint32_t type = 0; type < TYPE_ID_LIMIT; type++)
        if (counts[type] > 0)
            PRINT_ROW(quant_format_of(type)->name, "%4zu, %s", counts[type],
                      readable(bytes[type]).text);
    for (tensor_role role = 0; role < ROLE_COUNT; role++)
        if (role_bytes[role] > 0)
            PRINT_ROW(tensor_role_name(role), "%s, at %.2f bits a weight",
                      readable(role_bytes[role]).text,
                      8 * (double)role_bytes[role] / role_weights[role]);
}

/* Under a cap, the margin is what the program and the driver take for themselves. */
static void print_total(const memory_budget *budget, size_t bytes, const char *cap) {
    PRINT_ROW(budget->capped ? "program" : "margin", "%s", readable(budget->margin).text);
    PRINT_ROW("total", "%s of %s %s%s", readable(bytes + budget->margin).text,
              readable(budget->limit).text, budget->capped ? "allowed by " : "free",
              budget->capped ? cap : "");
}

static void print_host(const engine_plan *plan) {
    if (plan->held_bytes < plan->mapped_bytes)
        PRINT_ROW("mapped weights", "%s at a time, of %s; the rest is read from the disk as needed",
                  readable(plan->held_bytes).text, readable(plan->mapped_bytes).text);
    else
        PRINT_ROW("mapped weights", "%s%s", readable(plan->held_bytes).text,
                  plan->locks_weights ? ", locked in memory" : "");
    print_total(&plan->host, plan->host_bytes + plan->held_bytes, "--ram");
}

static void print_plan(const stage_summary *stage, const gloam_model *model) {
    const engine_plan *plan = &stage->plan;
    printf("\nMemory plan on %s (%s)\n", stage->backend, stage->device);
    if (plan->passed_over.message[0])
        PRINT_ROW("not on the GPU", "%s", plan->passed_over.message);
    PRINT_ROW("context", "%d tokens, read %d at a time", plan->context, plan->chunk_rows);
    PRINT_ROW("decode rows", "%d in a batch", plan->decode_rows);
    PRINT_ROW("experts used", "%d", plan->n_experts_used);
    PRINT_ROW("drafts by MTP", "%s", plan->mtp ? "yes" : "no");
    PRINT_ROW("weights", "%s%s", readable(plan->weight_bytes).text,
              stage->host_memory ? " beyond the mapped file" : "");
    const bool is_split = plan->n_resident_experts < plan->n_routed_experts;
    if (!stage->host_memory && plan->n_routed_experts > 0)
        PRINT_ROW("routed experts", "%d of %d among them%s", plan->n_resident_experts,
                  plan->n_routed_experts, is_split ? "; the CPU has the others" : "");
    PRINT_ROW("cache", "%s, at %s a token", readable(plan->cache_bytes).text,
              readable(plan->cache_bytes_per_token).text);
    PRINT_ROW("attention rows", "%s", quant_format_of(plan->cache_type)->name);
    if (model->config.n_index_heads > 0)
        PRINT_ROW("indexer keys", "%s", quant_format_of(plan->index_cache_type)->name);
    PRINT_ROW("activations", "%s", readable(plan->activation_bytes).text);
    PRINT_ROW("scratch", "%s", readable(plan->scratch_bytes).text);
    if (is_split)
        PRINT_ROW("expert transfers", "%s", readable(plan->split_bytes).text);
    if (!stage->host_memory) {
        print_total(&plan->memory, plan_own_bytes(plan), "--vram");
        if (plan->memory_advice[0])
            PRINT_ROW("for more", "%s", plan->memory_advice);
        printf("\nMemory plan on the host\n");
        PRINT_ROW("buffers", "%s", readable(plan->host_bytes).text);
    }
    print_host(plan);
}

static void print_stages(const engine *e, const gloam_model *model) {
    if (engine_n_stages(e) == 1) {
        print_plan(engine_stages(e), model);
        return;
    }
    for (int32_t i = 0; i < engine_n_stages(e); i++) {
        const stage_summary *stage = &engine_stages(e)[i];
        printf("\nRank %d on %s: layers %d to %d", stage->rank, stage->host,
               stage->plan.layers.first, stage->plan.layers.end - 1);
        if (stage->bytes_per_s > 0)
            printf("; it reads %.1f GB/s", stage->bytes_per_s / 1e9);
        if (model->config.layers[stage->plan.layers.first].indexer == INDEXER_SHARED)
            printf("; it is also sent the indexer's selection");
        print_plan(stage, model);
    }
}

static void describe_choice(buffer *text, const selector *s, const op *o) {
    buffer_format(text, "  %-28s %s=%s\n", o->label, op_kind_name(o->kind), o->variant->name);
    for (size_t i = 0; i < s->backend->n_variants; i++) {
        const variant *other = &s->backend->variants[i];
        if (other->kind == o->kind && other != o->variant)
            buffer_format(text, "  %-28s   not %s: %s\n", "", other->name,
                          selector_passed_over(s, o, other));
    }
}

/* Layers that make the same choices for the same reasons are listed once. */
static gloam_status print_kernels(engine *e, pass_kind pass, gloam_error *error) {
    const engine_plan *plan = engine_plan_of(e);
    const int32_t n_rows = pass == PASS_DECODE ? 1 : MIN(plan->chunk_rows, plan->context);
    const op *ops;
    size_t n_ops;
    TRY(engine_describe(&ops, &n_ops, e, pass, n_rows, plan->context, error));
    buffer listed = {0}, choice_made = {0};
    for (size_t i = 0; i < n_ops; i++) {
        buffer_truncate(&choice_made, 0);
        describe_choice(&choice_made, engine_selector(e), &ops[i]);
        if (!strstr(buffer_text(&listed), buffer_text(&choice_made)))
            buffer_append_text(&listed, buffer_text(&choice_made));
    }
    printf("\nKernels in %s\n%s", pass_kind_name(pass), buffer_text(&listed));
    const bool failed = listed.failed || choice_made.failed;
    buffer_free(&listed);
    buffer_free(&choice_made);
    return failed ? FAIL_MEMORY(error) : GLOAM_OK;
}

static gloam_status print_devices(gloam_error *error) {
    buffer lines = {0};
    backend_list_devices(&lines);
    printf("Devices\n%s", buffer_text(&lines));
    const gloam_status status = buffer_status(&lines, error);
    buffer_free(&lines);
    return status;
}

gloam_status command_info(const options *args, gloam_error *error) {
    if (!args->model)
        return print_devices(error);
    gloam_model *model;
    TRY(load_whole_model(&model, args->model, args, error));
    print_shape(model);
    print_types(model->file);

    const engine_options settings = engine_options_of(args);
    engine *planned = NULL;
    gloam_status status = engine_create(&planned, model, &settings, error);
    if (status == GLOAM_OK) {
        print_stages(planned, model);
        status = print_kernels(planned, PASS_DECODE, error);
    }
    if (status == GLOAM_OK)
        status = print_kernels(planned, PASS_PREFILL, error);
    engine_close(planned);
    model_close(model);
    return status;
}
