/* The prompt formats of the GLM models, ChatML and Granite: how they differ, and which a file
 * wants. */
#ifndef GLOAM_TEXT_CHAT_CHAT_FORMAT_H
#define GLOAM_TEXT_CHAT_CHAT_FORMAT_H

#include "format/gguf.h"

typedef enum {
    CHAT_GLM_4_5, /* Also 4.5-Air and 4.6. */
    CHAT_GLM_4_7, /* Also 4.7-Flash and 5. */
    CHAT_GLM_5_1,
    CHAT_GLM_5_2,
    CHAT_GLM_5_3,
    CHAT_CHATML,      /* This and the rest have ChatML's layout, and write calls as JSON. */
    CHAT_QWEN3,       /* ChatML with reasoning. */
    CHAT_SMOLLM,      /* ChatML with a default system message. */
    CHAT_GRANITE_3_0, /* ChatML's layout with other tags. */
    CHAT_GRANITE_3_1, /* The same with a default system message. Also 3.2 and 3.3. */
    CHAT_FORMAT_COUNT
} chat_format;

/* The choices of --format. */
#define CHAT_FORMAT_NAMES                                                                          \
    "glm-4.5|glm-4.7|glm-5.1|glm-5.2|glm-5.3|chatml|qwen3|smollm|granite-3.0|granite-3.1"

#define NO_THINK "/nothink"

typedef struct {
    const char *name;
    const char *newline;       /* Between tags. */
    const char *open_thinking; /* After the last <|assistant|>. */
    const char *no_reasoning;  /* In place of a turn's reasoning. */
    const char *efforts[3];    /* By reasoning_effort, if the format has a line for it. */
    const char *own_thinking;  /* What opens the reasoning, if the model writes that itself. */
    const char *before_answer; /* What follows </think>, or NULL for nothing. */
    bool shows_images;
    bool always_clears;    /* The template cannot keep earlier turns' reasoning. */
    bool always_thinks;    /* The template cannot turn reasoning off. */
    bool keeps_by_default; /* clear_thinking is off unless it is asked for. */
    bool says_no_think;    /* Users' messages end with /nothink when thinking is off. */
    bool strips_reasoning; /* Reasoning is trimmed, and empty reasoning counts as none. */
    bool fills_reasoning;  /* Some messages without reasoning are given an empty one. */
    bool bare_tools;       /* The template prints a tool's function alone, and can defer it. */
    bool sorts_results;    /* Results follow the order of their calls, even if some are missing. */
    bool lacks_tools;
    const char *default_system; /* ChatML's first message unless one is given, for strftime. */
    const char *role_start, *role_end, *turn_end; /* ChatML's tags. */
} format_rules;

const format_rules *chat_format_rules(chat_format);
const char *chat_format_name(chat_format);       /* "glm-4.7" */
chat_format chat_format_named(const char *name); /* It must be one of CHAT_FORMAT_NAMES. */

/* By the marks in the file's template. Without one that is known, it is `fallback`. */
chat_format chat_format_of(const gguf *, chat_format fallback);

#endif
