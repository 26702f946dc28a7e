/* Files are told apart by their inodes, since a revision may reach one through several links, or
 * hold it without any. A set of files is a JSON object from an inode's key to the file's size. */
#include "hub/storage.h"

#include <inttypes.h>

#include "hub/cache.h"
#include "text/json.h"

typedef struct {
    char text[48];
} inode_key;

static inode_key key_of(os_file_info file) {
    inode_key key;
    snprintf(key.text, sizeof key.text, "%" PRIx64 ":%" PRIx64, file.device, file.inode);
    return key;
}

static cache_path joined(const char *start, const char *middle, const char *end) {
    cache_path path;
    if (snprintf(path.text, sizeof path.text, "%s%s%s", start, middle, end) < 0)
        path.text[0] = '\0';
    return path;
}

/* The files in a repository's revisions. */
typedef struct {
    const char *cache;
    json_t *links;       /* The paths of the model's files. */
    json_t *own, *other; /* The sets of the model's, and of the rest. */
    bool has_failed;     /* Memory ran out, so the sets are not whole. */
    size_t n_bytes;      /* That a pass over the blobs has counted, or freed. */
    gloam_status status; /* The result of a removal. */
    gloam_error *error;
} revision_files;

static bool is_own_path(const snapshot *model, const char *path) {
    for (size_t i = 0; path && i < snapshot_n_files(model); i++)
        if (strcmp(snapshot_files(model)[i].path, path + 1) == 0)
            return true;
    return false;
}

static const char *path_at(const json_t *files, size_t index) {
    return view_of_json(json_object_get(json_array_get(files, index), "path")).bytes;
}

/* A repository's quants share its mmproj file, which belongs to the last of them. */
static bool is_last_model(const snapshot *model, const json_t *files) {
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *path = path_at(files, i);
        if (view_ends_with(view_of(path), view_of(".gguf")) && !is_mmproj(path) &&
            !is_own_path(model, strchr(path, '/')))
            return false;
    }
    return snapshot_n_files(model) > 0 && !model->is_checkpoint;
}

static revision_files list_revision_files(const char *cache, const snapshot *model) {
    const cache_path root = hub_cache_folder(cache, model, "snapshots");
    json_t *files = hub_cache_list_files(root.text);
    revision_files self = {cache, json_array(), json_object(), json_object(), .has_failed = !files};
    const bool owns_mmproj = is_last_model(model, files);
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *path = path_at(files, i);
        const cache_path link = joined(root.text, "/", path);
        const os_file_info file = os_path_info(link.text);
        const bool is_own =
            is_own_path(model, strchr(path, '/')) || (owns_mmproj && is_mmproj(path));
        self.has_failed |= json_object_set_new(is_own ? self.own : self.other, key_of(file).text,
                                               json_integer((json_int_t)file.size)) != 0;
        if (is_own)
            self.has_failed |= json_array_append_new(self.links, json_string_nocheck(link.text));
    }
    json_decref(files);
    return self;
}

static void revision_files_free(revision_files *self) {
    json_decref(self->links);
    json_decref(self->own);
    json_decref(self->other);
}

size_t storage_model_bytes(const char *cache, const snapshot *model) {
    revision_files files = list_revision_files(cache, model);
    size_t n_bytes = 0;
    const char *key;
    json_t *size;
    json_object_foreach(files.own, key, size) {
        n_bytes += (size_t)json_integer_value(size);
    }
    revision_files_free(&files);
    return n_bytes;
}

/* Whether a blob goes with the model. Without a model, every blob that has no link does. */
static bool is_unwanted(const revision_files *self, os_file_info blob) {
    return blob.kind == OS_REGULAR && !json_object_get(self->other, key_of(blob).text) &&
           (json_object_size(self->own) == 0 || json_object_get(self->own, key_of(blob).text));
}

static void count_blob(void *user, const char *name, const char *path) {
    (void)name;
    revision_files *self = user;
    const os_file_info blob = os_path_info(path);
    self->n_bytes += is_unwanted(self, blob) ? blob.size : 0;
}

size_t storage_unfinished_bytes(const char *cache, const snapshot *model) {
    if (!os_exists(hub_cache_folder(cache, model, "gloam").text))
        return 0;
    revision_files files = list_revision_files(cache, model);
    os_list_folder(hub_cache_folder(cache, model, "blobs").text, count_blob, &files, NULL);
    revision_files_free(&files);
    return files.n_bytes;
}

/* ---- The store of blobs that huggingface_hub shares among repositories ---- */

typedef struct {
    inode_key key;
    bool is_linked;
} link_search;

static void search_blob(void *user, const char *name, const char *path) {
    (void)name;
    link_search *search = user;
    search->is_linked |= strcmp(key_of(os_path_info(path)).text, search->key.text) == 0;
}

/* A repository that cannot be read may have a link. */
static void search_repository(void *user, const char *name, const char *path) {
    const cache_path blobs = joined(path, "/", "blobs");
    if (strstr(name, "--") && os_path_info(blobs.text).kind != OS_MISSING &&
        os_list_folder(blobs.text, search_blob, user, NULL) != GLOAM_OK)
        ((link_search *)user)->is_linked = true;
}

static bool is_within(const char *real_path, const char *folder) {
    buffer start = {0};
    const bool exists = os_real_path(&start, folder, NULL) == GLOAM_OK;
    const bool is_inside = exists && view_starts_with(view_of(real_path), view_of_buffer(&start)) &&
                           real_path[start.length] == '/';
    buffer_free(&start);
    return is_inside;
}

/* Whoever links to a shared blob, or removes it, holds its lock. */
static void remove_if_last_link(const char *cache, const char *real_path) {
    os_file *lock;
    if (!is_within(real_path, joined(cache, "/", "blobs").text) ||
        os_file_open(&lock, joined(real_path, ".", "lock").text, OS_WRITE, NULL) != GLOAM_OK)
        return;
    os_file_lock(lock, true);
    link_search search = {key_of(os_path_info(real_path)), false};
    if (os_list_folder(cache, search_repository, &search, NULL) == GLOAM_OK && !search.is_linked &&
        os_remove(real_path))
        os_remove(joined(real_path, ".", "refs").text);
    os_file_close(lock);
}

/* ---- Removal ---- */

/* It may be a link, so bytes count as freed only once the file behind it is gone. */
static void remove_file(revision_files *self, const char *path) {
    const os_file_info file = os_path_info(path);
    buffer real = {0};
    if (self->status == GLOAM_OK && os_real_path(&real, path, NULL) == GLOAM_OK) {
        self->status = os_remove_all(path, self->error);
        self->n_bytes += os_exists(real.data) || file.n_names > 1 ? 0 : file.size;
    }
    buffer_free(&real);
}

static void remove_blob(void *user, const char *name, const char *path) {
    (void)name;
    revision_files *self = user;
    const os_file_info blob = os_path_info(path);
    buffer real = {0};
    if (is_unwanted(self, blob) && os_real_path(&real, path, NULL) == GLOAM_OK) {
        remove_file(self, path);
        if (os_exists(real.data)) {
            remove_if_last_link(self->cache, real.data);
            self->n_bytes += os_exists(real.data) ? 0 : blob.size;
        }
    }
    buffer_free(&real);
}

static void note_if_locked(void *is_locked, const char *name, const char *path) {
    (void)name;
    os_file *file;
    if (os_file_open(&file, path, 0, NULL) != GLOAM_OK)
        return;
    *(bool *)is_locked |= !os_file_lock(file, false);
    os_file_close(file);
}

/* gloam locks the blob that it writes, and huggingface_hub a file in .locks. */
static bool is_being_downloaded(const char *cache, const snapshot *model) {
    const cache_path repository = hub_cache_folder(cache, model, "");
    bool is_locked = false;
    os_list_folder(hub_cache_folder(cache, model, "blobs").text, note_if_locked, &is_locked, NULL);
    os_list_folder(joined(cache, "/.locks", repository.text + strlen(cache)).text, note_if_locked,
                   &is_locked, NULL);
    return is_locked;
}

static bool holds_files(const char *cache, const snapshot *model, const char *folder) {
    json_t *files = hub_cache_list_files(hub_cache_folder(cache, model, folder).text);
    const bool holds_some = !files || json_array_size(files) > 0;
    json_decref(files);
    return holds_some;
}

/* A revision's empty folder stays for as long as the repository does, since huggingface_hub calls a
 * repository corrupted if one of its refs names a revision that is missing. */
static gloam_status remove_model(revision_files *self, const snapshot *model, gloam_error *error) {
    if (self->has_failed)
        return FAIL_MEMORY(error);
    if (is_being_downloaded(self->cache, model))
        return FAIL(error, GLOAM_ERROR_IO, "another process is downloading from %s",
                    model->name.repository);
    self->error = error;
    for (size_t i = 0; i < json_array_size(self->links); i++)
        remove_file(self, json_string_value(json_array_get(self->links, i)));
    os_list_folder(hub_cache_folder(self->cache, model, "blobs").text, remove_blob, self, NULL);
    TRY(self->status);
    if (holds_files(self->cache, model, "snapshots") || holds_files(self->cache, model, "blobs"))
        return GLOAM_OK;
    return os_remove_all(hub_cache_folder(self->cache, model, "").text, error);
}

gloam_status storage_remove(size_t *n_freed, const char *cache, const snapshot *model,
                            gloam_error *error) {
    revision_files files = list_revision_files(cache, model);
    const gloam_status status = remove_model(&files, model, error);
    *n_freed = files.n_bytes;
    revision_files_free(&files);
    return status;
}
