/* The formulas that host back ends share, against values worked out by other means. */
#include "base/sizes.h"
#include "ops/formulas.h"
#include "support/test.h"

static void select_top_agrees_with_counting(void **state) {
    (void)state;
    static const float values[] = {-INFINITY, -2, -1e-30F, -0.0F, 0, 1, 1.0000001F, 300, INFINITY};
    uint64_t random = 1;
    for (int trial = 0; trial < 500; trial++) {
        float scores[40];
        int32_t indices[40];
        const int32_t n = 1 + (int32_t)(random_next(&random) % 40), k = 1 + trial % 45;
        for (int32_t i = 0; i < n; i++)
            scores[i] = values[random_next(&random) % COUNT_OF(values)];
        assert_int_equal(select_top(indices, scores, n, k), MIN(n, k));
        for (int32_t i = 0, n_found = 0; i < n; i++) {
            int32_t n_ahead = 0;
            for (int32_t j = 0; j < n; j++)
                n_ahead += scores[j] > scores[i] || (scores[j] == scores[i] && j < i);
            if (n_ahead < k)
                assert_int_equal(indices[n_found++], i);
        }
    }
}

static void assert_routes(const float *products, const float *bias, float min_share,
                          const int32_t *expected_experts, const float *expected_weights) {
    int32_t experts[2];
    float weights[2];
    const route_op route = {.n_experts = 4,
                            .bias = bias,
                            .normalize = true,
                            .scale = 2,
                            .min_share = min_share,
                            .routes = {experts, weights, 2}};
    route_choose(&route, 0, products);
    assert_memory_equal(experts, expected_experts, sizeof experts);
    for (int slot = 0; slot < 2; slot++)
        assert_float_equal(weights[slot], 2 * expected_weights[slot], 2e-3);
}

static void the_router_gates_by_sigmoid_and_its_bias_only_chooses(void **state) {
    (void)state;
    const float falling[] = {2, 1, 0, -1}, equal[4] = {0}, close[] = {7, 7.0005F, 7.001F, 7.0015F};
    assert_routes(falling, NULL, 0, (int32_t[]){0, 1}, (float[]){0.546F, 0.454F});
    assert_routes(falling, NULL, 0.5F, (int32_t[]){0, NO_EXPERT}, (float[]){0.546F, 0});
    assert_routes(equal, NULL, 0, (int32_t[]){0, 1}, (float[]){0.5F, 0.5F});
    assert_routes(equal, close, 0, (int32_t[]){3, 2}, (float[]){0.5F, 0.5F});
}

static void hadamard_is_sylvesters_matrix(void **state) {
    (void)state;
    for (int column = 0; column < HADAMARD_SIZE; column++) {
        float values[2 * HADAMARD_SIZE] = {0};
        values[HADAMARD_SIZE + column] = sqrtf(HADAMARD_SIZE);
        hadamard_apply(values, COUNT_OF(values));
        for (int row = 0; row < HADAMARD_SIZE; row++) {
            assert_true(values[row] == 0);
            assert_float_equal(values[HADAMARD_SIZE + row], __builtin_parity(row & column) ? -1 : 1,
                               1e-6);
        }
    }
}

static void cache_rows_are_found_beyond_four_gigabytes(void **state) {
    (void)state;
    static char byte;
    char *volatile base = &byte; /* Hidden from the compiler, which knows how small it is. */
    const int32_t pages[] = {0, 7, 3000000}, tables[] = {1};
    const cache_rows cache = {.data = base, .row_bytes = 1152};
    const row_places places = {.tables = tables, .pages = pages};
    assert_int_equal((uintptr_t)cache_row(&cache, &places, 0, PAGE_ROWS + 5) - (uintptr_t)base,
                     (3000000ULL * PAGE_ROWS + 5) * 1152);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(select_top_agrees_with_counting),
        cmocka_unit_test(the_router_gates_by_sigmoid_and_its_bias_only_chooses),
        cmocka_unit_test(hadamard_is_sylvesters_matrix),
        cmocka_unit_test(cache_rows_are_found_beyond_four_gigabytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
