/* A tiny model, its goldens and a back end, set up around a test. */
#ifndef GLOAM_TEST_RIG_H
#define GLOAM_TEST_RIG_H

#include "model/model.h"
#include "runtime/runtime.h"
#include "support/goldens.h"
#include "support/test.h"

enum { TINY_VOCABULARY = 2048, MAX_RIG_REQUESTS = 96 };

typedef struct {
    const char *backend, *path;
    gloam_model *model; /* a test may alter it before rig_start */
    goldens golden;
    const int32_t *text; /* the goldens' N_GOLDEN_ROWS + 1 tokens */
    engine *engine;
    sequence *sequence;  /* While the runtime is open, this is its first slot. */
    const char *variant; /* of the CPU's kernels, forced on every operation; NULL: the best */
    runtime *runtime;    /* rig_submit opens it. */
    runtime_request *requests[MAX_RIG_REQUESTS];
    int n_requests;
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
#define ON_TUNED(test)                                                                             \
    ON_BOTH(test, "cpu"), ON_BOTH(test, "cuda"), ON_BOTH(test, "metal"), ON_BOTH(test, "vulkan")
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

/* The same with F32 caches, and on Vulkan with the kernels that round nothing to F16. */
void rig_start_in_f32(rig *, engine_options);

/* Closes the engine, and the runtime if there is one. */
void rig_stop(rig *);

sequence *rig_new_sequence(rig *);

/* Appends tokens to a sequence; returns the logits after each, which the caller frees. */
float *rig_logits(rig *, sequence *, const int32_t *tokens, int32_t n_tokens, pass_kind);

/* Appends tokens to a sequence, as a prompt. */
void rig_prefill(rig *, sequence *, const int32_t *tokens, int32_t n_tokens);

/* Makes `to` share the first `length` positions of `from`, as the prefix cache would, and returns
 * how many it could. The MTP block's rows and a model's states may make that fewer. */
int32_t rig_share(sequence *to, const sequence *from, int32_t length);

/* How many of `tokens`, from the first, the sequence holds. */
int32_t common_prefix(const sequence *, const int32_t *tokens, int32_t n_tokens);

typedef struct {
    const int32_t *prompt;
    int32_t n_prompt;
    sampling how;
    int32_t max_tokens;
    bool obeys_stop_tokens;
    float presence_penalty;
} rig_request;

/* The request lasts until the runtime is closed. The runtime takes all of the engine's sequences,
 * so the test must not have made any. */
const runtime_request *rig_submit(rig *, rig_request);

/* Runs until every request is done. */
void rig_run(rig *);

/* Runs a request alone, and writes its tokens to `answer`. It keeps its sequence until the next. */
const runtime_request *rig_generate(int32_t *answer, rig *, rig_request);

/* Drops the requests and the prefix cache, and gives the rig an empty sequence again. */
void rig_close_runtime(rig *);

/* The greedy request for as many tokens as the case's answer has. */
rig_request request_for(const golden_case *);

static inline const int32_t *answer_of(const runtime_request *request) {
    return request->tokens.ids + request->n_prompt;
}

float largest_difference(const float *a, const float *b, size_t n);

/* The largest difference from the goldens, of the logits after each of N_GOLDEN_ROWS tokens. */
float rig_golden_error(const rig *, const float *logits);

#endif
