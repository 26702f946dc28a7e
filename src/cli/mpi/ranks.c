#include "cli/ranks.h"

#include "base/os/signals.h"
#include "cli/models/load.h"
#include "cluster/cluster.h"
#include "cluster/launcher.h"

static const char *or_default(const char *text) {
    return text ? text : "by default";
}

/* All that every rank must be given alike. */
static void list_settings(buffer *lines, const command *chosen, const options *args) {
    const engine_options *asked = &args->engine;
    buffer_format(lines, "version %s\nthe command %s\n", GLOAM_VERSION, chosen->name);
    buffer_format(lines, "--ctx-size %d\n--ubatch-size %d\n", asked->context, asked->chunk_rows);
    buffer_format(lines, "--cache-type %s\n", or_default(asked->cache_type));
    buffer_format(lines, "--index-cache-type %s\n", or_default(asked->index_cache_type));
    buffer_format(lines, "--max-experts %d\n", asked->max_experts);
    buffer_format(lines, "--min-expert-weight %.9g\n", asked->min_expert_weight);
    buffer_format(lines, "--placement %s\n--rank-timeout %d\n", or_default(args->placement),
                  args->rank_timeout);
    buffer_append_text(lines, args->layer_counts.count ? "--layers" : "no --layers");
    for (size_t i = 0; i < args->layer_counts.count; i++)
        buffer_format(lines, "%c%d", i ? ',' : ' ', args->layer_counts.items[i]);
}

static gloam_status compare_settings(cluster *ranks, const command *chosen, const options *args,
                                     gloam_error *error) {
    buffer lines = {0};
    list_settings(&lines, chosen, args);
    const gloam_status status =
        lines.failed ? FAIL_MEMORY(error) : cluster_compare(ranks, buffer_text(&lines), error);
    buffer_free(&lines);
    const size_t n_counts = args->layer_counts.count;
    if (status == GLOAM_OK && n_counts > 0 && n_counts != (size_t)link_size(ranks->link))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "--layers needs a number for each of the %d ranks, and has %zu",
                    link_size(ranks->link), n_counts);
    return status;
}

static gloam_status lead(cluster *ranks, const command *chosen, const options *args,
                         gloam_error *error) {
    gloam_status status = compare_settings(ranks, chosen, args, error);
    if (status == GLOAM_OK)
        status = chosen->run(args, error);
    const gloam_status ending = link_close(ranks->link, status == GLOAM_OK ? error : NULL);
    return status == GLOAM_OK ? ending : status;
}

/* It speaks for itself only if rank 0 is lost. */
static gloam_status follow(cluster *ranks, const command *chosen, const options *args,
                           gloam_error *error) {
    /* mpirun signals every rank, and rank 0 needs the others to finish and to save its cache. */
    os_ignore_terminate();
    gloam_model *model = NULL;
    worker *stage = NULL;
    gloam_status status = compare_settings(ranks, chosen, args, error);
    if (status == GLOAM_OK && args->engine.open_executor)
        status = load_model(&model, args->model, NULL, &args->engine, error);
    if (model) {
        const engine_options settings = engine_options_of(args);
        status = cluster_follow(&stage, ranks, model, &settings, error);
    }
    if (status != GLOAM_OK && link_status(ranks->link, NULL) == GLOAM_OK)
        link_report(ranks->link, error);
    status = link_close(ranks->link, error);
    worker_close(stage);
    model_close(model);
    return status;
}

gloam_status ranks_run(const command *chosen, options *args, gloam_error *error) {
    if ((chosen->bit & IN_STAGES) && !args->model)
        return FAIL(error, GLOAM_ERROR_INPUT, "in gloam-mpi, %s needs a model", chosen->name);
    launcher_unbind();
    args->has_forwarded_input = true;
    rank_link *link;
    const bool has_stages = chosen->bit & IN_STAGES; /* Otherwise no rank depends on another. */
    TRY(link_open(&link, has_stages ? args->rank_timeout : INT32_MAX, error));
    cluster ranks = {link,
                     .layer_counts = args->layer_counts.count ? args->layer_counts.items : NULL};
    if (has_stages && link_size(link) > 1) {
        args->engine.open_executor = cluster_open_executor;
        args->engine.executor_context = &ranks;
    }
    const gloam_status status = (link_rank(link) == 0 ? lead : follow)(&ranks, chosen, args, error);
    cluster_free(&ranks);
    return status;
}
