/* The choice of drafts, played against made-up costs and chances; and drafts by look-up. */
#include <math.h>

#include "base/random.h"
#include "base/sizes.h"
#include "runtime/lookup.h"
#include "runtime/policy.h"
#include "support/test.h"

/* Tokens per unit of time, where a plain step takes 1 and each draft `draft_cost` more. */
static double play(int32_t n_tokens, double chance, double draft_cost) {
    round_costs costs = {0};
    acceptance_stats record = {0};
    uint64_t random = 1;
    double time = 0;
    int32_t n_made = 0;
    costs_adapt(&costs, 1, 32, 0);
    while (n_made < n_tokens) {
        draft_proposal proposal = {0};
        propose_mtp(&proposal, &record, 15);
        const round_choice round = policy_choose(&costs, &proposal);
        int32_t n_accepted = 0;
        while (n_accepted < round.n_drafts && (random_signed(&random) + 1) / 2 < chance)
            n_accepted++;
        record_round(&record, round.n_drafts, n_accepted);
        costs_record(&costs, round.source, round.n_drafts, 1 + draft_cost * round.n_drafts);
        time += 1 + draft_cost * round.n_drafts;
        n_made += n_accepted + 1;
    }
    return n_made / time;
}

static double best_fixed_rate(double chance, double draft_cost) {
    double best = 1;
    for (int32_t n = 1; n <= 15; n++)
        best = fmax(best, (1 - pow(chance, n + 1)) / (1 - chance) / (1 + draft_cost * n));
    return best;
}

static void useless_drafts_cost_little(void **state) {
    (void)state;
    assert_true(play(128, 0, 0.8) > 0.97);
    assert_true(play(2000, 0, 0.8) > 0.99);
}

static void it_comes_close_to_the_best_fixed_length(void **state) {
    (void)state;
    static const double chances[] = {0.3, 0.5, 0.7, 0.85, 0.95}, costs[] = {0.1, 0.3, 0.6, 1.2};
    for (size_t i = 0; i < COUNT_OF(chances); i++)
        for (size_t j = 0; j < COUNT_OF(costs); j++) {
            const double rate = play(4000, chances[i], costs[j]);
            const double best = best_fixed_rate(chances[i], costs[j]);
            if (rate < 0.93 * best || rate < 0.97)
                fail_msg("chance %g, cost %g: %g against %g", chances[i], costs[j], rate, best);
        }
}

/* After rounds that fared alike, of which only the last one's confidence differs. */
static float chance_after(float usual, float last) {
    acceptance_stats record = {0};
    for (int32_t round = 0; round < 20; round++) {
        record_confidence(&record, round < 19 ? &usual : &last, 1);
        record_round(&record, 1, round % 2);
    }
    draft_proposal proposal = {0};
    propose_mtp(&proposal, &record, 15);
    return proposal.chance[SOURCE_MTP];
}

static void only_a_change_of_confidence_moves_the_chance(void **state) {
    (void)state;
    const float steady = chance_after(0.5F, 0.5F);
    assert_float_equal(chance_after(1, 1), steady, 1e-5);
    assert_true(chance_after(0.5F, 1) > steady + 0.05);
    assert_true(chance_after(0.5F, 0.1F) < steady - 0.05);
}

static void a_round_never_outgrows_a_pass(void **state) {
    (void)state;
    enum { MOST_ROWS = 256 };
    draft_proposal proposals[MOST_ROWS];
    for (int32_t n_rows = 32; n_rows <= MOST_ROWS; n_rows *= 8)
        for (int32_t n = 1; n <= n_rows; n++) {
            round_costs costs = {0};
            proposals[n - 1] = (draft_proposal){{15, 15}, {0.99F, 0.99F}, 100};
            costs_adapt(&costs, n, n_rows, 0);
            costs_record(&costs, SOURCE_LOOKUP, 0, 1);
            const int32_t n_drafts = policy_choose(&costs, proposals).n_drafts;
            assert_in_range(n_drafts, n <= n_rows / 2, n_rows / n - 1);
            costs_record(&costs, SOURCE_MTP, n * n_drafts, 2);
        }
}

static void look_up_continues_the_longest_match(void **state) {
    (void)state;
    int32_t text[] = {1, 2, 3, 4, 5, 6, 7, 0, 3, 4, 5, 9, 1, 2, 3, 4, 5, 8, 8, 8, 8}, drafts[3];
    lookup_table table;
    assert_true(lookup_create(&table, 1024));
    assert_int_equal(lookup_draft(drafts, 3, &table, text, 10), 0);
    assert_int_equal(lookup_draft(drafts, 3, &table, text, 15), 3);
    /* 3 4 5 was last followed by 9, but the copy in progress matches for longer. */
    assert_int_equal(lookup_draft(drafts, 3, &table, text, 17), 5);
    assert_memory_equal(drafts, ((int32_t[]){6, 7, 0}), sizeof drafts);
    assert_int_equal(lookup_draft(drafts, 3, &table, text, 21), 3);
    assert_memory_equal(drafts, ((int32_t[]){8, 8, 8}), sizeof drafts);

    table.n_indexed = 0; /* as for another request */
    text[3] = text[4] = text[5] = 8;
    assert_int_equal(lookup_draft(drafts, 3, &table, text, 6), 0);
    lookup_free(&table);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(useless_drafts_cost_little),
        cmocka_unit_test(it_comes_close_to_the_best_fixed_length),
        cmocka_unit_test(only_a_change_of_confidence_moves_the_chance),
        cmocka_unit_test(a_round_never_outgrows_a_pass),
        cmocka_unit_test(look_up_continues_the_longest_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
