#include "backend/host.h"

#include <stdlib.h>
#include <string.h>

#include "base/os/clock.h"
#include "base/os/memory.h"
#include "base/sizes.h"
#include "ops/matrices.h"

static size_t host_free_bytes(backend *device) {
    (void)device;
    return os_free_bytes();
}

static gloam_status host_allocate(backend *device, void **address, size_t bytes,
                                  gloam_error *error) {
    (void)device;
    const bool is_huge = bytes >= (size_t)4 * HUGE_PAGE_BYTES;
    *address = os_allocate_aligned(bytes, is_huge ? HUGE_PAGE_BYTES : 64);
    if (!*address)
        return FAIL(error, GLOAM_ERROR_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
    if (is_huge)
        os_prefer_huge_pages(*address, bytes);
    return GLOAM_OK;
}

gloam_status host_reserve(void **scratch, size_t *size, size_t bytes, gloam_error *error) {
    if (bytes <= *size)
        return GLOAM_OK;
    void *larger;
    TRY(host_allocate(NULL, &larger, bytes, error));
    os_release_aligned(*scratch);
    *scratch = larger;
    *size = bytes;
    return GLOAM_OK;
}

static void host_release(backend *device, void *address) {
    (void)device;
    os_release_aligned(address);
}

static gloam_status host_upload(backend *device, matrix *uploaded, const matrix *host,
                                gloam_error *error) {
    (void)device, (void)error;
    *uploaded = *host;
    return GLOAM_OK;
}

static void host_discard(backend *device, matrix *uploaded) {
    (void)device;
    *uploaded = (matrix){0};
}

static size_t host_upload_bytes(const backend *device, const matrix *host) {
    (void)device, (void)host;
    return 0;
}

static void host_copy(backend *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
}

void host_run(backend *device, program *list, double *seconds) {
    for (size_t i = 0; i < list->n_ops; i++) {
        const double start = seconds ? clock_seconds() : 0;
        page_in_op(device->pager, &list->ops[i]);
        list->ops[i].variant->run(device, &list->ops[i]);
        if (seconds)
            seconds[i] = clock_seconds() - start;
    }
}

static gloam_status host_read(backend *device, void *to, const void *address, size_t bytes,
                              gloam_error *error) {
    (void)error;
    host_copy(device, to, address, bytes);
    return GLOAM_OK;
}

static gloam_status host_finish(backend *device, gloam_error *error) {
    (void)device, (void)error;
    return GLOAM_OK;
}

static void host_forget(backend *device, program *list) {
    (void)device, (void)list;
}

backend host_backend(void) {
    return (backend){.host_memory = true,
                     .features = ALL_FEATURES,
                     .free_bytes = host_free_bytes,
                     .allocate = host_allocate,
                     .release = host_release,
                     .upload = host_upload,
                     .discard = host_discard,
                     .upload_bytes = host_upload_bytes,
                     .write = host_copy,
                     .copy = host_copy,
                     .run = host_run,
                     .read = host_read,
                     .finish = host_finish,
                     .forget = host_forget};
}
