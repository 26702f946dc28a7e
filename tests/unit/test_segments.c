/* CUDA attends for all the short prompts of a pass at once. Each must keep the bits that it has in
 * a pass of its own. */
#include "support/test.h"

#include "backend/open.h"
#include "backend/selector.h"
#include "check/cases.h"

enum { N_SEGMENTS = 3, SEGMENT_ROWS = 7, N_ROWS = N_SEGMENTS * SEGMENT_ROWS, SCRATCH = 16 << 20 };

static op segment_of(const op_data *placed, const op_data *start, int32_t index, const variant *v) {
    const int32_t first = index * SEGMENT_ROWS;
    op segment = placed->op;
    const buffer_list rows = op_data_buffers(placed, BUFFER_PER_ROW);
    for (size_t i = 0; i < rows.count; i++)
        buffer_point(&segment, &rows.at[i], buffer_row(&placed->op, &rows.at[i], first));
    segment.pass = PASS_PREFILL, segment.n_rows = SEGMENT_ROWS, segment.variant = v;
    segment.attend.places.max_length = start->op.attend.places.positions[first] + SEGMENT_ROWS;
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

static void joined_segments_keep_their_bits(void **state) {
    (void)state;
    backend *device;
    gloam_error error;
    if (backend_open(&device, NULL, "cuda", &(backend_options){.needs_gpu = needs_real_gpu()},
                     &error) != GLOAM_OK)
        skip();
    const check_case recipe =
        shape_attend((case_rows){PASS_DECODE, N_ROWS, N_SEGMENTS, 60},
                     (attention_shape){1, 512, 192, 64, 256}, TYPE_F16, TYPE_Q8_0);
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

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(joined_segments_keep_their_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
