/* llama.cpp's common flags that gloam spells differently or does not need. */
#ifndef GLOAM_CLI_ARGUMENTS_LLAMA_FLAGS_H
#define GLOAM_CLI_ARGUMENTS_LLAMA_FLAGS_H

typedef enum {
    LLAMA_SWITCH,
    LLAMA_TOGGLE, /* It may be followed by on, off or auto. */
    LLAMA_VALUE,
    LLAMA_REFUSED /* Ignoring it would not do what the user wants. */
} llama_flag_kind;

typedef struct {
    const char *names; /* "a|b" */
    llama_flag_kind kind;
    const char *advice;           /* Shown if the flag is refused or has no effect. */
    const char *equivalent;       /* gloam's flag, or NULL if it has no effect. */
    const char *if_value;         /* If set, it is equivalent only with this value. */
    const char *equivalent_value; /* The value for gloam's flag. NULL passes on the given one. */
    const char *harmless;         /* If set, values other than these ("a|b") are refused. */
} llama_flag;

extern const llama_flag llama_flags[]; /* The last row has no names. */

#endif
