/* The emulator fails what a GPU would get wrong or refuse. */
#include <float.h>
#include <string.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "metal_emulator/probes.h"
#include "support/findings.h"
#include "support/test.h"

static int open_device(void **state) {
    return metal_open((backend **)state, &(backend_options){0}, NULL) == GLOAM_OK ? 0 : -1;
}

static int close_device(void **state) {
    backend *device = *state;
    barrier_removed = NO_SITE;
    device->close(device);
    return 0;
}

static bool passes(backend *device, check_case recipe) {
    findings found;
    findings_begin(&found);
    gloam_error error;
    assert_ok(check_cases(&found.report, device, &(check_filter){.small = true},
                          &(case_list){.at = &recipe, .count = 1}, &error),
              &error);
    return found.report.n_passed > 0 && found.report.n_failed == 0;
}

static int count_barriers(void) {
    int count = 0;
    for (const char *at = metal_source; (at = strstr(at, "group_barrier(")); at++)
        count++;
    return count;
}

static void every_barrier_is_missed_when_it_is_removed(void **state) {
    const case_rows decode = {PASS_DECODE, 2, 1, 600}, prefill = {PASS_PREFILL, 70, 1, 0};
    const case_rows short_prefill = {PASS_PREFILL, 5, 1, 9};
    const ffn routed = shape_ffn(TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, 64, 32, 40);
    const attention_shape heads = {9, 128, 32, 32, 32};
    check_case greedy = shape_sample((case_rows){PASS_DECODE, 4, 1, 0}, 2000);
    greedy.traits = TRAIT_GREEDY; /* a broken draw might never end */
    const check_case cases[] = {
        greedy,
        shape_experts(decode, routed, 4, NO_FFN),
        shape_experts(prefill, routed, 4, NO_FFN),
        shape_index(decode, (indexer_shape){64, 32, 8, 100}, TYPE_Q8_0),
        shape_attend((case_rows){PASS_PREFILL, 17, 1, 130}, heads, TYPE_Q4_0, TYPE_Q8_0),
        shape_pooled_index(short_prefill, (indexer_shape){64, 0, 16, 36}, TYPE_Q8_0),
        shape_linear(short_prefill, 1, 128)};
    bool is_missed[MAX_SITES] = {0};
    int n_missed = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        memset(barriers_reached, 0, sizeof barriers_reached);
        barrier_removed = NO_SITE;
        assert_true(passes(*state, cases[i]));
        for (barrier_removed = 0; barrier_removed < MAX_SITES; barrier_removed++)
            if (barriers_reached[barrier_removed] && !is_missed[barrier_removed])
                n_missed += is_missed[barrier_removed] = !passes(*state, cases[i]);
    }
    assert_int_equal(n_missed, count_barriers());
}

enum { WIDTH = 64, N_ROWS = 3, ROW_BYTES = WIDTH * sizeof(float) };

/* Copies the row `source` of N_ROWS to each of `n_groups` rows of as many. */
typedef struct {
    int32_t source, n_groups, out_stride, n_threads;
    size_t shared_bytes, skipped_bytes;
} gather;

static const gather SOUND = {N_ROWS - 1, N_ROWS, WIDTH, SMALL_GROUP, 32 << 10, 0};

static gloam_status run_gather(backend *device, gather how, gloam_error *error) {
    void *in, *sources, *out;
    assert_ok(device->allocate(device, &in, (size_t)N_ROWS * ROW_BYTES, error), error);
    assert_ok(device->allocate(device, &sources, ROW_BYTES, error), error);
    assert_ok(device->allocate(device, &out, (size_t)N_ROWS * ROW_BYTES, error), error);
    memset(in, 0, (size_t)N_ROWS * ROW_BYTES);
    for (int32_t i = 0; i < how.n_groups; i++)
        ((int32_t *)sources)[i] = how.source;
    const normalize_arguments arguments = {WIDTH, how.out_stride, how.n_threads, .gathers = true};
    launch_kernel(&(encoding){.device = (shader_backend *)device},
                  &(launch){KERNEL_normalize_rows, ARGUMENTS(arguments),
                            BUFFERS((char *)in + how.skipped_bytes, sources, NULL, out),
                            .shared_bytes = how.shared_bytes, .n_groups = {how.n_groups},
                            .n_threads = how.n_threads});
    return device->finish(device, error);
}

#define ASSERT_REFUSED(change, words)                                                              \
    do {                                                                                           \
        gather how = SOUND;                                                                        \
        gloam_error error;                                                                         \
        assert_ok(run_gather(*state, how, &error), &error);                                        \
        change;                                                                                    \
        assert_fails_with(run_gather(*state, how, &error), &error, "normalize_rows " words);       \
    } while (0)

static void an_index_may_not_leave_its_buffer(void **state) {
    ASSERT_REFUSED(how.source = N_ROWS, "reaches outside a buffer");
    ASSERT_REFUSED(how.n_groups = N_ROWS + 1, "reaches outside a buffer");
    ASSERT_REFUSED(how.out_stride = -WIDTH, "reaches outside a buffer");
    ASSERT_REFUSED(how.shared_bytes = 16, "reaches outside a buffer");
    ASSERT_REFUSED(how.skipped_bytes = 4, "makes a misaligned access");
}

static void threadgroups_keep_to_their_limits(void **state) {
    ASSERT_REFUSED(how.shared_bytes += 16, "may have up to 32768 bytes");
    ASSERT_REFUSED(how.shared_bytes = 0, "is not given what its parameters ask for");
    ASSERT_REFUSED(how.n_threads += SIMD_LANES, "needs 288 threads in a group, and may have 256");
    ASSERT_REFUSED(how.n_threads -= 1, "must have whole simdgroups");
}

/* The second of two copies reads what the first writes. */
static void dispatches_that_overlap_do_not_wait_for_each_other(void **state) {
    backend *device = *state;
    const normalize_arguments arguments = {WIDTH, WIDTH, SIMD_LANES, .gathers = false};
    for (int overlaps = 0; overlaps < 2; overlaps++) {
        float(*rows)[WIDTH];
        gloam_error error;
        assert_ok(device->allocate(device, (void **)&rows, (size_t)3 * ROW_BYTES, &error), &error);
        rows[0][0] = 1;
        encoding e = {.device = (shader_backend *)device};
        for (int i = 0; i < 2; i++) {
            if (overlaps)
                launch_without_barrier(&e);
            launch_kernel(&e, &(launch){KERNEL_normalize_rows, ARGUMENTS(arguments),
                                        BUFFERS(rows[i], NULL, NULL, rows[i + 1]),
                                        .shared_bytes = ROW_BYTES, .n_threads = SIMD_LANES});
        }
        assert_ok(device->finish(device, &error), &error);
        assert_int_equal(rows[2][0] == 1, !overlaps);
    }
}

/* silu(32) is 32, so only flushing makes a product 0. */
static void kernels_flush_subnormal_floats_and_the_host_does_not(void **state) {
    backend *device = *state;
    const float ups[] = {FLT_MIN, FLT_MIN / 2};
    float(*rows)[WIDTH];
    gloam_error error;
    assert_ok(device->allocate(device, (void **)&rows, (size_t)2 * ROW_BYTES, &error), &error);
    rows[0][0] = rows[0][1] = 32;
    memcpy(rows[1], ups, sizeof ups);
    const slots_arguments arguments = {.width = COUNT_OF(ups)};
    launch_kernel(&(encoding){.device = (shader_backend *)device},
                  &(launch){KERNEL_apply_gates, ARGUMENTS(arguments), BUFFERS(rows[0], rows[1]),
                            .n_threads = MATVEC_THREADS});
    assert_ok(device->finish(device, &error), &error);
    assert_true(rows[0][0] == 32 * FLT_MIN && rows[0][1] == 0);
    assert_true(32 * rows[1][1] == 16 * FLT_MIN);
}

#define ON_DEVICE(test) cmocka_unit_test_setup_teardown(test, open_device, close_device)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(every_barrier_is_missed_when_it_is_removed),
        ON_DEVICE(an_index_may_not_leave_its_buffer), ON_DEVICE(threadgroups_keep_to_their_limits),
        ON_DEVICE(dispatches_that_overlap_do_not_wait_for_each_other),
        ON_DEVICE(kernels_flush_subnormal_floats_and_the_host_does_not)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
