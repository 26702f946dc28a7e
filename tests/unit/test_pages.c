#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rig.h"

enum { N_SAVED = 2 * PAGE_ROWS + 20, N_PAGES = 3, N_AFTER = 4 };

typedef struct {
    float logits[N_AFTER * TINY_VOCABULARY], draft_logits[TINY_VOCABULARY];
    bool has_draft;
} continuation;

static void note_draft(void *user, backend *device, const op *done) {
    continuation *seen = user;
    if (done->kind != OP_SAMPLE || seen->has_draft)
        return;
    seen->has_draft = true;
    assert_ok(device->read(device, seen->draft_logits, done->sample.logits,
                           sizeof seen->draft_logits, NULL),
              NULL);
}

static void go_on(continuation *seen, rig *r) {
    gloam_error error;
    const segment next = {.sequence = r->sequence,
                          .tokens = r->text + N_SAVED,
                          .n_tokens = N_AFTER,
                          .pass = PASS_DECODE,
                          .outputs = OUTPUT_ALL,
                          .logits = seen->logits};
    assert_ok(engine_step(r->engine, &next, 1, &error), &error);
    segment round = {.sequence = r->sequence, .tokens = r->text + N_SAVED + N_AFTER, .n_tokens = 1};
    engine_observe(r->engine, &(observer){.after = note_draft, .user = seen});
    assert_ok(engine_draft(r->engine, &round, 1, 1, false, &error), &error);
    assert_true(seen->has_draft);
}

/* More tokens than the indexer keeps, restored into an engine that has held another text. */
static void stored_pages_continue_with_the_same_logits_and_drafts(void **state) {
    rig *r = rig_of(state);
    const engine_options options = {.context = N_PAGES * PAGE_ROWS,
                                    .n_sequences = 4,
                                    .pool_tokens = 1 + N_PAGES * PAGE_ROWS,
                                    .draft = 1};
    gloam_error error;
    rig_start(r, options);
    assert_int_equal(cache_n_free_pages(engine_cache(r->engine)), N_PAGES + 1);
    rig_prefill(r, r->sequence, r->text, N_SAVED);
    assert_ok(engine_settle(r->engine, r->sequence, r->text[N_SAVED], &error), &error);
    assert_int_equal(sequence_settled_length(r->sequence), N_SAVED);
    const size_t page_bytes = PAGE_ROWS * engine_plan_of(r->engine)->cache_bytes_per_token;
    char *bytes = malloc(N_PAGES * page_bytes);
    for (int32_t i = 0; i < N_PAGES; i++) {
        const int32_t page = sequence_hold_page(r->sequence, i);
        assert_ok(cache_read_page(bytes + i * page_bytes, engine_cache(r->engine), page,
                                  MIN(N_SAVED - i * PAGE_ROWS, PAGE_ROWS), 0, &error),
                  &error);
        cache_release_page(engine_cache(r->engine), page);
    }
    continuation stayed = {0}, restored = {0};
    go_on(&stayed, r);

    rig_start(r, options);
    rig_prefill(r, r->sequence, r->text + 7, N_PAGES * PAGE_ROWS);
    sequence_truncate(r->sequence, 0);
    for (int32_t i = 0; i < N_PAGES; i++) {
        const int32_t n_rows = MIN(N_SAVED - i * PAGE_ROWS, PAGE_ROWS);
        const int32_t page = cache_write_page(engine_cache(r->engine), bytes + i * page_bytes,
                                              page_bytes / PAGE_ROWS * n_rows, n_rows);
        sequence_put_page(r->sequence, i, page, r->text + (size_t)i * PAGE_ROWS, n_rows);
        cache_release_page(engine_cache(r->engine), page);
    }
    go_on(&restored, r);
    assert_memory_equal(stayed.logits, restored.logits, sizeof stayed.logits);
    assert_memory_equal(stayed.draft_logits, restored.draft_logits, sizeof stayed.draft_logits);
    sequence_truncate(r->sequence, 0);
    assert_int_equal(cache_n_free_pages(engine_cache(r->engine)), N_PAGES + 1);
    free(bytes);
}

static void read_before(char *bytes, rig *r, int32_t n_rows, int32_t next, bool hides_next_token) {
    page_cache *cache = engine_cache(r->engine);
    sequence_truncate(r->sequence, 0);
    rig_prefill(r, r->sequence, r->text, n_rows);
    assert_ok(engine_settle(r->engine, r->sequence, next, NULL), NULL);
    const int32_t page = sequence_hold_page(r->sequence, 0);
    assert_ok(cache_read_page(bytes, cache, page, n_rows,
                              hides_next_token ? READ_HIDING_NEXT_TOKEN : 0, NULL),
              NULL);
    cache_release_page(cache, page);
}

static void a_saved_page_does_not_tell_the_token_after_it(void **state) {
    rig *r = rig_of(state);
    rig_start(r, (engine_options){.context = 2 * PAGE_ROWS, .draft = 1});
    const size_t row_bytes = engine_plan_of(r->engine)->cache_bytes_per_token;
    char *one = malloc(PAGE_ROWS * row_bytes), *other = malloc(PAGE_ROWS * row_bytes);
    for (int32_t n_rows = 1; n_rows <= PAGE_ROWS; n_rows *= 8)
        for (int hides = 0; hides <= 1; hides++) {
            read_before(one, r, n_rows, 100, hides);
            read_before(other, r, n_rows, 200, hides);
            assert_int_equal(memcmp(one, other, n_rows * row_bytes) == 0, hides);
        }
    free(one);
    free(other);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_TUNED(a_saved_page_does_not_tell_the_token_after_it),
        ON_TUNED(stored_pages_continue_with_the_same_logits_and_drafts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
