/* A blob has the suffix .incomplete until it is whole and verified. */
#include "hub/download.h"

#include <sodium.h>
#include <stdlib.h>

#include "base/os/sha.h"
#include "base/sizes.h"
#include "base/units.h"
#include "convert/mix.h"
#include "hub/architecture.h"
#include "hub/cache.h"

enum {
    MAX_RANGE_BYTES = 1 << 30, /* The hub may refuse to send tens of gigabytes in one response. */
    READ_BYTES = 1 << 18,
    MAX_SMALL_FILE_BYTES = 64 << 20 /* It admits the largest tokenizers. */
};

#define INCOMPLETE ".incomplete"

typedef struct {
    const snapshot *model;
    const char *cache;
    const http_client *client;
    bool checks_gguf;
    size_t n_done, n_total; /* Bytes, for the progress bar. */

    /* The file that is being downloaded or verified. */
    const hub_file *file;
    os_file *partial;
    size_t length; /* What the hash has covered so far. */
    os_sha *hash;
    uint8_t *block; /* READ_BYTES. */
} download;

typedef struct {
    char text[SHA256_DIGITS + 1];
} hash_digits;

static bool is_in_git(const hub_file *file) {
    return strlen(file->hash) == SHA1_DIGITS;
}

/* Git's id of a file is the SHA-1 of a header and the contents. */
static gloam_status begin_hash(download *self, gloam_error *error) {
    self->length = 0;
    os_sha_close(self->hash);
    TRY(os_sha_open(&self->hash, is_in_git(self->file) ? OS_SHA1 : OS_SHA256, error));
    char header[32];
    const int length = snprintf(header, sizeof header, "blob %zu", self->file->size);
    if (is_in_git(self->file))
        os_sha_add(self->hash, header, (size_t)length + 1);
    return GLOAM_OK;
}

static hash_digits end_hash(download *self) {
    uint8_t bytes[OS_SHA256];
    const size_t size = os_sha_finish(bytes, self->hash);
    hash_digits digits;
    sodium_bin2hex(digits.text, sizeof digits.text, bytes, size);
    return digits;
}

static gloam_status report(void *user, gloam_error *error) {
    const download *self = user;
    return progress_report(self->client->progress, MIN(self->n_done, self->n_total), self->n_total,
                           error);
}

static gloam_status hash_contents(download *self, os_file *file, gloam_error *error) {
    TRY(begin_hash(self, error));
    for (size_t n_read = READ_BYTES; n_read == READ_BYTES; self->length += n_read) {
        TRY(os_file_read(&n_read, file, self->length, self->block, READ_BYTES, error));
        os_sha_add(self->hash, self->block, n_read);
        TRY(report(self, error));
    }
    return GLOAM_OK;
}

/* Large files were verified when they arrived. Small ones are cheap to hash again, and not every
 * client that shares the cache verifies them. */
static bool is_sound(download *self, const hub_file *file, const char *path) {
    const os_file_info found = os_path_info(path);
    if (found.kind != OS_REGULAR || found.size != file->size)
        return false;
    if (!file->hash || file->size > MAX_SMALL_FILE_BYTES)
        return true;
    self->file = file;
    os_file *opened;
    const bool matches = os_file_open(&opened, path, 0, NULL) == GLOAM_OK &&
                         hash_contents(self, opened, NULL) == GLOAM_OK &&
                         strcmp(end_hash(self).text, file->hash) == 0;
    os_file_close(opened);
    return matches;
}

static cache_path blob_of(const download *self, const hub_file *file, const char *suffix) {
    return hub_cache_blob(self->cache, self->model, file->hash, suffix);
}

/* A cache without symbolic links has its files in the snapshot alone. */
static bool is_in_snapshot(download *self, const hub_file *file) {
    return is_sound(self, file, hub_cache_file(self->cache, self->model, file->path).text);
}

static bool is_missing(download *self, const hub_file *file) {
    return !is_in_snapshot(self, file) && !is_sound(self, file, blob_of(self, file, "").text);
}

static gloam_status start_over(download *self, gloam_error *error) {
    self->n_total += self->length;
    TRY(begin_hash(self, error));
    return os_file_resize(self->partial, 0, error);
}

static gloam_status receive(void *user, size_t offset, const char *bytes, size_t n,
                            gloam_error *error) {
    download *self = user;
    if (offset != self->length)
        TRY(start_over(self, error));
    if (n > self->file->size - self->length)
        return FAIL(error, GLOAM_ERROR_INPUT, "the hub sent more of %s than its %zu bytes",
                    self->file->path, self->file->size);
    if (offset == 0 && self->checks_gguf) {
        const gloam_status status = hub_check_gguf_start((text_view){bytes, n}, error);
        if (status != GLOAM_OK)
            error_prefix(error, "%s", self->file->path);
        TRY(status);
    }
    TRY(os_file_write(self->partial, self->length, bytes, n, error));
    os_sha_add(self->hash, bytes, n);
    self->length += n;
    self->n_done += n;
    return GLOAM_OK;
}

/* Asks for one range after another, for as long as each request gets further than the last. */
static gloam_status transfer(download *self, const char *url, gloam_error *error) {
    const size_t size = self->file->size;
    while (self->length < size) {
        const size_t length = MIN(size - self->length, MAX_RANGE_BYTES);
        const http_request request = {url,     self->length, length < size ? length : 0,
                                      receive, report,       self};
        http_outcome outcome;
        const gloam_status status = http_get(&outcome, self->client, &request, error);
        buffer_free(&outcome.next_page);
        if (status != GLOAM_OK && status != GLOAM_ERROR_IO)
            return status;
        if (self->length > request.offset && (status == GLOAM_OK || outcome.was_dropped))
            continue;
        if (status == GLOAM_OK)
            error_format(error, "%s ended early", url);
        if (self->length > 0)
            error_prefix(error, "stopped after %zu of %zu bytes, from which another pull goes on",
                         self->length, size);
        return GLOAM_ERROR_IO;
    }
    return GLOAM_OK;
}

static gloam_status complete_blob(download *self, const char *partial_path, gloam_error *error) {
    const hub_file *file = self->file;
    if (!os_file_lock(self->partial, false))
        return FAIL(error, GLOAM_ERROR_IO, "another process is downloading %s", file->path);
    TRY(hash_contents(self, self->partial, error));
    if (self->length > file->size)
        TRY(start_over(self, error));

    buffer url = {0};
    buffer_format(&url, "%s/%s/resolve/%s/", self->client->endpoint, self->model->name.repository,
                  self->model->commit);
    http_append_path(&url, file->path);
    const gloam_status status = url.failed ? FAIL_MEMORY(error) : transfer(self, url.data, error);
    buffer_free(&url);
    TRY(status);

    const hash_digits found = end_hash(self);
    if (strcmp(found.text, file->hash) != 0) {
        os_remove(partial_path);
        return FAIL(error, GLOAM_ERROR_IO,
                    "%s arrived damaged, and was discarded: its %s is %s, not %s", file->path,
                    is_in_git(file) ? "Git hash" : "SHA-256", found.text, file->hash);
    }
    TRY(os_file_sync(self->partial, error));
    return os_rename(partial_path, blob_of(self, file, "").text, error);
}

static gloam_status fetch_if_missing(download *self, const hub_file *file, gloam_error *error) {
    if (!is_missing(self, file))
        return GLOAM_OK;
    const cache_path partial = blob_of(self, file, INCOMPLETE);
    TRY(os_make_parents(partial.text, error));
    TRY(os_file_open(&self->partial, partial.text, OS_WRITE, error));
    self->file = file;
    const gloam_status status = complete_blob(self, partial.text, error);
    os_file_close(self->partial);
    return status;
}

static gloam_status check_checkpoint(download *self, gloam_error *error) {
    const snapshot *model = self->model;
    const hub_file *file = snapshot_files(model);
    if (model->name.quant[0])
        TRY(mix_named(&(const type_mix *){NULL}, model->name.quant, error));
    TRY(fetch_if_missing(self, file, error));
    const cache_path path = is_in_snapshot(self, file)
                                ? hub_cache_file(self->cache, model, file->path)
                                : blob_of(self, file, "");
    const gloam_status status = hub_check_config(path.text, error);
    if (status != GLOAM_OK)
        error_prefix(error, "the config.json of %s", model->name.repository);
    return status;
}

/* States the size of the download, and checks that the disk has room for it. */
static gloam_status measure(download *self, gloam_error *error) {
    const hub_file *files = snapshot_files(self->model);
    size_t n_bytes = 0;
    self->n_done = self->n_total = 0;
    for (const hub_file *file = files; file < files + snapshot_n_files(self->model); file++) {
        const size_t n_begun = os_path_info(blob_of(self, file, INCOMPLETE).text).size;
        n_bytes += file->size;
        self->n_total += is_missing(self, file) ? file->size - MIN(n_begun, file->size) : 0;
    }
    char message[2 * MAX_NAME_BYTES];
    snprintf(message, sizeof message, "%s takes %s, of which %s must be downloaded",
             self->model->name.repository, size_in_words(n_bytes).text,
             size_in_words(self->n_total).text);
    self->client->log(message);
    if (self->n_total == 0)
        return GLOAM_OK;
    const cache_path blobs = hub_cache_blob(self->cache, self->model, "", "");
    TRY(os_make_parents(blobs.text, error));
    /* This folder tells `gloam list` to look for what an interruption leaves. */
    TRY(os_make_parents(hub_cache_folder(self->cache, self->model, "gloam/").text, error));
    return os_check_room(blobs.text, self->n_total, error);
}

static gloam_status fetch_files(download *self, gloam_error *error) {
    const snapshot *model = self->model;
    const hub_file *files = snapshot_files(model);
    for (size_t i = 0; i < snapshot_n_files(model); i++)
        if (!files[i].hash)
            return FAIL(
                error, GLOAM_ERROR_INPUT,
                "the hub gives no hash for %s; if %s is gated, set HF_TOKEN or run `hf auth login`",
                files[i].path, model->name.repository);
    if (model->is_checkpoint)
        TRY(check_checkpoint(self, error));
    TRY(measure(self, error));
    for (size_t i = 0; i < snapshot_n_files(model); i++)
        TRY(fetch_if_missing(self, &files[i], error));
    /* The file that a reader opens first appears last. Where there are no links, a file with the
     * same contents may have taken this one's blob. */
    for (size_t i = snapshot_n_files(model); i-- > 0;) {
        TRY(fetch_if_missing(self, &files[i], error));
        if (!is_in_snapshot(self, &files[i]))
            TRY(hub_cache_link(self->cache, model, &files[i], error));
    }
    return GLOAM_OK;
}

/* A file that another client downloaded has no hash in its tree, but its blob is named by one. */
static bool is_intact(download *self, hub_file file) {
    const cache_path path = hub_cache_file(self->cache, self->model, file.path);
    buffer blob = {0};
    if (!file.hash && os_real_path(&blob, path.text, NULL) == GLOAM_OK) {
        const char *name = os_file_name(blob.data);
        file.hash = is_hash(name, SHA1_DIGITS) || is_hash(name, SHA256_DIGITS) ? name : NULL;
    }
    const bool matches = is_sound(self, &file, path.text);
    self->file = NULL;
    buffer_free(&blob);
    return matches;
}

gloam_status download_verify(const snapshot *model, const char *cache, gloam_error *error) {
    const http_client none = {0};
    download self = {model, cache, &none, .block = malloc(READ_BYTES)};
    gloam_status status = self.block ? GLOAM_OK : FAIL_MEMORY(error);
    for (size_t i = 0; status == GLOAM_OK && i < snapshot_n_files(model); i++)
        if (!is_intact(&self, snapshot_files(model)[i]))
            status = FAIL(error, GLOAM_ERROR_IO,
                          "%s of %s is damaged in the cache; 'gloam pull' replaces it",
                          snapshot_files(model)[i].path, model->name.repository);
    os_sha_close(self.hash);
    free(self.block);
    return status;
}

gloam_status download_snapshot(const snapshot *model, const char *cache, const http_client *client,
                               bool any_architecture, gloam_error *error) {
    download self = {model, cache, client,
                     .checks_gguf = !model->is_checkpoint && !any_architecture,
                     .block = malloc(READ_BYTES)};
    const gloam_status status = self.block ? fetch_files(&self, error) : FAIL_MEMORY(error);
    os_sha_close(self.hash);
    free(self.block);
    return status;
}
