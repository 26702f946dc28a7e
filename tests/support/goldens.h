/* What transformers makes of the two tiny models; tests/data/README.md says what each part is. */
#ifndef GLOAM_TEST_GOLDENS_H
#define GLOAM_TEST_GOLDENS_H

#include <jansson.h>

#include "base/os/mapping.h"

enum { N_GOLDEN_ROWS = 400, MAX_CASE_TOKENS = 1280 };

typedef struct {
    json_t *facts;  /* the .json file */
    json_t *header; /* of the .safetensors file */
    mapped_file tensors;
} goldens;

/* A prompt, and the greedy answer to it. */
typedef struct {
    const json_t *facts;
    int32_t n_prompt, n_answer;
    int32_t tokens[MAX_CASE_TOKENS]; /* the prompt, then the answer */
    float margins[MAX_CASE_TOKENS];  /* of the answer's tokens */
} golden_case;

/* `model_path` is TINY_FLASH or TINY_DSA. */
goldens goldens_open(const char *model_path);
void goldens_close(goldens *);

/* The tensor whose name is printed by `format`; it must exist. */
const void *golden_tensor(const goldens *, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
int32_t golden_length(const goldens *, const char *name); /* its first dimension */

size_t golden_case_count(const goldens *);
golden_case golden_case_at(const goldens *, size_t index);
golden_case golden_case_named(const goldens *, const char *name);

#endif
