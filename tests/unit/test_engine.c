/* Steps, sequences and options, on the two tiny models. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rig.h"

static const size_t ROW_BYTES = TINY_VOCABULARY * sizeof(float);

/* Compares the logits of n_tokens decoded from where each of two sequences stands. */
static void assert_same_future(rig *self, sequence *a, sequence *b, int32_t n_tokens) {
    float *of_a = rig_logits(self, a, self->text + 7, n_tokens, PASS_DECODE);
    float *of_b = rig_logits(self, b, self->text + 7, n_tokens, PASS_DECODE);
    assert_memory_equal(of_a, of_b, n_tokens * ROW_BYTES);
    free(of_a);
    free(of_b);
}

/* Depths on both sides of top_k (64), of a page, and of the first length bucket (512). */
static void a_row_has_the_same_bits_in_any_batch(void **state) {
    enum { N_ROWS = 32 };
    static const int32_t depths[N_ROWS] = {5,   0,   63, 62,  64, 200, 1,   511,
                                           512, 520, 65, 127, 31, 300, 128, 33};
    static float alone[N_ROWS][TINY_VOCABULARY], together[N_ROWS][TINY_VOCABULARY];
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = N_ROWS + 1, .n_threads = 2});
    rig_prefill(self, self->sequence, self->text, 260);
    rig_prefill(self, self->sequence, self->text + 100, 260);

    segment segments[N_ROWS];
    gloam_error error;
    for (int32_t i = 0; i < N_ROWS; i++) {
        segments[i] = (segment){rig_new_sequence(self), self->text + i, 1, PASS_DECODE, OUTPUT_LAST,
                                .logits = alone[i]};
        rig_share(segments[i].sequence, self->sequence, i < 16 ? depths[i] : 9 * i);
        assert_ok(engine_step(self->engine, &segments[i], 1, &error), &error);
        segments[i].logits = together[i];
    }
    for (int32_t n = 2; n <= N_ROWS; n++) {
        for (int32_t i = 0; i < n; i++)
            sequence_truncate(segments[i].sequence, sequence_length(segments[i].sequence) - 1);
        assert_ok(engine_step(self->engine, segments, n, &error), &error);
        assert_memory_equal(alone, together, n * ROW_BYTES);
    }
}

static void a_long_decode_segment_equals_its_tokens_one_by_one(void **state) {
    enum { N_TOKENS = 45 };
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = 2});
    sequence *other = rig_new_sequence(self);
    rig_prefill(self, self->sequence, self->text, 40);
    rig_share(other, self->sequence, 40);
    float *at_once = rig_logits(self, self->sequence, self->text + 40, N_TOKENS, PASS_DECODE);
    for (size_t i = 0; i < N_TOKENS; i++) {
        float *single = rig_logits(self, other, self->text + 40 + i, 1, PASS_DECODE);
        assert_memory_equal(single, at_once + i * TINY_VOCABULARY, ROW_BYTES);
        free(single);
    }
    free(at_once);
}

static void a_step_mixes_prefill_and_decode(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = 3, .chunk_rows = 24});
    float *expected = rig_logits(self, self->sequence, self->text, 50, PASS_PREFILL);
    sequence_truncate(self->sequence, 0);
    float of_prefill[TINY_VOCABULARY], of_decode[TINY_VOCABULARY];
    const segment segments[] = {
        {self->sequence, self->text, 50, PASS_PREFILL, OUTPUT_LAST, .logits = of_prefill},
        {rig_new_sequence(self), self->text + 9, 5, .pass = PASS_DECODE},
        {rig_new_sequence(self), self->text, 30, PASS_DECODE, OUTPUT_LAST, .logits = of_decode}};
    gloam_error error;
    assert_ok(engine_step(self->engine, segments, COUNT_OF(segments), &error), &error);
    assert_memory_equal(of_prefill, expected + (size_t)49 * TINY_VOCABULARY, ROW_BYTES);
    assert_memory_equal(of_decode, expected + (size_t)29 * TINY_VOCABULARY, ROW_BYTES);
    assert_int_equal(sequence_length(segments[1].sequence), 5);
    free(expected);
}

static void sequences_that_share_pages_do_not_disturb_each_other(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = 3, .context = 128});
    sequence *parent = self->sequence, *child = rig_new_sequence(self);
    sequence *witness = rig_new_sequence(self);
    rig_prefill(self, parent, self->text, 100);
    rig_prefill(self, witness, self->text, 100);

    rig_share(child, parent, 70);
    assert_int_equal(common_prefix(child, self->text, 100), 70);
    rig_prefill(self, child, self->text + 200, 58);
    assert_int_equal(common_prefix(child, self->text, 100), 70);
    assert_same_future(self, parent, witness, 3);

    rig_share(child, parent, 90);
    sequence_truncate(parent, 10);
    rig_prefill(self, parent, self->text + 250, 118); /* every page of the pool is now in use */
    sequence_free(parent);
    sequence_truncate(witness, 90);
    assert_same_future(self, child, witness, 3);
}

static void truncation_leaves_no_trace(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = 2});
    sequence *witness = rig_new_sequence(self);
    rig_prefill(self, witness, self->text, 70);
    rig_prefill(self, self->sequence, self->text, 70);
    rig_prefill(self, self->sequence, self->text + 300, 70);
    sequence_truncate(self->sequence, 70);
    assert_same_future(self, self->sequence, witness, 3);
}

enum { N_SHORT = 40 };

static float *short_logits(rig *self, engine_options options, pass_kind pass) {
    rig_start(self, options);
    return rig_logits(self, self->sequence, self->text, N_SHORT, pass);
}

/* The mean over positions of the root mean square difference of their logits. */
static double logit_distance(const float *a, const float *b) {
    double total = 0;
    for (size_t r = 0; r < N_SHORT; r++) {
        double squares = 0;
        for (size_t i = r * TINY_VOCABULARY; i < (r + 1) * TINY_VOCABULARY; i++)
            squares += (double)(a[i] - b[i]) * (a[i] - b[i]);
        total += sqrt(squares / TINY_VOCABULARY);
    }
    return total / N_SHORT;
}

/* Tuned paths round activations, which moves logits by about 0.04. */
static void assert_agrees_with_ref(rig *self) {
    float *expected = short_logits(self, (engine_options){.backend = "ref"}, PASS_PREFILL);
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        float *logits = short_logits(self, (engine_options){0}, pass);
        const double distance = logit_distance(logits, expected);
        print_message("%s is %g from ref\n", pass_kind_name(pass), distance);
        assert_true(distance < 0.1);
        free(logits);
    }
    free(expected);
}

enum { SMALL_TOP_K = 8 };

/* The positions that each row selected, as a set of bits, by layer. */
typedef struct {
    uint64_t sets[4][N_SHORT];
} selected_sets;

static void note_selections(void *user, backend *device, const op *operation) {
    const index_op *index = &operation->index;
    if (operation->kind != OP_INDEX)
        return;
    int32_t rows[N_SHORT], selected[N_SHORT][SMALL_TOP_K];
    const size_t bytes = operation->n_rows * sizeof(int32_t);
    gloam_error error;
    assert_ok(device->read(device, rows, index->places.positions, bytes, &error), &error);
    assert_ok(
        device->read(device, selected, index->selected.positions, bytes * SMALL_TOP_K, &error),
        &error);
    for (int32_t r = 0; r < operation->n_rows; r++)
        for (int32_t i = 0; i < MIN(rows[r] + 1, SMALL_TOP_K); i++)
            ((selected_sets *)user)->sets[operation->layer][rows[r]] |= 1ULL << selected[r][i];
}

static selected_sets short_selections(rig *self, const char *backend_name, pass_kind pass) {
    selected_sets found = {0};
    rig_start(self, (engine_options){.backend = backend_name});
    engine_observe(self->engine, &(observer){.after = note_selections, .user = &found});
    free(rig_logits(self, self->sequence, self->text, N_SHORT, pass));
    engine_observe(self->engine, NULL);
    return found;
}

static void assert_selects_as_ref(rig *self) {
    const selected_sets expected = short_selections(self, "ref", PASS_PREFILL);
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        const selected_sets found = short_selections(self, self->backend, pass);
        int n_all = 0, n_missed = 0;
        for (int layer = 0; layer < 4; layer++)
            for (int r = 0; r < N_SHORT; r++) {
                n_all += __builtin_popcountll(expected.sets[layer][r]);
                n_missed += __builtin_popcountll(expected.sets[layer][r] & ~found.sets[layer][r]);
            }
        print_message("%s misses %d of %d keys\n", pass_kind_name(pass), n_missed, n_all);
        assert_true(n_all > 500 && n_missed <= n_all / 50); /* near ties */
    }
}

static void a_small_top_k_agrees_with_ref(void **state) {
    rig *self = rig_of(state);
    float *dense = short_logits(self, (engine_options){0}, PASS_PREFILL);
    self->model->config.index_top_k = SMALL_TOP_K;
    float *sparse = short_logits(self, (engine_options){0}, PASS_PREFILL);
    assert_true(logit_distance(dense, sparse) > 0.2);
    free(dense);
    free(sparse);
    assert_selects_as_ref(self);
    assert_agrees_with_ref(self);
}

/* Returns the new data, for the caller to free. */
static void *convert_to_f16(matrix *weights) {
    const size_t n = (size_t)weights->n_in * weights->n_out;
    float *values = calloc(n, sizeof *values);
    char *halves = calloc(weights->n_planes, 2 * n);
    for (size_t plane = 0; plane < (size_t)weights->n_planes; plane++) {
        quant_format_of(weights->type)
            ->decode(values, (const char *)weights->data + plane * weights->plane_bytes, n);
        quant_format_of(TYPE_F16)->encode(halves + plane * 2 * n, values, n);
    }
    free(values);
    *weights =
        (matrix){halves, TYPE_F16, weights->n_in, weights->n_out, weights->n_planes, 2 * n, false};
    return halves;
}

static void f16_key_and_value_matrices_agree_with_ref(void **state) {
    enum { N_LAYERS = 4 };
    rig *self = rig_of(state);
    void *copies[N_LAYERS][2];
    for (int32_t i = 0; i < N_LAYERS; i++) {
        copies[i][0] = convert_to_f16(&self->model->weights.layers[i].attention.key_up);
        copies[i][1] = convert_to_f16(&self->model->weights.layers[i].attention.value_up);
    }
    assert_agrees_with_ref(self);
    for (int32_t i = 0; i < N_LAYERS; i++) {
        free(copies[i][0]);
        free(copies[i][1]);
    }
}

static void max_experts_is_the_model_with_that_many(void **state) {
    rig *self = rig_of(state);
    float *all = short_logits(self, (engine_options){0}, PASS_DECODE);
    float *limited = short_logits(self, (engine_options){.max_experts = 1}, PASS_DECODE);
    self->model->config.n_experts_used = 1;
    float *expected = short_logits(self, (engine_options){0}, PASS_DECODE);
    assert_memory_equal(limited, expected, N_SHORT * ROW_BYTES);
    assert_memory_not_equal(limited, all, N_SHORT * ROW_BYTES);
    free(all);
    free(limited);
    free(expected);
}

static void count_light_slots(void *user, backend *device, const op *operation) {
    if (operation->kind != OP_ROUTE)
        return;
    float weights[2 * N_SHORT];
    gloam_error error;
    assert_ok(
        device->read(device, weights, operation->route.routes.weights, sizeof weights, &error),
        &error);
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        assert_true(weights[i] == 0 || weights[i] >= 0.4499F * operation->route.scale);
        *(int *)user += weights[i] == 0;
    }
}

static void light_experts_are_switched_off(void **state) {
    rig *self = rig_of(state);
    int n_off = 0;
    rig_start(self, (engine_options){.min_expert_weight = 0.45F});
    engine_observe(self->engine, &(observer){.after = count_light_slots, .user = &n_off});
    rig_prefill(self, self->sequence, self->text, N_SHORT);
    assert_in_range(n_off, 1, 3 * N_SHORT);
}

static void a_nan_is_an_error_and_the_engine_goes_on(void **state) {
    rig *self = rig_of(state);
    matrix *embedding = &self->model->weights.embedding;
    uint16_t *halves = convert_to_f16(embedding);
    halves[(size_t)self->text[3] * embedding->n_in] = 0x7E00;
    rig_start(self, (engine_options){0});
    gloam_error error;
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        const segment poisoned = {self->sequence, self->text, 4, pass, .outputs = OUTPUT_LAST};
        assert_int_equal(engine_step(self->engine, &poisoned, 1, &error), GLOAM_ERROR_NUMERIC);
        assert_non_null(strstr(error.message, "NaN"));
        assert_int_equal(sequence_length(self->sequence), 0);
    }
    free(rig_logits(self, self->sequence, self->text, 3, PASS_DECODE));
    free(halves);
}

static void bad_segments_change_nothing(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.context = 256, .n_sequences = 2});
    segment segments[] = {{self->sequence, self->text, 1, .pass = PASS_DECODE},
                          {rig_new_sequence(self), self->text, 300, .pass = PASS_PREFILL}};
    gloam_error error;
    assert_int_equal(engine_step(self->engine, segments, 2, &error), GLOAM_ERROR_CONTEXT);
    assert_string_equal(error.message, "prompt is too long: 300 tokens > 256 maximum");
    segments[1].tokens = (const int32_t[]){TINY_VOCABULARY};
    segments[1].n_tokens = 1;
    assert_fails_with(engine_step(self->engine, segments, 2, &error), &error, "vocabulary");
    assert_int_equal(sequence_length(self->sequence), 0);
    sequence *extra;
    assert_fails_with(sequence_create(&extra, self->engine, &error), &error, "2 sequences");
}

static void bad_options_are_refused(void **state) {
    static const char *const kernel = "attend=magic";
    static const struct {
        engine_options options;
        const char *words;
    } cases[] = {{{.backend = "abacus"}, "unknown back end"},
                 {{.context = -1}, "context must be"},
                 {{.cache_type = "Q5_0"}, "Q8_0, or Q4_0"},
                 {{.index_cache_type = "Q4_K"}, "IQ4_NL"},
                 {{.min_expert_weight = NAN}, "expert weight"},
                 {{.draft = MAX_DRAFTS + 1}, "drafts"},
                 {{.kernels = &kernel, .n_kernels = 1}, "no attend variant \"magic\""},
                 {{.context = 1 << 24, .n_sequences = 1024}, "for 1024 x 16777216 tokens"}};
    rig *self = rig_of(state);
    gloam_error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails_with(engine_open(&self->engine, self->model, &cases[i].options, &error),
                          &error, cases[i].words);
}

/* The host's vectors are spoilt after the load, as if the back end could not reach them. */
static void a_back_end_with_its_own_memory_gets_copies_of_the_vectors(void **state) {
    rig *self = rig_of(state);
    float *expected = short_logits(self, (engine_options){0}, PASS_DECODE);
    float norm[256];
    memcpy(norm, self->model->weights.output_norm, sizeof norm);
    self->model->weights.output_norm = norm;
    engine_close(self->engine);
    gloam_error error;
    const engine_options options = {self->backend, .n_threads = 1, .draft = 1};
    assert_ok(engine_create(&self->engine, self->model, &options, &error), &error);
    engine_backend(self->engine)->host_memory = false;
    assert_ok(engine_load(self->engine, &error), &error);
    memset(norm, 0, sizeof norm);
    float *logits = rig_logits(self, rig_new_sequence(self), self->text, N_SHORT, PASS_DECODE);
    assert_memory_equal(logits, expected, N_SHORT * ROW_BYTES);
    free(logits);
    free(expected);
}

static bool refuse_to_go_on(void *user, size_t done, size_t total) {
    *(bool *)user = done > 0 && done < total;
    return false;
}

static void a_load_can_be_cancelled(void **state) {
    rig *self = rig_of(state);
    bool midway = false;
    const engine_options options = {self->backend, .progress = refuse_to_go_on, .user = &midway};
    assert_int_equal(engine_open(&self->engine, self->model, &options, NULL),
                     GLOAM_ERROR_CANCELLED);
    assert_true(midway);
}

static void the_default_context_is_cut_to_what_fits(void **state) {
    rig *self = rig_of(state);
    self->model->config.context = MAX_MODEL_CONTEXT;
    const engine_options options = {self->backend, .n_sequences = 256};
    gloam_error error;
    assert_ok(engine_create(&self->engine, self->model, &options, &error), &error);
    const engine_plan *plan = engine_plan_of(self->engine);
    assert_in_range(plan->context, 512, MAX_MODEL_CONTEXT - 1);
    assert_in_range(plan->cache_bytes, plan->memory.limit / 2, plan->memory.limit);
    /* Four layers of latent rows, and keys for the two Full layers only. */
    const model_config *config = &self->model->config;
    assert_int_equal(plan->cache_bytes_per_token,
                     2 * (4 * (config->latent_rank + config->rope_dims) + 2 * config->index_dims));
}

static void count_scattered(void *user, backend *device, const op *operation) {
    enum { TOP_K = 64 };
    if (operation->kind != OP_INDEX)
        return;
    int32_t positions[TOP_K];
    gloam_error error;
    assert_ok(device->read(device, positions, operation->index.selected.positions, sizeof positions,
                           &error),
              &error);
    for (int32_t i = 1; i < TOP_K; i++)
        *(int *)user += positions[i] / PAGE_ROWS != positions[i - 1] / PAGE_ROWS;
}

static void a_filled_cache_gives_scattered_selections(void **state) {
    enum { DEPTH = 30000 }; /* far past the trained context */
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.context = DEPTH + 1, .index_cache_type = "Q4_0"});
    gloam_error error;
    assert_ok(sequence_fill(self->sequence, DEPTH, 1, &error), &error);
    int n_new_pages = 0;
    engine_observe(self->engine, &(observer){.after = count_scattered, .user = &n_new_pages});
    free(rig_logits(self, self->sequence, self->text, 1, PASS_DECODE));
    assert_in_range(n_new_pages, 2 * 48, 2 * 63);
}

static struct {
    backend real;
    int n_writes, n_runs, n_reads;
    const program *last;
} traffic;

static void count_write(backend *device, void *address, const void *from, size_t bytes) {
    traffic.n_writes++;
    traffic.real.write(device, address, from, bytes);
}

static void count_run(backend *device, program *list, double *seconds) {
    assert_true(list->replayed && (!traffic.last || traffic.last == list));
    traffic.last = list;
    traffic.n_runs++;
    traffic.real.run(device, list, seconds);
}

static gloam_status count_read(backend *device, void *to, const void *address, size_t bytes,
                               gloam_error *error) {
    traffic.n_reads++;
    return traffic.real.read(device, to, address, bytes, error);
}

static void a_steady_round_is_one_write_one_replay_and_one_read(void **state) {
    enum { N_ROUNDS = 5, ROUNDS_UNTIL_RECORDED = 8 }; /* A plain step is recorded at once. */
    rig *self = rig_of(state);
    for (int32_t draft = 0; draft <= 3; draft += 3) {
        rig_start(self, (engine_options){.draft = draft});
        rig_submit(self, (rig_request){self->text, 9, .max_tokens = -1});
        for (int i = 0; i < 1 + (draft ? ROUNDS_UNTIL_RECORDED : 1); i++)
            assert_true(runtime_step(self->runtime));

        backend *device = engine_backend(self->engine);
        memset(&traffic, 0, sizeof traffic);
        traffic.real = *device;
        device->write = count_write;
        device->run = count_run;
        device->read = count_read;
        for (int i = 0; i < N_ROUNDS; i++)
            assert_true(runtime_step(self->runtime));
        *device = traffic.real;
        assert_int_equal(traffic.n_writes, N_ROUNDS);
        assert_int_equal(traffic.n_runs, N_ROUNDS);
        assert_int_equal(traffic.n_reads, N_ROUNDS);
    }
}

static void add_bytes(void *user, const op *operation, double seconds, op_cost cost) {
    assert_true(seconds >= 0 && operation->variant);
    *(double *)user += cost.bytes;
}

static void a_profile_covers_what_is_described(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){0});
    rig_prefill(self, self->sequence, self->text, 99);
    double bytes = 0;
    engine_observe(self->engine, &(observer){.timed = add_bytes, .user = &bytes});
    free(rig_logits(self, self->sequence, self->text, 1, PASS_DECODE));
    const op *ops;
    size_t n_ops;
    gloam_error error;
    assert_ok(engine_describe(&ops, &n_ops, self->engine, PASS_DECODE, 1, 100, &error), &error);
    assert_true(bytes > 1e6 && bytes == cost_of_ops(ops, n_ops, 100).bytes);
    assert_ptr_equal(engine_host_matrix(self->engine, &ops[0].embed.table).data,
                     self->model->weights.embedding.data);
}

#define ON_TUNED_WITH(test, model)                                                                 \
    ON(test, "cpu", model), ON(test, "cuda", model), ON(test, "metal", model),                     \
        ON(test, "vulkan", model)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_TUNED(a_row_has_the_same_bits_in_any_batch),
#ifndef __SANITIZE_ADDRESS__ /* There this is slow, and shorter tests run those kernels. */
        ON_SLOWER_CPUS(a_row_has_the_same_bits_in_any_batch, TINY_DSA),
#endif
        ON_TUNED(a_long_decode_segment_equals_its_tokens_one_by_one),
        ON(a_step_mixes_prefill_and_decode, "ref", TINY_DSA),
        ON_TUNED(sequences_that_share_pages_do_not_disturb_each_other),
        ON_TUNED(truncation_leaves_no_trace),
        ON_TUNED_WITH(a_small_top_k_agrees_with_ref, TINY_DSA),
        ON_TUNED(f16_key_and_value_matrices_agree_with_ref),
        ON_TUNED(max_experts_is_the_model_with_that_many),
        ON_TUNED(light_experts_are_switched_off),
        ON_ALL(a_nan_is_an_error_and_the_engine_goes_on),
        ON(bad_segments_change_nothing, "ref", TINY_FLASH),
        ON(bad_options_are_refused, "ref", TINY_DSA),
        ON(a_back_end_with_its_own_memory_gets_copies_of_the_vectors, "cpu", TINY_DSA),
        ON_TUNED_WITH(a_load_can_be_cancelled, TINY_FLASH),
        ON_TUNED_WITH(the_default_context_is_cut_to_what_fits, TINY_DSA),
        ON_TUNED_WITH(a_filled_cache_gives_scattered_selections, TINY_DSA),
        ON_TUNED(a_steady_round_is_one_write_one_replay_and_one_read),
        ON_TUNED_WITH(a_profile_covers_what_is_described, TINY_DSA),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
