#include "backend/open.h"

#include <string.h>

#if defined(GLOAM_METAL) || defined(__APPLE__)
#define USUAL_GPU "metal"
#else
#define USUAL_GPU "cuda"
#endif

static gloam_status open_named(backend **opened, const char *name, const backend_options *options,
                               gloam_error *error) {
    if (strcmp(name, "ref") == 0)
        return ref_open(opened, options, error);
    if (strcmp(name, "cpu") == 0)
        return cpu_open(opened, options, error);
    if (strcmp(name, "cuda") == 0)
#ifdef GLOAM_CUDA
        return cuda_open(opened, options, error);
#else
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this gloam was built without CUDA");
#endif
    if (strcmp(name, "metal") == 0)
#ifdef GLOAM_METAL
        return metal_open(opened, options, error);
#else
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this gloam was built without Metal");
#endif
    return FAIL(error, GLOAM_ERROR_INPUT,
                "unknown back end \"%s\": use auto, ref, cpu, cuda or metal", name);
}

gloam_status backend_open(backend **opened, gloam_error *passed_over, const char *name,
                          const backend_options *options, gloam_error *error) {
    if (name && strcmp(name, "auto") != 0)
        return open_named(opened, name, options, error);
    gloam_error cause = {0};
    const gloam_status status = open_named(opened, USUAL_GPU, options, &cause);
    if (status == GLOAM_OK)
        return GLOAM_OK;
    if (status != GLOAM_ERROR_UNSUPPORTED)
        return FAIL(error, status,
                    "the GPU cannot be used: %s. To run without it, use --backend cpu",
                    cause.message);
    error_format(passed_over, "%s", cause.message);
    return cpu_open(opened, options, error);
}
