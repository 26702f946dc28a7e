/* The tiny models against transformers: as much of test_goldens as the emulator has time for. */
#include <stdlib.h>

#include "support/rig.h"

static void prefill_logits_are_the_goldens(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.cache_type = "F32", .index_cache_type = "F32"});
    float *logits = rig_logits(self, self->sequence, self->text, N_GOLDEN_ROWS, PASS_PREFILL);
    const float worst = rig_golden_error(self, logits);
    free(logits);
    assert_true(worst < 1e-3);
}

/* The prompt is longer than the indexer's top_k, so every step of the sparse model selects. */
static void the_golden_answer_is_decoded_and_drafted(void **state) {
    enum { N_TOKENS = 32 };
    rig *self = rig_of(state);
    const golden_case alice = golden_case_named(&self->golden, "alice");
    assert_true(alice.n_prompt > self->model->config.index_top_k);
    const rig_request request = {alice.tokens, alice.n_prompt, .max_tokens = N_TOKENS};
    for (int32_t draft = 0; draft <= 2; draft += 2) {
        int32_t answer[N_TOKENS] = {0};
        rig_start(self, (engine_options){.draft = draft});
        const runtime_request *run = rig_generate(answer, self, request);
        assert_memory_equal(answer, alice.tokens + alice.n_prompt, sizeof answer);
        assert_true(!draft || run->n_accepted > N_TOKENS / 4);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_BOTH(prefill_logits_are_the_goldens, "metal"),
                                       ON_BOTH(the_golden_answer_is_decoded_and_drafted, "metal")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
