#include "hub/settings.h"

#include <strings.h>

#include "base/os/process.h"
#include "text/file.h"
#include "text/utf8.h"

enum { MAX_TOKEN_FILE_BYTES = 1 << 20 };

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* Several variables have an older name that is still read. */
static const char *either_variable(const char *name, const char *old_name) {
    return os_environment(name) ? os_environment(name) : os_environment(old_name);
}

static bool is_true(const char *value) {
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

/* The value of the $NAME or ${NAME} that the text starts with, and the length of that. */
static const char *variable_at(size_t *length, const char *text) {
    if (text[0] != '$')
        return NULL;
    const size_t n_braces = text[1] == '{';
    const char *start = text + 1 + n_braces;
    const size_t name_length = strspn(start, NAME_CHARACTERS);
    char name[256];
    snprintf(name, sizeof name, "%.*s", (int)name_length, start);
    *length = 1 + name_length + 2 * n_braces;
    return n_braces && start[name_length] != '}' ? NULL : os_environment(name);
}

/* Writes `base` and then `suffix`, with a leading ~ and variables expanded. Service files and .env
 * files pass those on as they were typed. */
static gloam_status set_path(char path[OS_MAX_PATH], const char *base, const char *suffix,
                             gloam_error *error) {
    buffer expanded = {0};
    /* A separator, like the end of the text, leaves no name after it. */
    if (base[0] == '~' && !*os_file_name((char[]){base[1], '\0'})) {
        if (!os_home_folder())
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "set HF_HOME to a folder for the cache of models");
        buffer_append_text(&expanded, os_home_folder());
        base++;
    }
    for (size_t length = 0; *base; base += length) {
        const char *value = variable_at(&length, base);
        length = value ? length : 1;
        buffer_append(&expanded, value ? value : base, value ? strlen(value) : 1);
    }
    gloam_status status = buffer_status(&expanded, error);
    if (snprintf(path, OS_MAX_PATH, "%s%s", buffer_text(&expanded), suffix) >= OS_MAX_PATH)
        status = FAIL(error, GLOAM_ERROR_INPUT, "the path %.100s... is too long", path);
    buffer_free(&expanded);
    return status;
}

static gloam_status read_folders(hub_settings *settings, gloam_error *error) {
    const char *home = os_environment("HF_HOME"), *caches = os_environment("XDG_CACHE_HOME");
    const char *cache = either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    if (!home && !caches && !os_home_folder())
        home = cache;
    TRY(home ? set_path(settings->home, home, "", error)
             : set_path(settings->home, caches ? caches : "~/.cache", "/huggingface", error));
    return set_path(settings->cache, cache ? cache : settings->home, cache ? "" : "/hub", error);
}

gloam_status hub_settings_read(hub_settings *settings, gloam_error *error) {
    const char *given = os_environment("HF_ENDPOINT");
    text_view endpoint = utf8_strip(view_of(given ? given : "https://huggingface.co"));
    while (view_ends_with(endpoint, view_of("/")))
        endpoint.length--;
    snprintf(settings->endpoint, sizeof settings->endpoint, "%.*s", (int)endpoint.length,
             endpoint.bytes);
    settings->is_offline = is_true(either_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
    return read_folders(settings, error);
}

/* The token goes into a header, so it must be one line. */
static gloam_status take_token(buffer *token, text_view saved, const char *source,
                               gloam_error *error) {
    const text_view text = utf8_strip(saved);
    if (view_contains(text, "\n") || view_contains(text, "\r"))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s has more than one line", source);
    buffer_append(token, text.bytes, text.length);
    return buffer_status(token, error);
}

gloam_status hub_read_token(buffer *token, const hub_settings *settings, gloam_error *error) {
    if (is_true(os_environment("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return GLOAM_OK;
    const char *given = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    TRY(take_token(token, view_of(given ? given : ""), "HF_TOKEN", error));
    if (token->length > 0)
        return GLOAM_OK;

    char path[OS_MAX_PATH];
    const char *named = os_environment("HF_TOKEN_PATH");
    TRY(set_path(path, named ? named : settings->home, named ? "" : "/token", error));
    if (!os_exists(path))
        return GLOAM_OK;
    buffer saved = {0};
    gloam_status status = text_read_file(&saved, path, MAX_TOKEN_FILE_BYTES, error);
    if (status == GLOAM_OK)
        status = take_token(token, view_of_buffer(&saved), path, error);
    buffer_free(&saved);
    return status;
}
