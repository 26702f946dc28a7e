#include "base/os/mapping.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/os/posix/bus_errors.h"
#include "base/os/posix/descriptor.h"
#include "base/os/process.h"
#include "base/os/thread.h"
#include "base/random.h"

static const double SECOND_LOOK_SECONDS = 0.02;

typedef struct mapping_watch {
    int descriptor; /* It stays open, since the path may come to name another file. */
    guarded_range *range;
    uint8_t *header;
    os_mutex lock;
    struct stat accepted; /* The file's state at the last check that passed. */
    uint64_t name_hash;   /* Of its name at that time. */
    const char *fault;    /* What happened to the file, once a check has failed. */
    char path[];
} mapping_watch;

/* A hash of the name that an open file has now. */
static uint64_t current_name_hash(int descriptor) {
    char name[OS_MAX_PATH] = "";
#ifdef __APPLE__
    const bool is_known = fcntl(descriptor, F_GETPATH, name) == 0;
#else
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const bool is_known = readlink(link, name, sizeof name - 1) > 0;
#endif
    return is_known ? random_hash(0, name) : 0;
}

static gloam_status map(mapped_file *file, mapping_watch *watch, gloam_error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    watch->descriptor = open(watch->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (watch->descriptor < 0 || fstat(watch->descriptor, &watch->accepted) != 0)
        return FAIL_ERRNO(error, "open", watch->path);
    /* A checkpoint can have hundreds of shards, each of which keeps a descriptor. */
    os_allow_open_files((size_t)watch->descriptor + 64);
    watch->name_hash = current_name_hash(watch->descriptor);
    file->info = file_info_of(&watch->accepted);
    if (file->info.kind != OS_REGULAR)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is %s, not a regular file", watch->path,
                    file->info.kind == OS_FOLDER ? "a directory" : "a pipe or a device");
    if (file->info.size == 0)
        return GLOAM_OK;
    const void *bytes = mmap(NULL, file->info.size, PROT_READ, MAP_SHARED, watch->descriptor, 0);
    if (bytes == MAP_FAILED)
        return FAIL_ERRNO(error, "map", watch->path);
    file->bytes = bytes;
    file->size = file->info.size;
    watch->range = bus_errors_guard(file->bytes, file->size);
    return watch->range ? GLOAM_OK : FAIL_MEMORY(error);
}

gloam_status os_map_file(mapped_file *file, const char *path, gloam_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    *file = (mapped_file){.watch = calloc(1, sizeof(mapping_watch) + path_bytes)};
    if (!file->watch)
        return FAIL_MEMORY(error);
    memcpy(file->watch->path, path, path_bytes);
    os_mutex_init(&file->watch->lock);
    const gloam_status status = map(file, file->watch, error);
    if (status != GLOAM_OK)
        os_unmap_file(file);
    return status;
}

void os_unmap_file(mapped_file *file) {
    mapping_watch *watch = file->watch;
    if (!watch)
        return;
    bus_errors_release(watch->range);
    if (file->bytes)
        munmap((void *)file->bytes, file->size);
    if (watch->descriptor >= 0)
        close(watch->descriptor);
    os_mutex_destroy(&watch->lock);
    free(watch->header);
    free(watch);
    *file = (mapped_file){0};
}

/* A writer can put the time of modification back, as `cp -p` does, but not the time of change. That
 * one also moves when the file gets another name, link, mode or owner, which does no harm. */
static bool accept_change(mapping_watch *watch, const struct stat *now) {
    const struct stat *before = &watch->accepted;
    if (nanoseconds_of(now->st_mtim) != nanoseconds_of(before->st_mtim) ||
        now->st_size != before->st_size)
        return false;
    if (nanoseconds_of(now->st_ctim) == nanoseconds_of(before->st_ctim))
        return true;
    const uint64_t name_hash = current_name_hash(watch->descriptor);
    if (name_hash == watch->name_hash && now->st_nlink == before->st_nlink &&
        now->st_mode == before->st_mode && now->st_uid == before->st_uid &&
        now->st_gid == before->st_gid)
        return false;
    watch->accepted = *now;
    watch->name_hash = name_hash;
    return true;
}

/* The system updates a file's times and size before its pages, so a change that a reader has seen
 * shows here. */
static const char *find_fault(mapping_watch *watch) {
    struct stat now;
    if (fstat(watch->descriptor, &now) != 0)
        return "became unreadable";
    if (now.st_size < watch->accepted.st_size)
        return "was truncated";
    if (!accept_change(watch, &now))
        return "was changed or touched";
    return bus_errors_occurred(watch->range) ? "became unreadable" : NULL;
}

gloam_status os_check_mapping(const mapped_file *file, gloam_error *error) {
    if (!file->bytes)
        return GLOAM_OK;
    bus_errors_rearm();
    mapping_watch *watch = file->watch;
    os_lock(&watch->lock);
    if (!watch->fault && find_fault(watch)) {
        /* A rename that is under way shows its new time of change before its new name. */
        clock_sleep(SECOND_LOOK_SECONDS);
        watch->fault = find_fault(watch);
    }
    const char *fault = watch->fault;
    os_unlock(&watch->lock);
    if (fault)
        return FAIL(error, GLOAM_ERROR_IO,
                    "%s %s while it was in use, and must be loaded again; to replace a file that "
                    "is in use, rename the new one over it",
                    watch->path, fault);
    return GLOAM_OK;
}

const uint8_t *os_copy_header(const mapped_file *file, size_t size) {
    uint8_t *copy = file->watch->header = malloc(size);
    if (copy)
        memcpy(copy, file->bytes, size);
    os_evict(file->bytes, size);
    return copy;
}

void os_prefetch(const void *bytes, size_t size) {
    /* Linux cuts a request down to the disk's read-ahead window, which may be as small as this. The
     * later requests find their pages already on the way if it is larger. */
    enum { WINDOW_BYTES = 128 << 10 };
    madvise((void *)bytes, size, MADV_WILLNEED);
    for (size_t at = WINDOW_BYTES; at < size; at += WINDOW_BYTES)
        madvise((char *)bytes + at, size - at < WINDOW_BYTES ? size - at : WINDOW_BYTES,
                MADV_WILLNEED);
}

void os_evict(const void *bytes, size_t size) {
#ifdef MADV_COLD
    /* Otherwise they would outlast, in the page cache, pages that are still wanted. */
    madvise((void *)bytes, size, MADV_COLD);
#endif
    madvise((void *)bytes, size, MADV_DONTNEED);
}
