/* A layer with a recurrent state and pooled rows needs nothing but its declaration: drafts, going
 * back, checkpoints, stored pages and pipelines all work with it. An observer plays that layer
 * here. */
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "cluster/pipeline.h"
#include "runtime/runtime.h"
#include "support/rig.h"
#include "support/scratch.h"

enum { POOL_REGION = 3, N_PROMPT = 90, N_ANSWER = 24 };

static const size_t ROW_BYTES = TINY_VOCABULARY * sizeof(float);

static bool has_state(int32_t layer) {
    return layer == 0 || layer == 3;
}

/* The state is a hash of the layer's inputs so far, with one more word for each position that can
 * be undone. A pooled row is that hash at the end of its group. */
static layer_regions declare(const model_config *config, int32_t layer, tensor_type cache_type,
                             tensor_type index_cache_type) {
    layer_regions regions = model_regions(config, layer, cache_type, index_cache_type);
    if (has_state(layer)) {
        regions.at[STATE_REGION] = (region_shape){REGION_STATE, TYPE_F32, 1, .undo_width = 1};
        regions.at[POOL_REGION] =
            (region_shape){REGION_GROUPS, TYPE_F32, 1, .group_size = POOL_SIZE};
    }
    return regions;
}

/* The layers of one worker, as they are played. */
typedef struct {
    worker *worker;
    const float *inputs; /* of the layer that is running */
    int32_t n_prefilled;
} player;

static player played, played_earlier; /* the engine's worker, and the stage before it */

static uint32_t *pooled_row(const cache_rows *pool, const row_places *places, int32_t row,
                            int32_t position) {
    const int32_t page = places->pages[places->tables[row] + position / PAGE_ROWS];
    return (uint32_t *)pool->data + (page * PAGE_ROWS + position % PAGE_ROWS) / POOL_SIZE;
}

/* Returns a number that depends on the state, and on a pooled row from long before. */
static uint32_t advance_state(const network *net, const op *operation, int32_t row,
                              const float *input) {
    const row_places *places = &operation->attend.places;
    const cache_rows *states = &net->regions[operation->layer][STATE_REGION];
    const cache_rows *pool = &net->regions[operation->layer][POOL_REGION];
    const size_t slot = places->tables[row] / net->table_length;
    uint32_t *hashes = (uint32_t *)states->data + slot * states->width;
    const int32_t position = places->positions[row];
    uint64_t bits;
    memcpy(&bits, input, sizeof bits);
    const uint32_t hash =
        (uint32_t)random_at(position ? hashes[position % states->width] : 0, bits);
    hashes[(position + 1) % states->width] = hash;
    if (position % POOL_SIZE == POOL_SIZE - 1)
        *pooled_row(pool, places, row, position) = hash;
    return hash +
           (position >= 2 * POOL_SIZE ? *pooled_row(pool, places, row, position / 2 - 1) : 0);
}

static void play_layer(void *user, backend *device, const op *operation) {
    (void)device;
    player *self = user;
    const worker_buffers *buffers = &self->worker->buffers;
    if (strcmp(operation->label, "latents") == 0)
        self->inputs = operation->project.in;
    if (!has_state(operation->layer) || operation->kind != OP_ATTEND)
        return;
    const attend_op *attend = &operation->attend;
    const size_t out_width = (size_t)attend->value_up.n_out * attend->value_up.n_planes;
    const size_t first = (attend->out - buffers->activations.attended) / out_width;
    if (operation->pass == PASS_PREFILL && operation->layer > 0)
        self->n_prefilled += operation->n_rows;
    for (int32_t row = 0; row < operation->n_rows; row++) {
        const float *input = self->inputs + (first + row) * buffers->network.config->width;
        const uint32_t mark = advance_state(&buffers->network, operation, row, input);
        attend->out[row * out_width + mark % out_width] += 0.5F;
    }
}

static void play_on(player *self, worker *owner) {
    *self = (player){.worker = owner};
    owner->programs.observer = (observer){.after = play_layer, .user = self};
}

static gloam_status open_local(executor **opened, const gloam_model *model,
                               const engine_options *options, gloam_error *error) {
    TRY(local_executor_open(opened, model, options, error));
    play_on(&played, (*opened)->worker);
    return GLOAM_OK;
}

/* ---- Two ranks on one thread: rank 1 runs when rank 0 waits for it ---- */

struct rank_link {
    buffer inbox[256];
    size_t n_sent, n_received;
};

static rank_link links[2];
static stage_summary stages[2];

int link_rank(const rank_link *self) {
    return (int)(self - links);
}

int link_size(const rank_link *self) {
    (void)self;
    return 2;
}

void link_send(rank_link *self, int rank, buffer *message) {
    rank_link *to = &links[rank];
    assert_true(to != self && to->n_sent - to->n_received < COUNT_OF(to->inbox));
    to->inbox[to->n_sent++ % COUNT_OF(to->inbox)] = *message;
    *message = (buffer){0};
}

gloam_status link_receive(rank_link *self, int rank, buffer *message, gloam_error *error) {
    if (rank == 1)
        pipeline_follow(played_earlier.worker, &links[1], stages, error);
    if (self->n_received == self->n_sent)
        return FAIL(error, GLOAM_ERROR_IO, "no message has come");
    *message = self->inbox[self->n_received++ % COUNT_OF(self->inbox)];
    return GLOAM_OK;
}

buffer link_borrow(rank_link *self, size_t bytes) {
    (void)self, (void)bytes;
    return (buffer){0};
}

void link_recycle(rank_link *self, buffer *used) {
    (void)self;
    buffer_free(used);
}

gloam_status link_status(rank_link *self, gloam_error *error) {
    (void)self, (void)error;
    return GLOAM_OK;
}

static gloam_status open_pipeline(executor **opened, const gloam_model *model,
                                  const engine_options *options, gloam_error *error) {
    for (int32_t i = 0; i < 2; i++) {
        engine_options own = *options;
        worker *stage;
        own.stage = (stage_options){2, .layers = {2 * i, 2 * i + 2}};
        TRY(worker_create(&stage, model, &own, error));
        stages[i] = worker_summary(stage);
        play_on(i ? &played : &played_earlier, stage);
    }
    return pipeline_open(opened, played.worker, &links[0], stages, error);
}

static void close_engine(rig *self) {
    rig_stop(self);
    if (played_earlier.worker)
        pipeline_follow(played_earlier.worker, &links[1], stages, NULL);
    worker_close(played_earlier.worker);
    played_earlier.worker = NULL;
}

/* ---- The tests, which run on each executor ---- */

static executor_opener *tested_executor;

static void start_with_states(rig *self, engine_options options) {
    options.regions = declare;
    options.open_executor = options.open_executor ? options.open_executor : tested_executor;
    options.context = 256;
    options.chunk_rows = 32;
    close_engine(self);
    rig_start(self, options);
}

static int tear_down(void **state) {
    close_engine(*state);
    return rig_tear_down(state);
}

/* Reads the rig's text up to `position`, and compares the logits after that with expected ones. */
static void assert_continues(rig *self, sequence *seq, int32_t position, const float *expected) {
    const int32_t length = sequence_length(seq);
    if (length < position)
        rig_prefill(self, seq, self->text + length, position - length);
    float *logits = rig_logits(self, seq, self->text + position, 1, PASS_DECODE);
    assert_memory_equal(logits, expected + (size_t)position * TINY_VOCABULARY, ROW_BYTES);
    free(logits);
}

/* The logits of the rig's text, read once from its start. */
static float *straight_logits(rig *self) {
    rig_start(self, (engine_options){0});
    float *plain = rig_logits(self, self->sequence, self->text, 2, PASS_PREFILL);
    start_with_states(self, (engine_options){.open_executor = open_local});
    float *logits = rig_logits(self, self->sequence, self->text, 141, PASS_PREFILL);
    assert_memory_not_equal(logits, plain, 2 * ROW_BYTES);
    free(plain);
    return logits;
}

static void prefill_and_checkpoint(rig *self, int32_t length) {
    const int32_t held = sequence_length(self->sequence);
    rig_prefill(self, self->sequence, self->text + held, length - held);
    sequence_checkpoint(self->sequence);
}

static void going_back_reaches_a_decoded_row_or_a_checkpoint(void **state) {
    rig *self = rig_of(state);
    float *expected = straight_logits(self);
    start_with_states(self, (engine_options){.draft = 3, .n_sequences = 2});
    sequence *seq = self->sequence, *other = rig_new_sequence(self);
    prefill_and_checkpoint(self, 30);
    prefill_and_checkpoint(self, 70);
    rig_prefill(self, seq, self->text + 70, 10);
    assert_int_equal(sequence_truncate(seq, 80), 80);
    assert_ok(engine_settle(self->engine, seq, self->text[80], NULL), NULL);
    assert_int_equal(rig_share(other, seq, 79), 70);
    assert_continues(self, other, 79, expected);

    free(rig_logits(self, other, self->text + 80, 6, PASS_DECODE));
    assert_int_equal(sequence_truncate(other, 81), 70); /* only four rows can be undone */
    assert_continues(self, other, 83, expected);
    free(rig_logits(self, seq, self->text + 80, 6, PASS_DECODE));
    assert_int_equal(sequence_truncate(seq, 83), 83);
    assert_int_equal(sequence_truncate(seq, 82), 82);
    assert_continues(self, seq, 82, expected);

    assert_int_equal(sequence_truncate(seq, 69), 30);
    rig_prefill(self, seq, self->text + 200, 50); /* another text, with no checkpoint at 70 */
    assert_int_equal(sequence_truncate(seq, 75), 30);
    assert_continues(self, seq, 40, expected);
    assert_int_equal(sequence_truncate(seq, 29), 0);
    assert_continues(self, seq, 5, expected);
    assert_int_equal(sequence_truncate(other, 71), 70);
    assert_continues(self, other, 70, expected);
    free(expected);
}

static void the_least_recently_used_checkpoint_gives_way(void **state) {
    rig *self = rig_of(state);
    float *expected = straight_logits(self);
    start_with_states(self, (engine_options){.n_checkpoints = 2, .n_sequences = 2});
    sequence *other = rig_new_sequence(self);
    prefill_and_checkpoint(self, 10);
    prefill_and_checkpoint(self, 70);
    assert_int_equal(rig_share(other, self->sequence, 60), 10);
    prefill_and_checkpoint(self, 130);
    rig_prefill(self, self->sequence, self->text + 130, 5);
    assert_int_equal(sequence_truncate(self->sequence, 134), 130);
    assert_continues(self, self->sequence, 131, expected);
    assert_int_equal(sequence_truncate(self->sequence, 100), 10);
    assert_continues(self, self->sequence, 12, expected);
    free(expected);
}

static void secondary_checkpoints_leave_room_for_primary_ones(void **state) {
    rig *self = rig_of(state);
    start_with_states(self, (engine_options){.n_checkpoints = 3});
    sequence *seq = self->sequence;
    prefill_and_checkpoint(self, 10);
    for (int32_t length = 70; length <= 70 + 2 * PAGE_ROWS; length += PAGE_ROWS) {
        rig_prefill(self, seq, self->text, length - sequence_length(seq));
        sequence_checkpoint_secondary(seq, 0, INT32_MAX);
    }
    assert_int_equal(sequence_truncate(seq, 197), 134);
    assert_int_equal(sequence_truncate(seq, 133), 10);

    for (int32_t length = 70; length <= 70 + PAGE_ROWS; length += PAGE_ROWS) {
        rig_prefill(self, seq, self->text, length - sequence_length(seq));
        sequence_checkpoint_secondary(seq, 10, 1);
    }
    assert_int_equal(sequence_truncate(seq, 133), 10);
}

static void a_stored_page_brings_its_pooled_rows_and_its_checkpoint(void **state) {
    enum { N_CHECKPOINT = 101, N_STORED = 110 };
    rig *self = rig_of(state);
    float *expected = straight_logits(self);
    start_with_states(self, (engine_options){0});
    prefill_and_checkpoint(self, N_CHECKPOINT);
    rig_prefill(self, self->sequence, self->text + N_CHECKPOINT, N_STORED - N_CHECKPOINT);

    page_cache *cache = engine_cache(self->engine);
    const int32_t n_rows[] = {PAGE_ROWS, N_CHECKPOINT - PAGE_ROWS};
    char *bytes[2];
    size_t sizes[2];
    for (int32_t i = 0; i < 2; i++) {
        const int32_t page = sequence_hold_page(self->sequence, i);
        const size_t row_bytes = cache_page_bytes(cache, n_rows[i]);
        assert_int_equal(row_bytes, n_rows[i] * cache_page_bytes(cache, 1) +
                                        n_rows[i] / POOL_SIZE * sizeof(float[2]));
        assert_int_equal(cache_checkpoint_bytes(cache), 2 * sizeof(float[2]));
        sizes[i] = row_bytes + i * cache_checkpoint_bytes(cache);
        bytes[i] = malloc(sizes[i]);
        assert_ok(cache_read_page(bytes[i], cache, page, n_rows[i], 0, NULL), NULL);
        if (i == 1)
            assert_ok(cache_read_checkpoint(bytes[i] + row_bytes, cache, page, 0, NULL), NULL);
        cache_release_page(cache, page);
    }

    start_with_states(self, (engine_options){0});
    cache = engine_cache(self->engine);
    rig_prefill(self, self->sequence, self->text + 7, 130);
    sequence_truncate(self->sequence, 0);
    for (int32_t i = 0; i < 2; i++) {
        assert_int_equal(cache_write_page(cache, bytes[i], sizes[i] - 1, n_rows[i]), NO_PAGE);
        const int32_t page = cache_write_page(cache, bytes[i], sizes[i], n_rows[i]);
        sequence_put_page(self->sequence, i, page, self->text + (size_t)i * PAGE_ROWS, n_rows[i]);
        cache_release_page(cache, page);
        free(bytes[i]);
    }
    assert_int_equal(sequence_truncate(self->sequence, N_CHECKPOINT), N_CHECKPOINT);
    assert_continues(self, self->sequence, 140, expected);
    free(expected);
}

static rig_request sampled_request(const int32_t *prompt) {
    return (rig_request){
        prompt, N_PROMPT, {.seed = 3, .temperature = 1, .top_p = 1}, .max_tokens = N_ANSWER};
}

static void rejected_drafts_leave_no_trace_in_a_state(void **state) {
    static const int32_t drafts[] = {0, 3, DRAFT_AUTO};
    rig *self = rig_of(state);
    int32_t expected[N_ANSWER], answer[N_ANSWER];
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        start_with_states(self, (engine_options){.draft = drafts[i]});
        const runtime_request *run =
            rig_generate(i ? answer : expected, self, sampled_request(self->text));
        assert_memory_equal(i ? answer : expected, expected, sizeof answer);
        assert_int_equal(played.n_prefilled, N_PROMPT);
        if (drafts[i] > 0)
            assert_in_range(run->n_accepted, 1, run->n_proposed - 1);
    }
}

static void a_retry_and_an_edit_start_from_checkpoints(void **state) {
    enum { MESSAGE_END = 50 };
    rig *self = rig_of(state);
    int32_t prompt[N_PROMPT], edited[N_PROMPT], first[N_ANSWER], fresh[N_ANSWER], answer[N_ANSWER];
    memcpy(prompt, self->text, sizeof prompt);
    prompt[MESSAGE_END] = tokenizer_stops(self->model->tokenizer)->ids[0];
    memcpy(edited, prompt, sizeof edited);
    edited[MESSAGE_END + 20] ^= 1;
    start_with_states(self, (engine_options){0});
    rig_generate(fresh, self, sampled_request(edited));

    start_with_states(self, (engine_options){0});
    rig_request request = sampled_request(prompt);
    rig_generate(first, self, request);
    assert_int_equal(rig_generate(answer, self, request)->n_cached, N_PROMPT - 1);
    assert_memory_equal(answer, first, sizeof answer);
    request.prompt = edited;
    assert_int_equal(rig_generate(answer, self, request)->n_cached, MESSAGE_END);
    assert_memory_equal(answer, fresh, sizeof answer);
    assert_int_equal(played.n_prefilled, N_PROMPT + 1 + N_PROMPT - MESSAGE_END);
}

/* The penalty replaces some tokens that the model had accepted as drafts. */
static void replaced_drafts_leave_no_trace_in_a_state(void **state) {
    rig *self = rig_of(state);
    int32_t plain[N_ANSWER], expected[N_ANSWER], answer[N_ANSWER];
    rig_request request = sampled_request(self->text);
    start_with_states(self, (engine_options){0});
    rig_generate(plain, self, request);
    request.presence_penalty = -8;
    rig_generate(expected, self, request);
    assert_memory_not_equal(expected, plain, sizeof plain);
    start_with_states(self, (engine_options){.draft = 3});
    assert_true(rig_generate(answer, self, request)->n_accepted > 0);
    assert_memory_equal(answer, expected, sizeof answer);
    assert_int_equal(played.n_prefilled, N_PROMPT);
}

static void ignore_log(const char *format, ...) {
    (void)format;
}

static runtime *start_runtime(rig *self, const char *cache_folder) {
    const runtime_options options = {
        .max_waiting = -1, .disk = {cache_folder, SIZE_MAX, INFINITY}, .log = ignore_log};
    runtime *opened;
    gloam_error error;
    start_with_states(self, (engine_options){.draft = 2, .pool_tokens = 1024});
    sequence_free(self->sequence);
    assert_ok(runtime_open(&opened, self->model, self->engine, &options, &error), &error);
    return opened;
}

/* Appends an answer to the first n_prompt tokens of the text, and returns how many were cached. */
static int32_t answer_in(int32_t *tokens, int32_t n_prompt, const rig *self, runtime *loop) {
    runtime_request request;
    gloam_error error;
    request_init(&request);
    request.max_tokens = N_ANSWER;
    request.ignores_stop_tokens = true;
    assert_ok(token_list_append(&request.tokens, tokens, n_prompt, &error), &error);
    assert_ok(request_set_up(&request, self->model->tokenizer, self->model->chat_format,
                             &(request_options){.is_raw = true}, &error),
              &error);
    assert_ok(runtime_submit(loop, &request, &error), &error);
    while (runtime_step(loop))
        continue;
    assert_int_equal(request.n_generated, N_ANSWER);
    memcpy(tokens, request.tokens.ids, request.tokens.count * sizeof *tokens);
    const int32_t n_cached = request.n_cached;
    runtime_cancel(loop, &request);
    request_free(&request);
    return n_cached;
}

static void the_runtime_resumes_states_from_memory_and_from_the_disk(void **state) {
    enum { N_FIRST = 50, N_TURN = N_FIRST + N_ANSWER, N_SECOND = N_TURN + 10 };
    rig *self = rig_of(state);
    int32_t expected[N_SECOND + N_ANSWER], tokens[N_SECOND + N_ANSWER];
    memcpy(expected, self->text, sizeof expected);
    runtime *loop = start_runtime(self, NULL);
    answer_in(expected, N_FIRST, self, loop);
    runtime_close(loop);
    loop = start_runtime(self, NULL);
    assert_int_equal(answer_in(expected, N_SECOND, self, loop), 0);
    runtime_close(loop);

    assert_int_equal(scratch_create(NULL), 0);
    const scratch_name folder = scratch_path("cache");
    memcpy(tokens, self->text, sizeof tokens);
    for (int start = 0; start < 2; start++) {
        loop = start_runtime(self, folder.text);
        assert_int_equal(answer_in(tokens, N_FIRST, self, loop), start ? N_FIRST - 1 : 0);
        assert_int_equal(answer_in(tokens, N_FIRST, self, loop), N_FIRST - 1);
        assert_int_equal(answer_in(tokens, N_SECOND, self, loop), N_TURN - 1);
        assert_memory_equal(tokens, expected, sizeof tokens);
        runtime_close(loop);
    }
    assert_int_equal(scratch_remove(NULL), 0);
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[] = {
        ON(going_back_reaches_a_decoded_row_or_a_checkpoint, "ref", TINY_DSA),
        ON(the_least_recently_used_checkpoint_gives_way, "ref", TINY_FLASH),
        ON(secondary_checkpoints_leave_room_for_primary_ones, "ref", TINY_FLASH),
        ON(a_stored_page_brings_its_pooled_rows_and_its_checkpoint, "ref", TINY_DSA),
        ON(rejected_drafts_leave_no_trace_in_a_state, "ref", TINY_FLASH),
        ON(a_retry_and_an_edit_start_from_checkpoints, "ref", TINY_FLASH),
        ON(replaced_drafts_leave_no_trace_in_a_state, "ref", TINY_FLASH),
        ON(the_runtime_resumes_states_from_memory_and_from_the_disk, "ref", TINY_FLASH),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        tests[i].teardown_func = tear_down;
    tested_executor = open_local;
    const int n_failed = cmocka_run_group_tests_name("one worker", tests, NULL, NULL);
    tested_executor = open_pipeline;
    return n_failed + cmocka_run_group_tests_name("a pipeline", tests, NULL, NULL);
}
