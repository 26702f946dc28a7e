#include "text/tokenizer/splitter.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "text/utf8.h"

/* Unicode's White_Space, spelt out because PCRE2's \s also matches U+180E. */
#define W                                                                                          \
    "\\t-\\r \\x{85}\\x{A0}\\x{1680}\\x{2000}-\\x{200A}\\x{2028}\\x{2029}\\x{202F}\\x{205F}"       \
    "\\x{3000}"
#define CONTRACTION "'s|'t|'re|'ve|'m|'ll|'d"
#define OTHER "[^" W "\\p{L}\\p{N}]"
/* A run of whitespace leaves its last character to what follows, unless that is in `standalone`. */
#define SPACES(standalone) "[" W "]+(?![^" W standalone "])|[" W "]+"

#define GPT4_PATTERN(number)                                                                       \
    "(?i:" CONTRACTION ")|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" number "| ?" OTHER "+[\\r\\n]*|[" W      \
    "]*[\\r\\n]+|" SPACES("")
#define GPT2_PATTERN(number, standalone)                                                           \
    CONTRACTION "| ?\\p{L}+|" number "| ?" OTHER "+|" SPACES(standalone)

static const struct {
    const char *name, *pattern;
    bool ignore_merges;
} kinds[] = {
    {"glm4", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"glm5", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"chatglm-bpe", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"llama-bpe", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"llama3", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"llama-v3", GPT4_PATTERN("\\p{N}{1,3}"), true},
    {"qwen2", GPT4_PATTERN("\\p{N}"), false},
    {"smollm", GPT2_PATTERN("\\p{N}", "\\p{N}"), false},
    {"refact", GPT2_PATTERN("\\p{N}", "\\p{N}"), false},
    {"starcoder", GPT2_PATTERN("\\p{N}", "\\p{N}"), false},
    {"gpt-2", GPT2_PATTERN(" ?\\p{N}+", ""), false},
};

static gloam_status fail_pcre2(int code, gloam_error *error) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(code, reason, sizeof reason);
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "cannot split the text: %s", (char *)reason);
}

gloam_status splitter_open(splitter *opened, gguf_string name, gloam_error *error) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (!gguf_string_is(name, kinds[i].name))
            continue;
        int code;
        PCRE2_SIZE where;
        opened->ignore_merges = kinds[i].ignore_merges;
        opened->pattern = pcre2_compile((PCRE2_SPTR)kinds[i].pattern, PCRE2_ZERO_TERMINATED,
                                        PCRE2_UTF | PCRE2_ANCHORED, &code, &where, NULL);
        if (!opened->pattern)
            return fail_pcre2(code, error);
        /* If this fails, PCRE2 interprets the pattern. */
        pcre2_jit_compile(opened->pattern, PCRE2_JIT_COMPLETE);
        return GLOAM_OK;
    }
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the pre-tokenizer \"%.*s\" is not supported",
                GGUF_PRINTED(name));
}

void splitter_close(splitter *closed) {
    pcre2_code_free(closed->pattern);
}

gloam_status splitting_begin(splitting *s, const splitter *how, text_view text,
                             gloam_error *error) {
    *s = (splitting){.splitter = how,
                     .text = calloc(text.length + 1, 1),
                     .match = pcre2_match_data_create(1, NULL),
                     .limits = pcre2_match_context_create(NULL)};
    if (!s->text || !s->match || !s->limits)
        return FAIL_MEMORY(error);
    /* The patterns take linear time, but a long run of spaces would reach the default limit. */
    pcre2_set_match_limit(s->limits, UINT32_MAX);
    for (size_t at = 0; at < text.length;) {
        const utf8_character next = utf8_read(text.bytes + at, text.length - at);
        if (next.state == UTF8_VALID)
            memcpy(s->text + at, text.bytes + at, next.length);
        at += next.length;
    }
    return GLOAM_OK;
}

gloam_status splitting_next(size_t *length, splitting *s, text_span rest, gloam_error *error) {
    const int code = pcre2_match(s->splitter->pattern, (PCRE2_SPTR)s->text + rest.start,
                                 rest.end - rest.start, 0, PCRE2_NO_UTF_CHECK, s->match, s->limits);
    if (code < 0)
        return fail_pcre2(code, error);
    *length = pcre2_get_ovector_pointer(s->match)[1];
    return GLOAM_OK;
}

void splitting_end(splitting *s) {
    free(s->text);
    pcre2_match_data_free(s->match);
    pcre2_match_context_free(s->limits);
}
