#include "runtime/prefill.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "runtime/checkpoints.h"

static const double RESTORE_SECONDS = 0.01; /* The longest that a batch waits for the disk. */

/* A smaller chunk would take about as long as one of this much work. */
static const double LEAST_CHUNK_WORK = 32;

/* The longest that a GPU's batch is meant to take while some requests decode, and while none does.
 * A chunk that would not repay being shorter may take longer. */
static const double LONGEST_BATCH_SECONDS = 0.45, LONGEST_LONE_SECONDS = 0.6;

/* A request belongs to a burst for its first few tokens, if the other prompts have at most twice
 * its work and will all be read this soon after its first token. */
static const double BURST_SECONDS = 8, BURST_WORK_RATIO = 2;
enum { BURST_TOKENS = 24 };

/* A new prompt whose chunk will stall those who decode first waits for this share of that time. */
static const double GATHER_SHARE = 1.0 / 3;

enum { MOST_REPAYING_ROWS = 1024 };

/* A GPU's linear attention takes this many positions at a time, and other cuts change its bits. */
enum { STATE_ALIGNMENT = 16 };

/* In each layer, a row is multiplied by about 12 width^2 weights, and by some values for each
 * earlier position. In a model with an indexer, only that reads them all. */
static double doubling_depth(const model_config *config) {
    const double n_per_position =
        config->index_top_k > 0 ? (double)config->n_index_heads * config->index_dims
                                : (double)config->n_heads *
                                      (config->nope_dims + config->rope_dims + config->value_dims);
    return 12.0 * config->width * config->width / n_per_position;
}

gloam_status prefill_open(prefill_planner *self, const model_config *config, engine *eng,
                          prefix_cache *prefixes, gloam_error *error) {
    const engine_plan *plan = engine_plan_of(eng);
    *self = (prefill_planner){.plan = plan,
                              .prefixes = prefixes,
                              .is_on_host = engine_backend(eng)->host_memory,
                              .usual_rows = engine_backend(eng)->prefill_rows,
                              .budget.doubling_depth = doubling_depth(config),
                              .prompts = calloc(plan->n_sequences, sizeof(slot *))};
    self->alignment = !self->is_on_host && cache_has_states(engine_cache(eng)) &&
                              plan->chunk_rows >= 2 * STATE_ALIGNMENT
                          ? STATE_ALIGNMENT
                          : 1;
    return self->prompts ? GLOAM_OK : FAIL_MEMORY(error);
}

void prefill_close(prefill_planner *self) {
    free(self->prompts);
}

/* ---- Restoring ---- */

void prefill_restore(prefill_planner *self, slot *prompt, double deadline) {
    runtime_request *request = prompt->request;
    if (sequence_is_started(prompt->sequence))
        return;
    const int32_t n_before = sequence_length(prompt->sequence);
    prompt->is_restored =
        prefixes_restore(self->prefixes, prompt->sequence, &request->chain, request->tokens.ids,
                         request_n_reusable(request), deadline);
    /* A model with states can go on only from a checkpoint. */
    if (sequence_length(prompt->sequence) > n_before)
        sequence_truncate(prompt->sequence, sequence_length(prompt->sequence));
    if (sequence_length(prompt->sequence) > n_before)
        checkpoints_keep_restored(request, prompt->sequence);
    /* What a preempted request finds again of its own pages has been counted already. */
    const int32_t n_restored = sequence_length(prompt->sequence) - MAX(n_before, request->n_read);
    if (n_restored <= 0 || request->n_generated > 0)
        return;
    self->n_cached += n_restored;
    os_lock(&request->lock);
    request->n_cached += n_restored;
    request->n_read = sequence_length(prompt->sequence);
    os_unlock(&request->lock);
}

/* A prompt with the same start may have got further since the cache was last asked. Asking again is
 * cheap, unless states make the sequence go back to a checkpoint each time. */
void prefill_restore_all(prefill_planner *self) {
    self->restore_deadline = clock_seconds() + RESTORE_SECONDS;
    for (int32_t i = 0; i < self->n_prompts; i++) {
        slot *prompt = self->prompts[i];
        if ((!prompt->is_restored || !cache_has_states(prompt->sequence->cache)) &&
            (i == 0 || clock_seconds() < self->restore_deadline))
            prefill_restore(self, prompt, self->restore_deadline);
    }
}

/* ---- Chunks ---- */

static double work_left(const prefill_planner *self, const slot *prompt) {
    return budget_work(&self->budget, prompt->sequence->started_length, slot_n_rows_left(prompt));
}

static int by_rows_left(const void *a, const void *b) {
    const slot *first = *(slot *const *)a, *second = *(slot *const *)b;
    if (slot_n_rows_left(first) != slot_n_rows_left(second))
        return slot_n_rows_left(first) < slot_n_rows_left(second) ? -1 : 1;
    return (first->request->started_at > second->request->started_at) -
           (first->request->started_at < second->request->started_at);
}

/* Whether another prompt of this batch is about to compute this one's next page, which it can then
 * take from the prefix cache. */
static bool awaits_shared_page(const prefill_planner *self, const slot *prompt) {
    const int32_t page = prompt->sequence->started_length / PAGE_ROWS;
    if (prompt->request->scores_prompt)
        return false;
    for (int32_t i = 0; i < self->n_prompts; i++) {
        const slot *other = self->prompts[i];
        if (other != prompt && other->chunk_rows > 0 && other->request->chain.n_shared <= page &&
            prefix_chains_agree(&other->request->chain, &prompt->request->chain, page))
            return true;
    }
    return false;
}

/* What is left of a batch for prefill. */
typedef struct {
    int32_t n_rows;
    double work;
    bool is_beside_streams; /* Requests decode in the batch, and its time is limited for them. */
} prefill_room;

/* A GPU may expand all of a prompt's cache for each chunk. Deep in a prompt, only a chunk of this
 * many rows repays that. */
static int32_t least_chunk_rows(const prefill_planner *self, const slot *prompt) {
    const int32_t repaying = MIN(prompt->sequence->started_length / 16,
                                 MIN(self->plan->chunk_rows / 4, MOST_REPAYING_ROWS));
    return self->is_on_host || repaying < LEAST_CHUNK_WORK ? 1 : repaying;
}

/* Agents that finish their turns a few steps apart would each stall the last tokens of the others.
 * After a short wait those have finished too, and the new prompts are read as one burst. */
static bool awaits_others(const prefill_planner *self, const prefill_room *room, const slot *prompt,
                          int32_t n_rows) {
    const double work = budget_work(&self->budget, prompt->sequence->started_length, n_rows);
    const double seconds = GATHER_SHARE * work * self->budget.seconds_per_work;
    return room->is_beside_streams && work > room->work &&
           clock_seconds() < prompt->request->started_at + seconds;
}

/* The expansion is paid for by every deep prompt that waits, so more of them make longer chunks. */
static int32_t rows_for_backlog(const prefill_planner *self, const slot *prompt) {
    int32_t n_rows = 0;
    for (int32_t i = 0; i < self->n_prompts; i++)
        if (least_chunk_rows(self, self->prompts[i]) > 1)
            n_rows += least_chunk_rows(self, prompt);
    const double most_work = LONGEST_BATCH_SECONDS / self->budget.seconds_per_work;
    return MIN(MIN(n_rows, self->usual_rows),
               budget_rows(&self->budget, prompt->sequence->started_length, most_work));
}

/* A deep chunk also takes a remainder that would not repay another. It is not cut short to fill up
 * a batch, since the next batch can take more of it for the same expansion. */
static int32_t fit_deep_chunk(const prefill_planner *self, const prefill_room *room,
                              const slot *prompt, int32_t n_timely) {
    const int32_t n_least = least_chunk_rows(self, prompt), n_left = slot_n_rows_left(prompt);
    if (room->n_rows < self->plan->chunk_rows)
        return n_left <= MIN(n_timely, room->n_rows) ? n_left : 0;
    const int32_t n_wanted = MAX(MAX(n_timely, n_least), rows_for_backlog(self, prompt));
    const int32_t n_rows = MIN(n_left - n_wanted < n_least ? n_left : n_wanted, room->n_rows);
    return awaits_others(self, room, prompt, n_rows) ? 0 : n_rows;
}

/* Gives a prompt up to that share of the room, on top of any rows that it has. */
static void give_rows(prefill_planner *self, prefill_room *room, slot *prompt, double share) {
    const bool is_first_share = prompt->chunk_rows == 0;
    if (room->n_rows < self->alignment)
        return;
    if (is_first_share) {
        prefill_restore(self, prompt, self->restore_deadline);
        if (!prompt->is_restored || awaits_shared_page(self, prompt))
            return;
    }
    const int32_t first = prompt->sequence->started_length + prompt->chunk_rows;
    const double work = fmax(share * room->work, is_first_share ? LEAST_CHUNK_WORK : 0);
    const int32_t n_timely =
        MAX(budget_rows(&self->budget, first, work), is_first_share ? self->alignment : 0);
    const int32_t n_rows = is_first_share && least_chunk_rows(self, prompt) > 1
                               ? fit_deep_chunk(self, room, prompt, n_timely)
                               : MIN(MIN(slot_n_rows_left(prompt) - prompt->chunk_rows, n_timely),
                                     MAX((int32_t)(share * room->n_rows), 1));
    prompt->chunk_rows += n_rows;
    room->n_rows = self->plan->shares_chunks || n_rows == 0 ? room->n_rows - n_rows : 0;
    room->work -= budget_work(&self->budget, first, n_rows);
}

/* ---- A batch's time ---- */

/* While nobody decodes, a new request still has to wait for the running chunk, which deep in a
 * prompt could take minutes on a CPU. Only weights that are brought in for each chunk, or a
 * pipeline, make whole chunks worth that. */
static double most_lone_work(const prefill_planner *self, const slot *prompt) {
    const engine_plan *plan = self->plan;
    const bool holds_weights = self->is_on_host
                                   ? plan->held_bytes >= plan->mapped_bytes
                                   : plan->n_resident_experts == plan->n_routed_experts;
    if (plan->n_sequences == 1 || plan->n_stages > 1 || !holds_weights)
        return INFINITY;
    if (self->is_on_host)
        return plan->chunk_rows;
    /* The first chunk is always whole, since short prompts before it make prefill seem slow. */
    const int32_t first = prompt->sequence->started_length;
    return fmax(fmax(budget_work(&self->budget, 0, plan->chunk_rows),
                     budget_work(&self->budget, first, self->usual_rows)),
                LONGEST_LONE_SECONDS / self->budget.seconds_per_work);
}

/* Deep prompts cannot be read in pauses that nobody notices. So if all who decode have only just
 * come with the same burst, a few long batches serve them better than many that are shorter. */
static bool is_burst(const prefill_planner *self, slot *const *decodes, int32_t n_decodes) {
    double total_work = 0, most_work = 0;
    for (int32_t i = 0; i < self->n_prompts; i++) {
        total_work += work_left(self, self->prompts[i]);
        most_work = fmax(most_work, work_left(self, self->prompts[i]));
    }
    const double end = clock_seconds() + total_work * self->budget.seconds_per_work;
    for (int32_t i = 0; i < n_decodes; i++)
        if (decodes[i]->request->n_generated > BURST_TOKENS ||
            most_work > BURST_WORK_RATIO * decodes[i]->prefill_work ||
            end > decodes[i]->request->first_token_at + BURST_SECONDS)
            return false;
    return n_decodes > 0 && least_chunk_rows(self, self->prompts[0]) > 1;
}

/* The shortest prompt is listed first. */
static prefill_room find_room(prefill_planner *self, slot *const *decodes, int32_t n_decodes) {
    const int32_t n_rows = self->plan->chunk_rows;
    if (is_burst(self, decodes, n_decodes))
        return (prefill_room){n_rows, budget_grant(&self->budget, LONGEST_BATCH_SECONDS), false};
    const slot *shortest = self->prompts[0];
    const double most_work = most_lone_work(self, shortest);
    const double work = budget_allowance(&self->budget, n_decodes, self->n_prompts,
                                         fmin(work_left(self, shortest), most_work));
    return (prefill_room){n_rows, self->is_on_host ? work : fmin(work, most_work), n_decodes > 0};
}

/* The oldest prompt is sure of half of the room, or of every second batch, so none starves. The
 * rest goes to the shortest first, which keeps the mean wait for a first token low. */
void prefill_choose(prefill_planner *self, slot *const *decodes, int32_t n_decodes) {
    slot *oldest = self->prompts[0];
    qsort(self->prompts, self->n_prompts, sizeof(slot *), by_rows_left);
    prefill_room room = find_room(self, decodes, n_decodes);
    if (room.work == 0)
        return;
    self->favours_oldest = !self->favours_oldest;
    const bool shares = self->plan->shares_chunks && least_chunk_rows(self, oldest) == 1;
    if (shares || self->favours_oldest)
        give_rows(self, &room, oldest, shares ? 0.5 : 1);
    for (int32_t i = 0; i < self->n_prompts && ((i == 0 && shares) || room.work > 0); i++)
        if (self->prompts[i]->is_restored)
            give_rows(self, &room, self->prompts[i], 1);
}
