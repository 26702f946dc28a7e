/* A back end may run a step of a few rows in another way than one of many, as CUDA's megakernel
 * does. The bits must be the same. */
#include <stdlib.h>
#include <string.h>

#include "support/rig.h"

enum { N_ROWS = 9 };

/* The rows are decoded together, and again in steps of 1, `second_step` and the rest. */
static void compare_at(rig *self, int32_t depth, const char *cache_type, int32_t second_step) {
    rig_start(self, (engine_options){.context = depth + 64, .cache_type = cache_type});
    gloam_error error;
    assert_ok(sequence_fill(self->sequence, depth, 1, &error), &error);
    float *together = rig_logits(self, self->sequence, self->text, N_ROWS, PASS_DECODE);
    assert_int_equal(sequence_truncate(self->sequence, depth), depth);
    for (int32_t first = 0, n = 0; first < N_ROWS; first += n) {
        n = first == 0 ? 1 : first == 1 ? second_step : N_ROWS - first;
        float *few = rig_logits(self, self->sequence, self->text + first, n, PASS_DECODE);
        assert_memory_equal(few, together + (size_t)first * TINY_VOCABULARY,
                            n * sizeof(float[TINY_VOCABULARY]));
        free(few);
    }
    free(together);
}

static void few_rows_have_the_bits_of_many(void **state) {
    compare_at(rig_of(state), 60, "f16", 3);
}

static void so_they_have_where_attention_has_many_splits(void **state) {
    compare_at(rig_of(state), 1020, "q8_0", 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(few_rows_have_the_bits_of_many, "cuda"),
        ON(so_they_have_where_attention_has_many_splits, "cuda", TINY_FLASH)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
