/* Everything that the command line can say. flags.c maps flags to these fields. */
#ifndef GLOAM_CLI_ARGUMENTS_OPTIONS_H
#define GLOAM_CLI_ARGUMENTS_OPTIONS_H

#include "check/check.h"
#include "engine/engine.h"

enum { MAX_LIST_ITEMS = 32 };

typedef struct {
    int32_t items[MAX_LIST_ITEMS];
    size_t count;
} number_list;

typedef struct {
    const char *items[MAX_LIST_ITEMS];
    size_t count;
} text_list;

typedef struct {
    const char *model, *draft_model, *mmproj;
    bool no_mmproj;
    text_list operands;
    engine_options engine; /* engine_options_of() adds the next two to it. */
    text_list kernels;
    const char *placement;
    number_list layer_counts; /* The layers of each rank, in gloam-mpi. */
    int32_t rank_timeout;
    bool has_forwarded_input; /* mpirun makes a pipe even of a terminal, which never ends. */
    sampling how;             /* A negative field stands for the model's own setting. */
    int64_t seed;             /* A negative seed asks for a random one. */
    bool json;

    const char *prompt, *file;
    const char *format, *api;

    /* These are for run. */
    const char *system_prompt, *reasoning, *reasoning_effort;
    const char *json_schema, *grammar;
    text_list stops, images;
    int32_t max_tokens;
    bool raw, ignore_eos;

    /* These are for bench. */
    number_list prompt_lengths, generation_lengths, depths, sequence_counts;
    int32_t repetitions;
    bool profile, report;

    /* These are for check, which also takes `depths` and `max_tokens`. */
    check_filter filter;
    bool time, verbose;

    /* These are for serve, which also takes `reasoning` and `reasoning_effort`. */
    const char *host, *alias, *api_key_file, *cache_folder;
    text_list api_keys, other_hosts, origins;
    int32_t port, max_waiting, idle_seconds, reasoning_budget;
    float disk_gigabytes, cache_days;
    bool keep_reasoning, clear_reasoning;

    /* These are for launch, which also takes most of serve's. */
    char **passed_on; /* What follows "--", up to a NULL. It is NULL itself without "--". */

    /* These are for convert and quantize. imatrix also takes `max_windows`. */
    const char *mix, *importance, *output;
    size_t part_bytes;
    text_list overrides;
    bool mtp_alone, no_mtp, dry_run;

    /* These are for completion and manual. */
    const struct command *commands; /* The table of them all. */

    /* These are for perplexity. */
    const char *against, *against_backend;
    int32_t max_windows;
    bool decode;
} options;

#endif
