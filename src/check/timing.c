/* Times variants at real shapes. One recorded program holds many repeats of an operation, each with
 * its own weights and cache, so that neither launches nor the processor's caches decide the time.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/program.h"
#include "base/os/clock.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/check.h"
#include "ops/table.h"
#include "quant/blocks.h"
#include "quant/synthetic.h"

enum { MAX_DECODE_REPEATS = 512, MAX_PREFILL_REPEATS = 4, N_SAMPLES = 3, MAX_RUNS = 100 };

static const double SAMPLE_SECONDS = 0.02, LONG_RUN_SECONDS = 0.3;

typedef struct {
    backend *device;
    const check_filter *filter;
    check_report *report;
    thread_pool *pool;
    peak_rates peak;
    /* All of a layer's routed experts. Repeats share them, and choose differently. */
    ffn routed;
    void *routed_host[3];
    size_t n_timed;
    /* While types are compared, this holds each variant's time for Q4_K, or 0 until it is known. */
    double *q4_k_seconds;
} timer;

/* Returns how much data the repeats cycle through. It is several times a last-level cache, which
 * grows with the cores. */
static double rotated_bytes(const timer *t) {
    return 64e6 * MIN(MAX(pool_size(t->pool), 6), 16);
}

typedef struct {
    case_data data;
    op_data placed;
    gloam_status status;
} timed_case;

/* One operation, or a route and then its experts. */
typedef struct {
    const check_case *steps;
    size_t n_steps, n_repeats;
    timed_case *instances; /* [n_repeats, n_steps] */
    op_cost cost;          /* That of one repeat. */
    double least_seconds;
    char name[OP_TEXT_BYTES + 32];
} benchmark;

static void drop_routed(timer *t) {
    matrix *const matrices[] = {&t->routed.gate, &t->routed.up, &t->routed.down};
    for (size_t i = 0; i < COUNT_OF(t->routed_host); i++) {
        if (matrices[i]->data)
            t->device->discard(t->device, matrices[i]);
        free(t->routed_host[i]);
        t->routed_host[i] = NULL;
    }
    t->routed = NO_FFN;
}

static gloam_status place_planes(matrix *uploaded, void **host, backend *device, matrix shape,
                                 gloam_error *error) {
    char *planes = malloc(shape.plane_bytes * shape.n_planes);
    if (!planes)
        return FAIL_MEMORY(error);
    shape.data = *host = planes;
    uint64_t rng = 1;
    quant_fill_random_rows(planes, shape.type, shape.n_in, shape.n_out,
                           1 / sqrtf((float)shape.n_in), &rng);
    for (int32_t p = 1; p < shape.n_planes; p++)
        memcpy(planes + p * shape.plane_bytes, planes, shape.plane_bytes);
    return device->upload(device, uploaded, &shape, error);
}

static gloam_status place_routed(timer *t, const ffn *shape, gloam_error *error) {
    if (t->routed.gate.data)
        return GLOAM_OK;
    TRY(place_planes(&t->routed.gate, &t->routed_host[0], t->device, shape->gate, error));
    TRY(place_planes(&t->routed.up, &t->routed_host[1], t->device, shape->up, error));
    return place_planes(&t->routed.down, &t->routed_host[2], t->device, shape->down, error);
}

static void fill_instance(void *context, size_t index, int thread) {
    (void)thread;
    const benchmark *b = context;
    check_case spec = b->steps[index % b->n_steps];
    if (spec.shape.kind == OP_EXPERTS)
        spec.shape.experts.routed.gate.data = NULL;
    b->instances[index].status = case_fill(&b->instances[index].data, &spec, index, NULL);
}

/* In decode, experts without a router take turns, so that none is read again before all the others
 * are. Returns the repeats in a whole turn, or 0 for other operations. */
static size_t repeats_per_turn(const benchmark *b) {
    const op *shape = &b->steps[0].shape;
    if (shape->kind != OP_EXPERTS || shape->pass != PASS_DECODE)
        return 0;
    return shape->experts.routed.gate.n_planes / (shape->n_rows * shape->experts.routes.n_slots);
}

static void deal_experts(const op *operation, size_t place_in_turn) {
    const routing *routes = &operation->experts.routes;
    const int32_t n_slots = operation->n_rows * routes->n_slots;
    for (int32_t slot = 0; slot < n_slots; slot++)
        routes->experts[slot] = (int32_t)place_in_turn * n_slots + slot;
}

static gloam_status place_instances(timer *t, benchmark *b, gloam_error *error) {
    const op *last = &b->steps[b->n_steps - 1].shape;
    const size_t turn = repeats_per_turn(b);
    pool_for(t->pool, b->n_repeats * b->n_steps, fill_instance, b);
    for (size_t i = 0; i < b->n_repeats * b->n_steps; i++) {
        timed_case *one = &b->instances[i];
        if (one->status != GLOAM_OK)
            return FAIL_MEMORY(error);
        if (turn)
            deal_experts(&one->data.start.op, i % turn);
        TRY(op_data_clone(&one->placed, t->device, &one->data.start, BUFFER_ANY, error));
        TRY(op_data_upload(&one->placed, error));
        if (one->placed.op.kind != OP_EXPERTS)
            continue;
        experts_op *experts = &one->placed.op.experts;

        TRY(place_routed(t, &last->experts.routed, error));
        experts->routed = t->routed;
        /* The router keeps its own input: repeats would make all rows of x alike. */
        if (b->n_steps > 1)
            experts->routes = one[-1].placed.op.route.routes;
    }
    return GLOAM_OK;
}

static gloam_status time_runs(double *seconds, backend *device, program *p, int n_runs,
                              gloam_error *error) {
    const double start = clock_seconds();
    for (int i = 0; i < n_runs; i++)
        device->run(device, p, NULL);
    TRY(device->finish(device, error));
    *seconds = (clock_seconds() - start) / n_runs;
    return GLOAM_OK;
}

/* Takes the best of a few samples, after a first run that records the program. */
static gloam_status time_program(double *best, backend *device, program *p, gloam_error *error) {
    TRY(device->reserve(device, program_scratch_bytes(p, device), error));
    TRY(time_runs(best, device, p, 1, error));
    TRY(time_runs(best, device, p, 1, error));
    for (int sample = 0; sample < N_SAMPLES && *best < LONG_RUN_SECONDS; sample++) {
        double seconds;
        TRY(time_runs(&seconds, device, p, (int)MIN(SAMPLE_SECONDS / *best + 1, MAX_RUNS), error));
        *best = MIN(*best, seconds);
    }
    return GLOAM_OK;
}

static gloam_status time_repeats(double *seconds, timer *t, const benchmark *b, const variant *v,
                                 gloam_error *error) {
    selector forcing = {.backend = t->device};
    forcing.forced[v->kind][b->steps[0].shape.pass] = v;
    program p = {.replayed = true};
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; status == GLOAM_OK && i < b->n_repeats * b->n_steps; i++)
        status = program_append(&p, &forcing, &b->instances[i].placed.op, error);
    if (status == GLOAM_OK)
        status = time_program(seconds, t->device, &p, error);
    program_free(&p, t->device);
    return status;
}

/* Smaller types are held to Q4_K's weights per second, and larger ones to its bytes per second. */
static void compare_type(char *text, size_t size, double *q4_k_seconds, tensor_type type,
                         double seconds) {
    if (type == TYPE_Q4_K)
        *q4_k_seconds = seconds;
    const double larger = (double)(quant_row_bytes(type, SUPER_BLOCK) - quant_row_bytes(type, 0)) /
                          sizeof(block_q4_k);
    if (*q4_k_seconds > 0)
        snprintf(text, size, ": %.0f%% of Q4_K's %s per second",
                 100 * *q4_k_seconds / seconds * MAX(larger, 1), larger > 1 ? "bytes" : "weights");
}

static gloam_status time_variant(timer *t, const benchmark *b, const variant *v,
                                 gloam_error *error) {
    double seconds = 0;
    TRY(time_repeats(&seconds, t, b, v, error));
    seconds /= (double)b->n_repeats;
    char compared[64] = "";
    if (t->q4_k_seconds)
        compare_type(compared, sizeof compared, &t->q4_k_seconds[v - t->device->variants],
                     t->routed.gate.type, seconds);
    report_line(t->report, "%11.1f %7.1f %8.0f %6.1f%%  [%s] %s%s", seconds * 1e6,
                b->cost.bytes / seconds / 1e9, b->cost.flops / seconds / 1e9,
                100 * b->least_seconds / seconds, v->name, b->name, compared);
    return GLOAM_OK;
}

static void add_cost(benchmark *b, const timer *t, const check_case *step) {
    op shape = step->shape;
    if (op_places(&shape))
        op_places(&shape)->max_length = step->depth + shape.n_rows;
    const op_cost cost = cost_of_op(&shape, step->depth + 1);
    b->cost = (op_cost){b->cost.bytes + cost.bytes, b->cost.flops + cost.flops};
    b->least_seconds += cost_seconds(cost, &t->peak);
}

static gloam_status time_variants(timer *t, benchmark *b, gloam_error *error) {
    const op *shape = &b->steps[b->n_steps - 1].shape;
    for (size_t i = 0; i < t->device->n_variants; i++) {
        const variant *v = &t->device->variants[i];
        if (!filter_passes_variant(t->filter, v, shape))
            continue;
        t->n_timed++;
        const char *reason = variant_unsupported(v, t->device, shape);
        if (reason) {
            report_line(t->report, "%36s  [%s] %s: %s", "skipped", v->name, b->name, reason);
            continue;
        }
        if (!b->instances[0].placed.home)
            TRY(place_instances(t, b, error));
        TRY(time_variant(t, b, v, error));
    }
    return GLOAM_OK;
}

static gloam_status time_steps(timer *t, const check_case *steps, size_t n_steps,
                               gloam_error *error) {
    benchmark b = {.steps = steps, .n_steps = n_steps};
    const check_case *last = &steps[n_steps - 1];
    char described[OP_TEXT_BYTES];
    case_describe(described, last);
    const char *prefix = t->q4_k_seconds ? "types: " : n_steps > 1 ? "route+" : "";
    snprintf(b.name, sizeof b.name, "%s%s", prefix, described);
    if (!filter_passes_case(t->filter, last->shape.kind, b.name))
        return GLOAM_OK;
    for (size_t i = 0; i < n_steps; i++)
        add_cost(&b, t, &steps[i]);
    /* A selection reads little of its cache, but each repeat holds all of it. */
    const cache_rows *cache = op_cache(&last->shape);
    const double held = MAX(b.cost.bytes, cache ? (double)cache->row_bytes * last->depth / 4 : 0);
    const double most = last->shape.pass == PASS_DECODE ? MAX_DECODE_REPEATS : MAX_PREFILL_REPEATS;
    b.n_repeats = (size_t)MIN(ceil(rotated_bytes(t) / held), most);
    const size_t turn = repeats_per_turn(&b);
    if (turn && b.n_repeats > turn)
        b.n_repeats -= b.n_repeats % turn;
    b.instances = calloc(b.n_repeats * n_steps, sizeof *b.instances);
    if (!b.instances)
        return FAIL_MEMORY(error);
    const gloam_status status = time_variants(t, &b, error);
    for (size_t i = 0; i < b.n_repeats * n_steps; i++) {
        op_data_close(&b.instances[i].placed);
        case_free(&b.instances[i].data);
    }
    free(b.instances);
    return status;
}

static gloam_status time_case(timer *t, check_case c, gloam_error *error) {
    return time_steps(t, &c, 1, error);
}

static const case_rows ONE_ROW = {PASS_DECODE, 1, 1, 0}, PROMPT = {PASS_PREFILL, 512, 1, 0};

/* Times the router with all experts or, without `whole`, the routed experts alone. */
static gloam_status time_chain(timer *t, case_rows rows, ffn routed, int32_t n_slots, bool whole,
                               gloam_error *error) {
    const ffn one_expert = shape_ffn(routed.gate.type, routed.up.type, routed.down.type,
                                     routed.gate.n_in, routed.gate.n_out, 1);
    check_case chain[] = {shape_route(rows, routed.gate.n_in, routed.gate.n_planes, n_slots),
                          shape_experts(rows, routed, n_slots, whole ? one_expert : NO_FFN)};
    chain[0].shape.route.bias = NULL; /* The roofline assumes uniform routing. */
    return whole ? time_steps(t, chain, COUNT_OF(chain), error) : time_case(t, chain[1], error);
}

static gloam_status time_experts(timer *t, ffn routed, int32_t fewest_slots, int32_t n_slots,
                                 gloam_error *error) {
    drop_routed(t);
    for (int32_t slots = fewest_slots; slots <= n_slots; slots += 2) {
        TRY(time_chain(t, ONE_ROW, routed, slots, true, error));
        TRY(time_chain(t, ONE_ROW, routed, slots, false, error));
    }
    TRY(time_chain(t, (case_rows){PASS_DECODE, 4, 4, 0}, routed, n_slots, true, error));
    TRY(time_chain(t, (case_rows){PASS_DECODE, 32, 32, 0}, routed, n_slots, true, error));
    return time_chain(t, PROMPT, routed, n_slots, true, error);
}

/* Times GLM-5.2's routed experts in one type, with enough of them to overflow the caches. */
static gloam_status time_type(timer *t, case_rows rows, tensor_type type, gloam_error *error) {
    enum { WIDTH = 6144, HIDDEN = 2048, N_SLOTS = 8, PREFILL_EXPERTS = 16 };
    const double expert_bytes = 3.0 * HIDDEN * (double)quant_row_bytes(type, WIDTH);
    const int32_t n_repeats = (int32_t)ceil(rotated_bytes(t) / (N_SLOTS * expert_bytes));
    const int32_t n_experts = rows.pass == PASS_DECODE ? n_repeats * N_SLOTS : PREFILL_EXPERTS;
    drop_routed(t);
    return time_chain(t, rows, shape_ffn(type, type, type, WIDTH, HIDDEN, n_experts), N_SLOTS,
                      false, error);
}

static gloam_status time_types(timer *t, case_rows rows, gloam_error *error) {
    if (!(t->q4_k_seconds = calloc(t->device->n_variants, sizeof *t->q4_k_seconds)))
        return FAIL_MEMORY(error);
    gloam_status status = time_type(t, rows, TYPE_Q4_K, error);
    for (uint32_t type = 0; status == GLOAM_OK && type < TYPE_ID_LIMIT; type++)
        if (type != TYPE_Q4_K && quant_format_of(type))
            status = time_type(t, rows, (tensor_type)type, error);
    free(t->q4_k_seconds);
    t->q4_k_seconds = NULL;
    return status;
}

static gloam_status time_pass(timer *t, case_rows rows, gloam_error *error) {
    const matrix projections[] = {
        shape_matrix(TYPE_Q4_K, 2048, 1344, 1), shape_matrix(TYPE_Q4_K, 768, 5120, 1),
        shape_matrix(TYPE_Q4_K, 5120, 2048, 1), shape_matrix(TYPE_Q6_K, 5120, 2048, 1),
        shape_matrix(TYPE_Q8_0, 5120, 2048, 1), shape_matrix(TYPE_Q2_K, 2048, 16384, 1),
        shape_matrix(TYPE_Q3_K, 16384, 6144, 1)};
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        TRY(time_case(t, shape_project(rows, 1, &projections[i]), error));
    TRY(time_case(t, shape_route(rows, 2048, 64, 4), error));
    TRY(time_case(t, shape_route(rows, 6144, 256, 8), error));
    TRY(time_case(t, shape_attend(rows, FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0), error));
    rows.depth = rows.pass == PASS_DECODE ? 32767 : 4096;
    TRY(time_case(t, shape_attend(rows, FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0), error));
    check_case sparse = shape_attend(rows, GLM52_ATTENTION, TYPE_F16, TYPE_Q8_0);
    sparse.shape.attend.selected = shape_selection(GLM52_INDEXER.top_k);
    TRY(time_case(t, sparse, error));
    rows.depth = rows.pass == PASS_DECODE ? 131071 : 4096;
    return time_case(t, shape_index(rows, GLM52_INDEXER, TYPE_F16), error);
}

static gloam_status time_all(timer *t, gloam_error *error) {
    TRY(t->device->measure_peak(t->device, &t->peak, error));
    report_line(t->report, "roofline: %.1f GB/s, %.0f GFLOP/s\n%11s %7s %8s %7s",
                t->peak.bytes_per_s / 1e9, t->peak.flops_per_s / 1e9, "microsec", "GB/s", "GFLOP/s",
                "share");
    TRY(time_pass(t, ONE_ROW, error));
    TRY(time_pass(t, PROMPT, error));
    const matrix head = shape_matrix(TYPE_Q6_K, 2048, 154880, 1);
    TRY(time_case(t, shape_project(ONE_ROW, 1, &head), error));
    for (size_t i = 0; i < COUNT_OF(INDEX_CACHES); i++) {
        const case_rows deep = {PASS_DECODE, 1, 1, 4095};
        TRY(time_case(t, shape_index(deep, GLM52_INDEXER, INDEX_CACHES[i]), error));
    }
    TRY(time_experts(t, shape_ffn(TYPE_Q4_K, TYPE_Q4_K, TYPE_Q4_K, 2048, 1536, 64), 4, 4, error));
    TRY(time_experts(t, shape_ffn(TYPE_Q6_K, TYPE_Q6_K, TYPE_Q6_K, 2048, 1536, 64), 4, 4, error));
    TRY(time_experts(t, shape_ffn(TYPE_Q2_K, TYPE_Q2_K, TYPE_Q3_K, 6144, 2048, 256), 2, 8, error));
    TRY(time_types(t, ONE_ROW, error));
    TRY(time_types(t, (case_rows){PASS_PREFILL, 256, 1, 0}, error));
    return t->n_timed ? GLOAM_OK
                      : FAIL(error, GLOAM_ERROR_INPUT, "nothing to time matches the filter");
}

gloam_status check_time(check_report *report, backend *device, const check_filter *filter,
                        gloam_error *error) {
    timer t = {.device = device, .filter = filter, .report = report};
    TRY(pool_open(&t.pool, 0, error));
    const gloam_status status = time_all(&t, error);
    drop_routed(&t);
    pool_close(t.pool);
    return status;
}
