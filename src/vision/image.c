#include "vision/image.h"

#include <stdlib.h>

#include "base/digest.h"

static image_summary summary_of(const canvas *laid) {
    const bitmap *picture = &laid->picture;
    const int32_t sizes[] = {laid->n_rows, laid->n_columns, picture->height, picture->width};
    const digest hash =
        digest_extend(digest_extend((digest){0}, sizes, sizeof sizes), picture->pixels,
                      (size_t)picture->width * picture->height * RGB);
    image_summary summary = {.n_tokens = laid->n_rows * laid->n_columns};
    uint32_t words[IMAGE_KEY_IDS];
    memcpy(words, hash.bytes, sizeof words);
    for (size_t i = 0; i < IMAGE_KEY_IDS; i++)
        summary.key[i] = INT32_MIN + (int32_t)(words[i] >> 2);
    return summary;
}

gloam_status image_summarize(image_summary *summary, const image_processor *processor,
                             const void *file, size_t size, gloam_error *error) {
    canvas laid;
    const gloam_status status = canvas_open(&laid, processor, file, size, error);
    if (status == GLOAM_OK)
        *summary = summary_of(&laid);
    bitmap_free(&laid.picture);
    return status;
}

gloam_status image_create(image **created, image_summary summary, const void *file, size_t size,
                          gloam_error *error) {
    image *self = *created = malloc(sizeof *self + size);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (image){summary, 1, size};
    memcpy(self->file, file, size);
    return GLOAM_OK;
}

gloam_status image_open(image **opened, const image_processor *processor, const void *file,
                        size_t size, gloam_error *error) {
    image_summary summary;
    *opened = NULL;
    TRY(image_summarize(&summary, processor, file, size, error));
    return image_create(opened, summary, file, size, error);
}

void image_release(image *self) {
    if (self && --self->n_holders == 0)
        free(self);
}

int32_t image_trusted_length(const int32_t *tokens, int32_t length) {
    int32_t n = 0;
    while (n < length && n < IMAGE_KEY_IDS && is_image_token(tokens[length - 1 - n]))
        n++;
    return n == IMAGE_KEY_IDS ? length : length - n;
}

/* ---- Lists ---- */

gloam_status image_list_add(image_list *list, image *added, gloam_error *error) {
    image_entry *grown = realloc(list->at, (list->count + 1) * sizeof *grown);
    if (!grown)
        return FAIL_MEMORY(error);
    list->at = grown;
    list->at[list->count++] = (image_entry){.image = added};
    added->n_holders++;
    return GLOAM_OK;
}

static void release_entry(image_entry *entry) {
    image_release(entry->image);
    free(entry->embeddings);
}

void image_list_remove(image_list *list, const image *removed) {
    for (size_t i = 0; i < list->count; i++)
        if (list->at[i].image == removed) {
            release_entry(&list->at[i]);
            list->at[i] = list->at[--list->count];
            return;
        }
}

void image_list_free(image_list *list) {
    for (size_t i = 0; i < list->count; i++)
        release_entry(&list->at[i]);
    free(list->at);
    *list = (image_list){0};
}

static image *find_at_start(const image_list *known, const int32_t *tokens, size_t n_tokens) {
    for (size_t i = 0; i < known->count; i++) {
        image *candidate = known->at[i].image;
        int32_t n = 0;
        while (n < candidate->summary.n_tokens && (size_t)n < n_tokens &&
               tokens[n] == image_token(candidate, n))
            n++;
        if (n == candidate->summary.n_tokens)
            return candidate;
    }
    return NULL;
}

gloam_status image_list_place(image_list *list, const image_list *known, const int32_t *tokens,
                              size_t n_tokens, gloam_error *error) {
    for (size_t at = 0; at < n_tokens; at++) {
        if (!is_image_token(tokens[at]))
            continue;
        image *found = find_at_start(known, tokens + at, n_tokens - at);
        if (!found)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "token %d is outside the vocabulary, and does not start a whole open image",
                        tokens[at]);
        TRY(image_list_add(list, found, error));
        list->at[list->count - 1].position = (int32_t)at;
        at += found->summary.n_tokens - 1;
    }
    return GLOAM_OK;
}
