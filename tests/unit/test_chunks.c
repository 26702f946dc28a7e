/* The scheduler cuts prompts by time, so where they are cut must not change a bit. */
#include <stdlib.h>

#include "support/rig.h"

enum { N_TOKENS = 200 };

static float *logits_in_chunks(rig *self, int32_t chunk_rows, int n_threads) {
    rig_start(self,
              (engine_options){.context = 256, .chunk_rows = chunk_rows, .n_threads = n_threads});
    return rig_logits(self, self->sequence, self->text, N_TOKENS, PASS_PREFILL);
}

static void prefill_gives_the_same_bits_in_any_chunks(void **state) {
    rig *self = rig_of(state);
    float *whole = logits_in_chunks(self, N_TOKENS, 1);
    const int32_t sizes[] = {1, 5, 37, 97};
    for (int i = 0; i < 4; i++) {
        float *cut = logits_in_chunks(self, sizes[i], i == 0 ? 3 : 1);
        assert_memory_equal(cut, whole, sizeof(float) * N_TOKENS * TINY_VOCABULARY);
        free(cut);
    }
    free(whole);
}

/* The last layer only stores the rows whose outputs nobody wants. */
static void unwanted_outputs_change_no_other(void **state) {
    enum { N_FIRST = 70, N_SECOND = 120 };
    rig *self = rig_of(state);
    float *all = logits_in_chunks(self, N_TOKENS, 1), last[TINY_VOCABULARY];
    rig_start(self, (engine_options){.context = 256, .chunk_rows = N_TOKENS});
    rig_prefill(self, self->sequence, self->text, N_FIRST);
    const segment second = {self->sequence, self->text + N_FIRST, N_SECOND,
                            PASS_PREFILL,   OUTPUT_LAST,          .logits = last};
    gloam_error error;
    assert_ok(engine_step(self->engine, &second, 1, &error), &error);
    const size_t n_read = N_FIRST + N_SECOND;
    assert_memory_equal(last, all + (n_read - 1) * TINY_VOCABULARY, sizeof last);
    float *rest =
        rig_logits(self, self->sequence, self->text + n_read, N_TOKENS - n_read, PASS_PREFILL);
    assert_memory_equal(rest, all + n_read * TINY_VOCABULARY, (N_TOKENS - n_read) * sizeof last);
    free(rest);
    free(all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(prefill_gives_the_same_bits_in_any_chunks, "cpu"),
        ON_BOTH(prefill_gives_the_same_bits_in_any_chunks, "cuda"),
        ON_BOTH(unwanted_outputs_change_no_other, "cpu"),
#ifndef __SANITIZE_ADDRESS__ /* There this is slow, and shorter tests run those kernels. */
        ON_SLOWER_CPUS(prefill_gives_the_same_bits_in_any_chunks, TINY_FLASH),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
