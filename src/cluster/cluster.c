/* At each step every rank learns what all others know, and so comes to the same decision. */
#include "cluster/cluster.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/open.h"
#include "base/cores.h"
#include "base/os/mapping.h"
#include "base/os/memory.h"
#include "base/sizes.h"
#include "cluster/launcher.h"
#include "cluster/partition.h"
#include "cluster/pipeline.h"
#include "engine/identity.h"

/* Layers may take this share of a rank's free memory. The rest is its working memory. */
#define LAYERS_SHARE 0.85

enum { SETTINGS_BYTES = 2048 };

static int n_ranks(const cluster *self) {
    return link_size(self->link);
}

static int own_rank(const cluster *self) {
    return link_rank(self->link);
}

static int stage_of(const cluster *self, int rank) {
    return (rank + n_ranks(self) - 1) % n_ranks(self);
}

void cluster_free(cluster *self) {
    free(self->stages);
}

/* `items` has one of `size` bytes for each rank. Sends this rank's, and fills in the others. */
static gloam_status exchange(cluster *self, void *items, size_t size, gloam_error *error) {
    for (int rank = 0; rank < n_ranks(self); rank++) {
        buffer message = {0};
        if (rank == own_rank(self))
            continue;
        buffer_append(&message, (char *)items + own_rank(self) * size, size);
        link_send(self->link, rank, &message);
    }
    for (int rank = 0; rank < n_ranks(self); rank++) {
        buffer message;
        if (rank == own_rank(self))
            continue;
        TRY(link_receive(self->link, rank, &message, error));
        const bool fits = message.length == size;
        if (fits)
            memcpy((char *)items + rank * size, message.data, size);
        buffer_free(&message);
        if (!fits)
            return FAIL(error, GLOAM_ERROR_INPUT, "rank %d on %s runs another build of gloam", rank,
                        link_host(self->link, rank));
    }
    return GLOAM_OK;
}

/* ---- Settings ---- */

static gloam_status compare_lines(const cluster *self, int rank, const char *theirs,
                                  const char *ours, gloam_error *error) {
    while (*ours || *theirs) {
        const int n_ours = (int)strcspn(ours, "\n"), n_theirs = (int)strcspn(theirs, "\n");
        if (n_ours != n_theirs || strncmp(ours, theirs, n_ours) != 0)
            return FAIL(error, GLOAM_ERROR_INPUT, "rank %d on %s has %.*s, but rank 0 has %.*s",
                        rank, link_host(self->link, rank), n_theirs, theirs, n_ours, ours);
        ours += n_ours + (ours[n_ours] == '\n');
        theirs += n_theirs + (theirs[n_theirs] == '\n');
    }
    return GLOAM_OK;
}

gloam_status cluster_compare(cluster *self, const char *settings, gloam_error *error) {
    char(*all)[SETTINGS_BYTES] = calloc(n_ranks(self), sizeof *all);
    if (!all)
        return FAIL_MEMORY(error);
    snprintf(all[own_rank(self)], sizeof *all, "%s", settings);
    gloam_status status = exchange(self, all, sizeof *all, error);
    for (int rank = 1; rank < n_ranks(self) && status == GLOAM_OK; rank++)
        status = compare_lines(self, rank, all[rank], all[0], error);
    free(all);
    return status;
}

/* ---- What each rank has ---- */

typedef struct {
    digest model;
    uint64_t cores;
    int32_t context, n_sequences, pool_tokens, n_checkpoints, draft; /* As its flags ask. */
    /* The fields below are set once its back end is open. */
    bool is_on_host;
    char device[128], card[16];
    size_t device_bytes, host_bytes, device_cap, host_cap;
    double bytes_per_s; /* It is 0 until it is measured. */
} rank_report;

typedef struct {
    cluster *cluster;
    const gloam_model *model;
    engine_options options; /* This rank's own. */
    rank_report *reports;   /* Indexed by rank. */
    layer_range *ranges;    /* Indexed by stage. */
} cluster_planner;

typedef bool rank_predicate(const rank_report *, const rank_report *);

static bool always(const rank_report *a, const rank_report *b) {
    (void)a, (void)b;
    return true;
}

static bool same_cores(const rank_report *a, const rank_report *b) {
    return a->cores == b->cores;
}

static bool same_card(const rank_report *a, const rank_report *b) {
    return !a->is_on_host && memcmp(a->card, b->card, sizeof a->card) == 0;
}

static bool same_kind(const rank_report *a, const rank_report *b) {
    return strcmp(a->device, b->device) == 0;
}

static bool is_neighbour(const cluster_planner *p, int rank, int other, rank_predicate *alike) {
    const rank_link *link = p->cluster->link;
    return other != rank && strcmp(link_host(link, rank), link_host(link, other)) == 0 &&
           alike(&p->reports[rank], &p->reports[other]);
}

/* Counts the other ranks on the same host for which `alike` is true. */
static int32_t n_neighbours(const cluster_planner *p, int rank, rank_predicate *alike) {
    int32_t count = 0;
    for (int other = 0; other < n_ranks(p->cluster); other++)
        count += is_neighbour(p, rank, other, alike);
    return count;
}

static gloam_status share_reports(const cluster_planner *p, gloam_error *error) {
    return exchange(p->cluster, p->reports, sizeof *p->reports, error);
}

/* Opening and comparing a model touch all of its layers, which this rank will not need again. */
static void evict_file(const gguf *file) {
    for (size_t i = 0; file && i < file->n_parts; i++)
        os_evict(file->parts[i].bytes, file->parts[i].size);
}

static gloam_status compare_ranks(cluster_planner *p, gloam_error *error) {
    const cluster *self = p->cluster;
    engine_options *options = &p->options;
    p->reports[own_rank(self)] = (rank_report){identity_of_contents(p->model->file),
                                               launcher_cores(),
                                               options->context,
                                               options->n_sequences,
                                               options->pool_tokens,
                                               options->n_checkpoints,
                                               .draft = options->draft};
    evict_file(p->model->file);
    TRY(share_reports(p, error));
    for (int rank = 1; rank < n_ranks(self); rank++)
        if (!digest_equals(p->reports[rank].model, p->reports[0].model))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "rank %d on %s has a different model file than rank 0", rank,
                        link_host(self->link, rank));
    if (n_ranks(self) > p->model->config.n_layers)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "there are %d ranks, and the model has only %d layers", n_ranks(self),
                    p->model->config.n_layers);
    options->context = p->reports[0].context;
    options->n_sequences = p->reports[0].n_sequences;
    options->pool_tokens = p->reports[0].pool_tokens;
    options->n_checkpoints = p->reports[0].n_checkpoints;
    options->draft = p->reports[0].draft;
    for (int other = 0; other < own_rank(self); other++)
        options->stage.gpu += is_neighbour(p, own_rank(self), other, always);
    if (options->n_threads == 0)
        options->n_threads =
            MAX(cores_choose("").n_threads / (1 + n_neighbours(p, own_rank(self), same_cores)), 1);
    return GLOAM_OK;
}

static gloam_status report_device(const cluster_planner *p, backend *device, gloam_error *error) {
    const cluster *self = p->cluster;
    rank_report *own = &p->reports[own_rank(self)];
    own->is_on_host = device->host_memory;
    memcpy(own->device, device->device, sizeof own->device);
    memcpy(own->card, device->card, sizeof own->card);
    own->device_bytes = device->free_bytes(device);
    own->host_bytes = os_free_bytes();
    own->device_cap = p->options.vram_bytes;
    own->host_cap = p->options.ram_bytes;
    TRY(share_reports(p, error));
    if (self->layer_counts || n_neighbours(p, 0, same_kind) == n_ranks(self) - 1)
        return GLOAM_OK;
    peak_rates peak;
    TRY(device->measure_peak(device, &peak, error));
    own->bytes_per_s = peak.bytes_per_s;
    return share_reports(p, error);
}

static gloam_status gather_reports(cluster_planner *p, gloam_error *error) {
    TRY(compare_ranks(p, error));
    const backend_options settings = {p->options.n_threads, .gpu = p->options.stage.gpu};
    backend *device;
    TRY(backend_open(&device, NULL, p->options.backend, &settings, error));
    const gloam_status status = report_device(p, device, error);
    device->close(device);
    return status;
}

/* ---- The division ---- */

static double share_of(size_t free_bytes, int32_t n_beside, size_t cap) {
    return LAYERS_SHARE * (double)MIN(free_bytes / (1 + n_beside), cap ? cap : SIZE_MAX);
}

/* Identical devices of one host count as equally fast, whatever noise their measurements had. */
static stage_capacity capacity_of(const cluster_planner *p, int rank) {
    const rank_report *it = &p->reports[rank];
    double speed = it->bytes_per_s > 0 ? it->bytes_per_s : 1;
    for (int other = 0; other < n_ranks(p->cluster); other++)
        if (is_neighbour(p, rank, other, same_kind))
            speed = MAX(speed, p->reports[other].bytes_per_s);
    const double host = share_of(it->host_bytes, n_neighbours(p, rank, always), it->host_cap);
    const double own = share_of(it->device_bytes, n_neighbours(p, rank, same_card), it->device_cap);
    return it->is_on_host ? (stage_capacity){speed, host, host}
                          : (stage_capacity){speed, own, own + host};
}

static gloam_status choose_ranges(const cluster_planner *p, gloam_error *error) {
    const cluster *self = p->cluster;
    layer_cost costs[MAX_LAYERS];
    stage_capacity capacities[MAX_LAYERS];
    const bool with_mtp = p->options.draft != 0 && p->model->config.has_mtp;
    TRY(partition_measure(costs, p->model, with_mtp, p->options.context, error));
    for (int rank = 0; rank < n_ranks(self); rank++)
        capacities[stage_of(self, rank)] = capacity_of(p, rank);
    return partition_choose(p->ranges, capacities, n_ranks(self), costs, p->model->config.n_layers,
                            error);
}

static gloam_status use_given_ranges(const cluster_planner *p, gloam_error *error) {
    const cluster *self = p->cluster;
    int32_t end = 0;
    for (int stage = 0; stage < n_ranks(self); stage++) {
        p->ranges[stage].first = end;
        p->ranges[stage].end = end += self->layer_counts[(stage + 1) % n_ranks(self)];
    }
    if (end != p->model->config.n_layers)
        return FAIL(error, GLOAM_ERROR_INPUT, "--layers adds up to %d, but the model has %d layers",
                    end, p->model->config.n_layers);
    return GLOAM_OK;
}

/* ---- The plans ---- */

/* Leaves every stage's summary in the cluster. */
static gloam_status share_plans(const cluster_planner *p, const worker *planned,
                                gloam_error *error) {
    cluster *self = p->cluster;
    const int rank = own_rank(self);
    stage_summary *own = &self->stages[rank];
    *own = worker_summary(planned);
    own->rank = rank;
    own->copy = identity_of_copy(p->model->file);
    own->bytes_per_s = p->reports[rank].bytes_per_s;
    snprintf(own->host, sizeof own->host, "%s", link_host(self->link, rank));
    TRY(exchange(self, self->stages, sizeof *own, error));
    self->stages[n_ranks(self)] = self->stages[0];
    return GLOAM_OK;
}

static gloam_status agree(const cluster_planner *p, worker *planned, gloam_error *error) {
    const cluster *self = p->cluster;
    TRY(share_plans(p, planned, error));
    engine_plan least = planned->plan;
    for (const stage_summary *stage = self->stages; stage < self->stages + n_ranks(self); stage++) {
        least.context = MIN(least.context, stage->plan.context);
        least.chunk_rows = MIN(least.chunk_rows, stage->plan.chunk_rows);
        least.decode_rows = MIN(least.decode_rows, stage->plan.decode_rows);
        least.n_pages = MIN(least.n_pages, stage->plan.n_pages);
    }
    TRY(placement_narrow(&planned->placement, &least, error));
    return share_plans(p, planned, error);
}

static gloam_status plan_stage(worker **created, cluster_planner *p, gloam_error *error) {
    cluster *self = p->cluster;
    stage_options *stage = &p->options.stage;
    TRY(gather_reports(p, error));
    TRY((self->layer_counts ? use_given_ranges : choose_ranges)(p, error));
    stage->n_stages = n_ranks(self);
    stage->layers = p->ranges[stage_of(self, own_rank(self))];
    stage->n_beside_on_host = n_neighbours(p, own_rank(self), always);
    stage->n_beside_on_gpu = n_neighbours(p, own_rank(self), same_card);
    TRY(worker_create(created, p->model, &p->options, error));
    return agree(p, *created, error);
}

static gloam_status plan_together(worker **created, cluster *self, const gloam_model *model,
                                  const engine_options *options, gloam_error *error) {
    assert(!self->stages);
    cluster_planner p = {self, model, *options, calloc(n_ranks(self), sizeof *p.reports),
                         calloc(n_ranks(self), sizeof *p.ranges)};
    self->stages = calloc(n_ranks(self) + 1, sizeof *self->stages);
    *created = NULL;
    const gloam_status status =
        p.reports && p.ranges && self->stages ? plan_stage(created, &p, error) : FAIL_MEMORY(error);
    if (status != GLOAM_OK) {
        worker_close(*created);
        *created = NULL;
    }
    free(p.reports);
    free(p.ranges);
    return status;
}

gloam_status cluster_open_executor(executor **opened, const gloam_model *model,
                                   const engine_options *options, gloam_error *error) {
    cluster *self = options->executor_context;
    worker *last;
    TRY(plan_together(&last, self, model, options, error));
    return pipeline_open(opened, last, self->link, self->stages + 1, error);
}

gloam_status cluster_follow(worker **stage, cluster *self, const gloam_model *model,
                            const engine_options *options, gloam_error *error) {
    TRY(plan_together(stage, self, model, options, error));
    return pipeline_follow(*stage, self->link, self->stages + 1, error);
}
