/* The public engine, which its sequences and requests share. */
#ifndef GLOAM_API_ENGINE_H
#define GLOAM_API_ENGINE_H

#include "runtime/runtime.h"

struct gloam_engine {
    const gloam_model *model;
    engine *inner;
    runtime *runtime;
    int32_t n_open_sequences;
    TAILQ_HEAD(, gloam_request) requests; /* Those whose last event is still to come. */
    image_list images;                    /* Those that are open. */
    gloam_event event;
    gloam_engine_info info;
};

/* Fills a new request with a prompt and the way to sample from it. */
gloam_status api_begin_request(runtime_request *, const gloam_engine *, const int32_t *prompt,
                               size_t n_prompt, const gloam_sampling_options *, gloam_error *);

/* Runs one batch. Fails if none of the engine's requests can go on. */
gloam_status api_step(gloam_engine *, gloam_error *);

#endif
