#include "check/self_test.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/os/file.h"
#include "base/os/process.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/check.h"
#include "executor/worker.h"

enum {
    SAMPLED_ROWS = 11, /* There is a row for each way to sample. */
    PREFILL_ROWS = 18,
    MANY_ROWS = 70,
    DEPTH = 70,
    MOST_OUTPUTS = 72,
    MOST_SELECTED = 40,
    MOST_LINEAR_HEADS = 2,
    WIDTH_STEP = 512
};

/* The shapes of pass that are tested. Kernels are compiled for up to four decode rows, and each
 * case also runs one of its rows alone. A sparse model attends densely at the start of its
 * context. */
typedef struct {
    pass_kind pass;
    int32_t n_rows;
    bool is_at_start;
} tested_pass;

static const tested_pass tested_passes[] = {{PASS_DECODE, 3, false},
                                            {PASS_DECODE, 2, true},
                                            {PASS_DECODE, 2, false},
                                            {PASS_DECODE, 4, false},
                                            {PASS_PREFILL, PREFILL_ROWS, false},
                                            {PASS_PREFILL, PREFILL_ROWS, true}};

typedef struct {
    check_case spec;
    uint64_t hash; /* It covers the names of the case and of its variant. */
} self_test_case;

/* Shrinks a width but keeps its remainder, since some kernels are compiled for that. */
static int32_t narrowed(int32_t width) {
    return MIN(width, WIDTH_STEP + width % WIDTH_STEP);
}

static void shrink_ffn(ffn *part, int32_t n_planes) {
    const float limit = part->limit;
    if (part->gate.data)
        *part =
            shape_ffn(part->gate.type, part->up.type, part->down.type, narrowed(part->gate.n_in),
                      narrowed(part->gate.n_out), MIN(part->gate.n_planes, n_planes));
    part->limit = limit;
}

static void shrink_matrix(matrix *m, int32_t n_in, int32_t most_outputs) {
    const bool is_table = m->is_table;
    *m = shape_matrix(m->type, n_in, MIN(m->n_out, most_outputs), m->n_planes);
    m->is_table = is_table;
}

static check_case small_case(op o, int32_t n_rows) {
    o.n_rows = o.kind == OP_SAMPLE ? SAMPLED_ROWS : n_rows;
    if (op_places(&o))
        op_places(&o)->max_length = 0;
    if (o.kind == OP_EMBED)
        shrink_matrix(&o.embed.table, o.embed.table.n_in, MOST_OUTPUTS);
    for (int32_t i = 0; o.kind == OP_PROJECT && i < o.project.n_matrices; i++)
        shrink_matrix(&o.project.matrices[i], narrowed(o.project.matrices[i].n_in), MOST_OUTPUTS);
    if (o.kind == OP_INDEX)
        o.index.selected.top_k = MIN(o.index.selected.top_k, MOST_SELECTED);
    if (o.kind == OP_ATTEND) {
        o.attend.selected.top_k = MIN(o.attend.selected.top_k, MOST_SELECTED);
        shrink_matrix(&o.attend.key_up, o.attend.key_up.n_in, o.attend.key_up.n_out);
        shrink_matrix(&o.attend.value_up, o.attend.value_up.n_in, MOST_OUTPUTS);
    }
    if (o.kind == OP_LINEAR) {
        const int32_t n_heads = MIN(o.linear.n_heads, MOST_LINEAR_HEADS);
        o.linear.state.width = o.linear.state.width / o.linear.n_heads * n_heads;
        o.linear.n_heads = n_heads;
    }
    if (o.kind == OP_EXPERTS) {
        o.experts.width = narrowed(o.experts.width);
        shrink_ffn(&o.experts.routed, o.experts.routes.n_slots + 1);
        shrink_ffn(&o.experts.shared, 1);
    }
    return (check_case){.shape = o, .n_sequences = 1, .depth = DEPTH};
}

static self_test_case *cases_of(const buffer *list) {
    return (self_test_case *)(void *)list->data;
}

static size_t count_cases(const buffer *list) {
    return list->length / sizeof(self_test_case);
}

/* Layers that are alike share a case. */
static gloam_status add_cases(buffer *list, worker *planned, tested_pass at, gloam_error *error) {
    const op *ops;
    size_t n_ops;
    const int32_t length = at.is_at_start ? 1 : planned->plan.context;
    TRY(programs_describe(&ops, &n_ops, &planned->programs, at.pass, 1, length, error));
    for (size_t i = 0; i < n_ops; i++) {
        self_test_case added = {.spec = small_case(ops[i], at.n_rows)};
        char name[OP_TEXT_BYTES];
        case_describe(name, &added.spec);
        added.hash = random_hash(random_hash(0, name), ops[i].variant->name);
        size_t same = 0;
        while (same < count_cases(list) && cases_of(list)[same].hash != added.hash)
            same++;
        if (same == count_cases(list))
            buffer_append(list, &added, sizeof added);
    }
    return buffer_status(list, error);
}

static void keep_failure(void *error, const char *line) {
    if (strncmp(line, "FAIL ", strlen("FAIL ")) == 0)
        error_format(error, "%s", line + strlen("FAIL "));
}

static gloam_status run_cases(const buffer *list, backend *device, gloam_error *error) {
    for (size_t i = 0; i < count_cases(list); i++) {
        check_case *spec = &cases_of(list)[i].spec;
        const check_filter filter = {.variant = spec->shape.variant->name, .small = true};
        check_report report = {.print = keep_failure, .context = error};
        TRY(check_cases(&report, device, &filter, &(case_list){.at = spec, .count = 1}, error));
        if (report.n_failed)
            return GLOAM_ERROR_NUMERIC;
    }
    return GLOAM_OK;
}

/* If the success cannot be saved, the next start checks again. */
static gloam_status self_test_once(const buffer *list, backend *device, gloam_error *error) {
    uint64_t hash = random_hash(random_hash(device->self_test_key, device->device), GLOAM_VERSION);
    for (size_t i = 0; i < count_cases(list); i++)
        hash = random_at(hash, cases_of(list)[i].hash);
    buffer stamp = {0};
    const bool can_remember = os_cache_folder(&stamp);
    buffer_format(&stamp, "/self-tests/%016" PRIx64, hash);
    const char *path = can_remember && !stamp.failed ? buffer_text(&stamp) : NULL;

    gloam_status status = GLOAM_OK;
    if (!path || !os_exists(path)) {
        status = run_cases(list, device, error);
        if (path && status == GLOAM_OK && os_make_parents(path, NULL) == GLOAM_OK)
            os_write_file(path, "", 0, 0, NULL);
    }
    buffer_free(&stamp);
    return status;
}

gloam_status self_test_kernels(worker *planned, gloam_error *error) {
    buffer list = {0};
    backend *device = planned->backend;
    TRY(device->finish(device, error)); /* This reports kernels that do not compile. */
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; status == GLOAM_OK && i < COUNT_OF(tested_passes); i++)
        status = add_cases(&list, planned, tested_passes[i], error);
    /* A back end that takes large batches has other kernels for them. */
    const tested_pass large[] = {{PASS_DECODE, MIN(device->decode_rows, MANY_ROWS), false},
                                 {PASS_PREFILL, device->prefill_rows / 32, false}};
    for (size_t i = 0; status == GLOAM_OK && i < COUNT_OF(large); i++)
        if (large[i].n_rows >= MANY_ROWS)
            status = add_cases(&list, planned, large[i], error);
    if (status == GLOAM_OK)
        status = self_test_once(&list, device, error);
    buffer_free(&list);
    return status;
}
