#include "text/chat_format.h"

#include "text/view.h"

static const format_rules formats[CHAT_FORMAT_COUNT] = {
    [CHAT_GLM_4_5] = {"glm-4.5", "\n", "", "\n<think></think>", .always_clears = true,
                      .says_no_think = true, .strips_reasoning = true},
    [CHAT_GLM_4_7] = {"glm-4.7", "", "<think>", "</think>", .strips_reasoning = true},
    [CHAT_GLM_5_1] = {"glm-5.1", "", "<think>", "</think>", .fills_reasoning = true,
                      .bare_tools = true},
    [CHAT_GLM_5_2] =
        {"glm-5.2", "", "<think>", "<think></think>", {"Max", "High", "High"}, .bare_tools = true},
    [CHAT_GLM_5_3] = {"glm-5.3",
                      "",
                      "<think>",
                      "<think></think>",
                      {"Max", "High", "Low"},
                      .always_thinks = true,
                      .keeps_by_default = true,
                      .bare_tools = true},
    [CHAT_CHATML] = {.name = "chatml"},
    [CHAT_QWEN3] = {"qwen3", .no_reasoning = "<think>\n\n</think>\n\n", .always_clears = true},
    [CHAT_SMOLLM] = {"smollm",
                     .default_system =
                         "You are a helpful AI assistant named SmolLM, trained by Hugging Face"},
};

const format_rules *chat_format_rules(chat_format format) {
    return &formats[format];
}

const char *chat_format_name(chat_format format) {
    return formats[format].name;
}

gloam_status chat_format_named(chat_format *format, const char *name, gloam_error *error) {
    for (*format = 0; *format < CHAT_FORMAT_COUNT; ++*format)
        if (strcmp(name, formats[*format].name) == 0)
            return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT,
                "unknown chat format \"%s\": use glm-4.5 (also for 4.6), glm-4.7, glm-5.1, "
                "glm-5.2, glm-5.3, chatml, qwen3 or smollm",
                name);
}

static text_view string_or_nothing(const gguf *file, const char *key) {
    gguf_string string = gguf_string_of("");
    (void)gguf_get_string(&string, file, key, NULL);
    return (text_view){string.data, string.length};
}

chat_format chat_format_of(const gguf *file) {
    const text_view template = string_or_nothing(file, "tokenizer.chat_template");
    if (view_contains(template, formats[CHAT_SMOLLM].default_system))
        return CHAT_SMOLLM;
    if (view_contains(template, "<|im_start|>"))
        return view_contains(template, "</think>") ? CHAT_QWEN3 : CHAT_CHATML;
    if (view_contains(template, "Reasoning Effort"))
        return view_contains(template, "'low'") ? CHAT_GLM_5_3 : CHAT_GLM_5_2;
    if (view_contains(template, "tool_to_json"))
        return CHAT_GLM_5_1;
    if (view_contains(template, NO_THINK))
        return CHAT_GLM_4_5;
    if (view_contains(template, "<arg_key>"))
        return CHAT_GLM_4_7;
    const text_view architecture = string_or_nothing(file, "general.architecture");
    if (view_equals(architecture, view_of("glm4moe")))
        return CHAT_GLM_4_5;
    if (view_equals(architecture, view_of("qwen3moe")))
        return CHAT_QWEN3;
    if (view_equals(architecture, view_of("llama")))
        return CHAT_CHATML;
    return view_equals(architecture, view_of("glm-dsa")) ? CHAT_GLM_5_2 : CHAT_GLM_4_7;
}
