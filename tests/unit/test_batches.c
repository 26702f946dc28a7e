/* Sequences that share a batch do not affect each other. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rig.h"

enum { N_TEXTS = 3, POISONED = 1, N_PROMPT = 20, N_ANSWER = 12 };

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

/* Opens an engine with N_TEXTS empty sequences, and finds the page table of the POISONED one. */
static int32_t open_sequences(sequence **texts, rig *self, int32_t draft) {
    int32_t table;
    rig_start(self, (engine_options){.n_sequences = N_TEXTS + 1, .draft = draft, .context = 128});
    for (int32_t i = 0; i < N_TEXTS; i++)
        texts[i] = rig_new_sequence(self);
    engine_observe(self->engine, &(observer){.after = note_table, .user = &table});
    rig_prefill(self, texts[POISONED], self->text, 1);
    sequence_truncate(texts[POISONED], 0);
    engine_observe(self->engine, NULL);
    return table;
}

static void a_nan_fails_only_its_own_part_of_a_step(void **state) {
    static float clean[N_TEXTS][TINY_VOCABULARY], spoilt[N_TEXTS][TINY_VOCABULARY];
    rig *self = rig_of(state);
    sequence *texts[N_TEXTS];
    const int32_t table = open_sequences(texts, self, 0);
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        span parts[N_TEXTS];
        gloam_error error;
        for (int32_t i = 0; i < N_TEXTS; i++) {
            sequence_truncate(texts[i], 0);
            parts[i] = (span){texts[i], self->text + i, 5, pass, OUTPUT_LAST, .logits = clean[i]};
        }
        engine_observe(self->engine, NULL);
        assert_ok(engine_step(self->engine, parts, N_TEXTS, &error), &error);
        for (int32_t i = 0; i < N_TEXTS; i++) {
            sequence_truncate(texts[i], 0);
            parts[i].logits = spoilt[i];
        }
        poison where = {table, 2, pass};
        engine_observe(self->engine, &(observer){.after = plant_nan, .user = &where});
        assert_int_equal(engine_step(self->engine, parts, N_TEXTS, &error), GLOAM_ERROR_NUMERIC);
        for (int32_t i = 0; i < N_TEXTS; i++) {
            assert_int_equal(sequence_met_nan(texts[i]), i == POISONED);
            assert_int_equal(sequence_length(texts[i]), i == POISONED ? 0 : 5);
            if (i != POISONED)
                assert_memory_equal(spoilt[i], clean[i], sizeof clean[i]);
        }
    }
}

/* Returns how many calls reported a NaN. */
static int generate_all(int32_t answers[N_TEXTS][N_ANSWER], generation *runs, rig *self,
                        sequence *const *texts) {
    generation *running[N_TEXTS];
    size_t n_running = N_TEXTS;
    int n_reports = 0;
    gloam_error error;
    for (int32_t i = 0; i < N_TEXTS; i++) {
        const generation_request request = {self->text + (ptrdiff_t)30 * i, N_PROMPT,
                                            .max_tokens = N_ANSWER};
        running[i] = &runs[i];
        sequence_truncate(texts[i], 0);
        assert_ok(generation_start(&runs[i], texts[i], &request, &error), &error);
    }
    while (n_running > 0) {
        const gloam_status status = generation_advance(self->engine, running, n_running, &error);
        assert_true(status == GLOAM_OK || status == GLOAM_ERROR_NUMERIC);
        n_reports += status != GLOAM_OK;
        size_t n_left = 0;
        for (size_t i = 0; i < n_running; i++) {
            generation *run = running[i];
            memcpy(answers[run - runs] + run->stats.n_generated - run->n_tokens, run->tokens,
                   run->n_tokens * sizeof *run->tokens);
            if (run->stop == STOP_NONE)
                running[n_left++] = run;
        }
        n_running = n_left;
    }
    return n_reports;
}

static void a_nan_stops_only_its_own_generation(void **state) {
    rig *self = rig_of(state);
    for (int32_t draft = 0; draft <= 2; draft += 2) {
        sequence *texts[N_TEXTS];
        generation runs[N_TEXTS];
        int32_t clean[N_TEXTS][N_ANSWER], spoilt[N_TEXTS][N_ANSWER];
        const int32_t table = open_sequences(texts, self, draft);
        assert_int_equal(generate_all(clean, runs, self, texts), 0);
        poison places[] = {{table, 3, PASS_PREFILL}, {table, N_PROMPT + 4, PASS_DECODE}};
        for (size_t p = 0; p < COUNT_OF(places); p++) {
            engine_observe(self->engine, &(observer){.after = plant_nan, .user = &places[p]});
            assert_int_equal(generate_all(spoilt, runs, self, texts), 1);
            for (int32_t i = 0; i < N_TEXTS; i++) {
                assert_int_equal(runs[i].stop, i == POISONED ? STOP_NAN : STOP_LIMIT);
                assert_memory_equal(spoilt[i], clean[i], runs[i].stats.n_generated * sizeof(int));
            }
        }
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_ALL(a_nan_fails_only_its_own_part_of_a_step),
        ON_TUNED(a_nan_stops_only_its_own_generation),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
