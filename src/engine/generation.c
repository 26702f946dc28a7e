#include "engine/generation.h"

#include <string.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "engine/state.h"

enum { LONG_MATCH = 8 };

/* One generation's part in a round. */
typedef struct {
    generation *generation;
    int32_t inputs[MAX_DRAFTS + 1]; /* its next token, then the drafts that look-up found */
    draft_record *lookup_record;    /* of that kind of match; NULL without one */
    int32_t n_drafts, n_accepted;
    int32_t chosen[MAX_DRAFTS + 1];
} member;

typedef struct {
    member members[MAX_DECODE_ROWS];
    draft_offer offers[MAX_DECODE_ROWS];
    int32_t n_members;
    bool only_begins;
} group;

gloam_status generation_start(generation *started, sequence *text,
                              const generation_request *request, gloam_error *error) {
    TRY(engine_check_tokens(text->engine, 0, request->prompt, request->n_prompt, error));
    /* The last token is always computed, for its logits. */
    const int32_t n_reused = sequence_common_prefix(text, request->prompt, request->n_prompt - 1);
    sequence_truncate(text, n_reused);
    *started = (generation){.sequence = text, .request = *request, .stats.n_reused = n_reused};
    return GLOAM_OK;
}

bool generation_in_prompt(const generation *self) {
    return self->stop == STOP_NONE && self->stats.n_generated == 0;
}

int32_t generation_n_reading(const generation *self) {
    const engine *owner = self->sequence->engine;
    return MIN(self->request.n_prompt - self->sequence->length,
               engine_n_stages(owner) * owner->plan.chunk_rows);
}

static stop_reason stop_after(const generation *self, int32_t token) {
    const generation_request *request = &self->request;
    for (size_t i = 0; i < request->n_stop_tokens; i++)
        if (token == request->stop_tokens[i])
            return STOP_TOKEN;
    if (self->stats.n_generated == request->max_tokens)
        return STOP_LIMIT;
    const bool full =
        request->n_prompt + self->stats.n_generated >= self->sequence->engine->plan.context;
    return full ? STOP_CONTEXT : STOP_NONE;
}

/* Takes tokens up to a stop, and leaves in the sequence all that it took but the newest. */
static void take_tokens(generation *self, const int32_t *tokens, int32_t n_tokens) {
    for (int32_t i = 0; i < n_tokens && self->stop == STOP_NONE; i++) {
        self->next = self->tokens[self->n_tokens++] = tokens[i];
        self->stats.n_generated++;
        self->stop = stop_after(self, tokens[i]);
    }
    sequence_truncate(self->sequence, self->request.n_prompt + self->stats.n_generated - 1);
}

void generation_revise(generation *self, int32_t index, int32_t token) {
    self->stats.n_generated -= self->n_tokens - index;
    self->n_tokens = index;
    self->stop = STOP_NONE;
    take_tokens(self, &token, 1);
}

/* A NaN stops only the generation that met it, and is reported once the others have advanced. */
static gloam_status unless_nan(gloam_status status) {
    return status == GLOAM_ERROR_NUMERIC ? GLOAM_OK : status;
}

static gloam_status read_chunk(engine *owner, generation *self, gloam_error *error) {
    const generation_request *request = &self->request;
    const int32_t n_read = self->sequence->length, n_left = request->n_prompt - n_read;
    const bool last = n_left <= owner->plan.chunk_rows;
    const int32_t n_rows = MIN(n_left, owner->plan.chunk_rows);
    int32_t first_token = 0;
    const span chunk = {.sequence = self->sequence,
                        .tokens = request->prompt + n_read,
                        .n_tokens = n_rows,
                        .n_following = generation_n_reading(self) - n_rows,
                        .pass = PASS_PREFILL,
                        .outputs = last ? OUTPUT_LAST : OUTPUT_NONE,
                        .how = request->how,
                        .chosen = &first_token,
                        .logits = self->logits};
    const double start = clock_seconds();
    TRY(unless_nan(engine_step(owner, &chunk, 1, error)));
    self->stats.prefill_seconds += clock_seconds() - start;
    if (self->sequence->met_nan)
        self->stop = STOP_NAN;
    else if (last && request->max_tokens == 0)
        self->stop = STOP_LIMIT;
    else if (last)
        take_tokens(self, &first_token, 1);
    return GLOAM_OK;
}

/* Lists a generation for the round, with the drafts that it could have. */
static void join(group *round, generation *self) {
    sequence *text = self->sequence;
    member *part = &round->members[round->n_members];
    draft_offer *offer = &round->offers[round->n_members++];
    const int32_t n_most =
        self->logits ? 0 : MIN(MAX_DRAFTS, text->engine->plan.context - text->length - 1);
    *part = (member){.generation = self, .inputs = {self->next}};
    const int32_t n_most_mtp = sequence_can_draft(text) ? n_most : 0;
    *offer = (draft_offer){.n_most[SOURCE_MTP] = n_most_mtp};
    if (text->engine->draft != DRAFT_AUTO || self->logits)
        return;
    offer_mtp(offer, &self->mtp_record, n_most_mtp);
    text->tokens[text->length] = self->next;
    const int32_t n_matched =
        lookup_draft(part->inputs + 1, n_most, &text->lookup, text->tokens, text->length + 1);
    if (n_matched == 0)
        return;
    part->lookup_record = &self->lookup_records[n_matched >= LONG_MATCH];
    offer_lookup(offer, part->lookup_record, n_most, n_matched >= LONG_MATCH);
}

static round_choice choose_round(engine *owner, const group *round) {
    int32_t n_most = MAX_DECODE_ROWS / round->n_members - 1, length = 0;
    for (int32_t i = 0; i < round->n_members; i++) {
        const generation *self = round->members[i].generation;
        n_most = MIN(n_most, round->offers[i].n_most[SOURCE_MTP]);
        length = MAX(length, self->sequence->length);
    }
    if (owner->draft != DRAFT_AUTO) {
        const int32_t n_drafts = MIN(owner->draft, n_most);
        return (round_choice){n_drafts ? SOURCE_MTP : SOURCE_LOOKUP, n_drafts};
    }
    round_costs *costs = &owner->costs[round->n_members];
    costs_adapt(costs, round->n_members, length);
    return policy_choose(costs, round->offers);
}

/* Whether the short head lacks few of the recent tokens. Of Chinese, say, it lacks most. */
static bool suits_short_head(const group *round) {
    enum { N_RECENT = 64 };
    int32_t n_seen = 0, n_lacking = 0;
    for (int32_t i = 0; i < round->n_members; i++) {
        const sequence *text = round->members[i].generation->sequence;
        for (int32_t t = MAX(text->length - N_RECENT, 0); t < text->length; t++, n_seen++)
            n_lacking += text->tokens[t] >= SHORT_HEAD_TOKENS;
    }
    return 5 * n_lacking <= n_seen;
}

static gloam_status run_mtp(engine *owner, group *round, int32_t n_drafts, gloam_error *error) {
    draft_span spans[MAX_DECODE_ROWS];
    for (int32_t i = 0; i < round->n_members; i++) {
        const generation *self = round->members[i].generation;
        spans[i] =
            (draft_span){.sequence = self->sequence, .token = self->next, .how = self->request.how};
    }
    if (round->only_begins)
        return engine_begin_draft(owner, spans, round->n_members, n_drafts, suits_short_head(round),
                                  error);
    TRY(unless_nan(
        engine_draft(owner, spans, round->n_members, n_drafts, suits_short_head(round), error)));
    for (int32_t i = 0; i < round->n_members; i++) {
        member *part = &round->members[i];
        part->n_drafts = n_drafts;
        part->n_accepted = spans[i].n_accepted;
        memcpy(part->chosen, spans[i].chosen, sizeof part->chosen);
        record_confidence(&part->generation->mtp_record, spans[i].confidences, n_drafts);
    }
    return GLOAM_OK;
}

/* With no drafts, this is a plain step. */
static gloam_status run_lookup(engine *owner, group *round, int32_t n_drafts, gloam_error *error) {
    span spans[MAX_DECODE_ROWS];
    for (int32_t i = 0; i < round->n_members; i++) {
        member *part = &round->members[i];
        part->n_drafts = MIN(n_drafts, round->offers[i].n_most[SOURCE_LOOKUP]);
        spans[i] = (span){.sequence = part->generation->sequence,
                          .tokens = part->inputs,
                          .n_tokens = part->n_drafts + 1,
                          .pass = PASS_DECODE,
                          .outputs = OUTPUT_ALL,
                          .how = part->generation->request.how,
                          .chosen = part->chosen,
                          .logits = part->generation->logits};
    }
    if (round->only_begins)
        return engine_begin_step(owner, spans, round->n_members, error);
    TRY(unless_nan(engine_step(owner, spans, round->n_members, error)));
    for (member *part = round->members; part < round->members + round->n_members; part++)
        while (part->n_accepted < part->n_drafts &&
               part->chosen[part->n_accepted] == part->inputs[part->n_accepted + 1])
            part->n_accepted++;
    return GLOAM_OK;
}

static void settle(const member *part, draft_source source, double seconds) {
    generation *self = part->generation;
    if (self->sequence->met_nan) {
        self->stop = STOP_NAN;
        return;
    }
    record_round(&self->mtp_record, source == SOURCE_MTP ? part->n_drafts : 0, part->n_accepted);
    if (part->lookup_record) { /* these drafts can be judged whether or not they were used */
        int32_t n_right = 0;
        while (n_right < MIN(part->n_accepted + 1, MAX_DRAFTS) &&
               part->inputs[n_right + 1] == part->chosen[n_right])
            n_right++;
        record_round(part->lookup_record, part->n_accepted + 1, n_right);
    }
    take_tokens(self, part->chosen, part->n_accepted + 1);
    self->stats.n_rounds++;
    self->stats.n_proposed += part->n_drafts;
    self->stats.n_accepted += MIN(part->n_accepted, self->n_tokens);
    self->stats.decode_seconds += seconds;
}

static gloam_status run_choice(engine *owner, group *round, round_choice picked,
                               gloam_error *error) {
    return (picked.source == SOURCE_MTP ? run_mtp : run_lookup)(owner, round, picked.n_drafts,
                                                                error);
}

static gloam_status run_round(engine *owner, group *round, round_choice picked, double start,
                              gloam_error *error) {
    const uint64_t n_built = owner->programs.n_built;
    TRY(run_choice(owner, round, picked, error));
    const double seconds = clock_seconds() - start;
    int32_t n_all_drafts = 0;
    for (int32_t i = 0; i < round->n_members; i++) {
        settle(&round->members[i], picked.source, seconds);
        n_all_drafts += round->members[i].n_drafts;
    }
    if (owner->programs.n_built == n_built) /* a program's first run is not typical */
        costs_record(&owner->costs[round->n_members], picked.source, n_all_drafts, seconds);
    return GLOAM_OK;
}

static bool is_decoding(const generation *self) {
    return self->stop == STOP_NONE && !generation_in_prompt(self);
}

/* The generations of one call. */
typedef struct {
    generation *const *items;
    size_t count;
} company;

/* Lists up to n_most decoding generations from `*next` on, which are in that begun round. */
static bool gather(group *round, company all, size_t *next, uint64_t number, int32_t n_most) {
    round->n_members = 0;
    round->only_begins = false;
    for (; *next < all.count && round->n_members < n_most; ++*next)
        if (is_decoding(all.items[*next]) && all.items[*next]->begun.number == number)
            join(round, all.items[*next]);
    return round->n_members > 0;
}

static gloam_status run_rounds(engine *owner, company all, gloam_error *error) {
    group round;
    for (size_t next = 0; gather(&round, all, &next, 0, MAX_DECODE_ROWS);)
        TRY(run_round(owner, &round, choose_round(owner, &round), clock_seconds(), error));
    return GLOAM_OK;
}

/* The first round that was begun after `number`; 0 if there is none. */
static uint64_t begun_after(company all, uint64_t number) {
    uint64_t first = 0;
    for (size_t i = 0; i < all.count; i++) {
        const uint64_t own = all.items[i]->begun.number;
        first = own > number && (first == 0 || own < first) ? own : first;
    }
    return first;
}

/* Keeps a round begun for each stage, all of about one size. */
static gloam_status begin_rounds(engine *owner, company all, gloam_error *error) {
    int32_t n_decoding = 0, n_begun = 0;
    for (size_t i = 0; i < all.count; i++)
        n_decoding += is_decoding(all.items[i]);
    for (uint64_t number = begun_after(all, 0); number; number = begun_after(all, number))
        n_begun++;
    const int32_t n_rounds = MAX(engine_n_stages(owner), CEIL_DIV(n_decoding, MAX_DECODE_ROWS));
    group round;
    for (size_t next = 0;
         n_begun < n_rounds && gather(&round, all, &next, 0, CEIL_DIV(n_decoding, n_rounds));
         n_begun++) {
        const struct begun_round begun = {++owner->n_rounds_begun, choose_round(owner, &round),
                                          clock_seconds()};
        for (int32_t i = 0; i < round.n_members; i++)
            round.members[i].generation->begun = begun;
        round.only_begins = true;
        TRY(run_choice(owner, &round, begun.choice, error));
    }
    return GLOAM_OK;
}

/* Finishes the oldest round. To wait for one that is behind chunks would empty the pipeline, so
 * those get their turns first. */
static gloam_status overlap_rounds(engine *owner, company all, gloam_error *error) {
    TRY(begin_rounds(owner, all, error));
    const uint64_t oldest = begun_after(all, 0);
    if (!oldest ||
        (pipeline_awaits_chunk(owner) && owner->n_turns_yielded++ < engine_n_stages(owner) - 2))
        return GLOAM_OK;
    owner->n_turns_yielded = 0;
    group round;
    gather(&round, all, &(size_t){0}, oldest, MAX_DECODE_ROWS);
    struct begun_round begun = {0};
    bool can_draft = true; /* a member may have asked for logits since */
    for (int32_t i = 0; i < round.n_members; i++) {
        begun = round.members[i].generation->begun;
        round.members[i].generation->begun.number = 0;
        can_draft = can_draft && round.offers[i].n_most[SOURCE_MTP] >= begun.choice.n_drafts;
    }
    if (begun.choice.source == SOURCE_MTP && !can_draft)
        begun.choice = (round_choice){SOURCE_LOOKUP, 0};
    return run_round(owner, &round, begun.choice, begun.start, error);
}

gloam_status generation_advance(engine *owner, generation *const *generations, size_t n_generations,
                                gloam_error *error) {
    const company all = {generations, n_generations};
    generation *reader = NULL;
    for (size_t i = 0; i < n_generations; i++) {
        generations[i]->n_tokens = 0;
        if (!reader && generation_in_prompt(generations[i]))
            reader = generations[i];
    }
    TRY((owner->ring ? overlap_rounds : run_rounds)(owner, all, error));
    if (reader)
        TRY(read_chunk(owner, reader, error));
    for (size_t i = 0; i < n_generations; i++)
        if (generations[i]->stop == STOP_NAN)
            return sequence_status(generations[i]->sequence, error);
    return GLOAM_OK;
}
