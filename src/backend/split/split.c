#include "backend/split/split.h"

#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/prefetch.h"
#include "backend/program.h"
#include "base/os/processor.h"
#include "base/sizes.h"
#include "ops/matrices.h"

gloam_status split_open(expert_split *self, int n_threads, gloam_error *error) {
    self->pace = ASSUMED_PACE;
    self->layers = calloc(self->n_layers, sizeof *self->layers);
    self->ones = calloc(split_cpu_rows(self), sizeof *self->ones);
    if (!self->layers || !self->ones)
        return FAIL_MEMORY(error);
    for (int32_t i = 0; i < split_cpu_rows(self); i++)
        self->ones[i] = 1;
    /* The portable kernels round each product, where the others fuse it with its addition. */
    self->sides_agree = processor_has(HAS_AVX2) || processor_has(HAS_DOTPROD);
    self->float_lanes = processor_has(HAS_AVX512_VNNI) ? 16 : processor_has(HAS_AVX2) ? 8 : 4;
    return cpu_open(&self->cpu, &(backend_options){.n_threads = n_threads}, error);
}

void split_close(expert_split *self) {
    if (self->cpu)
        self->cpu->close(self->cpu);
    free(self->layers);
    free(self->ones);
    *self = (expert_split){0};
}

int32_t split_cpu_rows(const expert_split *self) {
    return MAX(MIN(self->chunk_rows, MOST_CPU_ROWS), self->decode_rows);
}

gloam_status split_add_layer(expert_split *self, int32_t index, const ffn *host, rms_norm norm,
                             gloam_error *error) {
    split_layer *layer = &self->layers[index];
    layer->host = *host;
    if (host->gate.n_in % self->float_lanes != 0 || host->down.n_in % self->float_lanes != 0)
        self->sides_agree = false; /* The CPU adds such a row's end in another order. */
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        op *largest = &layer->on_cpu[pass];
        *largest = (op){.kind = OP_EXPERTS,
                        .pass = pass,
                        .n_rows = pass == PASS_DECODE ? self->decode_rows : split_cpu_rows(self),
                        .layer = index,
                        .label = "absent experts",
                        .experts = {.norm = norm,
                                    .width = self->width,
                                    .routes.n_slots = self->n_slots,
                                    .routed = *host}};
        TRY(selector_choose(largest, &(selector){.backend = self->cpu}, error));
        const size_t bytes =
            program_scratch_bytes(&(program){.ops = largest, .n_ops = 1}, self->cpu);
        self->cpu_scratch_bytes = MAX(self->cpu_scratch_bytes, bytes);
    }
    return GLOAM_OK;
}

split_layer *split_layer_of(const expert_split *self, const op *o) {
    if (!self || !o || o->kind != OP_EXPERTS || !self->layers[o->layer].held)
        return NULL;
    return &self->layers[o->layer];
}

size_t split_expert_bytes(const split_layer *layer) {
    const ffn *all = &layer->host;
    return (matrix_bytes(&all->gate) + matrix_bytes(&all->up) + matrix_bytes(&all->down)) /
           all->gate.n_planes;
}

bool split_note(expert_split *self, split_layer *layer, const routing *routes, int32_t n_rows) {
    const int32_t n_absent = residency_note(&layer->residents, routes, n_rows);
    self->counts.n_absent_uses += n_absent;
    bool fetched[MAX_EXPERTS] = {0};
    for (int32_t i = 0; i < n_rows * routes->n_slots; i++) {
        const int32_t expert = routes->experts[i];
        self->counts.n_uses += expert != NO_EXPERT;
        if (self->pager && residency_lacks(&layer->residents, expert) && !fetched[expert]) {
            page_in_expert(self->pager, &layer->host, expert);
            fetched[expert] = true;
        }
    }
    return n_absent > 0;
}

static void run_on_cpu(expert_split *self, op work, float *x, routing routes, int32_t n_rows) {
    work.n_rows = n_rows;
    work.experts.x = x;
    work.experts.routes = routes;
    self->cpu->run(self->cpu, &(program){.ops = &work, .n_ops = 1}, NULL);
    for (int32_t i = 0; i < n_rows * routes.n_slots; i++)
        self->counts.n_computed_uses += routes.experts[i] != NO_EXPERT;
}

void split_compute(expert_split *self, const split_layer *layer, pass_kind pass, float *x,
                   routing routes, int32_t n_rows) {
    run_on_cpu(self, layer->on_cpu[pass], x, routes, n_rows);
}

/* In either pass, the CPU's scratch memory is enough for split_cpu_rows. */
void split_compute_pairs(expert_split *self, const split_layer *layer, pass_kind pass, float *x,
                         int32_t *experts, int32_t n_rows) {
    op work = layer->on_cpu[pass];
    work.experts.norm = (rms_norm){0};
    for (int32_t row = 0; row < n_rows; row += split_cpu_rows(self))
        run_on_cpu(self, work, x + (size_t)row * self->width,
                   (routing){experts + row, self->ones, 1},
                   MIN(split_cpu_rows(self), n_rows - row));
}

void split_prefetch(expert_split *self, const split_layer *layer, const int32_t *likely,
                    const uint32_t *stop) {
    int32_t absent[MAX_EXPERTS_USED], n_absent = 0;
    for (int32_t slot = 0; slot < self->n_slots; slot++) {
        if (!residency_lacks(&layer->residents, likely[slot]))
            continue;
        int32_t at = n_absent++;
        for (; at > 0 && absent[at - 1] > likely[slot]; at--)
            absent[at] = absent[at - 1];
        absent[at] = likely[slot];
    }
    if (n_absent > 0)
        prefetch_experts(cpu_pool(self->cpu),
                         &(expert_guess){&layer->host, absent, n_absent, stop});
}
