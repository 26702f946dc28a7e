/* The table of paths, and the handlers of those that generate no text. */
#include "server/routes.h"

#include "base/sizes.h"
#include "model/model.h"
#include "server/generate.h"
#include "text/utf8.h"

/* Anthropic's API gives the epoch where it does not know when a model was released. */
#define UNKNOWN_RELEASE_DATE "1970-01-01T00:00:00Z"

enum { MAX_DETOKENIZED_BYTES = 32 << 20, MAX_TOKENIZED_BYTES = 64 << 20 };

static gloam_status answer_health(exchange *self, gloam_error *error) {
    if (exchange_hold_loaded(self) && runtime_check(self->server->runtime, error) != GLOAM_OK)
        return GLOAM_ERROR_CANCELLED; /* The client gets a 503. */
    exchange_send_json(self, MHD_HTTP_OK, json_pack("{ss}", "status", "ok"));
    return GLOAM_OK;
}

/* It has the members that OpenAI's clients look for, Anthropic's, and llama.cpp's status. A model's
 * context is known only once it is loaded. */
static json_t *describe_model(const server *owner, json_t *id, bool is_loaded) {
    json_t *context = is_loaded ? json_integer(engine_plan_of(owner->engine)->context) : NULL;
    return json_pack("{sO ss ss sO sI ss ss ss s{ss} sO* so*}", "id", id, "object", "model", "type",
                     "model", "display_name", id, "created", (json_int_t)owner->started,
                     "created_at", UNKNOWN_RELEASE_DATE, "lifecycle", "active", "owned_by", "gloam",
                     "status", "value", is_loaded ? "loaded" : "unloaded", "max_model_len", context,
                     "max_input_tokens", context);
}

static gloam_status answer_model(exchange *self, gloam_error *error) {
    const server *owner = self->server;
    buffer found = {0};
    if (owner->catalog)
        TRY(exchange_find_model(&found, self, self->path + strlen(self->route->path), error));
    json_t *id =
        owner->catalog ? json_of_any_bytes(view_of_buffer(&found)) : json_copy(owner->model_name);
    const bool is_loaded = exchange_hold_loaded(self) && json_equal(id, owner->model_name);
    exchange_send_json(self, MHD_HTTP_OK, describe_model(owner, id, is_loaded));
    json_decref(id);
    buffer_free(&found);
    return GLOAM_OK;
}

static void send_models(exchange *self, json_t *ids) {
    const json_t *loaded = exchange_hold_loaded(self) ? self->server->model_name : NULL;
    json_t *models = json_array();
    for (size_t i = 0; i < json_array_size(ids); i++) {
        json_t *id = json_array_get(ids, i);
        json_array_append_new(models, describe_model(self->server, id, json_equal(id, loaded)));
    }
    exchange_send_json(self, MHD_HTTP_OK,
                       json_pack("{ss sO? sO? so sb}", "object", "list", "first_id",
                                 json_array_get(ids, 0), "last_id",
                                 json_array_get(ids, json_array_size(ids) - 1), "data", models,
                                 "has_more", false));
}

static gloam_status answer_models(exchange *self, gloam_error *error) {
    const server *owner = self->server;
    json_t *ids = owner->catalog ? json_array() : json_pack("[o]", json_copy(owner->model_name));
    const gloam_status status = owner->catalog ? owner->catalog->list(ids, error) : GLOAM_OK;
    if (status == GLOAM_OK)
        send_models(self, ids);
    json_decref(ids);
    return status;
}

/* A prompt is counted in full unless references to tools make it far longer than its body. */
static gloam_status read_counted_request(exchange *self, gloam_error *error) {
    return generate_read_request(self, 2 * self->body_bytes, error);
}

static gloam_status answer_count(exchange *self, gloam_error *error) {
    const protocol *api = self->response.protocol;
    TRY(exchange_read_body(self, api->rules, error));
    TRY(read_counted_request(self, error));
    exchange_send_json(self, MHD_HTTP_OK,
                       json_pack("{ss* si}", "object",
                                 api == &responses_protocol ? "response.input_tokens" : NULL,
                                 "input_tokens", self->response.request->n_prompt));
    return GLOAM_OK;
}

/* A piece that is not valid UTF-8 is a list of its bytes, as in llama.cpp. */
static void write_piece(buffer *out, int32_t id, text_view piece) {
    const bool is_text = utf8_is_valid(piece);
    buffer_format(out, "{\"id\": %d, \"piece\": %s", id, is_text ? "\"" : "[");
    if (is_text)
        python_json_escape(out, piece);
    for (size_t i = 0; i < piece.length && !is_text; i++)
        buffer_format(out, "%s%d", i > 0 ? ", " : "", (uint8_t)piece.bytes[i]);
    buffer_append_text(out, is_text ? "\"}" : "]}");
}

/* With pieces, the answer can be 30 times as large as the body. */
static gloam_status send_tokens(exchange *self, const token_list *tokens, gloam_error *error) {
    const tokenizer *vocab = self->server->defaults.tokenizer;
    const bool with_pieces = json_is_true(json_object_get(self->response.body, "with_pieces"));
    buffer out = {0};
    buffer_format(&out, "{\"count\": %zu, \"tokens\": [", tokens->count);
    for (size_t i = 0; i < tokens->count && out.length <= MAX_TOKENIZED_BYTES; i++) {
        buffer_append_text(&out, i > 0 ? ", " : "");
        const int32_t id = is_image_token(tokens->ids[i])
                               ? self->server->model->config.vision.placeholder
                               : tokens->ids[i];
        if (with_pieces)
            write_piece(&out, id, tokenizer_text(vocab, id));
        else
            buffer_format(&out, "%d", id);
    }
    buffer_append_text(&out, "]}");
    const bool fits = out.length <= MAX_TOKENIZED_BYTES;
    if (fits)
        exchange_send(self, MHD_HTTP_OK, "application/json", &out);
    buffer_free(&out);
    return fits ? GLOAM_OK
                : FAIL(error, GLOAM_ERROR_INPUT,
                       "the list of tokens would be larger than %d MiB; send the text in parts",
                       MAX_TOKENIZED_BYTES >> 20);
}

static gloam_status encode_text(token_list *tokens, const tokenizer *vocab, const json_t *body,
                                gloam_error *error) {
    const text_view text = view_of_json(json_object_get(body, "prompt"));
    TRY(json_is_false(json_object_get(body, "parse_special"))
            ? tokenizer_encode_marked(tokens, vocab, text, NULL, 0, error)
            : tokenizer_encode(tokens, vocab, text, error));
    return json_is_true(json_object_get(body, "add_special"))
               ? tokenizer_add_bos(tokens, vocab, error)
               : GLOAM_OK;
}

static gloam_status answer_tokens(exchange *self, gloam_error *error) {
    TRY(exchange_read_body(self, &tokenize_rules, error));
    if (!json_object_get(self->response.body, "prompt")) {
        TRY(read_counted_request(self, error));
        return send_tokens(self, &self->response.request->tokens, error);
    }
    token_list tokens = {0};
    gloam_status status =
        encode_text(&tokens, self->server->defaults.tokenizer, self->response.body, error);
    if (status == GLOAM_OK)
        status = send_tokens(self, &tokens, error);
    token_list_free(&tokens);
    return status;
}

static gloam_status join_tokens(buffer *bytes, const tokenizer *vocab, const json_t *tokens,
                                gloam_error *error) {
    bool is_valid = json_is_array(tokens);
    for (size_t i = 0; i < json_array_size(tokens) && is_valid; i++) {
        const json_t *item = json_array_get(tokens, i);
        const json_int_t id = json_integer_value(item);
        is_valid = json_is_integer(item) && id >= 0 && id < tokenizer_size(vocab);
        const text_view piece = is_valid ? tokenizer_text(vocab, (int32_t)id) : view_of("");
        buffer_append(bytes, piece.bytes, piece.length);
        if (bytes->length > MAX_DETOKENIZED_BYTES)
            return FAIL(error, GLOAM_ERROR_INPUT, "the text would be larger than %d MiB",
                        MAX_DETOKENIZED_BYTES >> 20);
    }
    if (!is_valid)
        return FAIL(error, GLOAM_ERROR_INPUT, "tokens must be a list of token ids below %d",
                    tokenizer_size(vocab));
    return buffer_status(bytes, error);
}

/* llama.cpp calls the text "content", and vLLM calls it "prompt". */
static gloam_status answer_text(exchange *self, gloam_error *error) {
    TRY(exchange_read_body(self, &detokenize_rules, error));
    buffer bytes = {0};
    const gloam_status status = join_tokens(&bytes, self->server->defaults.tokenizer,
                                            json_object_get(self->response.body, "tokens"), error);
    if (status == GLOAM_OK) {
        json_t *text = json_of_any_bytes(view_of_buffer(&bytes));
        exchange_send_json(self, MHD_HTTP_OK,
                           json_pack("{sO so}", "content", text, "prompt", text));
    }
    buffer_free(&bytes);
    return status;
}

/* A float as the decimal that it was written as, which has at most six places. */
static double decimal_of(float value) {
    return round(value * 1e6) / 1e6;
}

/* The text of the token that a key of the model's file names, or an empty one. */
static json_t *token_named(const gloam_model *model, const char *key) {
    const tokenizer *vocab = model->tokenizer;
    int64_t id = -1;
    (void)gguf_get_integer(&id, model->file, key, 0, tokenizer_size(vocab) - 1, NULL);
    return json_of_any_bytes(id < 0 ? view_of("") : tokenizer_text(vocab, (int32_t)id));
}

static json_t *template_of(const gloam_model *model) {
    gguf_string text = gguf_string_of("");
    (void)gguf_get_string(&text, model->file, "tokenizer.chat_template", NULL);
    return json_of_any_bytes((text_view){text.data, text.length});
}

/* The server's settings, by llama.cpp's names. */
static gloam_status answer_properties(exchange *self, gloam_error *error) {
    const char *name =
        MHD_lookup_connection_value(self->connection, MHD_GET_ARGUMENT_KIND, "model");
    if (name || !exchange_hold_loaded(self))
        TRY(exchange_hold_model(self, name, error));
    const engine_plan *plan = engine_plan_of(self->server->engine);
    const parameter_defaults *defaults = &self->server->defaults;
    const sampling *how = &defaults->how;
    const gloam_model *model = self->server->model;
    json_t *params =
        json_pack("{sf si sf sf}", "temperature", decimal_of(how->temperature), "top_k", how->top_k,
                  "top_p", decimal_of(how->top_p), "min_p", decimal_of(how->min_p));
    exchange_send_json(
        self, MHD_HTTP_OK,
        json_pack(
            "{s{si so} si so so ss so so so s{sb sb} ss}", "default_generation_settings", "n_ctx",
            plan->context, "params", params, "total_slots", plan->n_sequences, "model_alias",
            json_copy(self->server->model_name), "model_path",
            json_of_any_bytes(view_of(model->path[0] ? model->path : model->name)), "chat_format",
            chat_format_name(defaults->format), "chat_template", template_of(model), "bos_token",
            token_named(model, "tokenizer.ggml.bos_token_id"), "eos_token",
            token_named(model, "tokenizer.ggml.eos_token_id"), "modalities", "vision",
            model->vision_file != NULL, "audio", false, "build_info", "gloam " GLOAM_VERSION));
    return GLOAM_OK;
}

static gloam_status answer_metrics(exchange *self, gloam_error *error) {
    (void)error;
    const bool is_loaded = exchange_hold_loaded(self);
    const runtime_metrics now =
        is_loaded ? runtime_metrics_of(self->server->runtime) : (runtime_metrics){0};
    const struct {
        const char *name, *help;
        double value;
    } metrics[] = {
        {"requests_running", "Requests that have a sequence", now.requests.n_running},
        {"requests_waiting", "Requests in the queue", now.requests.n_waiting},
        {"requests_finished_total", "Requests answered in full", now.requests.n_finished},
        {"requests_failed_total", "Requests that the model failed", now.requests.n_failed},
        {"requests_abandoned_total", "Requests whose client left", now.requests.n_cancelled},
        {"requests_refused_total", "Requests that found the queue full or closed", now.n_refused},
        {"preemptions_total", "Times that a request gave up its pages and waited",
         now.requests.n_preempted},
        {"prompt_tokens_computed_total", "Prompt tokens that the model read",
         now.requests.n_computed},
        {"prompt_tokens_cached_total", "Prompt tokens taken from the cache", now.requests.n_cached},
        {"generated_tokens_total", "Tokens generated", now.requests.n_generated},
        {"draft_tokens_proposed_total", "Drafts of requests that have ended",
         now.requests.n_proposed},
        {"draft_tokens_accepted_total", "Those that were right", now.requests.n_accepted},
        {"prefill_seconds_total", "Time spent reading prompts", now.requests.prefill_seconds},
        {"decode_seconds_total", "Time spent generating", now.requests.decode_seconds},
        {"batches_total", "Batches that the model has run", now.n_batches},
        {"admit_seconds_total", "Time that the engine's thread took to start and end requests",
         now.phase_seconds[PHASE_ADMIT]},
        {"start_seconds_total", "Its time to choose and launch batches",
         now.phase_seconds[PHASE_START]},
        {"finish_seconds_total", "Its time to await batches and take their tokens",
         now.phase_seconds[PHASE_FINISH]},
        {"save_seconds_total", "Its time to copy pages for the disk while requests ran",
         now.phase_seconds[PHASE_SAVE]},
        {"pages", "Pages of 64 tokens in the pool",
         is_loaded ? engine_plan_of(self->server->engine)->n_pages : 0},
        {"pages_free", "Pages that nothing holds", now.n_free_pages},
        {"pages_cached", "Pages that the prefix cache holds", now.cache.n_resident},
        {"pages_unsaved", "Pages that wait to be written to the disk", now.cache.n_unsaved},
        {"disk_cache_bytes", "Size of the cache on disk", now.cache.disk_bytes},
        {"connections", "Open connections", self->server->n_connections},
    };
    buffer out = {0};
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        const char *name = metrics[i].name;
        buffer_format(&out, "# HELP gloam_%s %s.\n# TYPE gloam_%s %s\ngloam_%s %.15g\n", name,
                      metrics[i].help, name,
                      view_ends_with(view_of(name), view_of("_total")) ? "counter" : "gauge", name,
                      metrics[i].value);
    }
    exchange_send(self, MHD_HTTP_OK, "text/plain; version=0.0.4", &out);
    buffer_free(&out);
    return GLOAM_OK;
}

static gloam_status answer_page(exchange *self, gloam_error *error) {
    (void)error;
    buffer out = {0};
    buffer_append_text(&out, self->route->text);
    exchange_send(self, MHD_HTTP_OK, self->route->content_type, &out);
    buffer_free(&out);
    return GLOAM_OK;
}

/* The answer is in the headers that every response to an allowed origin has. */
static gloam_status answer_preflight(exchange *self, gloam_error *error) {
    (void)error;
    exchange_send(self, MHD_HTTP_NO_CONTENT, "text/plain", &(buffer){0});
    return GLOAM_OK;
}

const route preflight_route = {"OPTIONS", "*", &chat_protocol, answer_preflight,
                               .needs_no_key = true};

/* From page.S. They hold nothing private, and a browser asks for them without the key. */
extern const char page_index[], page_style[], page_icon[], page_chat[], page_client[], page_dom[],
    page_files[], page_highlight[], page_markdown[], page_store[];
#define PAGE(path, type, text)                                                                     \
    { "GET", path, &chat_protocol, answer_page, true, type "; charset=utf-8", text }

const route *route_at(const char *path) {
    static const route routes[] = {
        {"POST", "/v1/chat/completions", &chat_protocol, .answer = generate_answer},
        {"POST", "/v1/completions", &completion_protocol, .answer = generate_answer},
        {"POST", "/v1/messages", &messages_protocol, .answer = generate_answer},
        {"POST", "/v1/messages/count_tokens", &messages_protocol, .answer = answer_count},
        {"POST", "/v1/responses", &responses_protocol, .answer = generate_answer},
        {"POST", "/v1/responses/input_tokens", &responses_protocol, .answer = answer_count},
        {"POST", "/tokenize", &chat_protocol, .answer = answer_tokens},
        {"POST", "/detokenize", &chat_protocol, .answer = answer_text},
        {"GET", "/props", &chat_protocol, .answer = answer_properties},
        {"GET", "/v1/models", &chat_protocol, .answer = answer_models},
        {"GET", "/metrics", &chat_protocol, .answer = answer_metrics},
        {"GET", "/health", &chat_protocol, answer_health, .needs_no_key = true},
        PAGE("/", "text/html", page_index),
        PAGE("/page/style.css", "text/css", page_style),
        PAGE("/page/icon.svg", "image/svg+xml", page_icon),
        PAGE("/page/chat.js", "text/javascript", page_chat),
        PAGE("/page/client.js", "text/javascript", page_client),
        PAGE("/page/dom.js", "text/javascript", page_dom),
        PAGE("/page/files.js", "text/javascript", page_files),
        PAGE("/page/highlight.js", "text/javascript", page_highlight),
        PAGE("/page/markdown.js", "text/javascript", page_markdown),
        PAGE("/page/store.js", "text/javascript", page_store),
    };
    /* Any name is the model's, as it is in requests. */
    static const route named = {"GET", "/v1/models/", &chat_protocol, .answer = answer_model};
    if (view_starts_with(view_of(path), view_of(named.path)) && path[strlen(named.path)])
        return &named;
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(path, routes[i].path) == 0)
            return &routes[i];
    return NULL;
}
