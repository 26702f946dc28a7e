#include <stdlib.h>

#include "base/sizes.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "cli/terminal/input.h"
#include "cli/terminal/output.h"

/* These bound the logits that are held at once. */
enum { PREFILL_STEP_ROWS = 256, DECODE_STEP_ROWS = 32 };

typedef struct {
    gloam_model *model;
    engine *engine;
    sequence *sequence;
    token_list tokens;
    float *logits; /* [PREFILL_STEP_ROWS, vocabulary] */
    double loss;   /* The sum of -log p over the scored tokens. */
} scorer;

typedef struct {
    const options *args;
    buffer text;
    scorer subject, reference;
    size_t window, n_windows;
    size_t n_scored, n_same_top;
    double divergence; /* The sum of the KL divergences. */
} scoring;

/* A row of logits, with log p[i] = logits[i] - log_total. */
typedef struct {
    const float *logits;
    double log_total;
    int32_t top;
} distribution;

static gloam_status read_tokens(scorer *s, const char *model, const buffer *text,
                                const options *args, gloam_error *error) {
    TRY(load_model(&s->model, model, NULL, &args->engine, error));
    return tokenizer_encode_windows(&s->tokens, s->model->tokenizer, view_of_buffer(text),
                                    (size_t)args->engine.context, error);
}

static gloam_status start_engine(scorer *s, engine_options settings, gloam_error *error) {
    TRY(load_engine(&s->engine, s->model, settings, error));
    s->logits = calloc((size_t)s->model->config.n_vocabulary, PREFILL_STEP_ROWS * sizeof(float));
    return s->logits ? sequence_create(&s->sequence, s->engine, error) : FAIL_MEMORY(error);
}

static void scorer_free(scorer *s) {
    free(s->logits);
    token_list_free(&s->tokens);
    engine_close(s->engine);
    model_close(s->model);
}

static bool same_tokens(const scorer *a, const scorer *b) {
    return a->model->config.n_vocabulary == b->model->config.n_vocabulary &&
           a->tokens.count == b->tokens.count &&
           memcmp(a->tokens.ids, b->tokens.ids, a->tokens.count * sizeof *a->tokens.ids) == 0;
}

static gloam_status prepare(scoring *s, gloam_error *error) {
    const options *args = s->args;
    TRY(input_read_file(&s->text, args->file, error));
    TRY(read_tokens(&s->subject, args->model, &s->text, args, error));
    const size_t n_tokens = s->subject.tokens.count;
    if (n_tokens < 2)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s is too short to score: it needs two tokens or more", args->file);
    s->window = MIN(n_tokens, (size_t)args->engine.context);
    s->n_windows = n_tokens / s->window;
    if (args->max_windows > 0)
        s->n_windows = MIN(s->n_windows, (size_t)args->max_windows);

    engine_options settings = engine_options_of(args);
    settings.context = (int32_t)s->window;
    if (args->against) {
        TRY(read_tokens(&s->reference, args->against, &s->text, args, error));
        if (!same_tokens(&s->subject, &s->reference))
            return FAIL(error, GLOAM_ERROR_INPUT, "%s and %s have different vocabularies",
                        args->model, args->against);
        const engine_options plain = {.backend = args->against_backend ? args->against_backend
                                                                       : settings.backend,
                                      .n_threads = settings.n_threads,
                                      .context = settings.context,
                                      .chunk_rows = settings.chunk_rows};
        TRY(start_engine(&s->reference, plain, error));
    }
    return start_engine(&s->subject, settings, error);
}

/* Appends the tokens first..first+n_rows-1 of the text; `restart` begins a window with them. */
static gloam_status predict(scorer *s, pass_kind pass, size_t first, size_t n_rows, bool restart,
                            gloam_error *error) {
    if (restart)
        sequence_truncate(s->sequence, 0);
    const segment rows = {.sequence = s->sequence,
                          .tokens = s->tokens.ids + first,
                          .n_tokens = (int32_t)n_rows,
                          .pass = pass,
                          .outputs = OUTPUT_ALL,
                          .logits = s->logits};
    return engine_step(s->engine, &rows, 1, error);
}

/* Reads a row of the last prediction, and scores the token at `next` of the text by it. */
static gloam_status score_row(distribution *d, scorer *s, size_t row, size_t next,
                              gloam_error *error) {
    const int32_t n_logits = s->model->config.n_vocabulary;
    d->logits = s->logits + row * (size_t)n_logits;
    d->top = sampling_choose(d->logits, n_logits, &(sampling){0}, 0);
    if (d->top == TOKEN_NOT_FINITE || !isfinite(d->logits[s->tokens.ids[next]]))
        return FAIL(error, GLOAM_ERROR_NUMERIC, "at token %zu of the text, " NOT_FINITE_MESSAGE,
                    next);
    double total = 0;
    for (int32_t i = 0; i < n_logits; i++)
        total += exp((double)d->logits[i] - d->logits[d->top]);
    d->log_total = d->logits[d->top] + log(total);
    s->loss += d->log_total - d->logits[s->tokens.ids[next]];
    return GLOAM_OK;
}

static double kl_divergence(const distribution *truth, const distribution *other,
                            int32_t n_logits) {
    double sum = 0;
    for (int32_t i = 0; i < n_logits; i++) {
        const double log_p = truth->logits[i] - truth->log_total, p = exp(log_p);
        if (p > 0)
            sum += p * (log_p - (other->logits[i] - other->log_total));
    }
    return sum;
}

static gloam_status score_rows(scoring *s, size_t first, size_t n_rows, gloam_error *error) {
    const pass_kind pass = s->args->decode ? PASS_DECODE : PASS_PREFILL;
    const bool restart = first % s->window == 0;
    TRY(predict(&s->subject, pass, first, n_rows, restart, error));
    if (s->args->against)
        TRY(predict(&s->reference, pass, first, n_rows, restart, error));
    for (size_t row = 0; row < n_rows; row++) {
        distribution subject, reference;
        TRY(score_row(&subject, &s->subject, row, first + row + 1, error));
        s->n_scored++;
        if (!s->args->against)
            continue;
        TRY(score_row(&reference, &s->reference, row, first + row + 1, error));
        s->divergence += kl_divergence(&reference, &subject, s->subject.model->config.n_vocabulary);
        s->n_same_top += subject.top == reference.top;
    }
    return GLOAM_OK;
}

static gloam_status score_windows(scoring *s, progress_bar *bar, gloam_error *error) {
    /* A decode row has the same bits in any batch, so these score as single steps would. */
    const size_t step_rows = s->args->decode ? DECODE_STEP_ROWS : PREFILL_STEP_ROWS;
    const size_t n_inputs = s->window - 1;
    for (size_t window = 0; window < s->n_windows; window++)
        for (size_t done = 0; done < n_inputs; done += step_rows) {
            TRY(score_rows(s, window * s->window + done, MIN(step_rows, n_inputs - done), error));
            progress_show(bar, s->n_scored, s->n_windows * n_inputs);
        }
    return GLOAM_OK;
}

static gloam_status report(const scoring *s, gloam_error *error) {
    const double n = (double)s->n_scored;
    const struct {
        const char *key, *label;
        double value;
    } figures[] = {
        {"perplexity", "perplexity", exp(s->subject.loss / n)},
        {"reference_perplexity", "reference perplexity", exp(s->reference.loss / n)},
        {"kl_divergence", "KL divergence", s->divergence / n},
        {"same_top_token", "same top token", (double)s->n_same_top / n},
    };
    const size_t n_figures = s->args->against ? COUNT_OF(figures) : 1;
    for (size_t i = 0; i < n_figures; i++)
        if (!isfinite(figures[i].value))
            return FAIL(error, GLOAM_ERROR_NUMERIC, "the %s is infinite", figures[i].label);
    if (!s->args->json) {
        printf("%-21s %zu, in %zu x %zu\n", "tokens scored", s->n_scored, s->n_windows, s->window);
        for (size_t i = 0; i < n_figures; i++)
            printf("%-21s %.6g\n", figures[i].label, figures[i].value);
        return GLOAM_OK;
    }
    json_t *result = json_pack("{sI sI}", "tokens", (json_int_t)s->n_scored, "windows",
                               (json_int_t)s->n_windows);
    for (size_t i = 0; i < n_figures; i++)
        json_object_set_new(result, figures[i].key, json_real(figures[i].value));
    return output_json(result, error);
}

gloam_status command_perplexity(const options *args, gloam_error *error) {
    scoring s = {.args = args};
    gloam_status status = prepare(&s, error);
    progress_bar bar = progress_begin("Scoring");
    if (status == GLOAM_OK)
        status = score_windows(&s, &bar, error);
    progress_end(&bar);
    if (status == GLOAM_OK)
        status = report(&s, error);
    scorer_free(&s.subject);
    scorer_free(&s.reference);
    buffer_free(&s.text);
    return status;
}
