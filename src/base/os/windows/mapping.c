/* Windows lets no program write to a file while it is mapped here. A disk can still fail or be
 * unplugged, and another machine can change a file that it shares. */
#include "base/os/mapping.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/os/windows/system.h"

typedef struct mapping_watch {
    HANDLE file;
    const uint8_t *bytes;
    size_t size;
    uint8_t *header;
    atomic_bool is_lost; /* A read has failed, and reserved addresses have replaced the view. */
    _Atomic(const char *) fault; /* What happened to the file, once a check has failed. */
    LIST_ENTRY(mapping_watch) link;
    char path[];
} mapping_watch;

static LIST_HEAD(, mapping_watch) views;
static SRWLOCK lock = SRWLOCK_INIT; /* Of `views` and `handler`. */
static void *handler;

/* Pages of zeros are committed one by one, since a whole model's could exceed the memory. */
static bool absorb(mapping_watch *watch, void *address) {
    if (!watch->is_lost) {
        watch->is_lost = true;
        UnmapViewOfFile(watch->bytes);
        VirtualAlloc((void *)watch->bytes, watch->size, MEM_RESERVE, PAGE_READONLY);
    }
    return VirtualAlloc(address, 1, MEM_COMMIT, PAGE_READONLY) != NULL;
}

static LONG CALLBACK handle_exception(EXCEPTION_POINTERS *exception) {
    const EXCEPTION_RECORD *record = exception->ExceptionRecord;
    if ((record->ExceptionCode != EXCEPTION_IN_PAGE_ERROR &&
         record->ExceptionCode != EXCEPTION_ACCESS_VIOLATION) ||
        record->ExceptionInformation[0] != EXCEPTION_READ_FAULT)
        return EXCEPTION_CONTINUE_SEARCH;
    const uintptr_t address = record->ExceptionInformation[1];
    bool is_absorbed = false;
    AcquireSRWLockExclusive(&lock);
    for (mapping_watch *watch = LIST_FIRST(&views); watch; watch = LIST_NEXT(watch, link))
        if (address - (uintptr_t)watch->bytes < watch->size)
            is_absorbed = absorb(watch, (void *)address);
    ReleaseSRWLockExclusive(&lock);
    return is_absorbed ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

static void guard(mapping_watch *watch) {
    AcquireSRWLockExclusive(&lock);
    if (LIST_EMPTY(&views))
        handler = AddVectoredExceptionHandler(TRUE, handle_exception);
    LIST_INSERT_HEAD(&views, watch, link);
    ReleaseSRWLockExclusive(&lock);
}

static void release(mapping_watch *watch) {
    AcquireSRWLockExclusive(&lock);
    LIST_REMOVE(watch, link);
    if (LIST_EMPTY(&views) && handler)
        RemoveVectoredExceptionHandler(handler);
    ReleaseSRWLockExclusive(&lock);
    if (watch->is_lost)
        VirtualFree((void *)watch->bytes, 0, MEM_RELEASE);
    else
        UnmapViewOfFile(watch->bytes);
}

static gloam_status map(mapped_file *file, mapping_watch *watch, gloam_error *error) {
    watch->file = CreateFileW(native_path_of(watch->path).text, GENERIC_READ,
                              FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                              FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (watch->file == INVALID_HANDLE_VALUE)
        return fail_with_last_error(error, "open", watch->path);
    file->info = file_info_of(watch->file);
    if (file->info.kind != OS_REGULAR)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is %s, not a regular file", watch->path,
                    file->info.kind == OS_FOLDER ? "a directory" : "a pipe or a device");
    if (file->info.size == 0)
        return GLOAM_OK;
    HANDLE section = CreateFileMappingW(watch->file, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section)
        return fail_with_last_error(error, "map", watch->path);
    file->bytes = watch->bytes = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
    const gloam_status status =
        file->bytes ? GLOAM_OK : fail_with_last_error(error, "map", watch->path);
    CloseHandle(section);
    TRY(status);
    file->size = watch->size = file->info.size;
    guard(watch);
    return GLOAM_OK;
}

gloam_status os_map_file(mapped_file *file, const char *path, gloam_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    *file = (mapped_file){.watch = calloc(1, sizeof(mapping_watch) + path_bytes)};
    if (!file->watch)
        return FAIL_MEMORY(error);
    memcpy(file->watch->path, path, path_bytes);
    const gloam_status status = map(file, file->watch, error);
    if (status != GLOAM_OK)
        os_unmap_file(file);
    return status;
}

void os_unmap_file(mapped_file *file) {
    mapping_watch *watch = file->watch;
    if (!watch)
        return;
    if (watch->bytes)
        release(watch);
    if (watch->file != INVALID_HANDLE_VALUE)
        CloseHandle(watch->file);
    free(watch->header);
    free(watch);
    *file = (mapped_file){0};
}

static const char *find_fault(const mapped_file *file) {
    const os_file_info now = file_info_of(file->watch->file);
    if (now.kind != OS_REGULAR)
        return "became unreadable";
    if (now.size < file->info.size)
        return "was truncated";
    if (now.size != file->info.size || now.modified_ns != file->info.modified_ns)
        return "was changed or touched";
    return file->watch->is_lost ? "became unreadable" : NULL;
}

gloam_status os_check_mapping(const mapped_file *file, gloam_error *error) {
    if (!file->bytes)
        return GLOAM_OK;
    mapping_watch *watch = file->watch;
    const char *fault = watch->fault ? watch->fault : find_fault(file);
    if (!fault)
        return GLOAM_OK;
    watch->fault = fault;
    return FAIL(error, GLOAM_ERROR_IO,
                "%s %s while it was in use, and must be loaded again; to replace a file that is in "
                "use, rename the new one over it",
                watch->path, fault);
}

const uint8_t *os_copy_header(const mapped_file *file, size_t size) {
    uint8_t *copy = file->watch->header = malloc(size);
    if (copy)
        memcpy(copy, file->bytes, size);
    os_evict(file->bytes, size);
    return copy;
}

void os_prefetch(const void *bytes, size_t size) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)bytes, size};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

/* To unlock pages that are not locked takes them out of the working set. */
void os_evict(const void *bytes, size_t size) {
    VirtualUnlock((void *)bytes, size);
}
