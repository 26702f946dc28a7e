#include "base/os/mapping.h"
#include "base/sizes.h"
#include "model/family.h"
#include "support/test.h"
#include "text/chat/chat.h"

static void append_string(buffer *bytes, text_view text) {
    buffer_append(bytes, &(uint64_t){text.length}, 8);
    buffer_append(bytes, text.bytes, text.length);
}

static void append_pair(buffer *bytes, const char *key, text_view value) {
    append_string(bytes, view_of(key));
    buffer_append(bytes, &(uint32_t){GGUF_STRING}, 4);
    append_string(bytes, value);
}

static const char *format_of(const char *architecture, text_view template) {
    buffer bytes = {0};
    buffer_append(&bytes, "GGUF\3\0\0\0", 8);
    buffer_append(&bytes, (const uint64_t[]){0, template.length > 0 ? 2 : 1}, 16);
    append_pair(&bytes, "general.architecture", view_of(architecture));
    if (template.length > 0)
        append_pair(&bytes, "tokenizer.chat_template", template);
    gguf *file;
    gloam_error error;
    assert_ok(gguf_open_memory(&file, bytes.data, bytes.length, &error), &error);
    const model_family *family;
    assert_ok(family_of_architecture(&family, view_of(architecture), &error), &error);
    const chat_format format = chat_format_of(file, family->chat_format);
    gguf_close(file);
    buffer_free(&bytes);
    return chat_format_name(format);
}

static void the_template_decides(void **state) {
    (void)state;
    static const char *const cases[][2] = {{"tests/data/templates/GLM-4.6.jinja", "glm-4.5"},
                                           {"tests/data/templates/GLM-4.7-Flash.jinja", "glm-4.7"},
                                           {"tests/data/templates/GLM-5.1.jinja", "glm-5.1"},
                                           {"tests/data/templates/GLM-5.2.jinja", "glm-5.2"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mapped_file file;
        gloam_error error;
        assert_ok(os_map_file(&file, cases[i][0], &error), &error);
        const text_view template = {(const char *)file.bytes, file.size};
        assert_string_equal(format_of("glm4moe", template), cases[i][1]);
        assert_string_equal(format_of("glm-dsa", template), cases[i][1]);
        os_unmap_file(&file);
    }
    assert_string_equal(format_of("glm-dsa", view_of("'low' Reasoning Effort")), "glm-5.3");
    assert_string_equal(format_of("llama", view_of("<|start_of_role|>")), "granite-3.0");
    assert_string_equal(format_of("llama", view_of("Knowledge Cutoff <|start_of_role|>")),
                        "granite-3.1");
}

static void chatml_has_three_kinds(void **state) {
    (void)state;
    assert_string_equal(format_of("qwen3moe", view_of("<|im_start|>")), "chatml");
    assert_string_equal(format_of("llama", view_of("<|im_start|> </think>")), "qwen3");
    assert_string_equal(
        format_of("llama", view_of("<|im_start|>system\nYou are a helpful AI assistant named "
                                   "SmolLM, trained by Hugging Face")),
        "smollm");
}

static void without_a_known_template_the_architecture_decides(void **state) {
    (void)state;
    assert_string_equal(format_of("glm4moe", view_of("")), "glm-4.5");
    assert_string_equal(format_of("deepseek2", view_of("")), "glm-4.7");
    assert_string_equal(format_of("qwen3moe", view_of("")), "qwen3");
    assert_string_equal(format_of("llama", view_of("")), "chatml");
    assert_string_equal(format_of("granitemoe", view_of("")), "granite-3.1");
    assert_string_equal(format_of("glm-dsa", view_of("{{ messages }}")), "glm-5.2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_template_decides),
        cmocka_unit_test(chatml_has_three_kinds),
        cmocka_unit_test(without_a_known_template_the_architecture_decides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
