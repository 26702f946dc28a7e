#include "text/chat/chat_format.h"

#include <assert.h>

#include "text/view.h"

#define CHATML_TAGS .role_start = "<|im_start|>", .role_end = "\n", .turn_end = "<|im_end|>\n"
#define GRANITE_TAGS                                                                               \
    .role_start = "<|start_of_role|>", .role_end = "<|end_of_role|>",                              \
    .turn_end = "<|end_of_text|>\n"

static const format_rules formats[CHAT_FORMAT_COUNT] = {
    [CHAT_GLM_4_5] = {"glm-4.5", "\n", "", "\n<think></think>", .always_clears = true,
                      .own_thinking = "\n<think>", .before_answer = "\n", .says_no_think = true,
                      .strips_reasoning = true},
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
                      .shows_images = true,
                      .always_thinks = true,
                      .keeps_by_default = true,
                      .sorts_results = true,
                      .bare_tools = true},
    [CHAT_CHATML] = {"chatml", CHATML_TAGS},
    [CHAT_QWEN3] = {"qwen3", CHATML_TAGS, .no_reasoning = "<think>\n\n</think>\n\n",
                    .own_thinking = "<think>\n", .before_answer = "\n\n", .always_clears = true},
    [CHAT_SMOLLM] = {"smollm", CHATML_TAGS,
                     .default_system =
                         "You are a helpful AI assistant named SmolLM, trained by Hugging Face"},
    [CHAT_GRANITE_3_0] = {"granite-3.0", GRANITE_TAGS, .lacks_tools = true},
    [CHAT_GRANITE_3_1] = {"granite-3.1", GRANITE_TAGS, .lacks_tools = true,
                          .default_system =
                              "Knowledge Cutoff Date: April 2024.\nToday's Date: %B %d, %Y.\n"
                              "You are Granite, developed by IBM. You are a helpful AI assistant."},
};

const format_rules *chat_format_rules(chat_format format) {
    return &formats[format];
}

const char *chat_format_name(chat_format format) {
    return formats[format].name;
}

chat_format chat_format_named(const char *name) {
    chat_format format = 0;
    while (format < CHAT_FORMAT_COUNT && strcmp(name, formats[format].name) != 0)
        format++;
    assert(format < CHAT_FORMAT_COUNT);
    return format;
}

chat_format chat_format_of(const gguf *file, chat_format fallback) {
    gguf_string stated = gguf_string_of("");
    (void)gguf_get_string(&stated, file, "tokenizer.chat_template", NULL);
    const text_view template = {stated.data, stated.length};
    if (view_contains(template, formats[CHAT_GRANITE_3_0].role_start))
        return view_contains(template, "Knowledge Cutoff") ? CHAT_GRANITE_3_1 : CHAT_GRANITE_3_0;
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
    return view_contains(template, "<arg_key>") ? CHAT_GLM_4_7 : fallback;
}
