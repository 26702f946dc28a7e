/* The cache. A repository's folder holds blobs/HASH, snapshots/COMMIT/PATH as links to those, and
 * refs/main. A blob has the suffix .incomplete until it is whole and checked. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/file.h"
#include "base/os/mapping.h"
#include "base/sizes.h"
#include "hub/http.h"
#include "hub/hub.h"

enum { HASHED_AT_ONCE = 1 << 24 };

#define TO_HOME "../../.." /* from a bookmark */

/* A path too long for it is one that no call accepts. */
typedef struct {
    char text[PATH_MAX + 1];
} cache_path;

static cache_path in_repository(const hub_model *model, const hub_access *access,
                                const char *folder, const char *name, const char *suffix) {
    const char *repository = model->name.repository, *slash = strchr(repository, '/');
    cache_path path;
    snprintf(path.text, sizeof path.text, "%s/hub/models--%.*s--%s/%s/%s%s", access->home,
             (int)(slash - repository), repository, slash + 1, folder, name, suffix);
    return path;
}

/* A link to what the name stood for when it was last pulled. */
static cache_path bookmark_of(const hub_name *name, const hub_access *access) {
    cache_path path;
    snprintf(path.text, sizeof path.text, "%s/gloam/pulled/%s@%s", access->home, name->repository,
             name->quant);
    return path;
}

static const hub_file *files_of(const hub_model *model) {
    return (const hub_file *)model->files.data;
}

static size_t count_files(const hub_model *model) {
    return model->files.length / sizeof(hub_file);
}

static bool has_blob(const hub_model *model, const hub_access *access, const hub_file *file) {
    struct stat facts;
    return stat(in_repository(model, access, "blobs", file->hash, "").text, &facts) == 0 &&
           (size_t)facts.st_size == file->size;
}

void hub_measure(size_t *total, size_t *missing, const hub_model *model, const hub_access *access) {
    *total = *missing = 0;
    for (size_t i = 0; i < count_files(model); i++) {
        const hub_file *file = &files_of(model)[i];
        const cache_path partial = in_repository(model, access, "blobs", file->hash, ".incomplete");
        struct stat facts;
        const size_t begun = stat(partial.text, &facts) == 0 ? (size_t)facts.st_size : 0;
        *total += file->size;
        if (!has_blob(model, access, file))
            *missing += file->size - MIN(begun, file->size);
    }
}

typedef struct {
    const hub_access *access;
    size_t n_done, n_total; /* bytes of this pull */

    const hub_file *file;
    cache_path partial;
    int descriptor;
    size_t length; /* of the partial file, all of it hashed */
    crypto_hash_sha256_state hash;
} download;

static gloam_status fail_to_write(const char *path, gloam_error *error) {
    return FAIL(error, GLOAM_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
}

static gloam_status report(void *user, gloam_error *error) {
    const download *d = user;
    return progress_report(d->access->progress, MIN(d->n_done, d->n_total), d->n_total, error);
}

static gloam_status start_over(download *d, gloam_error *error) {
    d->n_total += d->length;
    d->length = 0;
    crypto_hash_sha256_init(&d->hash);
    return ftruncate(d->descriptor, 0) == 0 ? GLOAM_OK : fail_to_write(d->partial.text, error);
}

static gloam_status receive(void *user, size_t offset, const char *bytes, size_t n,
                            gloam_error *error) {
    download *d = user;
    if (offset != d->length)
        TRY(start_over(d, error));
    if (n > d->file->size - d->length)
        return FAIL(error, GLOAM_ERROR_INPUT, "the hub sent more of %s than its %zu bytes",
                    d->file->path, d->file->size);
    for (size_t done = 0; done < n;) {
        const ssize_t written = write(d->descriptor, bytes + done, n - done);
        if (written < 0 && errno != EINTR)
            return fail_to_write(d->partial.text, error);
        done += MAX(written, 0);
    }
    crypto_hash_sha256_update(&d->hash, (const uint8_t *)bytes, n);
    d->length += n;
    d->n_done += n;
    return GLOAM_OK;
}

static gloam_status hash_what_came_before(download *d, gloam_error *error) {
    mapped_file before;
    TRY(os_map_file(&before, d->partial.text, error));
    crypto_hash_sha256_init(&d->hash);
    d->length = before.size;
    gloam_status status = GLOAM_OK;
    for (size_t at = 0; status == GLOAM_OK && at < before.size; at += HASHED_AT_ONCE) {
        crypto_hash_sha256_update(&d->hash, before.bytes + at,
                                  MIN(HASHED_AT_ONCE, before.size - at));
        status = report(d, error);
    }
    os_unmap_file(&before);
    return status == GLOAM_OK && d->length > d->file->size ? start_over(d, error) : status;
}

/* Tries again for as long as each try gets further than the one before. */
static gloam_status transfer(download *d, const char *url, gloam_error *error) {
    while (d->length < d->file->size) {
        const http_request request = {url, d->access->token, d->length, receive, report, d};
        http_outcome outcome;
        const gloam_status status = http_get(&outcome, &request, error);
        buffer_free(&outcome.next_page);
        if (status != GLOAM_OK && status != GLOAM_ERROR_IO)
            return status;
        if (d->length > request.offset && (status == GLOAM_OK || outcome.was_dropped))
            continue;
        if (status == GLOAM_OK)
            error_format(error, "%s ended early", url);
        if (d->length > 0)
            error_prefix(error, "stopped after %zu of %zu bytes, from which another pull goes on",
                         d->length, d->file->size);
        return GLOAM_ERROR_IO;
    }
    return GLOAM_OK;
}

static gloam_status verify(download *d, gloam_error *error) {
    uint8_t digest[crypto_hash_sha256_BYTES];
    char digits[SHA256_DIGITS + 1];
    crypto_hash_sha256_final(&d->hash, digest);
    sodium_bin2hex(digits, sizeof digits, digest, sizeof digest);
    if (strlen(d->file->hash) != SHA256_DIGITS || strcmp(digits, d->file->hash) == 0)
        return GLOAM_OK;
    unlink(d->partial.text);
    return FAIL(error, GLOAM_ERROR_IO,
                "%s arrived damaged, and was discarded: its SHA-256 is %s, not %s", d->file->path,
                digits, d->file->hash);
}

static gloam_status complete_blob(download *d, const hub_model *model, gloam_error *error) {
    if (flock(d->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(error, GLOAM_ERROR_IO, "another process is downloading %s", d->file->path);
    TRY(hash_what_came_before(d, error));
    buffer url = {0};
    buffer_format(&url, "%s/%s/resolve/%s/", d->access->endpoint, model->name.repository,
                  model->commit);
    http_append_path(&url, d->file->path);
    const gloam_status status = url.failed ? FAIL_MEMORY(error) : transfer(d, url.data, error);
    buffer_free(&url);
    TRY(status);
    TRY(verify(d, error));
    const cache_path blob = in_repository(model, d->access, "blobs", d->file->hash, "");
    if (fsync(d->descriptor) != 0 || rename(d->partial.text, blob.text) != 0)
        return fail_to_write(blob.text, error);
    return GLOAM_OK;
}

static gloam_status fetch_blob(download *d, const hub_model *model, gloam_error *error) {
    d->partial = in_repository(model, d->access, "blobs", d->file->hash, ".incomplete");
    d->descriptor = open(d->partial.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (d->descriptor < 0)
        return fail_to_write(d->partial.text, error);
    const gloam_status status = complete_blob(d, model, error);
    close(d->descriptor);
    return status;
}

/* A link that is right stays, since another process may be opening it. */
static gloam_status set_link(const char *path, const char *target, gloam_error *error) {
    cache_path old = {0};
    if (readlink(path, old.text, PATH_MAX) > 0 && strcmp(old.text, target) == 0)
        return GLOAM_OK;
    TRY(os_make_parents(path, error));
    unlink(path);
    return symlink(target, path) == 0 ? GLOAM_OK : fail_to_write(path, error);
}

static gloam_status link_file(const hub_model *model, const hub_access *access,
                              const hub_file *file, gloam_error *error) {
    buffer tail = {0}, target = {0};
    buffer_format(&tail, "/%s", file->path);
    for (const char *c = buffer_text(&tail); *c; c++)
        buffer_append_text(&target, *c == '/' ? "../" : "");
    buffer_format(&target, "../blobs/%s", file->hash);
    const cache_path link =
        in_repository(model, access, "snapshots", model->commit, buffer_text(&tail));
    const gloam_status status =
        tail.failed || target.failed ? FAIL_MEMORY(error) : set_link(link.text, target.data, error);
    buffer_free(&tail);
    buffer_free(&target);
    return status;
}

static gloam_status write_reference(const hub_model *model, const hub_access *access,
                                    gloam_error *error) {
    const cache_path path = in_repository(model, access, "refs", "main", "");
    TRY(os_make_parents(path.text, error));
    FILE *stream = fopen(path.text, "we");
    if (stream)
        fputs(model->commit, stream);
    return stream && fclose(stream) == 0 ? GLOAM_OK : fail_to_write(path.text, error);
}

gloam_status hub_pull(buffer *path, const hub_model *model, const hub_access *access,
                      gloam_error *error) {
    download d = {.access = access};
    hub_measure(&(size_t){0}, &d.n_total, model, access);
    const cache_path blobs = in_repository(model, access, "blobs", "", "");
    TRY(os_make_parents(blobs.text, error));
    TRY(os_check_room(blobs.text, d.n_total, error));
    for (d.file = files_of(model); d.file < files_of(model) + count_files(model); d.file++)
        if (!has_blob(model, access, d.file))
            TRY(fetch_blob(&d, model, error));
    for (size_t i = count_files(model); i-- > 0;)
        TRY(link_file(model, access, &files_of(model)[i], error));
    TRY(write_reference(model, access, error));

    buffer_append_text(path, in_repository(model, access, "snapshots", model->commit, "").text);
    if (!model->is_checkpoint)
        buffer_format(path, "/%s", files_of(model)->path);
    TRY(buffer_status(path, error));
    cache_path target;
    snprintf(target.text, sizeof target.text, TO_HOME "%s", path->data + strlen(access->home));
    return set_link(bookmark_of(&model->name, access).text, target.text, error);
}

bool hub_recall(buffer *path, const hub_name *name, const hub_access *access) {
    const cache_path bookmark = bookmark_of(name, access);
    cache_path target = {0};
    struct stat facts;
    if (stat(bookmark.text, &facts) != 0 ||
        readlink(bookmark.text, target.text, PATH_MAX) < (ssize_t)strlen(TO_HOME))
        return false;
    buffer_format(path, "%s%s", access->home, target.text + strlen(TO_HOME));
    return !path->failed;
}
