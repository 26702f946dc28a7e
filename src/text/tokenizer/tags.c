#include "text/tokenizer/tags.h"

const char *tag_spelling(tag which) {
    static const char *const spellings[N_TAGS] = {"<think>",      "</think>",    "<tool_call>",
                                                  "</tool_call>", "<arg_key>",   "</arg_key>",
                                                  "<arg_value>",  "</arg_value>"};
    return which ? spellings[which - FIRST_TAG] : "";
}

tag_tokens tag_tokens_of(const tokenizer *vocab) {
    tag_tokens tokens;
    for (int i = 0; i < N_TAGS; i++)
        tokens.ids[i] = vocab ? tokenizer_find_added(vocab, tag_spelling(FIRST_TAG + i)) : NO_TOKEN;
    return tokens;
}

tag tag_of_token(const tag_tokens *tokens, int32_t token) {
    for (int i = 0; i < N_TAGS; i++)
        if (tokens->ids[i] == token)
            return FIRST_TAG + i;
    return NO_TAG;
}

size_t tagged_find(text_view tagged, size_t start) {
    while (start < tagged.length && !tag_of_byte(tagged.bytes[start]))
        start++;
    return start;
}

void tagged_spell(buffer *out, text_view tagged) {
    for (size_t start = 0; start < tagged.length;) {
        const size_t end = tagged_find(tagged, start);
        buffer_append(out, tagged.bytes + start, end - start);
        if (end < tagged.length)
            buffer_append_text(out, tag_spelling(tag_of_byte(tagged.bytes[end])));
        start = end + 1;
    }
}
