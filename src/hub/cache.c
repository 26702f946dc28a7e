#include "hub/cache.h"

#include <stdlib.h>

#include "text/file.h"
#include "text/json.h"
#include "text/utf8.h"

enum { MAX_JSON_BYTES = 128 << 20, MAX_FOLDER_DEPTH = 8 };

cache_path hub_cache_folder(const char *cache, const snapshot *model, const char *folder) {
    const char *repository = model->name.repository, *slash = strchr(repository, '/');
    cache_path path;
    snprintf(path.text, sizeof path.text, "%s/models--%.*s--%s%s%s", cache,
             (int)(slash - repository), repository, slash + 1, *folder ? "/" : "", folder);
    return path;
}

static cache_path in_repository(const char *cache, const snapshot *model, const char *folder,
                                const char *name, const char *suffix) {
    cache_path path = hub_cache_folder(cache, model, folder);
    const size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/%s%s", name, suffix);
    return path;
}

static cache_path tree_path(const char *cache, const snapshot *model) {
    return in_repository(cache, model, "gloam", model->commit, ".json");
}

cache_path hub_cache_blob(const char *cache, const snapshot *model, const char *hash,
                          const char *suffix) {
    return in_repository(cache, model, "blobs", hash, suffix);
}

cache_path hub_cache_file(const char *cache, const snapshot *model, const char *file) {
    cache_path path = in_repository(cache, model, "snapshots", model->commit, *file ? "/" : "");
    strncat(path.text, file, sizeof path.text - 1 - strlen(path.text));
    return path;
}

gloam_status hub_cache_link(const char *cache, const snapshot *model, const hub_file *file,
                            gloam_error *error) {
    const cache_path link = hub_cache_file(cache, model, file->path);
    TRY(os_make_parents(link.text, error));
    buffer target = {0};
    for (const char *c = file->path; *c; c++)
        buffer_append_text(&target, *c == '/' ? "../" : "");
    buffer_format(&target, "../../blobs/%s", file->hash);
    const gloam_status status =
        target.failed ? FAIL_MEMORY(error) : os_set_link(link.text, target.data, error);
    buffer_free(&target);
    if (status != GLOAM_ERROR_UNSUPPORTED)
        return status;
    /* On a file system without links the blob itself moves, as with huggingface_hub. */
    return os_rename(hub_cache_blob(cache, model, file->hash, "").text, link.text, error);
}

static gloam_status write_text(const char *path, const char *text, gloam_error *error) {
    TRY(os_make_parents(path, error));
    return os_write_file(path, text, strlen(text), OS_WAIT, error);
}

gloam_status hub_cache_record(const char *cache, const snapshot *model, gloam_error *error) {
    char *tree = json_dumps(model->tree, JSON_COMPACT);
    const gloam_status status =
        tree ? write_text(tree_path(cache, model).text, tree, error) : FAIL_MEMORY(error);
    free(tree);
    TRY(status);
    return write_text(in_repository(cache, model, "refs", "main", "").text, model->commit, error);
}

/* NULL if the file is missing or damaged. */
static json_t *read_json(const char *path) {
    buffer text = {0};
    json_t *value = NULL;
    if (text_read_file(&text, path, MAX_JSON_BYTES, NULL) == GLOAM_OK)
        value = json_loadb(buffer_text(&text), text.length, 0, NULL);
    buffer_free(&text);
    return value;
}

/* The making of a tree from the files in a snapshot's folder. */
typedef struct {
    json_t *tree;
    size_t root_length;
    int depth;
} folder_walk;

static void add_entry(void *user, const char *name, const char *path) {
    (void)name;
    folder_walk *walk = user, deeper = {walk->tree, walk->root_length, walk->depth + 1};
    const os_file_info file = os_path_info(path);
    if (file.kind == OS_FOLDER && deeper.depth < MAX_FOLDER_DEPTH)
        os_list_folder(path, add_entry, &deeper, NULL);
    if (file.kind == OS_REGULAR)
        json_array_append_new(walk->tree, json_pack("{ss ss sI}", "type", "file", "path",
                                                    path + walk->root_length + 1, "size",
                                                    (json_int_t)file.size));
}

json_t *hub_cache_list_files(const char *folder) {
    json_t *tree = json_array();
    os_list_folder(folder, add_entry, &(folder_walk){tree, strlen(folder), 0}, NULL);
    return tree;
}

/* A checkpoint's own index tells whether another client has fetched all of its shards. */
static bool has_every_shard(const char *cache, const snapshot *model) {
    if (os_exists(hub_cache_file(cache, model, "model.safetensors").text))
        return true;
    json_t *index = read_json(hub_cache_file(cache, model, "model.safetensors.index.json").text);
    json_t *shards = json_object_get(index, "weight_map"), *shard;
    bool is_whole = json_object_size(shards) > 0;
    const char *tensor, *checked = "";
    json_object_foreach(shards, tensor, shard) {
        const char *name = view_of_json(shard).bytes;
        if (is_whole && strcmp(name, checked) != 0)
            is_whole = os_exists(hub_cache_file(cache, model, name).text);
        checked = name;
    }
    json_decref(index);
    return is_whole;
}

static bool has_whole_model(snapshot *model, const char *cache) {
    model->tree = read_json(tree_path(cache, model).text);
    const bool knows_tree = model->tree != NULL;
    if (!knows_tree)
        model->tree = hub_cache_list_files(hub_cache_file(cache, model, "").text);
    if (snapshot_choose_files(model, NULL) != GLOAM_OK)
        return false;
    for (size_t i = 0; i < snapshot_n_files(model); i++) {
        const hub_file *file = &snapshot_files(model)[i];
        const os_file_info found = os_path_info(hub_cache_file(cache, model, file->path).text);
        if (found.kind != OS_REGULAR || found.size != file->size)
            return false;
    }
    model->is_exact |= knows_tree;
    return knows_tree || !model->is_checkpoint ||
           (os_exists(hub_cache_file(cache, model, "tokenizer.json").text) &&
            has_every_shard(cache, model));
}

typedef struct {
    const char *cache;
    text_view main; /* The commit in refs/main. */
    snapshot *best;
    int64_t best_time;
} snapshot_search;

static void consider_snapshot(void *user, const char *commit, const char *path) {
    snapshot_search *search = user;
    const int64_t time =
        view_equals(view_of(commit), search->main) ? INT64_MAX : os_path_info(path).modified_ns;
    if (!is_hash(commit, SHA1_DIGITS) || time <= search->best_time)
        return;
    snapshot candidate = {.name = search->best->name};
    memcpy(candidate.commit, commit, SHA1_DIGITS);
    if (has_whole_model(&candidate, search->cache)) {
        snapshot_free(search->best);
        *search->best = candidate;
        search->best_time = time;
    } else {
        snapshot_free(&candidate);
    }
}

bool hub_cache_find(snapshot *model, const char *cache) {
    buffer reference = {0};
    text_read_file(&reference, in_repository(cache, model, "refs", "main", "").text, 1 << 20, NULL);
    snapshot_search search = {cache, utf8_strip(view_of_buffer(&reference)), model, INT64_MIN};
    os_list_folder(in_repository(cache, model, "snapshots", ".", "").text, consider_snapshot,
                   &search, NULL);
    buffer_free(&reference);
    return model->tree != NULL;
}
