#include "cli/models/load.h"

#include <math.h>

#include "base/os/clock.h"
#include "base/os/process.h"
#include "check/self_test.h"
#include "cli/models/demo.h"
#include "cli/models/locate.h"
#include "cli/terminal/output.h"
#include "engine/engine.h"
#include "model/vision.h"
#include "model/vision_search.h"

static gloam_status open_named(gloam_model **model, const char *name, const char *draft_path,
                               const engine_options *limits, bool finds_vision,
                               gloam_error *error) {
    located_model found = {0};
    gloam_status status = locate_gguf(&found, name, limits, error);
    if (status == GLOAM_OK)
        status = model_open(model, buffer_text(&found.path), draft_path, error);
    if (status == GLOAM_OK && finds_vision)
        vision_search(*model, buffer_text(&found.path));
    located_free(&found);
    return status;
}

static gloam_status open_any(gloam_model **model, const char *name, const char *draft_path,
                             const engine_options *limits, bool finds_vision, gloam_error *error) {
    const text_view demo = demo_file();
    if (strcmp(name, DEMO_MODEL) == 0)
        TRY(model_open_memory(model, demo.bytes, demo.length, draft_path, error));
    else
        TRY(open_named(model, name, draft_path, limits, finds_vision, error));
    for (int i = 0; i < (*model)->n_warnings; i++)
        fprintf(stderr, "gloam: warning: %s\n", (*model)->warnings[i]);
    return GLOAM_OK;
}

gloam_status load_model(gloam_model **model, const char *name, const char *draft_path,
                        const engine_options *limits, gloam_error *error) {
    return open_any(model, name, draft_path, limits, false, error);
}

gloam_status load_whole_model(gloam_model **model, const char *name, const options *args,
                              gloam_error *error) {
    TRY(open_any(model, name, args->draft_model, &args->engine, !args->mmproj && !args->no_mmproj,
                 error));
    const gloam_status status =
        args->mmproj ? vision_attach(*model, args->mmproj, error) : GLOAM_OK;
    if (status != GLOAM_OK) {
        model_close(*model);
        *model = NULL;
    }
    return status;
}

void load_print_notes(const options *args, const gloam_model *model) {
    if (strcmp(args->model, DEMO_MODEL) == 0)
        fputs(
            "demo is a toy: a 5 MB model that greets, tells fairy tales and knows nothing else.\n",
            stderr);
    if (args->engine.draft != 0 && model->config.trained_with_mtp && !model->config.has_mtp)
        fputs("gloam: this file has no MTP block to draft with. Name a GGUF that has one with "
              "--draft-model, or pass --draft 0.\n",
              stderr);
}

engine_options engine_options_of(const options *args) {
    engine_options settings = args->engine;
    settings.kernels = args->kernels.items;
    settings.n_kernels = args->kernels.count;
    settings.fixed_placement = strcmp(args->placement, "fixed") == 0;
    settings.self_test = self_test_kernels;
    return settings;
}

sampling sampling_of(const options *args, const gloam_model *model) {
    const sampling suggested = model->config.suggested;
    const sampling *asked = &args->how;
    const uint32_t any_seed =
        (uint32_t)random_at((uint64_t)clock_date_ns(), (uint64_t)os_process_id());
    return (sampling){
        .seed = args->seed < 0 ? any_seed : (uint64_t)args->seed,
        .temperature = asked->temperature < 0 ? suggested.temperature : asked->temperature,
        .top_p = asked->top_p < 0 ? suggested.top_p : asked->top_p,
        .min_p = asked->min_p < 0 ? suggested.min_p : asked->min_p,
        .top_k = asked->top_k < 0 ? suggested.top_k : asked->top_k,
    };
}

static bool show_upload(void *bar, size_t done, size_t total) {
    progress_show(bar, done, total);
    return true;
}

/* Tells the user of each choice in the plan that costs speed. `who` starts each line. */
static void note_placement(const char *who, const engine_plan *plan) {
    if (plan->passed_over.message[0])
        fprintf(stderr, "%s: running on the CPU: %s\n", who, plan->passed_over.message);
    if (plan->n_resident_experts < plan->n_routed_experts)
        fprintf(stderr, "%s: the GPU holds %d of %d routed experts, beside %d tokens of context\n",
                who, plan->n_resident_experts, plan->n_routed_experts, plan->context);
    if (plan->n_resident_experts < plan->n_routed_experts && plan->memory_advice[0])
        fprintf(stderr, "%s: %s\n", who, plan->memory_advice);
    if (plan->held_bytes < plan->mapped_bytes)
        fprintf(stderr, "%s: main memory holds %.1f of the weights' %.1f GiB at a time\n", who,
                ldexp((double)plan->held_bytes, -30), ldexp((double)plan->mapped_bytes, -30));
}

static void note_placements(const engine *loaded) {
    for (int32_t i = 0; i < engine_n_stages(loaded); i++) {
        const stage_summary *stage = &engine_stages(loaded)[i];
        char who[sizeof stage->host + 32] = "gloam";
        if (engine_n_stages(loaded) > 1)
            snprintf(who, sizeof who, "gloam: rank %d on %s", stage->rank, stage->host);
        note_placement(who, &stage->plan);
    }
}

static gloam_status measure_and_load(engine *planned, peak_rates *peak, gloam_error *error) {
    backend *device = engine_backend(planned);
    if (peak)
        TRY(device->measure_peak(device, peak, error));
    return engine_load(planned, error);
}

gloam_status load_measured_engine(engine **opened, peak_rates *peak, const gloam_model *model,
                                  engine_options settings, gloam_error *error) {
    progress_bar bar = progress_begin("Loading");
    settings.progress = show_upload;
    settings.user = &bar;
    engine *made = NULL;
    gloam_status status = engine_create(&made, model, &settings, error);
    if (status == GLOAM_OK)
        status = measure_and_load(made, peak, error);
    progress_end(&bar);
    if (status == GLOAM_OK)
        note_placements(made);
    else
        engine_close(made);
    *opened = status == GLOAM_OK ? made : NULL;
    return status;
}

gloam_status load_engine(engine **opened, const gloam_model *model, engine_options settings,
                         gloam_error *error) {
    return load_measured_engine(opened, NULL, model, settings, error);
}
