#include "cli/commands/chat_commands.h"

#include <ctype.h>
#include <sodium.h>

#include "base/os/file.h"
#include "base/os/process.h"
#include "base/sizes.h"
#include "cli/arguments/suggest.h"
#include "cli/arguments/value.h"
#include "text/json.h"
#include "text/utf8.h"

/* Models read these in a message. */
#define MODEL_SWITCHES "/nothink|/no_think|/think"

static json_t *system_message(const chat_state *chat) {
    json_t *first = json_array_get(chat->session->chat.messages, 0);
    return member_is(first, "role", "system") ? first : NULL;
}

static gloam_status clear(chat_state *chat, text_view unused, gloam_error *error) {
    (void)unused, (void)error;
    session_keep_messages(chat->session, system_message(chat) ? 1 : 0);
    chat->session->n_sent_images = chat->session->images.count;
    return GLOAM_OK;
}

static gloam_status leave(chat_state *chat, text_view unused, gloam_error *error) {
    (void)unused, (void)error;
    chat->has_ended = true;
    return GLOAM_OK;
}

static gloam_status set_system(chat_state *chat, text_view text, gloam_error *error) {
    json_t *messages = chat->session->chat.messages, *old = system_message(chat);
    if (text.length == 0) {
        fprintf(stderr, "%s\n",
                old ? json_string_value(json_object_get(old, "content"))
                    : "There is no system message.");
        return GLOAM_OK;
    }
    const size_t n_before = json_array_size(messages);
    TRY(session_add_message(chat->session, "system", text, error));
    json_t *added = json_array_get(messages, n_before);
    const int outcome = (old ? json_array_set : json_array_insert)(messages, 0, added);
    json_array_remove(messages, json_array_size(messages) - 1);
    return outcome == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

static json_t *image_part(const image *picture) {
    const size_t size = sodium_base64_ENCODED_LEN(picture->size, sodium_base64_VARIANT_ORIGINAL);
    const char *type = picture->file[0] == 0xFF ? "jpeg" : picture->file[0] == 'R' ? "webp" : "png";
    buffer url = {0};
    buffer_format(&url, "data:image/%s;base64,", type);
    char *digits = buffer_extend(&url, size);
    if (digits)
        sodium_bin2base64(digits, size, picture->file, picture->size,
                          sodium_base64_VARIANT_ORIGINAL);
    json_t *part =
        json_pack("{ss s{ss}}", "type", "image_url", "image_url", "url", digits ? url.data : NULL);
    buffer_free(&url);
    return part;
}

/* A message's images, which all come before its text, become parts as in a chat completion. */
static json_t *saved_form(json_t *message, const image_list *images) {
    const json_t *entries = json_object_get(message, "images");
    if (!entries)
        return json_incref(message);
    json_t *parts =
        json_pack("[{ss sO}]", "type", "text", "text", json_object_get(message, "content"));
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *index = json_object_get(json_array_get(entries, i), "index");
        if (json_array_insert_new(parts, i,
                                  image_part(images->at[json_integer_value(index)].image)) != 0) {
            json_decref(parts);
            return NULL;
        }
    }
    return json_pack("{ss so}", "role", "user", "content", parts);
}

static gloam_status write_chat(const chat_state *chat, const char *path, gloam_error *error) {
    if (os_exists(path) && strcmp(path, buffer_text(&chat->saved_path)) != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s exists already: name another file", path);
    buffer text = {0};
    buffer_append_text(&text, "{\"messages\": ");
    json_t *saved = json_array();
    for (size_t i = 0; i < json_array_size(chat->session->chat.messages); i++)
        text.failed |=
            json_array_append_new(saved, saved_form(json_array_get(chat->session->chat.messages, i),
                                                    &chat->session->images)) != 0;
    if (!text.failed)
        python_json_write(&text, saved);
    json_decref(saved);
    buffer_append_text(&text, "}\n");
    gloam_status status = buffer_status(&text, error);
    if (status == GLOAM_OK &&
        os_write_file(path, text.data, text.length, OS_PRIVATE | OS_DURABLE, error) != GLOAM_OK)
        status = GLOAM_ERROR_INPUT; /* Another name may do, so the chat must go on. */
    buffer_free(&text);
    return status;
}

/* Most terminals put quotes around the name of a file that is dropped on them. */
static buffer path_of(text_view name) {
    const char first = name.bytes[0];
    if (name.length > 2 && (first == '"' || first == '\'') && name.bytes[name.length - 1] == first)
        name = (text_view){name.bytes + 1, name.length - 2};
    const bool is_in_home = view_starts_with(name, view_of("~/")) && os_home_folder();
    buffer path = {0};
    buffer_append_text(&path, is_in_home ? os_home_folder() : "");
    buffer_append(&path, name.bytes + is_in_home, name.length - is_in_home);
    return path;
}

/* Those of macOS escape its spaces instead. A backslash also separates folders on Windows, so the
 * plain name is taken only if it is the one that exists. */
static void remove_escapes(buffer *path) {
    buffer plain = {0};
    for (size_t i = 0; i < path->length; i++) {
        i += path->data[i] == '\\' && i + 1 < path->length;
        buffer_append(&plain, path->data + i, 1);
    }
    const bool is_meant = !os_exists(buffer_text(path)) && os_exists(buffer_text(&plain));
    buffer_free(is_meant ? path : &plain);
    if (is_meant)
        *path = plain;
}

/* Another file may do, so every failure lets the chat go on. */
static gloam_status attach_image(chat_state *chat, text_view name, gloam_error *error) {
    if (name.length == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "/image needs the name of a file");
    buffer path = path_of(name);
    remove_escapes(&path);
    const gloam_status status = session_attach_image(chat->session, buffer_text(&path), error);
    buffer_free(&path);
    return status == GLOAM_OK ? GLOAM_OK : GLOAM_ERROR_INPUT;
}

static gloam_status save(chat_state *chat, text_view name, gloam_error *error) {
    if (name.length == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "/save needs the name of a file");
    buffer path = path_of(name);
    const gloam_status status =
        path.failed ? FAIL_MEMORY(error) : write_chat(chat, path.data, error);
    buffer_free(status == GLOAM_OK ? &chat->saved_path : &path);
    TRY(status);
    chat->saved_path = path;
    fprintf(stderr, "Saved the chat in %s.\n", path.data);
    return GLOAM_OK;
}

static gloam_status show_help(chat_state *, text_view, gloam_error *);

static const struct {
    const char *names; /* The others are Ollama's and llama.cpp's. */
    const char *operand, *help;
    gloam_status (*run)(chat_state *, text_view operand, gloam_error *);
} commands[] = {
    {"/clear", "", "Forget the chat, but keep the system message", clear},
    {"/system", "[TEXT]", "Set the system message, or show it", set_system},
    {"/image", "FILE", "Put a picture before the next message", attach_image},
    {"/save", "FILE", "Write the chat as JSON", save},
    {"/help|/?", "", "Show this list", show_help},
    {"/exit|/bye|/quit", "", "Leave, as Ctrl-D does", leave},
};

static gloam_status show_help(chat_state *chat, text_view unused, gloam_error *error) {
    (void)chat, (void)unused, (void)error;
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        const int length = (int)strcspn(commands[i].names, "|");
        fprintf(stderr, "  %.*s %-*s %s\n", length, commands[i].names, 15 - length,
                commands[i].operand, commands[i].help);
    }
    fputs("End a line with \\ to go on in the next. To send a message that looks like a command,\n"
          "start it with a space.\n",
          stderr);
    return GLOAM_OK;
}

/* A slash and a word that start the entry. It is empty for a path or a comment in C. */
static text_view command_name(text_view entry) {
    size_t end = 1;
    while (end < entry.length &&
           (isalnum((unsigned char)entry.bytes[end]) || strchr("_-?", entry.bytes[end])))
        end++;
    const bool is_word = end >= entry.length || isspace((unsigned char)entry.bytes[end]);
    return (text_view){entry.bytes, view_starts_with(entry, view_of("/")) && is_word ? end : 0};
}

bool chat_is_command(text_view entry) {
    const text_view name = command_name(entry);
    if (view_contains(utf8_strip(entry), "\n"))
        return view_equals(name, view_of("/system"));
    return name.length > 0 && !value_is_among(name, MODEL_SWITCHES, false);
}

gloam_status chat_run_command(chat_state *chat, text_view entry, gloam_error *error) {
    const text_view name = command_name(entry), operand = utf8_strip(view_from(entry, name.length));
    suggestion nearest = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        suggestion_consider(&nearest, commands[i].names);
        if (!value_is_among(name, commands[i].names, false))
            continue;
        if (operand.length > 0 && !commands[i].operand[0])
            return FAIL(error, GLOAM_ERROR_INPUT, "nothing may follow %.*s", (int)name.length,
                        name.bytes);
        return commands[i].run(chat, operand, error);
    }
    if (nearest.nearest.length > 0)
        return suggestion_fail(&nearest, "command", error);
    return FAIL(error, GLOAM_ERROR_INPUT, "unknown command '%.*s'; /help lists them",
                (int)MIN(name.length, 100), name.bytes);
}
