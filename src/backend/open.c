#include "backend/open.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/os/memory.h"
#include "base/sizes.h"

#ifndef GLOAM_CUDA
#define cuda_open NULL
#endif
#ifndef GLOAM_METAL
#define metal_open NULL
#endif
#ifndef GLOAM_VULKAN
#define vulkan_open NULL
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
                                        {"vulkan", "Vulkan", vulkan_open, true},
                                        {"cpu", "the CPU", cpu_open, false},
                                        {"ref", "the reference", ref_open, false}};

static gloam_status open_row(backend **opened, const registry_row *row,
                             const backend_options *options, gloam_error *error) {
    return row->open ? row->open(opened, options, error)
                     : FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this gloam was built without %s",
                            row->title);
}

/* Further ranks on one machine take the GPUs that follow it. */
static gloam_status open_numbered(backend **opened, const registry_row *row, int number,
                                  backend_options options, gloam_error *error) {
    options.gpu += number;
    TRY(open_row(opened, row, &options, error));
    const int n_devices = MAX((*opened)->n_devices, 1);
    if (number < n_devices)
        return GLOAM_OK;
    (*opened)->close(*opened);
    *opened = NULL;
    return FAIL(error, GLOAM_ERROR_INPUT,
                "there is no device %s%d: the last is %s%d, and `gloam info` lists them", row->name,
                number, row->name, n_devices - 1);
}

static gloam_status open_named(backend **opened, const char *name, const backend_options *options,
                               gloam_error *error) {
    for (const registry_row *row = registry; row < registry + COUNT_OF(registry); row++) {
        if (strncasecmp(name, row->name, strlen(row->name)) != 0)
            continue;
        const char *number = name + strlen(row->name);
        const size_t n_digits = strspn(number, "0123456789");
        if (!*number)
            return open_row(opened, row, options, error);
        if (row->is_gpu && !number[n_digits] && n_digits <= 3)
            return open_numbered(opened, row, (int)strtol(number, NULL, 10), *options, error);
    }
    return FAIL(error, GLOAM_ERROR_INPUT,
                "unknown back end \"%s\": use one of " BACKEND_NAMES
                ", or a device that `gloam info` lists",
                name);
}

void backend_list_devices(buffer *lines) {
    for (const registry_row *row = registry; row < registry + COUNT_OF(registry); row++)
        for (int i = 0, n_devices = row->is_gpu && row->open; i < n_devices; i++) {
            backend *device;
            gloam_error cause;
            if (row->open(&device, &(backend_options){.n_threads = 1, .gpu = i}, &cause) !=
                GLOAM_OK) {
                buffer_format(lines, "  %-8s  %s\n", row->name, cause.message);
                continue;
            }
            n_devices = MAX(device->n_devices, 1);
            buffer_format(lines, "  %s%-*d  %s, %.1f GB free%s%s\n", row->name,
                          8 - (int)strlen(row->name), i, device->device,
                          1e-9 * (double)device->free_bytes(device), *device->driver ? ", " : "",
                          device->driver);
            device->close(device);
        }
    buffer_format(lines, "  %-8s  %.1f GB free\n", "cpu", 1e-9 * (double)os_free_bytes());
}

gloam_status backend_open(backend **opened, gloam_error *passed_over, const char *name,
                          const backend_options *options, gloam_error *error) {
    if (name && strcmp(name, "auto") != 0)
        return open_named(opened, name, options, error);
    backend_options real_gpu = *options;
    real_gpu.needs_gpu = true;
    gloam_error absent = {0};
    for (const registry_row *row = registry; row < registry + COUNT_OF(registry); row++) {
        if (!row->is_gpu || !row->open)
            continue;
        gloam_error cause = {0};
        const gloam_status status = row->open(opened, &real_gpu, &cause);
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
