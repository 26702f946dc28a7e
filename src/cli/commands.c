#include "cli/commands.h"

#include "base/sizes.h"

const command commands[] = {
    {"run", IN_RUN, MODEL_REQUIRED, command_run, "Answer a prompt, or chat when there is none",
     "demo -p \"Tell me a story.\""},
    {"bench", IN_BENCH, MODEL_REQUIRED, command_bench,
     "Measure prefill and decode, against the machine's roofline", "demo -p 64 -n 32 -d 0,512"},
    {"perplexity", IN_PERPLEXITY, MODEL_REQUIRED, command_perplexity,
     "Score a text, or compare two models on it",
     "demo -f book.txt --max-experts 1 --against demo"},
    {"info", IN_INFO, MODEL_REQUIRED, command_info,
     "Show a model's shape, its memory plan and the kernels that would run it", "demo"},
    {"tokenize", IN_TOKENIZE, MODEL_REQUIRED, command_tokenize,
     "Show the tokens of a text, or of standard input", "demo -p \"Hello world\""},
    {"template render", IN_RENDER, MODEL_NONE, command_render,
     "Print the prompt for the request on standard input", "--format glm-4.7 < request.json"},
    {0}};

enum {
    IN_ENGINE_USERS = IN_RUN | IN_BENCH | IN_PERPLEXITY | IN_INFO,
    MAX_POSITIONS = 1 << 24,
};

#define AT(field) offsetof(options, field)
#define FORMATS "glm-4.5|glm-4.7|glm-5.1|glm-5.2|glm-5.3"
#define BACKENDS "auto|ref|cpu|cuda"

// clang-format off
const flag flags[] = {
    {"--model", "-m", "MODEL", FLAG_TEXT, AT(model), IN_ENGINE_USERS | IN_TOKENIZE | SHARED,
     .help = "another way to name the model"},
    {"--prompt", "-p", "TEXT", FLAG_TEXT, AT(prompt), IN_RUN | IN_TOKENIZE,
     .help = "the text", .excludes = "--file"},
    {"--file", "-f", "FILE", FLAG_TEXT, AT(file), IN_RUN | IN_TOKENIZE,
     .help = "read the text from a file; - is standard input"},

    {"--n-predict", "-n", "N", FLAG_INTEGER, AT(max_tokens), IN_RUN,
     "most tokens in an answer; -1 is no limit", "-1", .min = -1, .max = INT32_MAX},
    {"--raw", NULL, NULL, FLAG_SWITCH, AT(raw), IN_RUN,
     .help = "continue the text: no chat format, and special tokens are parsed",
     .excludes = "--system-prompt"},
    {"--ignore-eos", NULL, NULL, FLAG_SWITCH, AT(ignore_eos), IN_RUN,
     .help = "go on past stop tokens"},
    {"--system-prompt", "-sys", "TEXT", FLAG_TEXT, AT(system_prompt), IN_RUN,
     .help = "a system message to start with"},
    {"--reasoning", NULL, "on|off", FLAG_CHOICE, AT(reasoning), IN_RUN,
     .help = "whether the model thinks before it answers", .fallback = "on"},
    {"--reasoning-effort", NULL, "low|high|max", FLAG_CHOICE, AT(reasoning_effort), IN_RUN,
     .help = "how long it thinks, from GLM-5.2 on", .fallback = "max"},
    {"--format", NULL, FORMATS, FLAG_CHOICE, AT(format), IN_RUN,
     .help = "the chat format (default: the file's)"},

    {"--n-prompt", "-p", "N,..", FLAG_NUMBERS, AT(prompt_lengths), IN_BENCH,
     "tokens to prefill; 0 skips the test", "512", .max = MAX_POSITIONS},
    {"--n-gen", "-n", "N,..", FLAG_NUMBERS, AT(generation_lengths), IN_BENCH,
     "tokens to decode; 0 skips the test", "128", .max = MAX_POSITIONS},
    {"--n-depth", "-d", "DEPTH,..", FLAG_NUMBERS, AT(depths), IN_BENCH,
     "random rows in the cache before a test", "0", .max = MAX_POSITIONS},
    {"--sequences", NULL, "N,..", FLAG_NUMBERS, AT(sequence_counts), IN_BENCH,
     "sequences at once", "1", .min = 1, .max = 1024},
    {"--repetitions", "-r", "RUNS", FLAG_INTEGER, AT(repetitions), IN_BENCH,
     "timed runs of each test", "5", .min = 1, .max = 1000000},
    {"--profile", NULL, NULL, FLAG_SWITCH, AT(profile), IN_BENCH,
     .help = "also time each operation"},

    {"--file", "-f", "FILE", FLAG_TEXT, AT(file), IN_PERPLEXITY,
     .help = "the text to score; - is standard input", .required = true},
    {"--ctx-size", "-c", "N", FLAG_INTEGER, AT(engine.context), IN_PERPLEXITY,
     "tokens in a window", "512", .min = 2, .max = MAX_POSITIONS},
    {"--chunks", NULL, "N", FLAG_INTEGER, AT(max_windows), IN_PERPLEXITY,
     "score only the first N windows", .min = 1, .max = INT32_MAX},
    {"--decode", NULL, NULL, FLAG_SWITCH, AT(decode), IN_PERPLEXITY,
     .help = "score with the decode kernels, not the prefill ones"},
    {"--against", NULL, "MODEL", FLAG_TEXT, AT(against), IN_PERPLEXITY,
     .help = "a reference, run with the default caches, experts and kernels"},
    {"--against-backend", NULL, BACKENDS, FLAG_CHOICE, AT(against_backend), IN_PERPLEXITY,
     .help = "the reference's back end (default: the same)"},

    {"--format", NULL, FORMATS, FLAG_CHOICE, AT(format), IN_RENDER,
     .help = "the chat format", .required = true},
    {"--api", NULL, "chat", FLAG_CHOICE, AT(api), IN_RENDER,
     .help = "the protocol of the request", .fallback = "chat"},

    {"--json", NULL, NULL, FLAG_SWITCH, AT(json), IN_RUN | IN_BENCH | IN_PERPLEXITY | IN_TOKENIZE,
     .help = "print the result as JSON"},

    {"--temp", NULL, "T", FLAG_REAL, AT(how.temperature), IN_RUN | SHARED,
     "temperature; 0 is greedy (default: the model's)", .max = 1000},
    {"--top-k", NULL, "N", FLAG_INTEGER, AT(how.top_k), IN_RUN | SHARED,
     "keep the N likeliest tokens; 0 is off (default: the model's)", .max = INT32_MAX},
    {"--top-p", NULL, "P", FLAG_REAL, AT(how.top_p), IN_RUN | SHARED,
     "keep the likeliest tokens that make up P (default: the model's)", .max = 1},
    {"--min-p", NULL, "P", FLAG_REAL, AT(how.min_p), IN_RUN | SHARED,
     "keep tokens at least P times as likely as the best (default: the model's)", .max = 1},
    {"--seed", "-s", "N", FLAG_LONG, AT(seed), IN_RUN | SHARED,
     "the same seed gives the same text; -1 is a random one", "-1", .min = -1, .max = 0x1p63},
    {"--draft", NULL, "auto|N", FLAG_INTEGER, AT(engine.draft), IN_RUN | IN_INFO | SHARED,
     "tokens to draft each round; 0 is off", "auto", .max = MAX_DRAFTS},
    {"--draft-model", "-md", "FILE", FLAG_TEXT, AT(draft_model), IN_RUN | IN_INFO | SHARED,
     .help = "a GGUF file with the MTP block, for a model that lacks it"},

    {"--backend", NULL, BACKENDS, FLAG_CHOICE, AT(engine.backend), IN_ENGINE_USERS | SHARED,
     .help = "where the model runs (default: auto)"},
    {"--threads", "-t", "N", FLAG_INTEGER, AT(engine.n_threads), IN_ENGINE_USERS | SHARED,
     "CPU threads (default: one per core)", .max = 1024},
    {"--ctx-size", "-c", "N", FLAG_INTEGER, AT(engine.context), IN_RUN | IN_INFO | SHARED,
     "tokens of context (default: the model's, cut to what fits)", .max = MAX_POSITIONS},
    {"--ubatch-size", "-ub", "N", FLAG_INTEGER, AT(engine.chunk_rows), IN_ENGINE_USERS | SHARED,
     "tokens in a prefill pass (default: the back end's)", .min = 1, .max = 1 << 16},
    {"--cache-type", NULL, "f32|f16|bf16|q8_0|q4_0", FLAG_CHOICE, AT(engine.cache_type),
     IN_ENGINE_USERS | SHARED,
     .help = "type of the latent cache (default: f16; f32 on ref)", .any_case = true},
    {"--index-cache-type", NULL, "f32|f16|bf16|q8_0|q5_1|q5_0|q4_1|q4_0|iq4_nl", FLAG_CHOICE,
     AT(engine.index_cache_type), IN_ENGINE_USERS | SHARED,
     .help = "type of the indexer's keys (default: f16; f32 on ref)", .any_case = true},
    {"--max-experts", NULL, "N", FLAG_INTEGER, AT(engine.max_experts), IN_ENGINE_USERS | SHARED,
     "use only each token's best N experts", .min = 1, .max = MAX_EXPERTS},
    {"--min-expert-weight", NULL, "W", FLAG_REAL, AT(engine.min_expert_weight),
     IN_ENGINE_USERS | SHARED, "skip experts whose normalised weight is below W", .max = 1},
    {"--kernel", NULL, "OP=VARIANT", FLAG_TEXTS, AT(kernels), IN_ENGINE_USERS | SHARED,
     .help = "force a kernel that `gloam info` lists; may be repeated"},
    {0}};
// clang-format on

_Static_assert(COUNT_OF(flags) <= MAX_FLAGS, "raise MAX_FLAGS");
