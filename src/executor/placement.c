/* When not everything fits, a default context is shortened first, but only down to a useful length.
 * Then weights are offloaded: a GPU leaves routed experts to the CPU, and the host pages mapped
 * weights from the disk. */
#include "executor/placement.h"

#include <stdio.h>

#include "base/os/memory.h"

enum {
    SMALLEST_DEFAULT_CONTEXT = 512,
    USEFUL_CONTEXT = 32768,
    SMALLEST_DEFAULT_CHUNK = 256,
    /* The host's memory outside the plan holds programs, stacks, tokens and logits. */
    HOST_SLACK_BYTES = 64 << 20,
    /* A GPU's driver takes this much more of it, as it loads kernels and records graphs. */
    DRIVER_SLACK_BYTES = 256 << 20
};

/* The state of the search for a plan that fits. */
typedef struct {
    placement *placement;
    const engine_options *options;
    int32_t chunk_rows;
    size_t movable_bytes; /* The weights that can be offloaded. */
    size_t least_bytes;   /* The memory that offloading them needs. */
} plan_search;

/* Takes the tighter of two limits: the free memory less a margin, or the cap less `own_bytes`. */
static memory_budget budget_of(size_t free_bytes, size_t cap, size_t own_bytes) {
    const size_t margin = MIN(free_bytes / 16, (size_t)1 << 30);
    if (cap && cap + margin < free_bytes + own_bytes)
        return (memory_budget){cap, own_bytes, true};
    return (memory_budget){free_bytes, margin, false};
}

static size_t left_after(const memory_budget *budget, size_t bytes) {
    return budget->limit - MIN(budget->limit, budget->margin + bytes);
}

static bool has_room(const plan_search *f, size_t bytes) {
    const engine_plan *plan = f->placement->plan;
    return plan->memory.margin + plan_own_bytes(plan) + bytes <= plan->memory.limit;
}

static bool holds_all(const plan_search *f) {
    return f->options->n_absent_experts == 0 && has_room(f, f->movable_bytes);
}

/* ---- The context and the chunk ---- */

static int32_t pages_per_sequence(const placement *self) {
    return CEIL_DIV(self->plan->context, PAGE_ROWS);
}

static void lay_out(placement *self) {
    buffers_lay_out(self->buffers, self->plan, self->backend, self, NULL);
}

/* Sizes the cache, the activations and the scratch memory. */
static gloam_status size_for_context(placement *self, int32_t context, int32_t chunk_rows,
                                     gloam_error *error) {
    engine_plan *plan = self->plan;
    plan->context = context;
    plan->chunk_rows = MIN(chunk_rows, context);
    plan->n_pages = self->pool_tokens
                        ? MAX(pages_per_sequence(self), CEIL_DIV(self->pool_tokens, PAGE_ROWS))
                        : plan->n_sequences * pages_per_sequence(self);
    lay_out(self);
    return programs_scratch_bytes(&plan->scratch_bytes, self->programs, error);
}

/* The cache may be a single allocation, so the back end's limit on those applies. */
static size_t most_cache_bytes(const placement *self) {
    const size_t most = self->backend->most_allocation_bytes;
    return most ? most : SIZE_MAX;
}

static bool fits_one_buffer(const placement *self, size_t bytes) {
    return !self->backend->max_buffer_bytes || bytes <= self->backend->max_buffer_bytes;
}

static bool cache_fits_buffers(const placement *self) {
    for (int32_t i = 0; i < self->buffers->n_cache_blocks; i++)
        if (!fits_one_buffer(self, self->buffers->cache_block_bytes[i]))
            return false;
    return true;
}

/* Whether the context fits. Past USEFUL_CONTEXT, all weights must fit beside it. Below that, those
 * that can be offloaded must have at least as much room as the cache. */
static bool suits(const plan_search *f) {
    const engine_plan *plan = f->placement->plan;
    return plan->cache_bytes <= most_cache_bytes(f->placement) &&
           cache_fits_buffers(f->placement) &&
           has_room(f, plan->context > USEFUL_CONTEXT
                           ? f->movable_bytes
                           : MIN(f->movable_bytes, f->least_bytes + plan->cache_bytes));
}

/* Shortens the plan's context to the longest that suits, in whole pages. */
static gloam_status cut_context(const plan_search *f, gloam_error *error) {
    int32_t n_too_many = pages_per_sequence(f->placement);
    int32_t n_pages = MIN(SMALLEST_DEFAULT_CONTEXT / PAGE_ROWS, n_too_many);
    while (n_too_many - n_pages > 1) {
        const int32_t middle = (n_pages + n_too_many) / 2;
        TRY(size_for_context(f->placement, middle * PAGE_ROWS, f->chunk_rows, error));
        *(suits(f) ? &n_pages : &n_too_many) = middle;
    }
    return size_for_context(f->placement, n_pages * PAGE_ROWS, f->chunk_rows, error);
}

/* ---- Routed experts ---- */

static int32_t n_layers_loaded(const placement *self) {
    return self->model->config.n_layers + self->plan->mtp;
}

static ffn *routed_of(const placement *self, int32_t layer) {
    ffn *routed = &self->resident.weights.layers[layer].routed;
    return routed->gate.data ? routed : NULL;
}

static int32_t count_routed(const placement *self) {
    int32_t count = 0;
    for (int32_t layer = 0; layer < n_layers_loaded(self); layer++)
        count += routed_of(self, layer) ? self->model->config.n_experts : 0;
    return count;
}

/* Every layer keeps the same share, since each has a few experts that are used most. */
static void keep_experts(placement *self, int32_t n_kept) {
    const int32_t n_experts = self->model->config.n_experts;
    self->plan->n_resident_experts = n_kept;
    for (int32_t i = 0, n_left = self->plan->n_routed_experts; n_left > 0; i++) {
        const ffn *routed = routed_of(self, i);
        if (!routed)
            continue;
        const int32_t share = n_kept / (n_left / n_experts);
        device_weights_keep_experts(&self->resident, routed, share);
        if (self->split.layers) {
            self->split.layers[i].held = share < n_experts ? routed : NULL;
            residency_start(&self->split.layers[i].residents, n_experts, share);
        }
        n_kept -= share;
        n_left -= n_experts;
    }
    self->plan->weight_bytes = device_weights_bytes(&self->resident, self->backend);
}

static gloam_status open_split(const plan_search *f, gloam_error *error) {
    placement *self = f->placement;
    const model_config *config = &self->model->config;
    split_close(&self->split);
    self->split = (expert_split){.n_layers = n_layers_loaded(self),
                                 .width = config->width,
                                 .n_slots = self->plan->n_experts_used,
                                 .chunk_rows = self->plan->chunk_rows,
                                 .decode_rows = self->plan->decode_rows,
                                 .fixed = f->options->fixed_placement};
    TRY(split_open(&self->split, f->options->n_threads, error));
    for (int32_t i = 0; i < self->split.n_layers; i++) {
        const rms_norm norm = {self->resident.weights.layers[i].ffn_norm, config->rms_eps};
        if (routed_of(self, i))
            TRY(split_add_layer(&self->split, i, routed_of(self, i), norm, error));
    }
    return GLOAM_OK;
}

/* Keeps as many experts on the GPU as fit, and leaves the others to the CPU. */
static void split_experts(const plan_search *f) {
    placement *self = f->placement;
    self->split.spare_bytes = self->plan->scratch_bytes;
    const split_bytes cost = self->backend->split_cost(self->backend, &self->split);
    self->plan->mixes_passes = false;
    self->plan->split_bytes = cost.own;
    self->plan->host_bytes = cost.host + self->split.cpu_scratch_bytes;
    int32_t n_fitting = 0;
    /* A layer that lacked no expert would take other kernels, and round differently. */
    const int32_t n_layers = self->plan->n_routed_experts / self->model->config.n_experts;
    const int32_t n_absent = f->options->n_absent_experts ? f->options->n_absent_experts : n_layers;
    int32_t n_too_many = self->plan->n_routed_experts + 1 - n_absent;
    while (n_too_many - n_fitting > 1) {
        const int32_t middle = (n_fitting + n_too_many) / 2;
        keep_experts(self, middle);
        *(has_room(f, 0) ? &n_fitting : &n_too_many) = middle;
    }
    keep_experts(self, n_fitting);
}

static bool can_split(const placement *self) {
    return self->backend->start_split && self->plan->n_routed_experts > 0;
}

/* ---- Mapped weights ---- */

/* The pager must hold all that one operation reads, whose matrices begin and end inside blocks. */
static size_t least_paged_bytes(const placement *self) {
    const size_t ends = (size_t)2 * MAX_MATRICES * PAGER_BLOCK_BYTES;
    return MIN(self->resident.largest_part_bytes + ends, self->plan->mapped_bytes);
}

static gloam_status page_file(pager *pages, const gguf *file, gloam_error *error) {
    for (size_t i = 0; file && i < file->n_parts; i++)
        TRY(pager_add(pages, &file->parts[i], error));
    return GLOAM_OK;
}

static gloam_status page_weights(placement *self, size_t room, gloam_error *error) {
    self->plan->held_bytes = MAX(room, least_paged_bytes(self));
    TRY(pager_open(&self->pager, self->plan->held_bytes, error));
    self->backend->pager = self->split.pager = self->pager;
    TRY(page_file(self->pager, self->model->file, error));
    TRY(page_file(self->pager, self->model->vision_file, error));
    return page_file(self->pager, self->model->draft_file, error);
}

/* Huge pages spare the CPU a walk of the page tables for every 4 KB of weights. They may bring in
 * any part of the file, so all of it must fit. */
static void prefer_huge_pages(const gguf *file, size_t room) {
    for (size_t i = 0; file->bytes <= room && i < file->n_parts; i++)
        os_prefer_huge_pages(file->parts[i].bytes, file->parts[i].size);
}

/* Locked memory is lost to every other program, so a quarter of the room must remain. */
static void lock_weights(placement *self, size_t room) {
    const gguf *file = self->model->file;
    const size_t bytes =
        file->bytes + (self->model->draft_file ? self->model->draft_file->bytes : 0);
    if (file->n_parts == 0 || bytes > room || bytes > os_free_bytes() / 4 * 3)
        return;
    self->split.files = file->parts;
    self->split.n_files = file->n_parts;
    self->plan->mapped_bytes = self->plan->held_bytes = bytes;
    self->plan->locks_weights = true;
}

/* ---- Refusals ---- */

static double mebibytes(size_t bytes) {
    return (double)bytes / (1 << 20);
}

/* `flag` names the cap, `parts` says what the needed bytes are for, and `raise` may say how to get
 * more memory. */
static gloam_status refuse(const memory_budget *budget, const char *where, const char *flag,
                           size_t needed, const char *parts, const char *advice, const char *raise,
                           gloam_error *error) {
    char limit[64], remedy[128] = "free some memory";
    if (budget->capped) {
        snprintf(limit, sizeof limit, "%s allows %.1f MiB", flag, mebibytes(budget->limit));
        snprintf(remedy, sizeof remedy, "raise %s to %zuM", flag, needed / (1 << 20) + 2);
    } else {
        snprintf(limit, sizeof limit, "%.1f MiB are free", mebibytes(budget->limit));
        if (*raise)
            snprintf(remedy, sizeof remedy, "see whether it fits once %s", raise);
    }
    return FAIL(error, GLOAM_ERROR_MEMORY,
                "not enough memory on %s: %.1f MiB are needed (%s) and %s; %s, or %s", where,
                mebibytes(needed), parts, limit, remedy, advice);
}

static gloam_status refuse_plan(const plan_search *f, gloam_error *error) {
    placement *self = f->placement;
    const engine_plan *plan = self->plan;
    const bool on_host = self->backend->host_memory;
    const size_t least = MIN(f->least_bytes, f->movable_bytes);
    const size_t weights = plan->weight_bytes + (on_host ? least : 0);
    const size_t needed = plan->memory.margin + plan_own_bytes(plan) + least;
    char parts[256];
    snprintf(
        parts, sizeof parts, "weights %.1f%s, cache %.1f for %d x %d tokens, working memory %.1f",
        mebibytes(weights), can_split(self) ? " without the routed experts" : "",
        mebibytes(plan->cache_bytes), self->pool_tokens ? 1 : plan->n_sequences,
        MAX(plan->context, self->pool_tokens), mebibytes(needed - weights - plan->cache_bytes));
    /* If the rest does not fit by itself, a shorter context would not help. */
    const bool is_too_large = needed - plan->cache_bytes >= plan->memory.limit ||
                              plan->context <= SMALLEST_DEFAULT_CONTEXT;
    return refuse(&plan->memory, on_host ? "the host" : self->backend->device,
                  on_host ? "--ram" : "--vram", needed, parts,
                  !is_too_large ? "use a shorter context, fewer sequences or a smaller cache type"
                  : on_host     ? "use a smaller model file"
                                : "use a smaller model file or --backend cpu",
                  plan->memory_advice, error);
}

static gloam_status refuse_host(const placement *self, gloam_error *error) {
    const engine_plan *plan = self->plan;
    const size_t weights = least_paged_bytes(self), rest = plan->host.margin + plan->host_bytes;
    char parts[128];
    snprintf(parts, sizeof parts, "weights %.1f, working memory %.1f", mebibytes(weights),
             mebibytes(rest));
    return refuse(&plan->host, "the host", "--ram", weights + rest, parts,
                  "use a smaller model file", "", error);
}

/* ---- The whole ---- */

static gloam_status fit_context(plan_search *f, gloam_error *error) {
    placement *self = f->placement;
    const int32_t asked = f->options->context;
    TRY(size_for_context(self, asked ? asked : self->model->config.context, f->chunk_rows, error));
    if (!holds_all(f) && can_split(self)) {
        TRY(open_split(f, error));
        self->split.spare_bytes = self->plan->scratch_bytes;
        f->least_bytes = self->backend->split_cost(self->backend, &self->split).own;
    }
    return asked || suits(f) ? GLOAM_OK : cut_context(f, error);
}

/* A long chunk spreads the cost of reading an expert over more rows, but its activations take
 * memory that could hold experts. */
static bool chunk_is_too_long(const plan_search *f) {
    const engine_plan *plan = f->placement->plan;
    if (f->options->chunk_rows || f->chunk_rows <= SMALLEST_DEFAULT_CHUNK)
        return false;
    if (!fits_one_buffer(f->placement, MAX(plan->activation_bytes, plan->scratch_bytes)))
        return true;
    return !holds_all(f) && plan->activation_bytes + plan->scratch_bytes >
                                left_after(&plan->memory, plan->weight_bytes) / 4;
}

/* A large card reads a long prompt about 5 % faster in chunks of twice the usual length. Back ends
 * whose allocations are limited keep the usual one. */
static bool affords_longer_chunk(const plan_search *f) {
    const engine_plan *plan = f->placement->plan;
    const backend *device = f->placement->backend;
    return !f->options->chunk_rows && !device->host_memory && !device->max_buffer_bytes &&
           !device->most_allocation_bytes && plan->n_stages == 1 &&
           has_room(f, 16 * (plan->activation_bytes + plan->scratch_bytes));
}

/* Adds the memory that is left to the pool of pages. The host's memory also serves other programs,
 * so there the pool gets only a quarter of it. */
static void grow_pool(placement *self) {
    engine_plan *plan = self->plan;
    const bool on_host = self->backend->host_memory;
    const size_t left =
        left_after(&plan->memory, plan_own_bytes(plan) + (on_host ? plan->mapped_bytes : 0));
    const size_t most = most_cache_bytes(self);
    const size_t spare_bytes =
        MIN(on_host || self->backend->most_allocation_bytes ? left / 4 : left,
            most - MIN(most, plan->cache_bytes));
    const size_t n_spare = spare_bytes / (PAGE_ROWS * MAX(plan->cache_bytes_per_token, 1));
    const int32_t n_before = plan->n_pages;
    int32_t n_added = (int32_t)MIN(n_spare, (size_t)plan->n_sequences * pages_per_sequence(self));
    do {
        plan->n_pages = n_before + n_added;
        lay_out(self);
        n_added /= 2;
    } while (plan->n_pages > n_before && !cache_fits_buffers(self));
}

static gloam_status fit_back_end(plan_search *f, gloam_error *error) {
    placement *self = f->placement;
    engine_plan *plan = self->plan;
    plan->weight_bytes = device_weights_bytes(&self->resident, self->backend);
    if (self->backend->host_memory) {
        f->movable_bytes = plan->mapped_bytes;
        f->least_bytes = plan->host.capped ? least_paged_bytes(self) : 0;
    } else if (can_split(self)) {
        f->movable_bytes = plan->weight_bytes;
        keep_experts(self, 0);
        f->movable_bytes -= plan->weight_bytes;
    }
    TRY(fit_context(f, error));
    while (chunk_is_too_long(f)) {
        f->chunk_rows /= 2;
        TRY(fit_context(f, error));
    }
    if (!has_room(f, MIN(f->least_bytes, f->movable_bytes)))
        return refuse_plan(f, error);
    if (can_split(self) && !holds_all(f)) {
        split_experts(f);
        return GLOAM_OK;
    }
    split_close(&self->split);
    keep_experts(self, plan->n_routed_experts);
    if (affords_longer_chunk(f))
        TRY(size_for_context(self, plan->context, 2 * f->chunk_rows, error));
    if (self->pool_tokens == POOL_AUTO)
        grow_pool(self);
    return GLOAM_OK;
}

/* What an integrated GPU's copies take from the host. Where it has more than the host has free,
 * that much was set aside for it. */
static size_t taken_from_host(const placement *self) {
    const engine_plan *plan = self->plan;
    if (!self->backend->most_allocation_bytes || self->backend->share_file)
        return 0;
    const size_t set_aside = plan->memory.limit - MIN(plan->memory.limit, plan->host.limit);
    return plan_own_bytes(plan) - MIN(plan_own_bytes(plan), set_aside);
}

static gloam_status fit_host(placement *self, gloam_error *error) {
    engine_plan *plan = self->plan;
    if (self->backend->host_memory)
        plan->host_bytes = plan_own_bytes(plan);
    else if (self->split.layers)
        plan->host_bytes += taken_from_host(self);
    const size_t room = left_after(&plan->host, plan->host_bytes);
    const size_t copied = self->resident.rearranged_bytes;
    if (copied > room)
        return refuse(&plan->host, "the host", "--ram",
                      plan->host.margin + plan->host_bytes + copied,
                      "interleaved and NVFP4 tensors are copied as they load, and cannot be paged",
                      "use a file of other types", "", error);
    if (plan->host.capped && room < least_paged_bytes(self))
        return refuse_host(self, error);
    if (room < plan->mapped_bytes)
        return page_weights(self, room - copied, error);
    plan->held_bytes = plan->mapped_bytes;
    if (plan->n_stages == 1 && (self->backend->host_memory || self->split.layers))
        prefer_huge_pages(self->model->file, room - copied);
    if (self->split.layers && plan->n_stages == 1 && !self->backend->most_allocation_bytes &&
        copied == 0)
        lock_weights(self, room);
    return GLOAM_OK;
}

gloam_status placement_make(placement *self, const engine_options *options, gloam_error *error) {
    engine_plan *plan = self->plan;
    backend *device = self->backend;
    const size_t free_bytes = device->free_bytes(device);
    const size_t n_on_host = 1 + options->stage.n_beside_on_host,
                 n_on_gpu = 1 + options->stage.n_beside_on_gpu;
    const size_t slack = HOST_SLACK_BYTES + (device->host_memory ? 0 : DRIVER_SLACK_BYTES);
    plan->host = budget_of((device->host_memory ? free_bytes : os_free_bytes()) / n_on_host,
                           options->ram_bytes, os_used_bytes() + slack);
    plan->memory = device->host_memory ? plan->host
                                       : budget_of(free_bytes / n_on_gpu, options->vram_bytes,
                                                   device->driver_bytes);
    if (!plan->memory.capped)
        snprintf(plan->memory_advice, sizeof plan->memory_advice, "%s", device->memory_advice);
    self->pool_tokens = options->pool_tokens;
    plan->mapped_bytes = device_weights_host_bytes(&self->resident);
    plan->n_routed_experts = count_routed(self);
    /* A pipeline's stages stand idle for one chunk of each prompt, so on CPUs, where small chunks
     * are nearly as efficient, the chunk is halved. */
    const int32_t usual_rows =
        device->prefill_rows / (plan->n_stages > 1 && device->host_memory ? 2 : 1);
    plan_search f = {self, options,
                     .chunk_rows = options->chunk_rows ? options->chunk_rows : usual_rows};
    TRY(fit_back_end(&f, error));
    return fit_host(self, error);
}

gloam_status placement_narrow(placement *self, const engine_plan *least, gloam_error *error) {
    engine_plan *plan = self->plan;
    self->pool_tokens = self->pool_tokens ? least->n_pages * PAGE_ROWS : 0;
    plan->decode_rows = least->decode_rows;
    TRY(size_for_context(self, least->context, least->chunk_rows, error));
    if (self->backend->host_memory)
        plan->host_bytes = plan_own_bytes(plan);
    return GLOAM_OK;
}
