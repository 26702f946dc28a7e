/* Windows lets no program write to a file while it is mapped here. A disk can still fail or be
 * unplugged, and another machine can change a file that it shares. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/os/native.h"
#include "base/os/windows/system.h"

struct native_view {
    HANDLE file;
    const uint8_t *bytes;
    size_t size;
    atomic_bool is_lost; /* A read has failed, and reserved addresses have replaced the view. */
    LIST_ENTRY(native_view) link;
};

static LIST_HEAD(, native_view) views;
static SRWLOCK lock = SRWLOCK_INIT; /* It guards `views` and `handler`. */
static void *handler;

/* Pages of zeros are committed one by one, since a whole model's could exceed the memory. */
static bool absorb(native_view *view, void *address) {
    if (!view->is_lost) {
        view->is_lost = true;
        UnmapViewOfFile(view->bytes);
        VirtualAlloc((void *)view->bytes, view->size, MEM_RESERVE, PAGE_READONLY);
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
    for (native_view *view = LIST_FIRST(&views); view; view = LIST_NEXT(view, link))
        if (address - (uintptr_t)view->bytes < view->size)
            is_absorbed = absorb(view, (void *)address);
    ReleaseSRWLockExclusive(&lock);
    return is_absorbed ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

static void guard(native_view *view) {
    AcquireSRWLockExclusive(&lock);
    if (LIST_EMPTY(&views))
        handler = AddVectoredExceptionHandler(TRUE, handle_exception);
    LIST_INSERT_HEAD(&views, view, link);
    ReleaseSRWLockExclusive(&lock);
}

static void release(native_view *view) {
    AcquireSRWLockExclusive(&lock);
    LIST_REMOVE(view, link);
    if (LIST_EMPTY(&views) && handler)
        RemoveVectoredExceptionHandler(handler);
    ReleaseSRWLockExclusive(&lock);
    if (view->is_lost)
        VirtualFree((void *)view->bytes, 0, MEM_RELEASE);
    else
        UnmapViewOfFile(view->bytes);
}

gloam_status native_map(native_view **made, mapped_file *file, const char *path,
                        gloam_error *error) {
    native_view *view = *made = calloc(1, sizeof *view);
    if (!view)
        return FAIL_MEMORY(error);
    view->file =
        CreateFileW(native_path_of(path).text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                    NULL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (view->file == INVALID_HANDLE_VALUE)
        return fail_with_last_error(error, "open", path);
    file->info = file_info_of(view->file);
    if (file->info.kind != OS_REGULAR)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is %s, not a regular file", path,
                    file->info.kind == OS_FOLDER ? "a directory" : "a pipe or a device");
    if (file->info.size == 0)
        return GLOAM_OK;
    HANDLE section = CreateFileMappingW(view->file, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section)
        return fail_with_last_error(error, "map", path);
    file->bytes = view->bytes = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
    const gloam_status status = file->bytes ? GLOAM_OK : fail_with_last_error(error, "map", path);
    CloseHandle(section);
    TRY(status);
    file->size = view->size = file->info.size;
    guard(view);
    return GLOAM_OK;
}

void native_unmap(native_view *view, const mapped_file *file) {
    if (file->bytes)
        release(view);
    if (view->file != INVALID_HANDLE_VALUE)
        CloseHandle(view->file);
    free(view);
}

const char *native_find_fault(native_view *view, const mapped_file *file) {
    const os_file_info now = file_info_of(view->file);
    if (now.kind != OS_REGULAR)
        return "became unreadable";
    if (now.size < file->info.size)
        return "was truncated";
    if (now.size != file->info.size || now.modified_ns != file->info.modified_ns)
        return "was changed or touched";
    return view->is_lost ? "became unreadable" : NULL;
}

void os_prefetch(const void *bytes, size_t size) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)bytes, size};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

/* To unlock pages that are not locked takes them out of the working set. */
void os_evict(const void *bytes, size_t size) {
    VirtualUnlock((void *)bytes, size);
}
