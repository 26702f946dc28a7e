/* gloam: inference for the GLM mixture-of-experts models.
 *
 * A model is its files, and an engine is a model loaded on a back end. An engine gives text in two
 * ways: a sequence yields one answer token by token, and requests run together and yield events.
 * Close things in the opposite order. Any number of threads may share a model; one thread at a time
 * uses an engine, its sequences and its requests.
 *
 * In a struct of options, set `size` to its sizeof, so that later versions can add fields. Zero is
 * every other field's default, and NULL stands for a struct of defaults.
 */
#ifndef GLOAM_H
#define GLOAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add failures: treat anything but GLOAM_OK as one. */
typedef enum {
    GLOAM_OK = 0,
    GLOAM_ERROR_INPUT = 1,       /* A file, text or option is malformed. */
    GLOAM_ERROR_UNSUPPORTED = 2, /* The input is well formed, but gloam cannot run it. */
    GLOAM_ERROR_IO = 3,
    GLOAM_ERROR_MEMORY = 4,
    GLOAM_ERROR_CONTEXT = 5, /* The tokens do not fit the context. */
    GLOAM_ERROR_DEVICE = 6,
    GLOAM_ERROR_NUMERIC = 7, /* The model produced a NaN or an infinity. */
    GLOAM_ERROR_CANCELLED = 8
} gloam_status;

/* Filled by a call that fails. Every function accepts NULL for it. */
typedef struct {
    char message[1024];
} gloam_error;

const char *gloam_version(void);

/* ---- Models ---- */

typedef struct gloam_model gloam_model;

typedef struct {
    size_t size;
    const char *draft_path; /* A GGUF file with the MTP block, for a model that lacks it. */
    /* The file of GLM-5.3-Flash's vision encoder. By default one beside the model's is taken. */
    const char *mmproj_path;
    bool no_mmproj; /* Saves the encoder's memory. Images are then refused. */
} gloam_model_options;

/* `path` is a GGUF file, or any part of a split one. */
gloam_status gloam_model_open(gloam_model **model, const char *path,
                              const gloam_model_options *options, gloam_error *error);
void gloam_model_close(gloam_model *model); /* Like all that close or free, it accepts NULL. */

/* ---- Text ---- */

/* Starts as {0}. Calls append to it. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} gloam_tokens;

void gloam_tokens_free(gloam_tokens *tokens);

/* Adds no token of its own. With `parse_special`, text such as "<|user|>" is a control token. */
gloam_status gloam_tokenize(gloam_tokens *tokens, const gloam_model *model, const char *text,
                            size_t length, bool parse_special, gloam_error *error);

/* The prompt for continuing a raw text, whose special tokens are parsed. If the model wants a start
 * token (BOS), `tokens` then begins with it. */
gloam_status gloam_text_prompt(gloam_tokens *tokens, const gloam_model *model, const char *text,
                               size_t length, gloam_error *error);

/* A token's bytes, which have no terminator and may end inside a character. They last as long as
 * the model. What is no token has none. */
const char *gloam_token_text(size_t *length, const gloam_model *model, int32_t token);

typedef struct {
    const char *role;    /* "system", "user" or "assistant". */
    const char *content; /* UTF-8. None of it becomes a control token. */
} gloam_message;

typedef struct gloam_image gloam_image; /* See Images, below. */

typedef struct {
    const gloam_image *image;
    size_t message; /* The index of its message, which cannot be the assistant's. */
    size_t offset;  /* Its byte offset in the content. 0 puts it before the text. */
} gloam_chat_image;

typedef struct {
    size_t size;
    bool no_thinking; /* If false, the answer starts with reasoning, which ends at "</think>". */
    const gloam_chat_image *images; /* The images of one message must be in order. */
    size_t n_images;
} gloam_chat_options;

/* The prompt for the assistant's next turn, in the model's own format. */
gloam_status gloam_chat_prompt(gloam_tokens *tokens, const gloam_model *model,
                               const gloam_message *messages, size_t n_messages,
                               const gloam_chat_options *options, gloam_error *error);

/* ---- Engines ---- */

typedef struct gloam_engine gloam_engine;

typedef struct {
    size_t size;
    const char *backend;    /* "cpu", "cuda", "metal", "vulkan" or "ref". By default, any GPU. */
    const char *cache_type; /* "F16" by default. "Q8_0" and "Q4_0" are smaller. */
    int32_t n_threads;      /* By default, one for each core. */
    int32_t context;        /* Tokens in a sequence. By default the model's, cut to what fits. */
    int32_t n_sequences;    /* How many sequences or requests can run at once. By default, one. */
    bool no_drafts;         /* Drafts change the speed, and never the text. */
    /* Caps on all that the process takes of the GPU's memory and of the host's; by default, what
     * is free. Routed experts that the GPU has no room for are computed by the CPU. */
    uint64_t vram_bytes, ram_bytes;
    /* The experts on a CUDA card follow recent use, which changes no answer. Set this to keep them
     * where they are. */
    bool fixed_placement;
} gloam_engine_options;

gloam_status gloam_engine_open(gloam_engine **opened, const gloam_model *model,
                               const gloam_engine_options *options, gloam_error *error);
void gloam_engine_close(gloam_engine *);

/* Later versions may add fields at the end, as they may to gloam_event. */
typedef struct {
    const char *backend, *device;
    const char *no_gpu_reason; /* Why the default back end is the CPU, or else empty. */
    int32_t context, n_sequences;
    int32_t n_running, n_waiting; /* These count requests, and sequences that are answering. */
    /* Totals since it was opened. Drafts are counted when their answer ends. */
    uint64_t n_prompt_tokens_computed, n_prompt_tokens_cached, n_tokens_generated;
    uint64_t n_drafts_proposed, n_drafts_accepted;
} gloam_engine_info;

/* Where it runs, and what it has done. The result lasts until the next call on the engine. */
const gloam_engine_info *gloam_engine_describe(gloam_engine *);

/* ---- Images ---- */

/* Checks and copies a PNG, JPEG or WebP file. It fails if the engine's model has no vision encoder.
 * In a prompt, an image is a run of negative ids, which follow from its pixels. It must be open
 * when that prompt is started or submitted, and may be closed at any time after. */
gloam_status gloam_image_open(gloam_image **opened, gloam_engine *, const void *bytes, size_t size,
                              gloam_error *error);
void gloam_image_close(gloam_image *);

/* ---- Sequences ---- */

typedef struct gloam_sequence gloam_sequence;

gloam_status gloam_sequence_open(gloam_sequence **opened, gloam_engine *, gloam_error *error);
void gloam_sequence_close(gloam_sequence *);

typedef struct {
    size_t size;
    uint64_t seed;     /* The same seed gives the same text. */
    float temperature; /* 0 is greedy. */
    float top_p, min_p;
    int32_t top_k; /* 0 switches each of these three off. */
} gloam_sampling_options;

/* Reads a prompt, which is all of the text so far, and starts an answer to it. What the sequence
 * already holds of the prompt is not computed again. */
gloam_status gloam_sequence_start(gloam_sequence *, const int32_t *prompt, size_t n_prompt,
                                  const gloam_sampling_options *options, gloam_error *error);

enum { GLOAM_END = -1 };

/* The answer's next token, or GLOAM_END once the model has ended its turn. Fails with
 * GLOAM_ERROR_CONTEXT if the context is full before that. The caller may stop asking at any time.
 */
gloam_status gloam_sequence_next(int32_t *token, gloam_sequence *, gloam_error *error);

/* ---- Requests ---- */

/* Up to the engine's n_sequences run in one batch, and the others wait in order. What an earlier or
 * a running request has computed of a prompt is reused, as far as the engine's cache has room. */
typedef struct gloam_request gloam_request;

typedef struct {
    size_t size;
    const gloam_sampling_options *sampling;
    int32_t max_tokens;              /* By default, it runs until the context is full. */
    const char *const *stop_strings; /* Up to 16. They end the answer, and are left out of it. */
    size_t n_stop_strings;
    /* One of these may bind the answer: a JSON schema, or a grammar in GBNF. Reasoning is free. */
    const char *json_schema, *grammar;
    const char *cache_salt; /* Requests with different salts share no prefix. */
    void *user;             /* It is given back in the request's events. */
} gloam_request_options;

/* Copies the prompt and the options, and computes nothing yet. */
gloam_status gloam_request_submit(gloam_request **submitted, gloam_engine *, const int32_t *prompt,
                                  size_t n_prompt, const gloam_request_options *options,
                                  gloam_error *error);

/* Cancels it if it has not ended. It has no more events. */
void gloam_request_close(gloam_request *);

/* Later versions may add kinds: pass over those that you do not know. */
typedef enum { GLOAM_EVENT_TEXT, GLOAM_EVENT_REASONING, GLOAM_EVENT_END } gloam_event_kind;

typedef enum {
    GLOAM_FINISH_NONE, /* The event is not the end. */
    GLOAM_FINISH_STOP, /* The model ended its turn. */
    GLOAM_FINISH_STOP_STRING,
    GLOAM_FINISH_LENGTH, /* It reached max_tokens. */
    GLOAM_FINISH_CONTEXT,
    GLOAM_FINISH_ERROR
} gloam_finish;

typedef struct {
    gloam_event_kind kind;
    gloam_request *request;
    void *user;
    /* More of the answer or the reasoning, in whole characters, with a NUL after them. At the end,
     * the message of a failure, or nothing. */
    const char *text;
    size_t length;
    const int32_t *tokens; /* All that the request has generated so far, with any stop token. */
    size_t n_tokens;
    size_t n_cached; /* How many tokens of its prompt were reused. */
    gloam_finish finish;
    gloam_status status; /* A request that fails ends with its own status, and the others go on. */
} gloam_event;

/* Runs the engine until one of its requests has an event, which lasts until the next call on the
 * engine. The event is NULL once all requests have ended. */
gloam_status gloam_engine_next_event(const gloam_event **event, gloam_engine *, gloam_error *error);

#ifdef __cplusplus
}
#endif

#endif
