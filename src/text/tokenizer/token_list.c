#include "text/tokenizer/token_list.h"

#include <stdlib.h>

#include "base/sizes.h"

gloam_status token_list_append(token_list *list, const int32_t *ids, size_t count,
                               gloam_error *error) {
    if (count > list->capacity - list->count) {
        const size_t capacity = MAX(2 * list->capacity, list->count + count);
        int32_t *grown = realloc(list->ids, capacity * sizeof *grown);
        if (!grown)
            return FAIL_MEMORY(error);
        list->ids = grown;
        list->capacity = capacity;
    }
    for (size_t i = 0; i < count; i++)
        list->ids[list->count++] = ids[i];
    return GLOAM_OK;
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}
