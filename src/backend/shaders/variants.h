/* The parts from which a back end builds its table of variants. */
#ifndef GLOAM_BACKEND_SHADERS_VARIANTS_H
#define GLOAM_BACKEND_SHADERS_VARIANTS_H

#include "backend/shaders/launch.h"

/* For an operation whose only limit is the width of its main input and of its matrices' rows. */
const char *shaders_inputs_unsupported(const backend *, const op *);

const char *shaders_normalize_unsupported(const backend *, const op *);
const char *shaders_index_unsupported(const backend *, const op *);
const char *shaders_attend_unsupported(const backend *, const op *);
const char *shaders_grouped_unsupported(const backend *, const op *);
const char *shaders_linear_unsupported(const backend *, const op *);

typedef void encoder(encoding *);

size_t shaders_scratch_bytes(const backend *, const op *, encoder *);
void shaders_run(backend *, const op *, encoder *);

/* Defines a variant's last two functions from encode_NAME. BY(NAME) names them in its row. */
#define ENCODED(name)                                                                              \
    static size_t name##_bytes(const backend *base, const op *o) {                                 \
        return shaders_scratch_bytes(base, o, encode_##name);                                      \
    }                                                                                              \
    static void run_##name(backend *base, const op *o) {                                           \
        shaders_run(base, o, encode_##name);                                                       \
    }
#define BY(name) name##_bytes, run_##name

#endif
