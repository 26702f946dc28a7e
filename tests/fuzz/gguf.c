/* An input is a GGUF file and, with weights added, a model: it is loaded, and made to generate. */
#include <unistd.h>

#include "fuzz/support.h"
#include "runtime/runtime.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

enum { N_GENERATED = 4 };

static bool lies_within(const void *start, size_t size, text_view file) {
    const size_t offset = (uintptr_t)start - (uintptr_t)file.bytes;
    return offset <= file.length && size <= file.length - offset;
}

/* NULL if it is refused. */
static gguf *open_checked(text_view bytes) {
    gguf *file;
    if (gguf_open_memory(&file, bytes.bytes, bytes.length, &(gloam_error){0}) != GLOAM_OK)
        return NULL;
    for (size_t i = 0; i < file->n_values; i++)
        REQUIRE(lies_within(file->values[i].data, file->values[i].bytes, bytes));
    for (size_t i = 0; i < file->n_tensors; i++)
        REQUIRE(lies_within(file->tensors[i].data, file->tensors[i].bytes, bytes));
    return file;
}

/* Where the magic word stands twice, the input is also the two parts of a split file. */
static void open_parts(text_view input) {
    const size_t cut = input.length > 0 ? 1 + view_find(view_from(input, 1), "GGUF") : 0;
    if (cut == input.length)
        return;
    const fuzz_path first = fuzz_scratch("m-00001-of-00002.gguf"),
                    second = fuzz_scratch("m-00002-of-00002.gguf");
    fuzz_write_file(first.text, (text_view){input.bytes, cut});
    fuzz_write_file(second.text, view_from(input, cut));
    gguf *file;
    if (gguf_open(&file, (input.length % 2 ? first : second).text, &(gloam_error){0}) == GLOAM_OK)
        for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
            bool is_inside = false;
            for (const mapped_file *part = file->parts; part < file->parts + file->n_parts; part++)
                is_inside |= lies_within(t->data, t->bytes,
                                         (text_view){(const char *)part->bytes, part->size});
            REQUIRE(is_inside);
        }
    gguf_close(file);
    REQUIRE(unlink(first.text) == 0 && unlink(second.text) == 0);
}

/* Appends the tokens that follow; false if the model cannot run. */
static bool generate(token_list *text, const gloam_model *model, int32_t draft) {
    const engine_options options = {
        .backend = "cpu", .n_threads = 1, .context = 64, .chunk_rows = 4, .draft = draft};
    engine *eng = NULL;
    runtime *loop = NULL;
    runtime_request request;
    request_init(&request);
    request.max_tokens = N_GENERATED;
    request.constraints.how = model->config.suggested;
    REQUIRE_OK(token_list_append(&request.tokens, text->ids, text->count, NULL));
    bool runs = engine_open(&eng, model, &options, NULL) == GLOAM_OK &&
                runtime_open(&loop, model, eng, &(runtime_options){0}, NULL) == GLOAM_OK &&
                request_set_up(&request, model->tokenizer, model->chat_format,
                               &(request_options){.is_raw = true}, NULL) == GLOAM_OK &&
                runtime_submit(loop, &request, NULL) == GLOAM_OK;
    while (runs && runtime_step(loop))
        continue;
    runs = runs && request.status == GLOAM_OK;
    if (runs)
        REQUIRE_OK(token_list_append(text, request.tokens.ids + request.n_prompt,
                                     request.n_generated, NULL));
    request_free(&request);
    runtime_close(loop);
    engine_close(eng);
    return runs;
}

/* Drafts do not change the tokens. */
static void run(const gloam_model *model) {
    token_list texts[2] = {{0}, {0}};
    bool both_ran = true;
    for (int32_t i = 0; i < 2; i++) {
        REQUIRE_OK(tokenizer_encode(&texts[i], model->tokenizer, view_of("<sop>tea 1\xFF"), NULL));
        both_ran &= (i == 0 || model->config.has_mtp) && generate(&texts[i], model, 2 * i);
    }
    REQUIRE(!both_ran || (texts[0].count == texts[1].count &&
                          !memcmp(texts[0].ids, texts[1].ids, texts[0].count * sizeof(int32_t))));
    token_list_free(&texts[0]);
    token_list_free(&texts[1]);
}

/* So that ASan sees a read past the end of a tensor. */
static void fence_tensors(const gguf *file, text_view whole) {
    const char *first = whole.bytes + whole.length, *end = first;
    for (size_t i = 0; i < file->n_tensors; i++)
        first = (const char *)file->tensors[i].data < first ? file->tensors[i].data : first;
    ASAN_POISON_MEMORY_REGION(first, end - first);
    for (size_t i = 0; i < file->n_tensors; i++)
        ASAN_UNPOISON_MEMORY_REGION(file->tensors[i].data, file->tensors[i].bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const text_view input = {(const char *)data, size};
    gguf_close(open_checked(input));
    open_parts(input);
    if (size > MAX_HEADER_BYTES)
        return 0;
    const text_view whole = fuzz_add_weights(input);
    gguf *file = open_checked(whole);
    if (!file)
        return 0;
    fence_tensors(file, whole);
    gguf_close(file);
    gloam_model *model;
    if (model_open_memory(&model, whole.bytes, whole.length, NULL, &(gloam_error){0}) == GLOAM_OK)
        run(model);
    model_close(model);
    ASAN_UNPOISON_MEMORY_REGION(whole.bytes, whole.length);
    return 0;
}
