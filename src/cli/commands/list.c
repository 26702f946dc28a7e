/* `gloam list` and `gloam rm`. */
#include <time.h>

#include "base/sizes.h"
#include "base/units.h"
#include "cli/commands/commands.h"
#include "cli/models/library.h"
#include "cli/terminal/output.h"

static void print_table(const inventory *found) {
    const stored_model *models = inventory_models(found);
    int width = (int)strlen("NAME");
    for (size_t i = 0; i < inventory_count(found); i++)
        width = MAX(width, (int)strlen(library_name(&models[i]).text));
    printf("%-*s  %10s  MODIFIED\n", width, "NAME", "SIZE");
    for (size_t i = 0; i < inventory_count(found); i++) {
        const time_t seconds = (time_t)(models[i].modified_ns / 1000000000);
        const struct tm *day = localtime(&seconds);
        char date[32] = "";
        if (day)
            strftime(date, sizeof date, "%Y-%m-%d", day);
        printf("%-*s  %10s  %s\n", width, library_name(&models[i]).text,
               size_in_words(models[i].bytes).text, date);
    }
}

static json_t *json_of_models(const inventory *found) {
    json_t *list = json_array();
    for (size_t i = 0; i < inventory_count(found); i++) {
        const stored_model *model = &inventory_models(found)[i];
        json_t *entry = json_pack(
            "{so so sI}", "name", json_of_any_bytes(view_of(library_name(model).text)), "path",
            json_of_any_bytes(view_of(model->path.text)), "bytes", (json_int_t)model->bytes);
        if (json_array_append_new(list, entry) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

gloam_status command_list(const options *args, gloam_error *error) {
    library stored;
    gloam_status status = library_read(&stored, error);
    if (status == GLOAM_OK && args->json)
        status = output_json(json_of_models(&stored.models), error);
    else if (status == GLOAM_OK)
        print_table(&stored.models);
    library_free(&stored);
    return status;
}

static gloam_status remove_named(const library *stored, const char *name, gloam_error *error) {
    const stored_model *model = NULL;
    size_t n_freed = 0;
    TRY(library_find(&model, stored, name, false, error));
    TRY(library_remove(&n_freed, stored, model, error));
    printf("Deleted %s, and freed %s\n", library_name(model).text, size_in_words(n_freed).text);
    return GLOAM_OK;
}

gloam_status command_remove(const options *args, gloam_error *error) {
    library stored;
    gloam_status status = library_read(&stored, error);
    if (status == GLOAM_OK)
        status = remove_named(&stored, args->operands.items[0], error);
    library_free(&stored);
    return status;
}
