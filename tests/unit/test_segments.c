/* CUDA attends for several prompts of a pass at once. Each must keep the bits that it has in
 * a pass of its own. */
#include "support/test.h"

#include "backend/open.h"
#include "backend/selector.h"
#include "check/cases.h"

enum { N_SEGMENTS = 3, SEGMENT_ROWS = 7, N_ROWS = N_SEGMENTS * SEGMENT_ROWS, SCRATCH = 32 << 20 };

static op segment_of(const op_data *placed, const op_data *start, int32_t index, const variant *v) {
    const int32_t first = index * SEGMENT_ROWS;
    op segment = placed->op;
    const buffer_list rows = op_data_buffers(placed, BUFFER_PER_ROW);
    for (size_t i = 0; i < rows.count; i++)
        buffer_point(&segment, &rows.at[i], buffer_row(&placed->op, &rows.at[i], first));
    segment.pass = PASS_PREFILL, segment.n_rows = SEGMENT_ROWS, segment.variant = v;
    segment.attend.places.max_length = start->op.attend.places.positions[first] + SEGMENT_ROWS;
    const row_places *places = &start->op.attend.places;
    const int32_t *own = places->pages + places->tables[first];
    for (int32_t i = 0; index > 0 && own[i] == places->pages[places->tables[first - 1] + i]; i++)
        segment.attend.n_shared += PAGE_ROWS;
    return segment;
}

static void run_in_passes(op_data *result, op_data *placed, const op_data *start, const variant *v,
                          int32_t per_pass) {
    backend *device = placed->home;
    gloam_error error;
    op segments[N_SEGMENTS];
    for (int32_t i = 0; i < N_SEGMENTS; i++)
        segments[i] = segment_of(placed, start, i, v);
    assert_ok(op_data_copy(placed, start, BUFFER_WRITTEN, &error), &error);
    for (int32_t i = 0; i < N_SEGMENTS; i += per_pass)
        device->run(device, &(program){.ops = segments + i, .n_ops = per_pass}, NULL);
    assert_ok(op_data_clone(result, NULL, placed, BUFFER_WRITTEN, &error), &error);
}

static void compare(int32_t depth, unsigned traits) {
    backend *device;
    gloam_error error;
    if (backend_open(&device, NULL, "cuda", &(backend_options){.needs_gpu = needs_real_gpu()},
                     &error) != GLOAM_OK)
        skip();
    check_case recipe = shape_attend((case_rows){PASS_DECODE, N_ROWS, N_SEGMENTS, depth},
                                     (attention_shape){1, 512, 192, 64, 256}, TYPE_F16, TYPE_Q8_0);
    recipe.traits = traits;
    case_data data;
    op_data placed;
    assert_ok(case_fill(&data, &recipe, 1, &error), &error);
    assert_ok(op_data_clone(&placed, device, &data.start, BUFFER_ANY, &error), &error);
    assert_ok(op_data_upload(&placed, &error), &error);
    assert_ok(device->reserve(device, SCRATCH, &error), &error);
    for (const variant *v = device->variants; v < device->variants + device->n_variants; v++) {
        const op first = segment_of(&placed, &data.start, 0, v);
        if (v->kind != OP_ATTEND || variant_unsupported(v, device, &first))
            continue;
        op_data apart, together;
        run_in_passes(&apart, &placed, &data.start, v, 1);
        run_in_passes(&together, &placed, &data.start, v, N_SEGMENTS);
        assert_memory_equal(apart.op.attend.out, together.op.attend.out,
                            sizeof(float[N_ROWS][256]));
        op_data_close(&apart);
        op_data_close(&together);
    }
    op_data_close(&placed);
    case_free(&data);
    device->close(device);
}

static void short_prompts_keep_their_bits(void **state) {
    (void)state;
    compare(60, 0);
}

/* The last two have their first split in common. */
static void so_do_long_ones_with_a_common_prefix(void **state) {
    (void)state;
    compare(5000, TRAIT_SHARED_PREFIX);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(short_prompts_keep_their_bits),
                                       cmocka_unit_test(so_do_long_ones_with_a_common_prefix)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
