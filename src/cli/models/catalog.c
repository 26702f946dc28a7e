#include "cli/models/catalog.h"

#include "cli/models/demo.h"
#include "cli/models/library.h"

gloam_status catalog_list(json_t *ids, gloam_error *error) {
    library stored;
    gloam_status status = library_read(&stored, error);
    for (size_t i = 0; status == GLOAM_OK && i < inventory_count(&stored.models); i++) {
        const stored_model *model = &inventory_models(&stored.models)[i];
        if (model->kind != STORED_UNFINISHED &&
            json_array_append_new(ids, json_of_any_bytes(view_of(library_name(model).text))) != 0)
            status = FAIL_MEMORY(error);
    }
    library_free(&stored);
    return status;
}

typedef gloam_status model_writer(buffer *, const library *, const stored_model *, gloam_error *);

static gloam_status look_up(buffer *out, model_writer *append, const char *name,
                            gloam_error *error) {
    if (name && strcmp(name, DEMO_MODEL) == 0) {
        buffer_append_text(out, DEMO_MODEL);
        return buffer_status(out, error);
    }
    library stored;
    const stored_model *model = NULL;
    gloam_status status = library_read(&stored, error);
    if (status == GLOAM_OK)
        status = library_find(&model, &stored, name, true, error);
    if (status == GLOAM_OK)
        status = append(out, &stored, model, error);
    library_free(&stored);
    return status;
}

static gloam_status append_id(buffer *id, const library *stored, const stored_model *model,
                              gloam_error *error) {
    (void)stored;
    buffer_append_text(id, library_name(model).text);
    return buffer_status(id, error);
}

gloam_status catalog_find(buffer *id, const char *name, gloam_error *error) {
    return look_up(id, append_id, name, error);
}

gloam_status catalog_gguf(buffer *path, const char *id, gloam_error *error) {
    return look_up(path, library_gguf, id, error);
}
