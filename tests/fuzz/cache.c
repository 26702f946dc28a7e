/* An input is a list of pages to save, each with its rows and any damage to its file. They are
 * properly named and encrypted first, so that any rows reach the model. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sizes.h"
#include "cache/prefixes.h"
#include "engine/engine.h"
#include "fuzz/support.h"
#include "text/file.h"

enum { N_TEXT_PAGES = 3, N_TEXT_TOKENS = N_TEXT_PAGES * PAGE_ROWS, MAX_PAGES = 8 };

typedef enum { INTACT, FLIPPED, CUT, EXTENDED, RENAMED, DAMAGE_COUNT } damage_kind;

typedef struct {
    uint8_t index;    /* of the text's page */
    uint8_t n_tokens; /* less one */
    uint8_t n_shared; /* with the text */
    uint8_t damage, place[2], byte;
    uint8_t rows[25]; /* repeated */
} page_plan;

static const digest identity = {{1}}, scope = {{2}};
static int32_t text[N_TEXT_TOKENS + 1];

static void ignore(const char *format, ...) {
    (void)format;
}

static stored_page fill(char *rows, const page_plan *plan, size_t row_bytes) {
    digest parent = digest_extend(identity, &scope, sizeof scope);
    const int32_t *tokens = text, n_tokens = 1 + plan->n_tokens % PAGE_ROWS;
    for (int i = 0; i < plan->index % N_TEXT_PAGES; i++, tokens += PAGE_ROWS)
        parent = digest_extend(parent, tokens, PAGE_ROWS * sizeof *tokens);
    int32_t own[PAGE_ROWS];
    for (int32_t i = 0; i < n_tokens; i++)
        own[i] = i < plan->n_shared ? tokens[i] : -i;
    for (size_t i = 0; i < n_tokens * row_bytes; i++)
        rows[i] = (char)plan->rows[i % sizeof plan->rows];
    return (stored_page){digest_extend(parent, own, n_tokens * sizeof *own), parent,
                         n_tokens * row_bytes, plan->byte};
}

static glob_t list_files(void) {
    glob_t found = {0};
    glob(fuzz_scratch("pages/*").text, 0, NULL, &found);
    return found;
}

static void damage(const char *path, const page_plan *plan) {
    const size_t place = plan->place[0] | plan->place[1] << 8;
    FILE *stream = fopen(path, "rb");
    buffer bytes = {0}, name = {0};
    REQUIRE(stream && text_read_stream(&bytes, stream, path, INT32_MAX, NULL) == GLOAM_OK);
    REQUIRE(fclose(stream) == 0 && unlink(path) == 0);
    buffer_append_text(&name, path);
    switch (plan->damage % DAMAGE_COUNT) {
    case FLIPPED: bytes.data[place % (bytes.length + 1)] ^= (char)plan->byte; break;
    case CUT: buffer_truncate(&bytes, place); break;
    case EXTENDED: buffer_append(&bytes, plan->rows, place % sizeof plan->rows); break;
    default:
        buffer_append_text(&name, plan->place[1] % 2 ? ".partial" : "");
        if (plan->byte > '/' && plan->byte <= 'z')
            name.data[name.length - 1 - place % strlen(strrchr(path, '/') + 1)] = (char)plan->byte;
    }
    fuzz_write_file(name.data, view_of_buffer(&bytes));
    buffer_free(&bytes);
    buffer_free(&name);
}

/* A page reads back as it was written or, only after damage, not at all. */
static void save(const page_plan *plan, size_t row_bytes) {
    const fuzz_path folder = fuzz_scratch("");
    store *disk;
    REQUIRE_OK(store_open(&disk, &(disk_options){folder.text, SIZE_MAX, INFINITY},
                          PAGE_ROWS * row_bytes, ignore, NULL));
    char *rows = malloc(PAGE_ROWS * row_bytes), *queued = store_buffer(disk, PAGE_ROWS * row_bytes);
    REQUIRE(rows && queued);
    stored_page page = fill(rows, plan, row_bytes);
    memcpy(queued, rows, page.bytes);
    store_write(disk, &page);
    const void *read;
    REQUIRE(store_flush(disk) && store_read(&read, disk, &page, 1) == 1);
    glob_t found = list_files();
    if (plan->damage % DAMAGE_COUNT != INTACT)
        damage(found.gl_pathv[plan->index / N_TEXT_PAGES % found.gl_pathc], plan);
    globfree(&found);
    REQUIRE(store_read(&read, disk, &page, 1) == 0 || !memcmp(read, rows, page.bytes));
    store_close(disk);
    free(rows);
}

/* What is restored is a start of the text, the model can go on from it, and no page is lost. */
static void resume(engine *eng, size_t max_disk_bytes) {
    const int32_t n_free = cache_n_free_pages(engine_cache(eng));
    const fuzz_path folder = fuzz_scratch("");
    prefix_cache *cache;
    sequence *resumed;
    REQUIRE_OK(prefixes_open(&cache, engine_cache(eng), identity,
                             &(disk_options){folder.text, max_disk_bytes, INFINITY}, ignore, NULL));
    REQUIRE_OK(sequence_create(&resumed, eng, NULL));
    prefix_chain chain;
    REQUIRE_OK(prefix_chain_create(&chain, cache, scope, text, 0, NULL));
    REQUIRE(prefixes_restore(cache, resumed, &chain, text, N_TEXT_TOKENS - 1, INFINITY));
    const int32_t length = sequence_length(resumed);
    REQUIRE(memcmp(sequence_tokens(resumed), text, length * sizeof *text) == 0);
    const segment next = {resumed,     text + length, 1,
                          PASS_DECODE, OUTPUT_LAST,   .chosen = &(int32_t){0}};
    const gloam_status status = engine_step(eng, &next, 1, NULL);
    REQUIRE(status == GLOAM_OK || status == GLOAM_ERROR_NUMERIC);
    prefixes_keep(cache, resumed, &chain, length);
    prefix_chain_free(&chain);
    sequence_free(resumed);
    prefixes_close(cache);
    REQUIRE(cache_n_free_pages(engine_cache(eng)) == n_free);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static engine *eng;
    if (!eng) {
        const engine_options options = {
            .backend = "cpu", .n_threads = 1, .context = N_TEXT_TOKENS, .pool_tokens = 1024};
        REQUIRE_OK(engine_open(&eng, fuzz_model(), &options, NULL));
        for (size_t i = 0; i < COUNT_OF(text); i++)
            text[i] = (int32_t)i;
    }
    const size_t n_pages = MIN(size / sizeof(page_plan), MAX_PAGES);
    for (size_t i = 0; i < n_pages; i++)
        save((const page_plan *)data + i, engine_plan_of(eng)->cache_bytes_per_token);
    resume(eng, size % sizeof(page_plan) ? (size_t)data[size - 1] << 8 : SIZE_MAX);
    glob_t found = list_files();
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
    REQUIRE(rmdir(fuzz_scratch("pages").text) == 0 && unlink(fuzz_scratch("pages.lock").text) == 0);
    return 0;
}
