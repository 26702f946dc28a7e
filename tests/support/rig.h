/* A tiny model, its goldens and a back end, set up around a test. */
#ifndef GLOAM_TEST_RIG_H
#define GLOAM_TEST_RIG_H

#include "model/model.h"
#include "runtime/generation.h"
#include "support/goldens.h"
#include "support/test.h"

enum { TINY_VOCABULARY = 2048 };

typedef struct {
    const char *backend, *path;
    gloam_model *model; /* a test may alter it before rig_start */
    goldens golden;
    const int32_t *text; /* the goldens' N_GOLDEN_ROWS + 1 tokens */
    engine *engine;
    drafter drafter;
    sequence *sequence;
    const char *variant; /* of the CPU's kernels, forced on every operation; NULL: the best */
} rig;

int rig_set_up(void **state);
int rig_tear_down(void **state);

/* Entries of a list of cmocka tests, whose state is a rig. */
#define ON(test, backend_name, model)                                                              \
    {                                                                                              \
#test " on " backend_name " with " model, test, rig_set_up, rig_tear_down,                 \
            &(rig){.backend = (backend_name), .path = (model) },                                   \
    }
#define ON_BOTH(test, backend_name)                                                                \
    ON(test, backend_name, TINY_FLASH), ON(test, backend_name, TINY_DSA)
#define ON_TUNED(test) ON_BOTH(test, "cpu"), ON_BOTH(test, "cuda"), ON_BOTH(test, "metal")
#define ON_ALL(test) ON_BOTH(test, "ref"), ON_TUNED(test)

/* "cpu" runs the best variant that the processor has, and these entries run the slower ones. */
#ifdef __aarch64__
#define SECOND_VARIANT "dotprod"
#else
#define SECOND_VARIANT "avx2"
#endif
#define ON_CPU(variant_name, test, model)                                                          \
    {                                                                                              \
#test " on cpu " variant_name " with " model, test, rig_set_up, rig_tear_down,             \
            &(rig){.backend = "cpu", .path = (model), .variant = (variant_name) },                 \
    }
#define ON_SLOWER_CPUS(test, model)                                                                \
    ON_CPU(SECOND_VARIANT, test, model), ON_CPU("portable", test, model)

/* The test's rig. Skips the test if its back end or variant cannot run on this machine. */
rig *rig_of(void **state);

/* Replaces the rig's engine, on its own back end unless the options name one, and its sequence. */
void rig_start(rig *, engine_options);

sequence *rig_new_sequence(rig *);

/* Appends tokens to a sequence; returns the logits after each, which the caller frees. */
float *rig_logits(rig *, sequence *, const int32_t *tokens, int32_t n_tokens, pass_kind);

/* Appends tokens to a sequence, as a prompt. */
void rig_prefill(rig *, sequence *, const int32_t *tokens, int32_t n_tokens);

/* Runs a generation on the rig's sequence to its stop, writing its tokens to `answer`. */
generation rig_generate(int32_t *answer, rig *, generation_request);

/* The greedy request for as many tokens as the case's answer has. */
generation_request request_for(const golden_case *);

float largest_difference(const float *a, const float *b, size_t n);

/* The largest difference from the goldens, of the logits after each of N_GOLDEN_ROWS tokens. */
float rig_golden_error(const rig *, const float *logits);

#endif
