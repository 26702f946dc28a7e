#include "backend/open.h"

#include <string.h>

#include "base/sizes.h"

#ifndef GLOAM_CUDA
#define cuda_open NULL
#endif
#ifndef GLOAM_METAL
#define metal_open NULL
#endif

typedef struct {
    const char *name, *title;
    /* NULL if this build lacks it. It returns GLOAM_ERROR_UNSUPPORTED if it finds no device. */
    gloam_status (*open)(backend **, const backend_options *, gloam_error *);
    bool is_gpu;
} registry_row;

/* "auto" tries the GPUs in this order. BACKEND_NAMES has the same names. */
static const registry_row registry[] = {{"cuda", "CUDA", cuda_open, true},
                                        {"metal", "Metal", metal_open, true},
                                        {"cpu", "the CPU", cpu_open, false},
                                        {"ref", "the reference", ref_open, false}};

static gloam_status open_named(backend **opened, const char *name, const backend_options *options,
                               gloam_error *error) {
    for (const registry_row *row = registry; row < registry + COUNT_OF(registry); row++)
        if (strcmp(name, row->name) == 0)
            return row->open ? row->open(opened, options, error)
                             : FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                                    "this gloam was built without %s", row->title);
    return FAIL(error, GLOAM_ERROR_INPUT, "unknown back end \"%s\": use one of " BACKEND_NAMES,
                name);
}

gloam_status backend_open(backend **opened, gloam_error *passed_over, const char *name,
                          const backend_options *options, gloam_error *error) {
    if (name && strcmp(name, "auto") != 0)
        return open_named(opened, name, options, error);
    gloam_error absent = {0};
    for (const registry_row *row = registry; row < registry + COUNT_OF(registry); row++) {
        if (!row->is_gpu || !row->open)
            continue;
        gloam_error cause = {0};
        const gloam_status status = row->open(opened, options, &cause);
        if (status == GLOAM_OK)
            return GLOAM_OK;
        if (status != GLOAM_ERROR_UNSUPPORTED)
            return FAIL(error, status,
                        "the GPU cannot be used: %s. To run without it, use --backend cpu",
                        cause.message);
        const gloam_error earlier = absent;
        error_format(&absent, "%s%s%s", earlier.message, earlier.message[0] ? "; " : "",
                     cause.message);
    }
    error_format(passed_over, "%s",
                 absent.message[0] ? absent.message : "this gloam was built without GPU support");
    return cpu_open(opened, options, error);
}
