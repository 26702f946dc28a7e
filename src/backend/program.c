#include "backend/program.h"

#include <stdlib.h>

#include "base/sizes.h"

gloam_status program_append(program *list, const selector *choice, const op *operation,
                            gloam_error *error) {
    if (list->n_ops == list->capacity) {
        const size_t capacity = MAX(2 * list->capacity, 32);
        op *grown = realloc(list->ops, capacity * sizeof *grown);
        if (!grown)
            return FAIL_MEMORY(error);
        list->ops = grown;
        list->capacity = capacity;
    }
    list->ops[list->n_ops] = *operation;
    TRY(selector_choose(&list->ops[list->n_ops], choice, error));
    list->n_ops++;
    return GLOAM_OK;
}

size_t program_scratch_bytes(const program *list, const backend *device) {
    size_t most = 0;
    for (size_t i = 0; i < list->n_ops; i++) {
        const op *operation = &list->ops[i];
        if (!operation->variant->scratch_bytes)
            continue;
        const size_t bytes = operation->variant->scratch_bytes(device, operation);
        most = MAX(most, bytes);
    }
    return most;
}

void program_clear(program *list, backend *device) {
    if (list->recording)
        device->forget(device, list);
    *list = (program){.ops = list->ops, .capacity = list->capacity};
}

void program_free(program *list, backend *device) {
    program_clear(list, device);
    free(list->ops);
    *list = (program){0};
}
