/* Models with tensors that are rearranged as they load, against twins with the same values in F32.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "quant/synthetic.h"
#include "support/rewrite.h"
#include "support/rig.h"

enum { Q8_0_R8 = 208, N_TOKENS = 3 };

static size_t count_rows(const gguf_tensor *t) {
    return t->ne[1] * t->ne[2];
}

static void add_floats(rewrite *edit, const char *name, const float *values, int64_t n) {
    rewrite_add(edit, name, 1,
                (gguf_tensor){.type = TYPE_F32, .n_dims = 1, .ne = {n, 1, 1, 1}, .data = values});
}

/* A tensor of layer 1 becomes NVFP4, with another scale for each expert. */
static float *use_nvfp4(rewrite *edit, rewrite *twin, const char *stem) {
    char names[3][64];
    const char *const suffixes[] = {"weight", "scale", "input_scale"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        snprintf(names[i], sizeof names[i], "blk.%%d.%s.%s", stem, suffixes[i]);
    gguf_tensor *t = rewrite_find(edit, names[0], 1);
    const size_t n = t->ne[0], row_bytes = n / 64 * 36;
    uint8_t *blocks = rewrite_allocate(edit, count_rows(t) * row_bytes);
    uint8_t *row = rewrite_allocate(edit, sizeof(float) + row_bytes);
    float *scales = rewrite_allocate(edit, t->ne[2] * sizeof *scales);
    float *values = rewrite_allocate(twin, count_rows(t) * n * sizeof *values);
    uint64_t rng = 1;
    for (size_t r = 0; r < count_rows(t); r++) {
        const size_t expert = r / t->ne[1];
        scales[expert] = 1e-4F * (float)(expert + 1);
        quant_fill_random(row, TYPE_NVFP4, n, 1, &rng);
        memcpy(row, &scales[expert], sizeof(float));
        memcpy(blocks + r * row_bytes, row + sizeof(float), row_bytes);
        quant_format_of(TYPE_NVFP4)->decode(values + r * n, row, n);
    }
    t->type = TYPE_NVFP4, t->stored = stored_format_of(TYPE_NVFP4), t->data = blocks;
    add_floats(edit, names[1], scales, t->ne[2]);
    add_floats(edit, names[2], scales, t->ne[2]);
    rewrite_encode(twin, rewrite_find(twin, names[0], 1), TYPE_F32, values);
    return scales;
}

/* A block of Q8_0_R8 has eight rows' scales, and then four weights of each row in turn. */
static void use_q8_0_r8(rewrite *edit, rewrite *twin, const char *name) {
    gguf_tensor *t = rewrite_find(edit, name, 1);
    rewrite_encode(edit, t, TYPE_Q8_0, rewrite_decode(edit, t));
    rewrite_encode(twin, rewrite_find(twin, name, 1), TYPE_F32, rewrite_decode(twin, t));
    const size_t n_blocks = t->ne[0] / 32;
    uint8_t *interleaved = rewrite_allocate(edit, count_rows(t) * n_blocks * 34);
    for (size_t b = 0; b < count_rows(t) * n_blocks; b++) {
        const size_t row = b / n_blocks;
        const uint8_t *from = (const uint8_t *)t->data + b * 34;
        uint8_t *to = interleaved + (row / 8 * n_blocks + b % n_blocks) * 8 * 34;
        memcpy(to + row % 8 * 2, from, 2);
        for (size_t i = 0; i < 8; i++)
            memcpy(to + 16 + 32 * i + row % 8 * 4, from + 2 + 4 * i, 4);
    }
    t->stored = stored_format_of(Q8_0_R8), t->data = interleaved;
}

static float *logits_of(size_t *n_values, rewrite *edit) {
    const int32_t tokens[N_TOKENS] = {300, 317, 334};
    rig self = {.backend = "ref"};
    gloam_error error;
    assert_ok(model_open(&self.model, rewrite_save(edit, "edited.gguf").text, NULL, &error),
              &error);
    rig_start(&self, (engine_options){.n_threads = 1});
    float *logits = rig_logits(&self, self.sequence, tokens, N_TOKENS, PASS_DECODE);
    *n_values = (size_t)N_TOKENS * self.model->config.n_vocabulary;
    rig_stop(&self);
    model_close(self.model);
    rewrite_close(edit);
    return logits;
}

static void rearranged_tensors_give_the_logits_of_their_values(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH), *twin = rewrite_open(TINY_FLASH);
    use_nvfp4(edit, twin, "ffn_up_exps");
    use_q8_0_r8(edit, twin, "blk.%d.ffn_down_exps.weight");
    use_nvfp4(edit, twin, "ffn_gate_inp");
    size_t n;
    float *actual = logits_of(&n, edit), *expected = logits_of(&n, twin);
    assert_memory_equal(actual, expected, n * sizeof *actual);
    free(actual), free(expected);
}

static void scales_that_cannot_be_used_are_refused(void **state) {
    (void)state;
    rewrite *twin = rewrite_open(TINY_FLASH), *edit = rewrite_open(TINY_FLASH);
    use_nvfp4(edit, twin, "ffn_up_exps")[1] = NAN;
    assert_edit_is_refused(edit, "blk.1.ffn_up_exps.scale holds a NaN");

    use_nvfp4(edit = rewrite_open(TINY_FLASH), twin, "ffn_up_exps");
    rewrite_find(edit, "blk.%d.ffn_up_exps.scale", 1)->ne[0] = 3;
    assert_edit_is_refused(edit, "one for each expert");

    add_floats(twin, "blk.%d.ffn_gate_exps.scale", &(float){2}, 1);
    assert_edit_is_refused(twin, "blk.1.ffn_gate_exps.scale is not supported");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rearranged_tensors_give_the_logits_of_their_values),
        cmocka_unit_test(scales_that_cannot_be_used_are_refused),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
