/* An input is a list of pages to save, each with its rows and any damage to its file. They get
 * sound names and checksums first, so that any rows reach the model. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sizes.h"
#include "fuzz/support.h"
#include "server/prefixes.h"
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

static const prefix_id root = {1, 2};
static int32_t text[N_TEXT_TOKENS + 1];

static void ignore(const char *format, ...) {
    (void)format;
}

static page_key fill(page_file *file, const page_plan *plan, size_t row_bytes) {
    prefix_id parent = root;
    const int32_t *tokens = text;
    for (int i = 0; i < plan->index % N_TEXT_PAGES; i++, tokens += PAGE_ROWS)
        parent = prefix_id_of(parent, tokens, PAGE_ROWS * sizeof *tokens);
    *file = (page_file){.n_tokens = 1 + plan->n_tokens % PAGE_ROWS};
    for (int32_t i = 0; i < file->n_tokens; i++)
        file->tokens[i] = i < plan->n_shared ? tokens[i] : -i;
    for (size_t i = 0; i < file->n_tokens * row_bytes; i++)
        file->rows[i] = (char)plan->rows[i % sizeof plan->rows];
    return (page_key){parent, prefix_id_of(parent, file->tokens, file->n_tokens * sizeof *tokens)};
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
        buffer_append_text(&name, plan->place[1] % 2 ? ".part" : "");
        if (plan->byte > '/' && plan->byte <= 'z')
            name.data[name.length - 1 - place % strlen(strrchr(path, '/') + 1)] = (char)plan->byte;
    }
    fuzz_write_file(name.data, view_of_buffer(&bytes));
    buffer_free(&bytes);
    buffer_free(&name);
}

/* A page reads back as it was written or, only after damage, not at all. */
static void save(const page_plan *plan, size_t row_bytes) {
    store *disk;
    REQUIRE_OK(store_open(&disk, fuzz_scratch("").text, row_bytes, ignore, NULL));
    const size_t page_bytes = store_file_bytes(disk, PAGE_ROWS);
    page_file *files[] = {malloc(page_bytes), store_new_file(disk), malloc(page_bytes)};
    REQUIRE(files[0] && files[1] && files[2]);
    const page_key key = fill(files[0], plan, row_bytes);
    const int32_t n_tokens = files[0]->n_tokens;
    store_write(disk, &(stored_page){key, store_file_bytes(disk, n_tokens), plan->byte},
                memcpy(files[1], files[0], page_bytes));
    REQUIRE(store_read(files[2], disk, key, true));
    glob_t found = list_files();
    if (plan->damage % DAMAGE_COUNT != INTACT)
        damage(found.gl_pathv[plan->index / N_TEXT_PAGES % found.gl_pathc], plan);
    globfree(&found);
    if (store_read(files[2], disk, key, true))
        REQUIRE(files[2]->n_tokens == n_tokens &&
                !memcmp(files[2]->tokens, files[0]->tokens, n_tokens * sizeof(int32_t)) &&
                !memcmp(files[2]->rows, files[0]->rows, n_tokens * row_bytes));
    store_close(disk);
    free(files[0]);
    free(files[2]);
}

/* What is restored is a start of the text, the model can go on from it, and no page is lost. */
static void resume(engine *runner, size_t max_disk_bytes) {
    const int32_t n_free = engine_n_free_pages(runner);
    const fuzz_path folder = fuzz_scratch("");
    prefixes *cache;
    sequence *seat;
    REQUIRE_OK(prefixes_open(&cache, runner, root, &(disk_options){folder.text, max_disk_bytes},
                             ignore, NULL));
    REQUIRE_OK(sequence_create(&seat, runner, NULL));
    REQUIRE(prefixes_restore(cache, seat, text, N_TEXT_TOKENS - 1, INFINITY));
    const int32_t length = sequence_length(seat);
    REQUIRE(sequence_common_prefix(seat, text, N_TEXT_TOKENS) == length);
    const span next = {seat, text + length, 1, PASS_DECODE, OUTPUT_LAST, .chosen = &(int32_t){0}};
    const gloam_status status = engine_step(runner, &next, 1, NULL);
    REQUIRE(status == GLOAM_OK || status == GLOAM_ERROR_NUMERIC);
    prefixes_keep(cache, seat, true);
    sequence_free(seat);
    prefixes_close(cache);
    REQUIRE(engine_n_free_pages(runner) == n_free);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static engine *runner;
    if (!runner) {
        const engine_options options = {
            .backend = "cpu", .n_threads = 1, .context = N_TEXT_TOKENS, .pool_tokens = 1024};
        REQUIRE_OK(engine_open(&runner, fuzz_model(), &options, NULL));
        for (size_t i = 0; i < COUNT_OF(text); i++)
            text[i] = (int32_t)i;
    }
    const size_t n_pages = MIN(size / sizeof(page_plan), MAX_PAGES);
    for (size_t i = 0; i < n_pages; i++)
        save((const page_plan *)data + i, engine_plan_of(runner)->cache_bytes_per_token);
    resume(runner, size % sizeof(page_plan) ? (size_t)data[size - 1] << 8 : SIZE_MAX);
    glob_t found = list_files();
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
    REQUIRE(rmdir(fuzz_scratch("pages").text) == 0);
    return 0;
}
