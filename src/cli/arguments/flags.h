/* The table of flags, which drives parsing, --help, the man page and completions. */
#ifndef GLOAM_CLI_ARGUMENTS_FLAGS_H
#define GLOAM_CLI_ARGUMENTS_FLAGS_H

#include "cli/arguments/options.h"

/* A command's bit in a flag's set of commands. */
enum {
    IN_RUN = 1 << 0,
    IN_BENCH = 1 << 1,
    IN_PERPLEXITY = 1 << 2,
    IN_INFO = 1 << 3,
    IN_TOKENIZE = 1 << 4,
    IN_RENDER = 1 << 5,
    IN_CHECK = 1 << 6,
    IN_CONVERT = 1 << 16,
    IN_QUANTIZE = 1 << 17,
    IN_IMATRIX = 1 << 18,
    IN_PULL = 1 << 19,
    IN_SERVE = 1 << 20,
    IN_PARSE = 1 << 21,
    IN_COMPLETION = 1 << 22,
    IN_MANUAL = 1 << 23,
    IN_CLEAR = 1 << 24,
    IN_LIST = 1 << 25,
    IN_REMOVE = 1 << 26,
    IN_LAUNCH = 1 << 27,
    /* The commands for which gloam-mpi divides the model among its ranks. */
    IN_STAGES = IN_RUN | IN_SERVE | IN_BENCH | IN_PERPLEXITY | IN_INFO,
    /* Accepted by every command that takes a model, with a note where it has no effect. */
    SHARED = 1 << 30
};

typedef enum { MODEL_NONE, MODEL_OPTIONAL, MODEL_REQUIRED } model_need;

typedef struct command {
    const char *name; /* One word or two. */
    unsigned bit;
    model_need model;
    gloam_status (*run)(const options *, gloam_error *);
    const char *summary;
    const char *example;  /* The arguments of an example. */
    const char *operands; /* Those besides the model, each after a space, or NULL. */
} command;

/* By the type of the field in `options`. */
typedef enum {
    FLAG_SWITCH,  /* bool */
    FLAG_TEXT,    /* const char * */
    FLAG_CHOICE,  /* const char *: one of the words in `value`, "a|b" */
    FLAG_TEXTS,   /* text_list: the flag may be repeated */
    FLAG_INTEGER, /* int32_t; "auto", if `value` offers it, is -1 */
    FLAG_LONG,    /* int64_t */
    FLAG_REAL,    /* float */
    FLAG_MEMORY,  /* size_t: "14G", in powers of 1024 */
    FLAG_STORAGE, /* size_t: "48G", in powers of 1000, or "48GiB" */
    FLAG_NUMBERS  /* number_list: "1,2", and the flag may be repeated */
} flag_kind;

typedef struct {
    const char *name, *alias; /* "--threads", and "-t" or NULL */
    const char *value;        /* The value's name in the help. NULL for a switch. */
    flag_kind kind;
    uint32_t offset;
    uint64_t commands;
    const char *help;
    const char *fallback; /* The default, which the help shows. */
    double min, max;
    bool required, any_case;
    const char *excludes; /* The name of a flag that cannot be given with it. */
} flag;

/* The last row has no name. */
extern const flag flags[];

enum { MAX_FLAGS = 128 };

#endif
