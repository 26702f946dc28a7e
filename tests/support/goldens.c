#include "support/goldens.h"

#include <stdio.h>
#include <string.h>

#include "support/test.h"

static uint64_t header_bytes(const goldens *golden) {
    uint64_t bytes;
    memcpy(&bytes, golden->tensors.bytes, sizeof bytes);
    return bytes;
}

goldens goldens_open(const char *model_path) {
    const char *name = strrchr(model_path, '/') + 1;
    const int stem = (int)(strlen(name) - strlen(".gguf"));
    char path[256];
    goldens golden;
    gloam_error error;
    snprintf(path, sizeof path, "tests/data/goldens/%.*s.json", stem, name);
    golden.facts = json_load_file(path, 0, NULL);
    snprintf(path, sizeof path, "tests/data/goldens/%.*s.safetensors", stem, name);
    assert_ok(os_map_file(&golden.tensors, path, &error), &error);
    golden.header = json_loadb((const char *)golden.tensors.bytes + sizeof(uint64_t),
                               header_bytes(&golden), 0, NULL);
    assert_true(golden.facts && golden.header);
    return golden;
}

void goldens_close(goldens *golden) {
    json_decref(golden->facts);
    json_decref(golden->header);
    os_unmap_file(&golden->tensors);
}

static json_int_t first_of(const goldens *golden, const char *name, const char *list) {
    const json_t *entry = json_object_get(golden->header, name);
    if (!entry)
        fail_msg("no golden tensor is named %s", name);
    return json_integer_value(json_array_get(json_object_get(entry, list), 0));
}

const void *golden_tensor(const goldens *golden, const char *format, ...) {
    char name[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    return golden->tensors.bytes + sizeof(uint64_t) + header_bytes(golden) +
           first_of(golden, name, "data_offsets");
}

int32_t golden_length(const goldens *golden, const char *name) {
    return (int32_t)first_of(golden, name, "shape");
}

size_t golden_case_count(const goldens *golden) {
    return json_array_size(json_object_get(golden->facts, "greedy"));
}

static int32_t read_ids(int32_t *ids, const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    return (int32_t)json_array_size(list);
}

golden_case golden_case_at(const goldens *golden, size_t index) {
    const json_t *facts = json_array_get(json_object_get(golden->facts, "greedy"), index);
    golden_case found = {.facts = facts};
    found.n_prompt = read_ids(found.tokens, json_object_get(facts, "prompt_ids"));
    found.n_answer = read_ids(found.tokens + found.n_prompt, json_object_get(facts, "ids"));
    const json_t *margins = json_object_get(facts, "margins");
    for (int32_t i = 0; i < found.n_answer; i++)
        found.margins[i] = (float)json_number_value(json_array_get(margins, i));
    return found;
}

golden_case golden_case_named(const goldens *golden, const char *name) {
    for (size_t i = 0; i < golden_case_count(golden); i++) {
        const golden_case found = golden_case_at(golden, i);
        if (strcmp(json_string_value(json_object_get(found.facts, "name")), name) == 0)
            return found;
    }
    fail_msg("no golden case is named %s", name);
    return (golden_case){0};
}
