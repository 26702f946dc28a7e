/* An input is a byte of settings and a model's output. It reads alike however it is cut. */
#include "base/sizes.h"
#include "fuzz/support.h"
#include "text/chat/transcript.h"

enum {
    TURN_ENDS = 1 << 2,
    HAS_STOPS = 1 << 3,
    ONE_CALL = 1 << 4,
    HAS_NO_TOOLS = 1 << 5,
    HAS_JSON_CALLS = 1 << 6
};

static void read_output(transcript *t, uint8_t settings, text_view output, size_t piece) {
    static const char *const prompts[] = {"<think>", "</think>", "<|assistant|>", ""};
    static json_t *tools, *stops;
    if (!tools) {
        tools = json_load_file("tools.json", 0, NULL);
        stops = json_pack("[ssss]", "END", "ENDS", "\n\nQ", "\xE7\x8E\x8B<");
        REQUIRE(tools && stops);
    }
    *t = (transcript){.tools = settings & HAS_NO_TOOLS ? NULL : tools,
                      .stops = settings & HAS_STOPS ? stops : NULL,
                      .one_call = settings & ONE_CALL};
    transcript_start(t, NULL, settings & HAS_JSON_CALLS ? CHAT_QWEN3 : CHAT_GLM_4_7,
                     view_of(prompts[settings % COUNT_OF(prompts)]));
    for (size_t at = 0; at < output.length; at += piece) {
        const size_t n_blocks = t->n_blocks;
        const size_t n_sent = n_blocks > 0 ? t->blocks[n_blocks - 1].text.length : 0;
        const text_view next = {output.bytes + at, MIN(piece, output.length - at)};
        REQUIRE_OK(transcript_add(t, next, NULL));
        if (n_blocks > 0) {
            const text_view grown = view_of_buffer(&t->blocks[n_blocks - 1].text);
            REQUIRE(grown.length >= n_sent && utf8_is_valid(view_from(grown, n_sent)));
        }
    }
    REQUIRE_OK(transcript_finish(t, settings & TURN_ENDS, NULL));
}

static void compare(const block *whole, const block *cut) {
    REQUIRE(whole->kind == cut->kind && whole->is_void == cut->is_void);
    REQUIRE(view_equals(view_of_buffer(&whole->name), view_of_buffer(&cut->name)));
    REQUIRE(view_equals(view_of_buffer(&whole->text), view_of_buffer(&cut->text)));
    REQUIRE(utf8_is_valid(view_of_buffer(&whole->name)));
    REQUIRE(utf8_is_valid(view_of_buffer(&whole->text)));
    if (whole->kind != BLOCK_CALL)
        return;
    /* A call's arguments are JSON exactly when it is whole, so no client runs half of one. */
    json_t *arguments;
    python_json_read(&arguments, view_of_buffer(&whole->text), NULL);
    REQUIRE(json_is_object(arguments) == !whole->is_void);
    json_decref(arguments);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0)
        return 0;
    const text_view output = {(const char *)data + 1, size - 1};
    transcript whole, cut;
    read_output(&whole, data[0], output, size);
    read_output(&cut, data[0], output, 1 + 2 * (data[0] >> 7));
    REQUIRE(whole.n_blocks == cut.n_blocks && whole.n_calls == cut.n_calls);
    REQUIRE(whole.stop == cut.stop);
    for (size_t i = 0; i < whole.n_blocks; i++)
        compare(&whole.blocks[i], &cut.blocks[i]);
    transcript_free(&whole);
    transcript_free(&cut);
    return 0;
}
