#include "hub/inventory.h"

#include <strings.h>

#include "hub/architecture.h"
#include "hub/storage.h"

typedef struct {
    inventory *found;
    const char *cache;
    const hub_name *name;
} scan;

static bool can_run(const snapshot *model, const char *cache) {
    const cache_path first = hub_cache_file(cache, model, snapshot_files(model)->path);
    if (model->is_checkpoint)
        return hub_check_config(first.text, NULL) == GLOAM_OK;
    char start[256];
    size_t n_read = 0;
    os_file *file;
    if (os_file_open(&file, first.text, 0, NULL) != GLOAM_OK)
        return false;
    const gloam_status status = os_file_read(&n_read, file, 0, start, sizeof start, NULL);
    os_file_close(file);
    return status == GLOAM_OK && hub_check_gguf_start((text_view){start, n_read}, NULL) == GLOAM_OK;
}

static bool has_path(const inventory *found, const char *path) {
    for (size_t i = 0; i < inventory_count(found); i++)
        if (strcmp(inventory_models(found)[i].path.text, path) == 0)
            return true;
    return false;
}

/* Adds what the name stands for, so that every listed name works in other commands. A name without
 * a quant is for a checkpoint. */
static void add_named(const scan *self, const hub_name *name) {
    snapshot model = {.name = *name};
    if (hub_cache_find(&model, self->cache) && model.is_checkpoint == !name->quant[0] &&
        can_run(&model, self->cache)) {
        const cache_path first = hub_cache_file(self->cache, &model, snapshot_files(&model)->path);
        const stored_model stored = {
            model.is_checkpoint ? STORED_CHECKPOINT : STORED_GGUF, *name,
            model.is_checkpoint ? hub_cache_file(self->cache, &model, "") : first,
            storage_model_bytes(self->cache, &model), os_path_info(first.text).modified_ns};
        if (!has_path(self->found, stored.path.text))
            buffer_append(self->found, &stored, sizeof stored);
    }
    snapshot_free(&model);
}

static void add_revision(void *user, const char *commit, const char *path) {
    (void)commit;
    const scan *self = user;
    snapshot revision = {.name = *self->name, .tree = hub_cache_list_files(path)};
    for (size_t i = 0; i < json_array_size(revision.tree); i++)
        if (snapshot_name_model(&revision, i))
            add_named(self, &revision.name);
    snapshot_free(&revision);
}

void inventory_add_repository(inventory *found, const char *cache, const hub_name *name) {
    snapshot any = {0};
    memcpy(any.name.repository, name->repository, sizeof name->repository);
    scan self = {found, cache, &any.name};
    os_list_folder(hub_cache_folder(cache, &any, "snapshots").text, add_revision, &self, NULL);
    add_named(&self, &any.name);

    stored_model rest = {STORED_UNFINISHED, any.name, hub_cache_folder(cache, &any, "blobs"),
                         .bytes = storage_unfinished_bytes(cache, &any)};
    hub_set_quant(&rest.name, view_of(UNFINISHED_QUANT));
    rest.modified_ns = os_path_info(rest.path.text).modified_ns;
    if (rest.bytes > 0)
        buffer_append(found, &rest, sizeof rest);
}

static void add_folder(void *user, const char *folder, const char *path) {
    (void)path;
    const scan *self = user;
    const text_view prefix = view_of("models--");
    if (!view_starts_with(view_of(folder), prefix))
        return;
    const char *owner = folder + prefix.length, *gap = strstr(owner, "--");
    char text[OS_MAX_PATH] = "";
    if (gap)
        snprintf(text, sizeof text, "hf:%.*s/%s", (int)(gap - owner), owner, gap + 2);
    hub_name name;
    if (hub_parse_name(&name, text, NULL) == GLOAM_OK)
        inventory_add_repository(self->found, self->cache, &name);
}

gloam_status inventory_add_cache(inventory *found, const char *cache, gloam_error *error) {
    if (os_path_info(cache).kind != OS_MISSING)
        TRY(os_list_folder(cache, add_folder, &(scan){found, cache, NULL}, error));
    return buffer_status(found, error);
}

const stored_model *inventory_default(const inventory *found, const hub_name *name) {
    const stored_model *oldest = NULL;
    for (size_t i = 0; i < inventory_count(found); i++) {
        const stored_model *next = &inventory_models(found)[i];
        if (next->kind == STORED_UNFINISHED || strcmp(next->name.repository, name->repository) != 0)
            continue;
        if (strcasecmp(next->name.quant, name->quant) == 0)
            return next;
        if (!oldest || next->modified_ns < oldest->modified_ns)
            oldest = next;
    }
    return oldest;
}
