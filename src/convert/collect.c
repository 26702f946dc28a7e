/* Collecting an importance matrix, by watching an engine. Fused operations keep no input of the
 * down and value matrices, so those are computed again, by the same back end. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/program.h"
#include "base/sizes.h"
#include "convert/importance.h"
#include "format/gguf_writer.h"
#include "model/model.h"
#include "ops/formulas.h"

/* Only a round of drafts runs the whole MTP block, one row at a time. So the last rows of each
 * window, one for this many, are run as drafts. */
enum { WINDOW_PER_DRAFTED_ROW = 8 };

typedef struct {
    double *sums;   /* [planes, columns]; NULL until the tensor is met */
    double *counts; /* [planes], in the same allocation */
} column_sums;

/* Only the first failure is kept. */
typedef struct {
    engine *engine;
    const gloam_model *model;
    column_sums *by_tensor; /* There is one for each tensor of the model's file. */
    float *identity;        /* [latent_rank, latent_rank] */
    gloam_status status;
    gloam_error *error;
} collector;

/* Zeroed, or NULL once anything has failed. */
static void *allocate(collector *c, size_t n, size_t bytes) {
    void *memory = c->status == GLOAM_OK ? calloc(MAX(n, 1), bytes) : NULL;
    if (!memory && c->status == GLOAM_OK)
        c->status = FAIL_MEMORY(c->error);
    return memory;
}

/* NULL if the matrix does not lie in the file with these columns and planes. */
static column_sums *sums_of(collector *c, const matrix *weights) {
    const gguf *file = c->model->file;
    const matrix host = engine_host_matrix(c->engine, weights);
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *tensor = &file->tensors[i];
        if ((uintptr_t)host.data - (uintptr_t)tensor->data >= tensor->bytes ||
            tensor->ne[0] != weights->n_in || tensor->ne[2] != weights->n_planes)
            continue;
        column_sums *found = &c->by_tensor[i];
        const size_t n_sums = (size_t)weights->n_in * weights->n_planes;
        if (!found->sums)
            found->sums = allocate(c, n_sums + weights->n_planes, sizeof(double));
        if (!found->sums)
            return NULL;
        found->counts = found->sums + n_sums;
        return found;
    }
    return NULL;
}

static void record(collector *c, const matrix *weights, size_t plane, const float *rows,
                   size_t n_rows, size_t stride) {
    const column_sums *into = sums_of(c, weights);
    if (!into)
        return;
    double *sums = into->sums + plane * weights->n_in;
    for (size_t r = 0; r < n_rows; r++)
        for (int32_t i = 0; i < weights->n_in; i++)
            sums[i] += (double)rows[r * stride + i] * rows[r * stride + i];
    into->counts[plane] += (double)n_rows;
}

static void run(collector *c, op operation) {
    backend *device = engine_backend(c->engine);
    program one = {0};
    if (c->status == GLOAM_OK)
        c->status = program_append(&one, &(selector){.backend = device}, &operation, c->error);
    if (c->status == GLOAM_OK)
        c->status = device->reserve(device, program_scratch_bytes(&one, device), c->error);
    if (c->status == GLOAM_OK)
        device->run(device, &one, NULL);
    program_free(&one, device);
}

static float *normalized(collector *c, const float *in, size_t n_rows, int32_t width,
                         rms_norm norm) {
    float *rows = allocate(c, n_rows * width, sizeof *rows);
    for (size_t r = 0; rows && r < n_rows; r++)
        rms_apply(rows + r * width, in + r * width, width, norm);
    return rows;
}

static void watch_project(collector *c, const op *operation) {
    const project_op *project = &operation->project;
    const int32_t width = project->matrices[0].n_in;
    float *rows = normalized(c, project->in, operation->n_rows, width, project->norm);
    for (int32_t i = 0; rows && i < project->n_matrices; i++)
        record(c, &project->matrices[i], 0, rows, operation->n_rows, width);
    free(rows);
}

static matrix plane_of(matrix whole, size_t plane) {
    whole.data = (const char *)whole.data + plane * whole.plane_bytes;
    whole.n_planes = 1;
    return whole;
}

static void watch_network(collector *c, const ffn *network, size_t plane, const float *rows,
                          size_t n_rows) {
    const size_t n_hidden = n_rows * network->gate.n_out;
    float *gate = allocate(c, n_hidden, sizeof *gate), *up = allocate(c, n_hidden, sizeof *up);
    const project_op both = {
        .in = rows,
        .n_matrices = 2,
        .matrices = {plane_of(network->gate, plane), plane_of(network->up, plane)},
        .outs = {gate, up}};
    if (gate && up) {
        run(c, (op){OP_PROJECT, PASS_PREFILL, (int32_t)n_rows, .label = "hidden", .project = both});
        for (size_t i = 0; i < n_hidden; i++)
            up[i] = clamped_swiglu(gate[i], up[i], network->limit);
        record(c, &network->gate, plane, rows, n_rows, network->gate.n_in);
        record(c, &network->up, plane, rows, n_rows, network->up.n_in);
        record(c, &network->down, plane, up, n_rows, network->down.n_in);
    }
    free(gate);
    free(up);
}

static void watch_experts(collector *c, const op *operation) {
    const experts_op *experts = &operation->experts;
    const size_t n_rows = operation->n_rows, width = experts->width;
    const size_t n_slots = experts->routes.n_slots;
    float *rows = normalized(c, experts->x, n_rows, experts->width, experts->norm);
    float *routed = allocate(c, n_rows * width, sizeof *routed);
    if (rows && experts->shared.gate.data)
        watch_network(c, &experts->shared, 0, rows, n_rows);
    for (int32_t e = 0; rows && routed && e < experts->routed.gate.n_planes; e++) {
        size_t n_routed = 0;
        for (size_t slot = 0; slot < n_rows * n_slots; slot++)
            if (experts->routes.experts[slot] == e)
                memcpy(routed + width * n_routed++, rows + slot / n_slots * width,
                       width * sizeof *rows);
        if (n_routed > 0)
            watch_network(c, &experts->routed, e, routed, n_routed);
    }
    free(rows);
    free(routed);
}

/* Runs attention again with the identity as its value matrices, which yields their inputs. */
static void watch_attention(collector *c, op operation) {
    attend_op *attend = &operation.attend;
    const matrix values = attend->value_up;
    const size_t n_rows = operation.n_rows, n_heads = values.n_planes, rank = values.n_in;
    const size_t head_dims = attend->key_up.n_in + attend->rope.n_dims;
    float *mixes = allocate(c, n_rows * n_heads * rank, sizeof *mixes);
    attend->value_up =
        (matrix){c->identity, TYPE_F32, values.n_in, values.n_in, values.n_planes, 0, false};
    attend->out = mixes;
    run(c, operation);
    for (size_t h = 0; mixes && h < n_heads; h++) {
        record(c, &attend->key_up, h, attend->queries + h * head_dims, n_rows, n_heads * head_dims);
        record(c, &values, h, mixes + h * rank, n_rows, n_heads * rank);
    }
    free(mixes);
}

static void watch(void *user, backend *device, const op *operation) {
    (void)device;
    collector *c = user;
    /* The trunk decodes only to check drafts, and a rejected one would be counted twice. */
    if (operation->pass == PASS_DECODE && operation->layer != c->model->config.n_layers &&
        operation->layer >= 0)
        return;
    if (operation->kind == OP_PROJECT)
        watch_project(c, operation);
    else if (operation->kind == OP_EXPERTS)
        watch_experts(c, operation);
    else if (operation->kind == OP_ATTEND && operation->attend.queries)
        watch_attention(c, *operation);
}

static gloam_status prefill(collector *c, sequence *seq, const int32_t *tokens, size_t n_tokens) {
    const segment rows = {.sequence = seq,
                          .tokens = tokens,
                          .n_tokens = (int32_t)n_tokens,
                          .pass = PASS_PREFILL,
                          .outputs = OUTPUT_ALL};
    TRY(engine_step(c->engine, &rows, 1, c->error));
    return c->status;
}

static gloam_status run_window(collector *c, sequence *seq, const int32_t *tokens, size_t n) {
    const size_t n_drafted = engine_plan_of(c->engine)->mtp ? n / WINDOW_PER_DRAFTED_ROW : 0;
    sequence_truncate(seq, 0);
    TRY(prefill(c, seq, tokens, n - n_drafted));
    for (size_t at = n - n_drafted; at + 1 < n; at = sequence_length(seq)) {
        segment round = {.sequence = seq,
                         .tokens = tokens + at,
                         .n_tokens = 1,
                         .forced_drafts = tokens + at + 1};
        TRY(engine_draft(c->engine, &round, 1, 1, true, c->error));
    }
    return c->status;
}

/* An indexer runs only in long windows. Its inputs are those of two of attention's matrices, so
 * it takes their sums. */
static const column_sums *sums_for_tensor(const collector *c, size_t index) {
    static const char *const same_inputs[][2] = {{"indexer.attn_q_b.weight", "attn_q_b.weight"},
                                                 {"indexer.proj.weight", "attn_q_a.weight"}};
    const gguf *file = c->model->file;
    const gguf_tensor *tensor = &file->tensors[index];
    const text_view name = {tensor->name.data, tensor->name.length};
    for (size_t i = 0; i < COUNT_OF(same_inputs); i++) {
        char other[TENSOR_NAME_BYTES];
        if (!view_ends_with(name, view_of(same_inputs[i][0])))
            continue;
        snprintf(other, sizeof other, "%.*s%s", (int)(name.length - strlen(same_inputs[i][0])),
                 name.bytes, same_inputs[i][1]);
        const gguf_tensor *sibling = gguf_find_tensor(file, other);
        if (sibling && sibling->ne[0] == tensor->ne[0] && sibling->ne[2] == tensor->ne[2])
            return &c->by_tensor[sibling - file->tensors];
    }
    return &c->by_tensor[index];
}

/* The tensors of the file to write, with their names and values in buffers of their own. */
typedef struct {
    buffer tensors, names, numbers;
} entries;

static void add_entry(entries *list, const gguf_tensor *weights, const char *suffix,
                      const double *numbers, int64_t n_columns) {
    const size_t before = list->names.length;
    buffer_format(&list->names, "%.*s%s", GGUF_PRINTED(weights->name), suffix);
    const gguf_tensor entry = {.name.length = list->names.length - before,
                               .type = TYPE_F32,
                               .n_dims = 2,
                               .ne = {n_columns, weights->ne[2], 1, 1}};
    buffer_append(&list->tensors, &entry, sizeof entry);
    for (int64_t i = 0; i < n_columns * weights->ne[2]; i++)
        buffer_append(&list->numbers, &(float){(float)numbers[i]}, sizeof(float));
}

static gloam_status write_entries(const char *path, const metadata *keys, const entries *list,
                                  gloam_error *error) {
    TRY(metadata_status(keys, error));
    if (list->tensors.failed || list->names.failed || list->numbers.failed)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < list->numbers.length / sizeof(float); i++)
        if (!isfinite(((const float *)list->numbers.data)[i]))
            return FAIL(error, GLOAM_ERROR_NUMERIC, "the model produced a NaN or an infinity");
    gguf_tensor *tensors = (gguf_tensor *)list->tensors.data;
    const size_t n_tensors = list->tensors.length / sizeof *tensors;
    for (size_t i = 0, at = 0; i < n_tensors; at += tensors[i++].name.length)
        tensors[i].name.data = list->names.data + at;
    gguf_writer *writer;
    TRY(gguf_writer_open(&writer, path, metadata_values(keys), metadata_count(keys), tensors,
                         n_tensors, error));
    gloam_status status =
        gguf_writer_append(writer, list->numbers.data, list->numbers.length, error);
    if (status == GLOAM_OK)
        status = gguf_writer_commit(writer, error);
    gguf_writer_close(writer);
    return status;
}

static gloam_status write_matrix(const collector *c, const char *path, const calibration *corpus) {
    metadata keys = {0};
    buffer datasets = {0};
    metadata_spell(&datasets, view_of(corpus->dataset));
    metadata_add_text(&keys, "general.type", view_of("imatrix"));
    metadata_add_array(&keys, "imatrix.datasets", GGUF_STRING, 1, &datasets);
    metadata_add_count(&keys, "imatrix.chunk_count", (uint32_t)corpus->n_windows);
    metadata_add_count(&keys, "imatrix.chunk_size", (uint32_t)corpus->window);
    entries list = {0};
    for (size_t i = 0; i < c->model->file->n_tensors; i++) {
        const gguf_tensor *weights = &c->model->file->tensors[i];
        const column_sums *found = sums_for_tensor(c, i);
        if (found->sums) {
            add_entry(&list, weights, IMPORTANCE_SUMS, found->sums, weights->ne[0]);
            add_entry(&list, weights, IMPORTANCE_COUNTS, found->counts, 1);
        }
    }
    const gloam_status status = write_entries(path, &keys, &list, c->error);
    buffer_free(&list.tensors);
    buffer_free(&list.names);
    buffer_free(&list.numbers);
    metadata_free(&keys);
    return status;
}

static gloam_status run_windows(collector *c, const calibration *corpus) {
    sequence *window;
    TRY(sequence_create(&window, c->engine, c->error));
    engine_observe(c->engine, &(observer){.before = watch, .user = c});
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; status == GLOAM_OK && i < corpus->n_windows; i++) {
        status = run_window(c, window, corpus->tokens + i * corpus->window, corpus->window);
        if (status == GLOAM_OK)
            status = progress_report(corpus->progress, i + 1, corpus->n_windows, c->error);
    }
    engine_observe(c->engine, NULL);
    sequence_free(window);
    return status;
}

gloam_status importance_collect(const char *path, engine *running, const gloam_model *model,
                                const calibration *corpus, gloam_error *error) {
    collector c = {.engine = running, .model = model, .error = error};
    const size_t rank = model->config.latent_rank, n_tensors = model->file->n_tensors;
    c.by_tensor = allocate(&c, n_tensors, sizeof *c.by_tensor);
    c.identity = allocate(&c, rank * rank, sizeof *c.identity);
    for (size_t i = 0; c.identity && i < rank; i++)
        c.identity[i * rank + i] = 1;
    gloam_status status = c.by_tensor && c.identity ? run_windows(&c, corpus) : FAIL_MEMORY(error);
    if (status == GLOAM_OK)
        status = write_matrix(&c, path, corpus);
    for (size_t i = 0; c.by_tensor && i < n_tensors; i++)
        free(c.by_tensor[i].sums);
    free(c.by_tensor);
    free(c.identity);
    return status;
}
