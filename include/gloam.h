/* gloam: inference for the GLM mixture-of-experts models. */
#ifndef GLOAM_H
#define GLOAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add failures: treat anything but GLOAM_OK as one. */
typedef enum {
    GLOAM_OK = 0,
    GLOAM_ERROR_INPUT = 1,       /* a malformed file, text or option */
    GLOAM_ERROR_UNSUPPORTED = 2, /* well formed, but not something gloam runs */
    GLOAM_ERROR_IO = 3,
    GLOAM_ERROR_MEMORY = 4,
    GLOAM_ERROR_CONTEXT = 5, /* the tokens do not fit the context */
    GLOAM_ERROR_DEVICE = 6,
    GLOAM_ERROR_NUMERIC = 7, /* the model produced a NaN or an infinity */
    GLOAM_ERROR_CANCELLED = 8
} gloam_status;

/* Filled by a call that fails. Every function accepts NULL for it. */
typedef struct {
    char message[1024];
} gloam_error;

#ifdef __cplusplus
}
#endif

#endif
