#include <stdlib.h>

#include "base/sizes.h"
#include "support/test.h"
#include "text/sampling.h"

typedef struct {
    float logit;
    int32_t token;
} candidate;

static int by_falling_logit(const void *a, const void *b) {
    const float x = ((const candidate *)a)->logit, y = ((const candidate *)b)->logit;
    return (x < y) - (x > y);
}

/* The header's definition, by sorting: each token's probability of being drawn. */
static void distribution_of(double *kept, const float *logits, int32_t n, const sampling *how) {
    candidate *sorted = test_calloc((size_t)n, sizeof *sorted);
    for (int32_t i = 0; i < n; i++)
        sorted[i] = (candidate){logits[i], i};
    qsort(sorted, (size_t)n, sizeof *sorted, by_falling_logit);
    double total = 0, before = 0, above = 0, kept_total = 0;
    for (int32_t i = 0; i < n; i++)
        total += kept[i] = exp(((double)logits[i] - sorted[0].logit) / how->temperature);
    for (int32_t i = 0, n_above = 0; i < n; i++) {
        double *weight = &kept[sorted[i].token];
        if (i > 0 && sorted[i].logit < sorted[i - 1].logit) {
            n_above = i;
            above = before;
        }
        before += *weight;
        if ((how->top_k > 0 && n_above >= how->top_k) || *weight < how->min_p ||
            (how->top_p < 1 && above >= how->top_p * total))
            *weight = 0;
        kept_total += *weight;
    }
    for (int32_t i = 0; i < n; i++)
        kept[i] /= kept_total;
    test_free(sorted);
}

static int32_t choose_plainly(const float *logits, int32_t n, const sampling *how,
                              int32_t position) {
    double *kept = test_calloc((size_t)n, sizeof *kept), record = -INFINITY;
    distribution_of(kept, logits, n, how);
    int32_t winner = -1;
    for (int32_t i = 0; i < n; i++) {
        const double score =
            (double)logits[i] / how->temperature + sampling_noise(how->seed, position, i);
        if (kept[i] > 0 && score > record) {
            record = score;
            winner = i;
        }
    }
    test_free(kept);
    return winner;
}

static const sampling settings[] = {
    {1, .temperature = 1, .top_p = 1},
    {2, .temperature = 1, .top_p = 0.95F},
    {3, .temperature = 0.3F, .top_p = 0.51F},
    {4, .temperature = 2, .top_p = 1, .top_k = 5},
    {5, .temperature = 1.5F, .top_p = 1, .min_p = 0.2F},
    {6, .temperature = 0.7F, .top_p = 0.9F, .min_p = 0.05F, .top_k = 40},
    {7, .temperature = 5, .top_p = 1, .top_k = 1},
};

static void matches_the_sorted_definition(void **state) {
    (void)state;
    enum { MOST = 154880 };
    float *logits = test_calloc(MOST, sizeof *logits);
    uint64_t random = 1;
    for (int32_t round = 0; round < 1500; round++) {
        const int32_t n = round < 7 ? MOST : 1 + (int32_t)(random_next(&random) % 700);
        for (int32_t i = 0; i < n; i++) {
            logits[i] = 4 * (random_signed(&random) + random_signed(&random));
            if (round % 3 == 1) /* ties, and tokens that are ruled out */
                logits[i] = i % 5 == 4 ? -INFINITY : roundf(logits[i]);
        }
        const sampling *how = &settings[(size_t)round % COUNT_OF(settings)];
        assert_int_equal(sampling_choose(logits, n, how, round),
                         choose_plainly(logits, n, how, round));
    }
    test_free(logits);
}

static void draws_follow_the_distribution(void **state) {
    (void)state;
    enum { N = 12, N_DRAWS = 40000 };
    const float logits[N] = {0.5F, 2, -1, 1.5F, 1.5F, 0, -3, 1, -INFINITY, 0.25F, -0.5F, 1.75F};
    for (size_t s = 0; s < COUNT_OF(settings); s++) {
        double expected[N], counts[N] = {0}, chi_squared = 0;
        distribution_of(expected, logits, N, &settings[s]);
        for (int32_t position = 0; position < N_DRAWS; position++)
            counts[sampling_choose(logits, N, &settings[s], position)]++;
        for (int i = 0; i < N; i++) {
            const double mean = expected[i] * N_DRAWS;
            if (mean == 0)
                assert_true(counts[i] == 0);
            else
                chi_squared += (counts[i] - mean) * (counts[i] - mean) / mean;
        }
        assert_true(chi_squared < 35.6); /* exceeded once in 10,000, at 10 degrees of freedom */
    }
}

static void extreme_settings_keep_the_best(void **state) {
    (void)state;
    const float logits[] = {1, 30, -5, 29};
    const sampling extremes[] = {{0},
                                 {.temperature = 1e-40F, .top_p = 1},
                                 {.temperature = 9, .top_p = 0},
                                 {.temperature = 9, .top_p = 1, .min_p = 1}};
    for (int32_t position = 0; position < 100; position++)
        assert_int_equal(sampling_choose(logits, 4, &extremes[position % 4], position), 1);
    assert_int_equal(sampling_choose((const float[]){2, 7, 7}, 3, &extremes[0], 0), 1);
}

static void logits_that_are_not_finite_are_reported(void **state) {
    (void)state;
    const float rows[][4] = {{0, NAN, 3, 1},
                             {NAN, 0, 3, 1},
                             {9, 0, 3, NAN},
                             {0, 1, INFINITY, 2},
                             {-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        assert_int_equal(sampling_choose(rows[i], 4, &(sampling){0}, 0), TOKEN_NOT_FINITE);
        assert_int_equal(sampling_choose(rows[i], 4, &settings[1], 0), TOKEN_NOT_FINITE);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_the_sorted_definition),
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(extreme_settings_keep_the_best),
        cmocka_unit_test(logits_that_are_not_finite_are_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
