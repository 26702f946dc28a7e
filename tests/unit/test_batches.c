/* Sequences that share a batch do not affect each other. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rig.h"

enum { N_SEQUENCES = 3, POISONED = 1, N_PROMPT = 20, N_ANSWER = 12 };

/* Where a NaN is written into the first attention output: in the row at `position` of the page
 * table `table`. */
typedef struct {
    int32_t table, position;
    pass_kind pass;
} poison;

static void plant_nan(void *user, backend *device, const op *operation) {
    const poison *where = user;
    if (operation->kind != OP_ATTEND || operation->layer != 0 || operation->pass != where->pass)
        return;
    const attend_op *attend = &operation->attend;
    for (int32_t row = 0; row < operation->n_rows; row++) {
        int32_t table, position;
        assert_ok(device->read(device, &table, attend->places.tables + row, 4, NULL), NULL);
        assert_ok(device->read(device, &position, attend->places.positions + row, 4, NULL), NULL);
        const size_t width = (size_t)attend->value_up.n_out * attend->value_up.n_planes;
        if (table == where->table && position == where->position)
            device->write(device, attend->out + row * width, &(float){NAN}, sizeof(float));
    }
}

static void note_table(void *user, backend *device, const op *operation) {
    if (operation->kind == OP_ATTEND)
        assert_ok(device->read(device, user, operation->attend.places.tables, 4, NULL), NULL);
}

/* Opens an engine with N_SEQUENCES empty sequences, and finds the page table of the POISONED one.
 */
static int32_t open_sequences(sequence **seqs, rig *self, int32_t draft) {
    int32_t table;
    rig_start(self,
              (engine_options){.n_sequences = N_SEQUENCES + 1, .draft = draft, .context = 128});
    for (int32_t i = 0; i < N_SEQUENCES; i++)
        seqs[i] = rig_new_sequence(self);
    engine_observe(self->engine, &(observer){.after = note_table, .user = &table});
    rig_prefill(self, seqs[POISONED], self->text, 1);
    sequence_truncate(seqs[POISONED], 0);
    engine_observe(self->engine, NULL);
    return table;
}

static void a_nan_fails_only_its_own_part_of_a_step(void **state) {
    static float clean[N_SEQUENCES][TINY_VOCABULARY], spoilt[N_SEQUENCES][TINY_VOCABULARY];
    rig *self = rig_of(state);
    sequence *seqs[N_SEQUENCES];
    const int32_t table = open_sequences(seqs, self, 0);
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        segment parts[N_SEQUENCES];
        gloam_error error;
        for (int32_t i = 0; i < N_SEQUENCES; i++) {
            sequence_truncate(seqs[i], 0);
            parts[i] = (segment){seqs[i], self->text + i, 5, pass, OUTPUT_LAST, .logits = clean[i]};
        }
        engine_observe(self->engine, NULL);
        assert_ok(engine_step(self->engine, parts, N_SEQUENCES, &error), &error);
        for (int32_t i = 0; i < N_SEQUENCES; i++) {
            sequence_truncate(seqs[i], 0);
            parts[i].logits = spoilt[i];
        }
        poison where = {table, 2, pass};
        engine_observe(self->engine, &(observer){.after = plant_nan, .user = &where});
        assert_int_equal(engine_step(self->engine, parts, N_SEQUENCES, &error),
                         GLOAM_ERROR_NUMERIC);
        for (int32_t i = 0; i < N_SEQUENCES; i++) {
            assert_int_equal(sequence_met_nan(seqs[i]), i == POISONED);
            assert_int_equal(sequence_length(seqs[i]), i == POISONED ? 0 : 5);
            if (i != POISONED)
                assert_memory_equal(spoilt[i], clean[i], sizeof clean[i]);
        }
    }
}

static void a_nan_in_a_rejected_draft_is_harmless(void **state) {
    rig *self = rig_of(state);
    sequence *seqs[N_SEQUENCES];
    const int32_t table = open_sequences(seqs, self, DRAFT_AUTO);
    int32_t tokens[3] = {self->text[0]}, chosen[3] = {0};
    gloam_error error;
    segment seg = {seqs[0], tokens, 1, PASS_DECODE, OUTPUT_ALL, .chosen = &tokens[1]};
    assert_ok(engine_step(self->engine, &seg, 1, &error), &error);
    seg = (segment){seqs[0], &tokens[1], 1, PASS_DECODE, OUTPUT_ALL, .chosen = &tokens[2]};
    assert_ok(engine_step(self->engine, &seg, 1, &error), &error);
    const int32_t expected[3] = {tokens[1], tokens[2], 0};
    tokens[2] ^= 1;
    poison where = {table, 2, PASS_DECODE};
    engine_observe(self->engine, &(observer){.after = plant_nan, .user = &where});
    seg = (segment){seqs[POISONED], tokens, 3, .chosen = chosen, .has_drafts = true};
    assert_ok(engine_step(self->engine, &seg, 1, &error), &error);
    assert_memory_equal(chosen, expected, sizeof chosen);
    assert_int_equal(sequence_length(seqs[POISONED]), 2);
}

/* Each request gets the slot of its index, and finds nothing in the prefix cache. */
static void generate_all(rig *self) {
    rig_close_runtime(self);
    for (int32_t i = 0; i < N_SEQUENCES; i++)
        rig_submit(self,
                   (rig_request){self->text + (ptrdiff_t)30 * i, N_PROMPT, .max_tokens = N_ANSWER});
    rig_run(self);
}

static void copy_answers(int32_t answers[N_SEQUENCES][N_ANSWER], const rig *self) {
    for (int32_t i = 0; i < N_SEQUENCES; i++) {
        assert_int_equal(self->requests[i]->n_generated, N_ANSWER);
        memcpy(answers[i], answer_of(self->requests[i]), sizeof answers[i]);
    }
}

static void a_nan_fails_only_its_own_request(void **state) {
    static poison where;
    rig *self = rig_of(state);
    for (int32_t draft = 0; draft <= 2; draft += 2) {
        int32_t clean[N_SEQUENCES][N_ANSWER];
        rig_start(self,
                  (engine_options){.n_sequences = N_SEQUENCES, .draft = draft, .context = 128});
        generate_all(self);
        copy_answers(clean, self);
        const int32_t table = POISONED * cache_table_length(&engine_cache(self->engine)->shape);
        const poison places[] = {{table, 3, PASS_PREFILL}, {table, N_PROMPT + 4, PASS_DECODE}};
        for (size_t p = 0; p < COUNT_OF(places); p++) {
            where = places[p];
            engine_observe(self->engine, &(observer){.after = plant_nan, .user = &where});
            generate_all(self);
            for (int32_t i = 0; i < N_SEQUENCES; i++) {
                const runtime_request *request = self->requests[i];
                assert_int_equal(request->status, i == POISONED ? GLOAM_ERROR_NUMERIC : GLOAM_OK);
                assert_int_equal(request->n_generated == N_ANSWER, i != POISONED);
                assert_memory_equal(answer_of(request), clean[i],
                                    request->n_generated * sizeof(int32_t));
            }
        }
    }
}

static void count_products(void *user, backend *device, const op *operation) {
    (void)device;
    if (operation->layer == 1 && operation->kind == OP_EXPERTS)
        ((int *)user)[operation->pass]++;
}

/* Prompts and decode rows on both sides of the indexer's top_k, which is 64. */
static void a_mixed_batch_gives_each_sequence_what_it_gets_alone(void **state) {
    enum { N_PARTS = 5, MOST_ROWS = 41 };
    static const struct {
        pass_kind pass;
        int32_t depth, n_rows;
    } parts[N_PARTS] = {{PASS_PREFILL, 0, 7},
                        {PASS_DECODE, 70, 2},
                        {PASS_PREFILL, 50, MOST_ROWS},
                        {PASS_DECODE, 9, 1},
                        {PASS_PREFILL, 3, 1}};
    static float logits[2][N_PARTS][MOST_ROWS * TINY_VOCABULARY];
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = N_PARTS + 1, .context = 128});
    const size_t n_logits = self->model->config.n_vocabulary;
    segment segments[N_PARTS];
    gloam_error error;
    for (int32_t i = 0; i < N_PARTS; i++) {
        const int32_t *seq = self->text + (ptrdiff_t)20 * i;
        segments[i] =
            (segment){rig_new_sequence(self), seq + parts[i].depth, parts[i].n_rows,
                      parts[i].pass,          OUTPUT_ALL,           .logits = logits[0][i]};
        if (parts[i].depth > 0)
            rig_prefill(self, segments[i].sequence, seq, parts[i].depth);
        assert_ok(engine_step(self->engine, &segments[i], 1, &error), &error);
        sequence_truncate(segments[i].sequence, parts[i].depth);
        segments[i].logits = logits[1][i];
    }
    int n_products[2] = {0};
    engine_observe(self->engine, &(observer){.after = count_products, .user = n_products});
    assert_ok(engine_step(self->engine, segments, N_PARTS, &error), &error);
    assert_int_equal(n_products[PASS_PREFILL], 1);
    assert_int_equal(n_products[PASS_DECODE], !engine_backend(self->engine)->mixes_passes);
    for (int32_t i = 0; i < N_PARTS; i++) {
        const size_t n = parts[i].n_rows * n_logits;
        /* Metal and Vulkan may choose their prefill kernels by the number of rows. */
        if (parts[i].pass == PASS_PREFILL &&
            (strcmp(self->backend, "metal") == 0 || strcmp(self->backend, "vulkan") == 0))
            assert_true(largest_difference(logits[1][i], logits[0][i], n) < 0.5);
        else
            assert_memory_equal(logits[1][i], logits[0][i], n * sizeof(float));
    }
}

static void rounds_and_prompts_share_batches(void **state) {
    rig *self = rig_of(state);
    int32_t alone[N_SEQUENCES][N_ANSWER], together[N_SEQUENCES][N_ANSWER];
    rig_start(self, (engine_options){.chunk_rows = 8});
    for (int32_t i = 0; i < N_SEQUENCES; i++)
        rig_generate(
            alone[i], self,
            (rig_request){self->text + (ptrdiff_t)30 * i, N_PROMPT, .max_tokens = N_ANSWER});
    rig_start(self, (engine_options){.n_sequences = N_SEQUENCES + 1, .draft = 2, .chunk_rows = 8});
    generate_all(self);
    copy_answers(together, self);
    assert_memory_equal(together, alone, sizeof alone);
    assert_true(self->requests[0]->n_accepted > 0);
}

/* More sequences than the CPU decodes at once, and fewer than ref does. */
static void many_sequences_take_turns_or_share_one_pass(void **state) {
    enum { N_MANY = 40, N_TOKENS = 3 };
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = N_MANY + 1, .context = 128});
    const int32_t n_rows = engine_plan_of(self->engine)->decode_rows;
    assert_int_equal(n_rows, MIN(engine_backend(self->engine)->decode_rows, N_MANY + 1));
    int32_t alone[2][N_TOKENS];
    for (int32_t i = 0; i < 2; i++)
        rig_generate(alone[i], self, (rig_request){self->text + i, 2, .max_tokens = N_TOKENS});
    rig_close_runtime(self);
    for (int32_t i = 0; i < N_MANY; i++)
        rig_submit(self, (rig_request){self->text + i % 2, 2, .max_tokens = N_TOKENS});
    for (int32_t i = 0; i < 1 + (N_TOKENS - 1) * CEIL_DIV(N_MANY, n_rows); i++)
        assert_true(runtime_step(self->runtime));
    for (int32_t i = 0; i < N_MANY; i++) {
        assert_true(self->requests[i]->is_done && self->requests[i]->finish == FINISH_LENGTH);
        assert_memory_equal(answer_of(self->requests[i]), alone[i % 2], sizeof alone[0]);
    }
}

static gloam_status refuse_to_wait(backend *device, gloam_error *error) {
    (void)device;
    return FAIL(error, GLOAM_ERROR_DEVICE, "it waited");
}

static gloam_status refuse_to_read(backend *device, void *to, const void *address, size_t bytes,
                                   gloam_error *error) {
    (void)to, (void)address, (void)bytes;
    return refuse_to_wait(device, error);
}

static void a_batch_starts_without_waiting_and_a_segment_can_leave_it(void **state) {
    static float logits[2][TINY_VOCABULARY];
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_sequences = 3, .draft = 1});
    sequence *stays = rig_new_sequence(self), *leaves = rig_new_sequence(self);
    float *expected = rig_logits(self, self->sequence, self->text, 1, PASS_DECODE);
    backend *device = engine_backend(self->engine);
    const backend real = *device;
    gloam_error error;
    batch *current = engine_new_batch(self->engine);
    batch_add(current,
              (segment){leaves, self->text, 9, PASS_PREFILL, OUTPUT_LAST, .logits = logits[0]});
    batch_add(current,
              (segment){stays, self->text, 1, PASS_DECODE, OUTPUT_LAST, .logits = logits[1]});
    memset(logits, 0, sizeof logits);
    device->read = refuse_to_read;
    device->finish = refuse_to_wait;
    assert_ok(engine_start(self->engine, current, &error), &error);
    device->read = real.read;
    device->finish = real.finish;
    assert_null(engine_new_batch(self->engine));
    assert_true(sequence_is_started(stays) && sequence_length(stays) == 0);

    sequence_free(leaves);
    sequence *newcomer = rig_new_sequence(self);
    assert_ok(engine_finish(self->engine, current, &error), &error);
    assert_int_equal(sequence_length(newcomer), 0);
    assert_int_equal(sequence_length(stays), 1);
    assert_true(logits[0][0] == 0);
    assert_memory_equal(logits[1], expected, sizeof logits[1]);
    free(expected);
}

static void a_failure_that_a_read_of_the_cache_meets_also_fails_the_batch(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){0});
    rig_prefill(self, self->sequence, self->text, 5);
    backend *device = engine_backend(self->engine);
    const backend real = *device;
    gloam_error error;
    batch *current = engine_new_batch(self->engine);
    batch_add(current, (segment){self->sequence, self->text, 1, .outputs = OUTPUT_LAST});
    assert_ok(engine_start(self->engine, current, &error), &error);
    device->read = refuse_to_read;
    const int32_t page = sequence_hold_page(self->sequence, 0);
    assert_int_equal(cache_read_page(&error, engine_cache(self->engine), page, 1, 0, NULL),
                     GLOAM_ERROR_DEVICE);
    device->read = real.read;
    assert_fails_with(engine_finish(self->engine, current, &error), &error, "it waited");
    assert_int_equal(sequence_length(self->sequence), 5);
    rig_prefill(self, self->sequence, self->text, 1);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_ALL(a_nan_fails_only_its_own_part_of_a_step),
        ON_TUNED(a_nan_in_a_rejected_draft_is_harmless),
        ON_TUNED(a_nan_fails_only_its_own_request),
        ON_ALL(a_mixed_batch_gives_each_sequence_what_it_gets_alone),
        ON_BOTH(rounds_and_prompts_share_batches, "ref"),
        ON_BOTH(rounds_and_prompts_share_batches, "cpu"),
        ON(many_sequences_take_turns_or_share_one_pass, "ref", TINY_FLASH),
        ON(many_sequences_take_turns_or_share_one_pass, "cpu", TINY_FLASH),
        ON_TUNED(a_batch_starts_without_waiting_and_a_segment_can_leave_it),
        ON(a_failure_that_a_read_of_the_cache_meets_also_fails_the_batch, "cpu", TINY_FLASH),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
