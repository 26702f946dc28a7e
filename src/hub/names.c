#include "hub/names.h"

#include <stdio.h>
#include <strings.h>

#include "base/sizes.h"

#define PREFIX "hf:"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

typedef struct {
    const char *name, *repository, *quant;
} short_name;

static const short_name short_names[] = {
    {"glm-4.7-flash", "unsloth/GLM-4.7-Flash-GGUF", "Q4_K_M"},
    {"glm-4.5-air", "unsloth/GLM-4.5-Air-GGUF", "Q4_K_M"},
    {"glm-5.2", "unsloth/GLM-5.2-GGUF", "UD-Q4_K_XL"},
    {"glm-5.3-flash", "unsloth/GLM-5.3-Flash-GGUF", "UD-Q4_K_XL"},
    {"smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", ""},
};

static const short_name *find_short_name(const char *text) {
    const size_t length = strcspn(text, ":");
    for (size_t i = 0; i < COUNT_OF(short_names); i++)
        if (strlen(short_names[i].name) == length &&
            strncasecmp(text, short_names[i].name, length) == 0)
            return &short_names[i];
    return NULL;
}

const char *hub_short_name(size_t i) {
    return i < COUNT_OF(short_names) ? short_names[i].name : NULL;
}

bool hub_is_name(const char *text) {
    return view_starts_with(view_of(text), view_of(PREFIX)) || find_short_name(text);
}

/* Where the word at `text` ends, or NULL if there is none. */
static const char *skip_word(const char *text) {
    const size_t length = strspn(text, NAME_CHARACTERS);
    return length > 0 && text[0] != '.' ? text + length : NULL;
}

static const char *skip_repository(const char *text) {
    const char *slash = skip_word(text);
    return slash && *slash == '/' ? skip_word(slash + 1) : NULL;
}

gloam_status hub_parse_name(hub_name *name, const char *text, gloam_error *error) {
    const short_name *known = find_short_name(text);
    const char *start =
        text + (view_starts_with(view_of(text), view_of(PREFIX)) ? strlen(PREFIX) : 0);
    const char *colon = known ? text + strlen(known->name) : skip_repository(start);
    const char *end = colon && *colon == ':' ? skip_word(colon + 1) : colon;
    if (!end || *end || end - text >= MAX_NAME_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "'%.200s' is neither hf:OWNER/REPO[:QUANT] nor a short name such as %s", text,
                    short_names[0].name);
    const text_view repository =
        known ? view_of(known->repository) : (text_view){start, (size_t)(colon - start)};
    snprintf(name->repository, sizeof name->repository, "%.*s", (int)repository.length,
             repository.bytes);
    snprintf(name->quant, sizeof name->quant, "%s", *colon ? colon + 1 : known ? known->quant : "");
    name->is_quant_open = !*colon && name->quant[0];
    return GLOAM_OK;
}

void hub_format_name(char *text, size_t size, const hub_name *name) {
    const char *prefix = PREFIX, *start = name->repository;
    for (size_t i = 0; i < COUNT_OF(short_names); i++)
        if (strcmp(short_names[i].repository, name->repository) == 0) {
            prefix = "";
            start = short_names[i].name;
        }
    snprintf(text, size, "%s%s%s%s", prefix, start, name->quant[0] ? ":" : "", name->quant);
}

bool hub_set_quant(hub_name *name, text_view quant) {
    const char *end = skip_word(quant.bytes);
    if (!end || end < quant.bytes + quant.length ||
        sizeof PREFIX + strlen(name->repository) + quant.length >= MAX_NAME_BYTES)
        return false;
    snprintf(name->quant, sizeof name->quant, "%.*s", (int)quant.length, quant.bytes);
    name->is_quant_open = false;
    return true;
}
