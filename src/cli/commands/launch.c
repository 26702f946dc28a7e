/* `gloam launch`: a server in this process, which lasts as long as the agent that it starts. */
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/os/child.h"
#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/process.h"
#include "base/os/signals.h"
#include "base/os/thread.h"
#include "cli/agents/agents.h"
#include "cli/commands/commands.h"
#include "cli/commands/serve.h"
#include "cli/models/catalog.h"
#include "cli/models/load.h"
#include "text/file.h"

#define LOOPBACK "127.0.0.1"

enum { KEY_BYTES = 24, KEY_DIGITS = 2 * KEY_BYTES, SMALL_CONTEXT = 32768 };

static const double POLL_SECONDS = 0.05;

typedef struct {
    const agent *chosen;
    options args; /* With the model, the host and the key filled in. */
    buffer model_name, key;
    buffer key_path, log_path, setup_path;
    loaded_model loaded;

    int64_t child;
    os_thread *watcher;
    const atomic_bool *is_signalled;
    atomic_bool has_ended; /* The agent has ended, with `exit_status`. */
    int exit_status, saved_stderr;
} launch;

static gloam_status name_files(launch *self, gloam_error *error) {
    buffer folder = {0};
    gloam_status status = serve_cache_folder(&folder, &self->args, error);
    buffer_append_text(&folder, "/launch");
    if (status == GLOAM_OK)
        status = os_make_private_folder(buffer_text(&folder), error);
    buffer_format(&self->key_path, "%s/key", buffer_text(&folder));
    buffer_format(&self->log_path, "%s/server.log", buffer_text(&folder));
    /* An agent may change its folder before it reads the setup's file. */
    if (status == GLOAM_OK)
        status = os_real_path(&self->setup_path, buffer_text(&folder), error);
    buffer_format(&self->setup_path, "/%s-%" PRId64 ".json", self->chosen->program,
                  os_process_id());
    buffer_free(&folder);
    TRY(status);
    return self->key_path.failed || self->log_path.failed ? FAIL_MEMORY(error)
                                                          : buffer_status(&self->setup_path, error);
}

/* The key is kept from one launch to the next, since the prefix cache is private to a key. */
static gloam_status read_key(launch *self, gloam_error *error) {
    buffer *key = &self->key;
    if (text_read_file(key, self->key_path.data, 1 << 20, NULL) == GLOAM_OK &&
        key->length == KEY_DIGITS && strspn(key->data, "0123456789abcdef") == KEY_DIGITS)
        return GLOAM_OK;
    uint8_t bytes[KEY_BYTES];
    char digits[KEY_DIGITS + 1];
    if (sodium_init() < 0)
        return FAIL(error, GLOAM_ERROR_IO, "cannot start libsodium");
    randombytes_buf(bytes, sizeof bytes);
    buffer_truncate(key, 0);
    buffer_append_text(key, sodium_bin2hex(digits, sizeof digits, bytes, sizeof bytes));
    TRY(buffer_status(key, error));
    return os_write_file(self->key_path.data, digits, KEY_DIGITS, OS_PRIVATE | OS_WAIT, error);
}

/* A proxy would see the prompts, and could not reach the server. */
static json_t *without_proxy(const char *name, const char *other_spelling) {
    const char *hosts =
        os_environment(name) ? os_environment(name) : os_environment(other_spelling);
    if (hosts && strcmp(hosts, "*") == 0)
        return json_sprintf("%s=*", name);
    return json_sprintf("%s=%s%s" LOOPBACK, name, hosts ? hosts : "", hosts ? "," : "");
}

static void append_pointer(buffer *list, const char *text) {
    buffer_append(list, (const void *)&text, sizeof text);
}

static void append_texts(buffer *list, const json_t *texts) {
    list->failed |= !texts;
    for (size_t i = 0; i < json_array_size(texts); i++)
        append_pointer(list, json_string_value(json_array_get(texts, i)));
}

static gloam_status start_child(launch *self, const agent_setup *setup, gloam_error *error) {
    buffer arguments = {0}, variables = {.failed = !setup->variables};
    append_pointer(&arguments, self->chosen->program);
    append_texts(&arguments, setup->arguments);
    for (char **argument = self->args.passed_on; argument && *argument; argument++)
        append_pointer(&arguments, *argument);
    append_pointer(&arguments, NULL);

    json_t *value, *lines = json_pack("[oo]", without_proxy("no_proxy", "NO_PROXY"),
                                      without_proxy("NO_PROXY", "no_proxy"));
    const char *name;
    json_object_foreach(setup->variables, name, value) {
        json_t *line = json_sprintf("%s=%s", name, json_string_value(value));
        variables.failed |= json_array_append_new(lines, line) != 0;
    }
    append_texts(&variables, lines);
    append_pointer(&variables, NULL);

    const gloam_status status = arguments.failed || variables.failed
                                    ? FAIL_MEMORY(error)
                                    : os_child_start(&self->child, (const char **)arguments.data,
                                                     (const char **)variables.data, error);
    json_decref(lines);
    buffer_free(&arguments);
    buffer_free(&variables);
    return status;
}

static gloam_status write_setup_file(const launch *self, const json_t *file, gloam_error *error) {
    if (json_is_null(file))
        return GLOAM_OK;
    char *text = json_dumps(file, JSON_COMPACT);
    const gloam_status status =
        text ? os_write_file(self->setup_path.data, text, strlen(text), OS_PRIVATE, error)
             : FAIL_MEMORY(error);
    free(text);
    return status;
}

/* A signal to end is passed on, and the server stays until the agent has gone. */
static void watch_child(void *user) {
    launch *self = user;
    for (bool has_asked = false; !os_child_has_ended(&self->exit_status, self->child);) {
        if (*self->is_signalled && !has_asked) {
            os_terminate(self->child);
            has_asked = true;
        }
        clock_sleep(POLL_SECONDS);
    }
    self->has_ended = true;
}

static gloam_status start_agent(void *user, os_address address, gloam_error *error) {
    launch *self = user;
    char url[128];
    snprintf(url, sizeof url, "http://" LOOPBACK ":%s", address.port);
    const char *name = self->args.alias ? self->args.alias : self->loaded.model->name;
    const agent_server target = {url,
                                 self->key.data,
                                 json_of_any_bytes(view_of(name)),
                                 engine_plan_of(self->loaded.engine)->context,
                                 self->setup_path.data,
                                 self->loaded.model->vision_file != NULL};
    if (target.context < SMALL_CONTEXT)
        fprintf(stderr, "gloam: warning: %d tokens of context are few for an agent; see -c\n",
                target.context);
    fprintf(stderr, "gloam: starting %s; the server's log is %s\n", self->chosen->program,
            self->log_path.data);
    const agent_setup setup = self->chosen->make_setup(&target);
    gloam_status status = write_setup_file(self, setup.file, error);
    if (status == GLOAM_OK)
        status = start_child(self, &setup, error);
    json_decref(setup.arguments);
    json_decref(setup.variables);
    json_decref(setup.file);
    json_decref(target.model);
    TRY(status);
    self->saved_stderr = os_divert_errors(self->log_path.data);
    return os_thread_start(&self->watcher, watch_child, self, error);
}

static gloam_status serve_agent(server *listener, const options *args, void *user,
                                gloam_error *error) {
    launch *self = user;
    gloam_status status = serve_load(&self->loaded, args->model, args, error);
    if (status == GLOAM_OK) {
        self->is_signalled = os_catch_signals(OS_TERMINATE | OS_HANGUP | OS_UNLESS_IGNORED);
        status = server_run(listener, &self->loaded, &self->has_ended, error);
    }
    if (self->child && !self->has_ended)
        os_terminate(self->child);
    os_thread_join(self->watcher);
    os_restore_errors(self->saved_stderr);
    os_remove(self->setup_path.data);
    engine_close(self->loaded.engine);
    model_close(self->loaded.model);
    return status;
}

static gloam_status prepare_and_serve(launch *self, gloam_error *error) {
    options *args = &self->args;
    if (!os_has_program(self->chosen->program))
        return FAIL(error, GLOAM_ERROR_IO, "%s is not installed: no folder of PATH has it",
                    self->chosen->program);
    if (!args->model) {
        TRY(catalog_find(&self->model_name, NULL, error));
        args->model = self->model_name.data;
    }
    TRY(name_files(self, error));
    TRY(read_key(self, error));
    args->host = LOOPBACK;
    args->api_keys = (text_list){{self->key.data}, 1};
    return serve_with(serve_agent, args, start_agent, self, error);
}

/* If the agent fails, this exits with its status. */
static gloam_status launch_agent(const agent *chosen, const options *args, gloam_error *error) {
    launch self = {chosen, *args, .saved_stderr = -1};
    const gloam_status status = prepare_and_serve(&self, error);
    buffer_free(&self.model_name);
    buffer_free(&self.key);
    buffer_free(&self.key_path);
    buffer_free(&self.log_path);
    buffer_free(&self.setup_path);
    if (status == GLOAM_OK && self.exit_status != 0)
        exit(self.exit_status);
    return status;
}

gloam_status command_launch_claude(const options *args, gloam_error *error) {
    return launch_agent(&claude_agent, args, error);
}

gloam_status command_launch_codex(const options *args, gloam_error *error) {
    return launch_agent(&codex_agent, args, error);
}

gloam_status command_launch_opencode(const options *args, gloam_error *error) {
    return launch_agent(&opencode_agent, args, error);
}
