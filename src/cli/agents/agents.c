#include "cli/agents/agents.h"

#include <stdlib.h>

#include "base/sizes.h"

/* A long prompt can take hours on a CPU. */
enum { TIMEOUT_MS = 24 * 3600 * 1000, MOST_OUTPUT_TOKENS = 32000 };

/* Agents keep this much of the context free for an answer. */
static int32_t output_tokens(const agent_server *server) {
    return MIN(MOST_OUTPUT_TOKENS, server->context / 4);
}

/* Codex and OpenCode send no image unless they are told that the model reads them. */
static json_t *input_modalities(const agent_server *server) {
    return json_pack("[s s*]", "text", server->has_vision ? "image" : NULL);
}

static void set_each(json_t **object, const char *names, json_t *value) {
    for (size_t length; *names; names += length + (names[length] == ' ')) {
        length = strcspn(names, " ");
        if (json_object_setn(*object, names, length, value) != 0) {
            json_decref(*object);
            *object = NULL;
        }
    }
    json_decref(value);
}

/* Variables in the user's settings override the environment, and --settings overrides those. */
static agent_setup write_claude(const agent_server *server) {
    json_t *variables = json_pack(
        "{ss ss so so ss ss}", "ANTHROPIC_BASE_URL", server->url, "ANTHROPIC_AUTH_TOKEN",
        server->key, "CLAUDE_CODE_MAX_CONTEXT_TOKENS", json_sprintf("%d", server->context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS", json_sprintf("%d", output_tokens(server)),
        "API_FORCE_IDLE_TIMEOUT", "0", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    set_each(&variables,
             "ANTHROPIC_MODEL ANTHROPIC_DEFAULT_HAIKU_MODEL ANTHROPIC_DEFAULT_SONNET_MODEL "
             "ANTHROPIC_DEFAULT_OPUS_MODEL CLAUDE_CODE_SUBAGENT_MODEL",
             json_incref(server->model));
    set_each(&variables, "API_TIMEOUT_MS CLAUDE_STREAM_IDLE_TIMEOUT_MS",
             json_sprintf("%d", TIMEOUT_MS));
    set_each(&variables,
             "ANTHROPIC_API_KEY CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX "
             "CLAUDE_CODE_USE_FOUNDRY CLAUDE_CODE_USE_ANTHROPIC_AWS "
             "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD CLAUDE_CODE_USE_GATEWAY",
             json_string(""));
    return (agent_setup){json_pack("[ss]", "--settings", server->file), variables,
                         json_pack("{sO}", "env", variables)};
}

/* Codex offers apply_patch only to a model in its catalog, whose entry must bring instructions. */
static const char codex_instructions[] =
    "You are a coding agent. You work in the user's terminal, on the files of their project.\n\n"
    "Carry the task through to its end. Read the code before you change it, follow its style and "
    "any AGENTS.md, and keep changes to what the task needs. Run the relevant tests. Never discard "
    "the user's own changes, and do not commit unless you are asked to. Finish with a short "
    "account "
    "of what you did, and of what you could not check.\n\n"
    "Edit files with the apply_patch tool. Paths are relative, and a patch looks like this:\n\n"
    "*** Begin Patch\n*** Add File: new.txt\n+its first line\n*** Update File: src/old.py\n"
    "@@ def greet():\n     name = ask()\n-    print(\"Hi\")\n+    print(\"Hello\", name)\n"
    "*** Delete File: unused.txt\n*** End Patch\n";

static json_t *codex_catalog(const agent_server *server) {
    // clang-format off
    return json_pack("{s[{sO sO ss s[] ss ss sb si sb ss s{ss si} si s[] so sb}]}", "models",
        "slug", server->model,
        "display_name", server->model,
        "base_instructions", codex_instructions,
        "supported_reasoning_levels",
        "shell_type", "unified_exec",
        "visibility", "list",
        "supported_in_api", true,
        "priority", 0,
        "support_verbosity", false,
        "apply_patch_tool_type", "freeform",
        "truncation_policy", "mode", "tokens", "limit", MIN(10000, server->context / 8),
        "context_window", server->context,
        "experimental_supported_tools",
        "input_modalities", input_modalities(server),
        "supports_parallel_tool_calls", true);
    // clang-format on
}

/* Takes over the value, whose JSON is also TOML. */
static json_t *codex_setting(const char *name, json_t *value) {
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    json_t *argument = text ? json_sprintf("--config=%s=%s", name, text) : NULL;
    free(text);
    json_decref(value);
    return argument;
}

static agent_setup write_codex(const agent_server *server) {
    json_t *arguments = json_pack(
        "[ooooo o]", codex_setting("model", json_incref(server->model)),
        codex_setting("model_provider", json_string("gloam")),
        codex_setting("model_catalog_json", json_string(server->file)),
        codex_setting("model_context_window", json_integer(server->context)),
        codex_setting("web_search", json_string("disabled")),
        json_sprintf(
            "--config=model_providers.gloam={name=\"gloam\", base_url=\"%s/v1\", "
            "env_key=\"GLOAM_API_KEY\", wire_api=\"responses\", stream_idle_timeout_ms=%d}",
            server->url, TIMEOUT_MS));
    return (agent_setup){arguments, json_pack("{ss}", "GLOAM_API_KEY", server->key),
                         codex_catalog(server)};
}

/* OpenCode merges these settings over the user's own. */
static agent_setup write_opencode(const agent_server *server) {
    // clang-format off
    json_t *settings = json_pack(
        "{ss ss s{s{ss ss s{so ss sb si} s{s{sO sb sb sb s{so s[s]} s{si si}}}}}}",
        "model", "gloam/local",
        "small_model", "gloam/local",
        "provider", "gloam",
            "npm", "@ai-sdk/openai-compatible",
            "name", "gloam",
            "options", "baseURL", json_sprintf("%s/v1", server->url), "apiKey", server->key,
                       "timeout", false, "chunkTimeout", TIMEOUT_MS,
            "models", "local", "name", server->model, "tool_call", true, "reasoning", true,
                      "attachment", server->has_vision,
                      "modalities", "input", input_modalities(server), "output", "text",
                      "limit", "context", server->context, "output", output_tokens(server));
    // clang-format on
    char *text = json_dumps(settings, JSON_COMPACT);
    const agent_setup setup = {json_array(), json_pack("{ss}", "OPENCODE_CONFIG_CONTENT", text),
                               json_null()};
    free(text);
    json_decref(settings);
    return setup;
}

const agent claude_agent = {"claude", write_claude}, codex_agent = {"codex", write_codex},
            opencode_agent = {"opencode", write_opencode};
