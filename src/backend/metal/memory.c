/* Makes buffers within the working set, and finds the one that holds an address. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"

enum { BINDING_ALIGNMENT = 4, ALLOCATION_ALIGNMENT = 64 };

/* Regions are sorted by `start` and then by `bytes`, since a matrix may be wrapped twice. */
typedef struct {
    uintptr_t start;
    size_t bytes;
    gpu_buffer *buffer;
    size_t offset; /* Where `start` lies in the buffer. */
} region;

static region *regions_of(const metal_backend *self) {
    return (region *)(void *)self->regions.data;
}

static size_t n_regions(const metal_backend *self) {
    return self->regions.length / sizeof(region);
}

/* Counts the regions that come before one like this, or equal it. */
static size_t count_up_to(const metal_backend *self, uintptr_t start, size_t bytes) {
    size_t low = 0, high = n_regions(self);
    while (low < high) {
        const size_t middle = (low + high) / 2;
        const region *at = &regions_of(self)[middle];
        if (at->start < start || (at->start == start && at->bytes <= bytes))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

gpu_binding memory_binding(const metal_backend *self, const void *address) {
    const size_t count = count_up_to(self, (uintptr_t)address, SIZE_MAX);
    assert(count > 0);
    const region *holder = &regions_of(self)[count - 1];
    assert((uintptr_t)address - holder->start < holder->bytes);
    const size_t offset = holder->offset + ((uintptr_t)address - holder->start);
    return (gpu_binding){holder->buffer, offset - offset % BINDING_ALIGNMENT};
}

static size_t free_bytes(backend *base) {
    const metal_backend *self = (metal_backend *)base;
    return self->properties.working_set_bytes -
           MIN(self->properties.working_set_bytes, self->taken_bytes);
}

/* Metal itself grants buffers beyond the working set, and fails only when they are used. */
static gloam_status check_length(metal_backend *self, size_t bytes, gloam_error *error) {
    backend *base = &self->shaders.base;
    if (bytes > self->properties.max_buffer_bytes)
        return FAIL(error, GLOAM_ERROR_MEMORY,
                    "a buffer of %.2f GB is needed, and the %s allows at most %.2f GB for one",
                    1e-9 * (double)bytes, base->device,
                    1e-9 * (double)self->properties.max_buffer_bytes);
    if (bytes > free_bytes(base))
        return FAIL(error, GLOAM_ERROR_MEMORY,
                    "a buffer of %.2f GB is needed, and the working set of the %s has %.2f GB "
                    "left%s%s",
                    1e-9 * (double)bytes, base->device, 1e-9 * (double)free_bytes(base),
                    base->memory_advice[0] ? "; " : "", base->memory_advice);
    return GLOAM_OK;
}

static gloam_status add_region(metal_backend *self, region added, gloam_error *error) {
    if (!added.buffer)
        return FAIL(error, GLOAM_ERROR_MEMORY, "cannot take %.1f MB on the %s",
                    1e-6 * (double)added.bytes, self->shaders.base.device);
    const size_t count = n_regions(self), place = count_up_to(self, added.start, added.bytes);
    buffer_append(&self->regions, &added, sizeof added);
    if (n_regions(self) == count) {
        gpu_release(self->gpu, added.buffer);
        return FAIL_MEMORY(error);
    }
    region *at = regions_of(self) + place;
    memmove(at + 1, at, (count - place) * sizeof *at);
    *at = added;
    self->taken_bytes += added.bytes;
    self->has_new_buffers = true;
    return GLOAM_OK;
}

/* Removes the longest region that starts there and has at most this many bytes. */
static void remove_region(metal_backend *self, const void *start, size_t bytes) {
    const size_t count = count_up_to(self, (uintptr_t)start, bytes);
    assert(count > 0);
    region *at = regions_of(self) + count - 1;
    assert(at->start == (uintptr_t)start);
    metal_wait(self);
    gpu_release(self->gpu, at->buffer);
    self->taken_bytes -= at->bytes;
    memmove(at, at + 1, (n_regions(self) - count) * sizeof *at);
    buffer_truncate(&self->regions, self->regions.length - sizeof *at);
}

static gloam_status allocate(backend *base, void **address, size_t bytes, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    const size_t length = ROUND_UP(MAX(bytes, 1), ALLOCATION_ALIGNMENT);
    TRY(check_length(self, length, error));
    void *contents = NULL;
    gpu_buffer *taken = gpu_allocate(self->gpu, &contents, length);
    TRY(add_region(self, (region){(uintptr_t)contents, MAX(bytes, 1), taken, 0}, error));
    *address = contents;
    return GLOAM_OK;
}

static void release(backend *base, void *address) {
    if (address)
        remove_region((metal_backend *)base, address, SIZE_MAX);
}

/* Wrapped weights count too: the GPU's working set holds them. */
static size_t upload_bytes(const backend *base, const matrix *host) {
    (void)base;
    if (host->n_planes == 0)
        return 0;
    return host->plane_bytes * (host->n_planes - 1) +
           quant_row_bytes(host->type, host->n_in) * host->n_out;
}

typedef struct {
    uintptr_t start, end;
} file_range;

/* If this runs out of memory, the file's matrices are copied. */
static void share_file(backend *base, const void *bytes, size_t size) {
    const file_range range = {(uintptr_t)bytes, (uintptr_t)bytes + size};
    buffer_append(&((metal_backend *)base)->files, &range, sizeof range);
}

/* Metal wraps only memory that was mapped, and not what came from malloc. */
static bool is_in_file(const metal_backend *self, const void *address) {
    const file_range *files = (const file_range *)(const void *)self->files.data;
    for (size_t i = 0; i < self->files.length / sizeof *files; i++)
        if (files[i].start <= (uintptr_t)address && (uintptr_t)address < files[i].end)
            return true;
    return false;
}

/* A buffer for each matrix keeps far below the limit on a buffer's length, however large the file.
 * Neighbours share the page in which they meet. */
static gloam_status upload(backend *base, matrix *uploaded, const matrix *host,
                           gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    const size_t bytes = upload_bytes(base, host), page = self->properties.page_bytes;
    matrix placed = *host;
    if (bytes > 0 && is_in_file(self, host->data)) {
        const size_t offset = (uintptr_t)host->data % page, length = ROUND_UP(offset + bytes, page);
        TRY(check_length(self, length, error));
        gpu_buffer *wrapped = gpu_wrap(self->gpu, (const char *)host->data - offset, length);
        TRY(add_region(self, (region){(uintptr_t)host->data, bytes, wrapped, offset}, error));
    } else {
        void *copied = NULL;
        TRY(allocate(base, &copied, bytes, error));
        placed.data = memcpy(copied, host->data, bytes);
    }
    *uploaded = placed;
    return GLOAM_OK;
}

static void discard(backend *base, matrix *uploaded) {
    remove_region((metal_backend *)base, uploaded->data, upload_bytes(base, uploaded));
    *uploaded = (matrix){0};
}

static gloam_status reserve(backend *base, size_t bytes, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    if (bytes <= self->shaders.scratch_bytes)
        return GLOAM_OK;
    release(base, self->shaders.scratch);
    self->shaders.scratch = NULL;
    self->shaders.scratch_bytes = 0;
    TRY(allocate(base, &self->shaders.scratch, bytes, error));
    self->shaders.scratch_bytes = bytes;
    return GLOAM_OK;
}

/* The limit that is suggested leaves macOS a sixteenth of the memory, and at least 4 GiB. */
static void write_advice(backend *base, const gpu_properties *properties) {
    const size_t installed = properties->installed_bytes, gibibyte = (size_t)1 << 30;
    const size_t limit = installed - MIN(installed, MAX(installed / 16, 4 * gibibyte));
    if (limit >= properties->working_set_bytes + gibibyte)
        snprintf(base->memory_advice, sizeof base->memory_advice,
                 "`sudo sysctl iogpu.wired_limit_mb=%zu` gives the GPU %.1f GiB more", limit >> 20,
                 (double)(limit - properties->working_set_bytes) / (double)gibibyte);
}

void memory_set_up(backend *base) {
    write_advice(base, &((metal_backend *)base)->properties);
    base->free_bytes = free_bytes;
    base->allocate = allocate;
    base->release = release;
    base->upload = upload;
    base->discard = discard;
    base->upload_bytes = upload_bytes;
    base->share_file = share_file;
    base->reserve = reserve;
}

void memory_free(metal_backend *self) {
    for (size_t i = 0; i < n_regions(self); i++)
        gpu_release(self->gpu, regions_of(self)[i].buffer);
    buffer_free(&self->regions);
    buffer_free(&self->files);
}
