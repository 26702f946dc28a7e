/* llama.cpp's usual flags, where gloam spells them otherwise or has no use for them. */
#ifndef GLOAM_CLI_ARGUMENTS_FOREIGN_H
#define GLOAM_CLI_ARGUMENTS_FOREIGN_H

typedef enum {
    FOREIGN_SWITCH,
    FOREIGN_TOGGLE, /* may be followed by on, off or auto */
    FOREIGN_VALUE,
    FOREIGN_REFUSED /* going on without it would not do what the user wants */
} foreign_kind;

typedef struct {
    const char *names; /* "a|b" */
    foreign_kind kind;
    const char *advice;      /* shown if the flag is refused or has no effect */
    const char *means;       /* a shared flag, or NULL if it has no effect */
    const char *if_value;    /* it means that only with this value; NULL: with any */
    const char *means_value; /* NULL: the same value */
    const char *harmless;    /* if given, values other than these, "a|b", are refused */
} foreign_flag;

extern const foreign_flag foreign_flags[]; /* ends with a row that has no names */

#endif
