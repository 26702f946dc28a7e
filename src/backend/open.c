#include "backend/open.h"

#include <string.h>

static gloam_status open_gpu(backend **opened, const backend_options *options, gloam_error *error) {
#ifdef GLOAM_CUDA
    return cuda_open(opened, options, error);
#else
    (void)opened;
    (void)options;
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this gloam was built without CUDA");
#endif
}

gloam_status backend_open(backend **opened, gloam_error *passed_over, const char *name,
                          const backend_options *options, gloam_error *error) {
    if (!name || strcmp(name, "auto") == 0) {
        if (open_gpu(opened, options, passed_over) == GLOAM_OK)
            return GLOAM_OK;
        return cpu_open(opened, options, error);
    }
    if (strcmp(name, "ref") == 0)
        return ref_open(opened, options, error);
    if (strcmp(name, "cpu") == 0)
        return cpu_open(opened, options, error);
    if (strcmp(name, "cuda") == 0)
        return open_gpu(opened, options, error);
    return FAIL(error, GLOAM_ERROR_INPUT, "unknown back end \"%s\": use auto, ref, cpu or cuda",
                name);
}
