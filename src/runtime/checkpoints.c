#include "runtime/checkpoints.h"

#include "base/sizes.h"

enum {
    HISTORY_INTERVAL = 8192, /* Between the checkpoints that come before the last message. */
    /* A round of drafts can end a little past a multiple of this. */
    ANSWER_INTERVAL = EDIT_INTERVAL - PAGE_ROWS,
    /* The first few tokens cost less to read again than the later checkpoint of their page. */
    LEAST_POSITION = 32
};

static gloam_status add(token_list *positions, int32_t position, gloam_error *error) {
    return token_list_append(positions, &position, 1, error);
}

/* A stop token ends a message. Each checkpoint ends a chunk, so only the first and the last such
 * token get one. */
static gloam_status add_message_ends(runtime_request *request, gloam_error *error) {
    token_list *positions = &request->primary_checkpoints;
    for (int32_t i = LEAST_POSITION; i < request->n_prompt; i++) {
        if (!tokenizer_is_stop(request->constraints.tokenizer, request->tokens.ids[i]))
            continue;
        positions->count = MIN(positions->count, 1);
        TRY(add(positions, request->last_message = i, error));
    }
    return GLOAM_OK;
}

/* Another question about the same picture should not encode it again. Checkpoints that would take
 * its page move to that page's start. */
static gloam_status add_image_end(runtime_request *request, gloam_error *error) {
    const image_entry *last = &request->images.at[request->images.count - 1];
    const int32_t end = last->position + last->image->summary.n_tokens;
    const int32_t page_start = (end - 1) / PAGE_ROWS * PAGE_ROWS;
    token_list *positions = &request->primary_checkpoints;
    for (size_t i = 0; i < positions->count; i++)
        if (positions->ids[i] > page_start && positions->ids[i] < end)
            positions->ids[i] = page_start;
    return add(positions, end, error);
}

/* Adds the multiples of EDIT_INTERVAL between `start` and `end`. If those are more than n_most,
 * three quarters of n_most stay together at the end, where edits are likeliest, and the others are
 * spread evenly before them. */
static gloam_status add_edit_points(token_list *positions, int32_t start, int32_t end,
                                    int32_t n_most, gloam_error *error) {
    const int32_t first = start / EDIT_INTERVAL + 1, count = (end - 1) / EDIT_INTERVAL + 1 - first;
    const int32_t n_spread = count > n_most ? n_most / 4 : 0;
    const int32_t n_passed = MAX(count - (n_most - n_spread), 0);
    for (int64_t i = 1; i <= n_spread; i++)
        TRY(add(positions, (first + (int32_t)(i * n_passed / (n_spread + 1))) * EDIT_INTERVAL,
                error));
    for (int32_t i = n_passed; i < count; i++)
        TRY(add(positions, (first + i) * EDIT_INTERVAL, error));
    return GLOAM_OK;
}

gloam_status checkpoints_choose(runtime_request *request, const page_cache *cache,
                                gloam_error *error) {
    token_list *secondary = &request->secondary_checkpoints;
    request->primary_checkpoints.count = secondary->count = 0;
    if (!cache_has_states(cache))
        return GLOAM_OK;
    TRY(add_message_ends(request, error));
    if (request->images.count > 0)
        TRY(add_image_end(request, error));
    const int32_t n_room = cache_n_secondary_checkpoints(cache);
    TRY(add_edit_points(secondary, request->last_message, request->n_prompt,
                        MAX(n_room - LEAST_ANSWER_CHECKPOINTS, 0), error));
    request->n_answer_checkpoints = n_room - (int32_t)secondary->count;
    for (int32_t i = HISTORY_INTERVAL; i < request->last_message; i += HISTORY_INTERVAL)
        TRY(add(secondary, i, error));
    return GLOAM_OK;
}

void checkpoints_keep_restored(const runtime_request *request, sequence *seq) {
    const token_list *primary = &request->primary_checkpoints;
    const int32_t length = sequence_length(seq);
    sequence_touch_checkpoints(seq, request->last_message, length);
    for (size_t i = 0; i < primary->count; i++)
        sequence_touch_checkpoints(seq, primary->ids[i], primary->ids[i]);
}

static int32_t first_after(const token_list *positions, int32_t position) {
    int32_t next = INT32_MAX;
    for (size_t i = 0; i < positions->count; i++)
        if (positions->ids[i] > position)
            next = MIN(next, positions->ids[i]);
    return next;
}

/* A repeat of the request resumes before the last token, as it needs that token's logits. */
static int32_t next_primary(const runtime_request *request, int32_t position) {
    const int32_t last = (int32_t)request->tokens.count - 1;
    return MIN(first_after(&request->primary_checkpoints, position),
               last > position ? last : INT32_MAX);
}

int32_t checkpoints_next(const runtime_request *request, int32_t position) {
    return MIN(next_primary(request, position),
               first_after(&request->secondary_checkpoints, position));
}

void checkpoints_save_in_prompt(const runtime_request *request, sequence *seq) {
    const int32_t length = sequence_length(seq);
    if (next_primary(request, length - 1) == length)
        sequence_checkpoint(seq);
    else if (checkpoints_next(request, length - 1) == length)
        sequence_checkpoint_secondary(seq, 0, INT32_MAX);
}

void checkpoints_save_in_answer(const runtime_request *request, sequence *seq, int32_t first) {
    if (sequence_length(seq) / ANSWER_INTERVAL > first / ANSWER_INTERVAL)
        sequence_checkpoint_secondary(seq, request->n_prompt, request->n_answer_checkpoints);
}
