/* The calls of base/os/file.h that work on names. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/os/posix/descriptor.h"

const char *os_file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

os_file_info os_path_info(const char *path) {
    struct stat facts;
    if (stat(path, &facts) == 0)
        return file_info_of(&facts);
    return (os_file_info){.kind = errno == ENOENT ? OS_MISSING : OS_INACCESSIBLE};
}

bool os_exists(const char *path) {
    return access(path, F_OK) == 0;
}

gloam_status os_real_path(buffer *absolute, const char *path, gloam_error *error) {
    char *real = realpath(path, NULL);
    if (!real)
        return FAIL_ERRNO(error, "open", path);
    buffer_append_text(absolute, real);
    free(real);
    return buffer_status(absolute, error);
}

bool os_remove(const char *path) {
    return unlink(path) == 0;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

gloam_status os_remove_all(const char *path, gloam_error *error) {
    enum { MAX_OPEN_FOLDERS = 16 };
    return nftw(path, remove_entry, MAX_OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) == 0
               ? GLOAM_OK
               : FAIL_ERRNO(error, "remove", path);
}

gloam_status os_rename(const char *from, const char *to, gloam_error *error) {
    return rename(from, to) == 0 ? GLOAM_OK : FAIL_ERRNO(error, "write", to);
}

bool os_set_modified(const char *path, int64_t modified_ns) {
    const struct timespec time = {modified_ns / 1000000000, modified_ns % 1000000000};
    return utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool links_to(const char *path, const char *target) {
    char old[OS_MAX_PATH] = "";
    return readlink(path, old, sizeof old - 1) > 0 && strcmp(old, target) == 0;
}

gloam_status os_set_link(const char *path, const char *target, gloam_error *error) {
    if (links_to(path, target))
        return GLOAM_OK;
    unlink(path);
    /* Another process may have made the same link meanwhile. */
    if (symlink(target, path) == 0 || (errno == EEXIST && links_to(path, target)))
        return GLOAM_OK;
    const bool lacks_links = errno == EPERM || errno == ENOTSUP || errno == ENOSYS;
    const gloam_status status = FAIL_ERRNO(error, "write", path);
    return lacks_links ? GLOAM_ERROR_UNSUPPORTED : status;
}

static gloam_status make_parents(const char *path, mode_t mode, gloam_error *error) {
    for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        char folder[OS_MAX_PATH + 1];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        if (mkdir(folder, mode) != 0 && errno != EEXIST)
            return FAIL_ERRNO(error, "create", folder);
    }
    return GLOAM_OK;
}

gloam_status os_make_parents(const char *path, gloam_error *error) {
    return make_parents(path, 0777, error);
}

gloam_status os_make_private_folder(const char *path, gloam_error *error) {
    TRY(make_parents(path, 0700, error));
    if (mkdir(path, 0700) != 0 && errno != EEXIST)
        return FAIL_ERRNO(error, "create", path);
    const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return FAIL_ERRNO(error, "open", path);
    struct stat facts;
    const bool is_private =
        fstat(folder, &facts) == 0 && facts.st_uid == geteuid() && fchmod(folder, 0700) == 0;
    close(folder);
    return is_private ? GLOAM_OK
                      : FAIL(error, GLOAM_ERROR_IO, "cannot make %s private to this user", path);
}

gloam_status os_list_folder(const char *path, os_folder_visitor *visit, void *user,
                            gloam_error *error) {
    DIR *folder = opendir(path);
    if (!folder)
        return FAIL_ERRNO(error, "open", path);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char entry_path[OS_MAX_PATH + sizeof entry->d_name];
        snprintf(entry_path, sizeof entry_path, "%s/%s", path, entry->d_name);
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            visit(user, entry->d_name, entry_path);
    }
    closedir(folder);
    return GLOAM_OK;
}

gloam_status os_free_disk_bytes(uint64_t *bytes, const char *path, gloam_error *error) {
    char folder[OS_MAX_PATH];
    snprintf(folder, sizeof folder, "%.*s.", (int)(os_file_name(path) - path), path);
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0)
        return FAIL_ERRNO(error, "write", path);
    /* Some network file systems report no size at all. */
    *bytes = disk.f_blocks > 0 ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
    return GLOAM_OK;
}
