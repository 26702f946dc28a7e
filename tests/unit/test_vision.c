/* GLM-5.3-Flash's images, from their files to the logits, on the tiny random model. */
#include <stdio.h>
#include <stdlib.h>

#include "convert/convert.h"
#include "executor/images.h"
#include "model/vision.h"
#include "model/vision_search.h"
#include "support/rig.h"
#include "support/scratch.h"

static const char *const NAMES[] = {"padded", "enlarged", "reduced"};
static scratch_name model_path;

static void convert_model(void) {
    conversion plan;
    gloam_error error;
    assert_int_equal(scratch_create(NULL), 0);
    model_path = scratch_path("tiny-next.gguf");
    const convert_options options = {.name = "tiny-next", .n_threads = 1};
    assert_ok(convert_plan(&plan, "tests/data/tiny-next", &options, &error), &error);
    assert_ok(convert_write(&plan, model_path.text, (progress){0}, &error), &error);
    convert_close(&plan);
}

static rig *rig_with_vision(void **state) {
    rig *self = rig_of(state);
    vision_search(self->model, model_path.text);
    assert_non_null(self->model->vision_file);
    return self;
}

static image *open_image(const rig *self, const char *name) {
    char path[64];
    mapped_file file;
    image *opened;
    gloam_error error;
    snprintf(path, sizeof path, "tests/data/goldens/tiny-next-%s.png", name);
    assert_ok(os_map_file(&file, path, &error), &error);
    assert_ok(
        image_open(&opened, &self->model->config.vision.processor, file.bytes, file.size, &error),
        &error);
    os_unmap_file(&file);
    return opened;
}

/* The goldens' resampler rounds a little otherwise than Pillow's. GPUs and the CPU keep keys and
 * values as F16, so they are held to the same bound as a resized picture. Emulators take one image,
 * and small chunks show that an image may span several. */
static void embeddings_are_those_of_transformers(void **state) {
    rig *self = rig_with_vision(state);
    worker *only;
    gloam_error error;
    const engine_options options = {.backend = self->backend, .context = 1024, .n_threads = 2};
    assert_ok(worker_create(&only, self->model, &options, &error), &error);
    assert_ok(worker_load(only, &error), &error);
    only->buffers.vision.chunk_rows = 84;
    for (size_t i = 0; i < (is_gpu(self->backend) ? 1 : COUNT_OF(NAMES)); i++) {
        image *picture = open_image(self, NAMES[i]);
        char name[64];
        snprintf(name, sizeof name, "image.%s.embeddings", NAMES[i]);
        assert_int_equal(picture->summary.n_tokens, golden_length(&self->golden, name));
        const size_t n = (size_t)picture->summary.n_tokens * self->model->config.width;
        float *embeddings = calloc(n, sizeof *embeddings);
        assert_ok(images_encode(embeddings, only, picture, &error), &error);
        const float worst =
            largest_difference(embeddings, golden_tensor(&self->golden, "%s", name), n);
        print_message("%s: largest difference %g\n", NAMES[i], worst);
        assert_true(worst < (i == 0 && strcmp(self->backend, "ref") == 0 ? 1e-3 : 0.02));
        free(embeddings);
        image_release(picture);
    }
    worker_close(only);
}

/* The first golden prompt, with its image. */
typedef struct {
    int32_t tokens[64], n_tokens;
    image_list images;
} prompt;

static prompt golden_prompt(const rig *self) {
    const json_t *ids = json_object_get(
        json_array_get(json_object_get(self->golden.facts, "images"), 0), "prompt_ids");
    image *picture = open_image(self, NAMES[0]);
    prompt made = {.n_tokens = (int32_t)json_array_size(ids)};
    for (int32_t i = 0, n = 0; i < made.n_tokens; i++) {
        const int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        made.tokens[i] =
            id == self->model->config.vision.placeholder ? image_token(picture, n++) : id;
    }
    const image_list known = {&(image_entry){.image = picture}, 1};
    assert_ok(image_list_place(&made.images, &known, made.tokens, made.n_tokens, NULL), NULL);
    image_release(picture);
    return made;
}

/* Chunks cut the image in two, and a batch also has another sequence's decode row. */
static void logits_after_an_image_are_those_of_transformers(void **state) {
    rig *self = rig_with_vision(state);
    const bool is_exact = !is_gpu(self->backend);
    rig_start(self, (engine_options){.context = 64,
                                     .n_sequences = 2,
                                     .chunk_rows = 28,
                                     .draft = 1,
                                     .cache_type = "F32",
                                     .index_cache_type = "F32"});
    prompt asked = golden_prompt(self);
    float logits[TINY_VOCABULARY];
    int32_t chosen;
    const segment both[] = {{self->sequence, asked.tokens, asked.n_tokens, PASS_PREFILL,
                             OUTPUT_LAST, .chosen = &chosen, .logits = logits,
                             .images = &asked.images},
                            {rig_new_sequence(self), self->text, 1, .pass = PASS_DECODE}};
    gloam_error error;
    assert_ok(engine_step(self->engine, both, COUNT_OF(both), &error), &error);
    const float *expected = golden_tensor(&self->golden, "image.padded.logits");
    const float worst = largest_difference(logits, expected, TINY_VOCABULARY);
    print_message("largest difference of a logit: %g\n", worst);
    assert_true(!is_exact || worst < 1e-3);
    for (size_t i = 0; i < TINY_VOCABULARY; i++)
        assert_true(expected[i] <= expected[chosen]);
    assert_null(asked.images.at->embeddings);
    image_list_free(&asked.images);
}

static void ids_without_their_image_are_refused(void **state) {
    rig *self = rig_with_vision(state);
    rig_start(self, (engine_options){.context = 64});
    prompt asked = golden_prompt(self);
    gloam_error error;
    const segment bare = {self->sequence, asked.tokens, asked.n_tokens, .pass = PASS_PREFILL};
    assert_fails_with(engine_step(self->engine, &bare, 1, &error), &error, "vocabulary");
    image_list placed = {0};
    const size_t n_cut = asked.images.at->position + 9;
    assert_fails_with(image_list_place(&placed, &asked.images, asked.tokens, n_cut, &error), &error,
                      "whole open image");
    image_list_free(&asked.images);
}

/* Two images could be made to share their first id, which has only 30 bits. */
static void the_cache_trusts_no_match_of_an_images_first_ids(void **state) {
    rig *self = rig_with_vision(state);
    rig_start(self, (engine_options){.context = 64, .pool_tokens = 512});
    prompt asked = golden_prompt(self);
    int32_t start = 0;
    while (!is_image_token(asked.tokens[start]))
        start++;
    prefix_cache *cache;
    prefix_chain chain;
    assert_ok(prefixes_open(&cache, engine_cache(self->engine), (digest){0}, &(disk_options){0},
                            (logger){0}, NULL),
              NULL);
    assert_ok(prefix_chain_create(&chain, cache, (digest){0}, asked.tokens, asked.n_tokens, NULL),
              NULL);
    const segment head = {self->sequence, asked.tokens, start + 1, PASS_PREFILL,
                          .images = &asked.images};
    assert_ok(engine_step(self->engine, &head, 1, NULL), NULL);
    sequence_checkpoint(self->sequence);
    prefixes_keep(cache, self->sequence, &chain, 0);
    sequence_truncate(self->sequence, 0);
    prefixes_restore(cache, self->sequence, &chain, asked.tokens, asked.n_tokens, INFINITY);
    assert_in_range(sequence_length(self->sequence), 0, start);
    prefix_chain_free(&chain);
    prefixes_close(cache);
    image_list_free(&asked.images);
}

#define WITH(test, backend_name)                                                                   \
    {                                                                                              \
#test " on " backend_name, test, rig_set_up, rig_tear_down, &(rig) {                       \
            .backend = (backend_name), .path = model_path.text                                     \
        }                                                                                          \
    }
#define WITH_ALL(test)                                                                             \
    WITH(test, "ref"), WITH(test, "cpu"), WITH(test, "cuda"), WITH(test, "metal"),                 \
        WITH(test, "vulkan")

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_ALL(embeddings_are_those_of_transformers),
        WITH_ALL(logits_after_an_image_are_those_of_transformers),
        WITH(ids_without_their_image_are_refused, "cpu"),
        WITH(the_cache_trusts_no_match_of_an_images_first_ids, "cpu"),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    convert_model();
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    return n_failed + scratch_remove(NULL);
}
