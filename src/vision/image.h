/* Images in prompts. An image takes one position for each of its embeddings, and the ids at those
 * positions are no tokens of the vocabulary: they are negative, and spell a hash of its pixels. So
 * whatever compares or hashes prompts, as the prefix cache does, tells images apart. */
#ifndef GLOAM_VISION_IMAGE_H
#define GLOAM_VISION_IMAGE_H

#include "vision/canvas.h"

enum { MAX_PROMPT_IMAGES = 1024, IMAGE_KEY_IDS = 8 };

/* What a prompt needs to know of an image. */
typedef struct {
    int32_t n_tokens;
    int32_t key[IMAGE_KEY_IDS]; /* Its ids repeat these, which carry 30 bits of the hash each. */
} image_summary;

/* It decodes all of the file, so a damaged one fails here. */
gloam_status image_summarize(image_summary *, const image_processor *, const void *file,
                             size_t size, gloam_error *);

/* It keeps the file, which is far smaller than the pixels, and is decoded again if the prefix cache
 * does not have it. One thread at a time may hold and release it. */
typedef struct {
    image_summary summary;
    int32_t n_holders;
    size_t size;
    uint8_t file[];
} image;

/* These copy the file, and the caller holds the result. The second summarizes it first. */
gloam_status image_create(image **, image_summary, const void *file, size_t size, gloam_error *);
gloam_status image_open(image **, const image_processor *, const void *file, size_t size,
                        gloam_error *);
void image_release(image *); /* It accepts NULL. */

/* The id of one of its positions. */
static inline int32_t image_token(const image *self, int32_t index) {
    return self->summary.key[index % IMAGE_KEY_IDS];
}

static inline bool is_image_token(int32_t id) {
    return id < INT32_MIN / 2;
}

/* Of `length` ids that a cached text shares with a prompt, those that are sure to mean the same in
 * both. The first few of an image hold too little of its hash. */
int32_t image_trusted_length(const int32_t *tokens, int32_t length);

/* ---- Lists ---- */

typedef struct {
    image *image;
    int32_t position;  /* It is set by image_list_place. */
    float *embeddings; /* [n_tokens, width]. The engine keeps them here while it needs them. */
} image_entry;

/* It holds its images, and starts as {0}. */
typedef struct {
    image_entry *at;
    size_t count;
} image_list;

gloam_status image_list_add(image_list *, image *, gloam_error *);
void image_list_remove(image_list *, const image *);
void image_list_free(image_list *);

/* Adds each image of a prompt, in order and with its position. They must all be among `known`. */
gloam_status image_list_place(image_list *, const image_list *known, const int32_t *tokens,
                              size_t n_tokens, gloam_error *);

#endif
