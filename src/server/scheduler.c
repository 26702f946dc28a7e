#include "server/scheduler.h"

#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "server/wait.h"

/* In seconds: how long one turn may read from the disk, how long an idle one may write to it, and
 * how often an idle scheduler looks at `stop`. */
#define RESTORE_SECONDS 0.05
#define IDLE_SAVE_SECONDS 0.005
#define IDLE_SECONDS 0.1

/* Of the time that the model takes, what saving pages may add. */
#define SAVE_SHARE 0.1

typedef struct {
    job *job;
    sequence *sequence;
    generation generation;
    uint64_t last_read; /* the turn in which its prompt last advanced */
} seat;

struct scheduler {
    engine *engine;
    prefix_cache *cache;
    seat *seats; /* [n_sequences]: first the n_running, oldest first, then the empty ones */
    generation **batch;
    int32_t n_running, max_jobs;
    uint64_t turn;
    double save_seconds; /* earned and not yet spent */
    bool has_more_to_save;
    scheduler_figures figures;

    pthread_mutex_t lock;
    pthread_cond_t submitted;
    TAILQ_HEAD(, job) queue;
    scheduler_figures reported;
    size_t n_waiting, n_refused;
};

gloam_status scheduler_create(scheduler **created, engine *runner, prefix_cache *cache,
                              int32_t max_waiting, gloam_error *error) {
    const int32_t n_seats = engine_plan_of(runner)->n_sequences;
    scheduler *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (scheduler){.engine = runner,
                        .cache = cache,
                        .seats = calloc(n_seats, sizeof *self->seats),
                        .batch = calloc(n_seats, sizeof(generation *)),
                        .max_jobs = n_seats + max_waiting,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .submitted = PTHREAD_COND_INITIALIZER,
                        .queue = TAILQ_HEAD_INITIALIZER(self->queue)};
    gloam_status status = self->seats && self->batch ? GLOAM_OK : FAIL_MEMORY(error);
    for (int32_t i = 0; i < n_seats && status == GLOAM_OK; i++)
        status = sequence_create(&self->seats[i].sequence, runner, error);
    if (status == GLOAM_OK)
        *created = self;
    else
        scheduler_free(self);
    return status;
}

void scheduler_free(scheduler *self) {
    if (!self)
        return;
    for (int32_t i = 0; self->seats && i < engine_plan_of(self->engine)->n_sequences; i++)
        sequence_free(self->seats[i].sequence);
    free(self->seats);
    free(self->batch);
    free(self);
}

gloam_status scheduler_submit(scheduler *self, job *added, gloam_error *error) {
    TRY(prefix_chain_create(&added->chain, self->cache, added->scope, added->tokens.ids,
                            (int32_t)added->tokens.count, error));
    gloam_status status = GLOAM_OK;
    pthread_mutex_lock(&self->lock);
    if (self->reported.is_stopping)
        status = FAIL(error, GLOAM_ERROR_CANCELLED, "the server is shutting down");
    else if (self->n_waiting + self->reported.n_running >= (size_t)self->max_jobs)
        status = FAIL(error, GLOAM_ERROR_CANCELLED, "the server is overloaded: it has %d requests",
                      self->max_jobs);
    if (status == GLOAM_OK) {
        TAILQ_INSERT_TAIL(&self->queue, added, in_queue);
        self->n_waiting++;
        pthread_cond_signal(&self->submitted);
    } else {
        self->n_refused++;
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* With the lock held. */
static void update_report(scheduler *self) {
    self->figures.n_running = self->n_running;
    self->figures.n_free_pages = cache_n_free_pages(engine_cache(self->engine));
    self->figures.cache = prefixes_count(self->cache);
    self->reported = self->figures;
}

scheduler_figures scheduler_report(scheduler *self) {
    pthread_mutex_lock(&self->lock);
    scheduler_figures figures = self->reported;
    figures.n_waiting = self->n_waiting;
    figures.n_refused = self->n_refused;
    pthread_mutex_unlock(&self->lock);
    return figures;
}

/* The pages that it may have after its next step. While the claims of all fit the pool, emptying
 * the prefix cache always makes room. */
static int32_t claim_of(const scheduler *self, const job *claimant) {
    const int32_t length = (int32_t)claimant->tokens.count + MAX_DRAFTS;
    return CEIL_DIV(MIN(length, engine_plan_of(self->engine)->context), PAGE_ROWS);
}

static int32_t n_unclaimed_pages(const scheduler *self) {
    int32_t n = engine_plan_of(self->engine)->n_pages;
    for (int32_t i = 0; i < self->n_running; i++)
        n -= claim_of(self, self->seats[i].job);
    return n;
}

/* Empties a seat, and gives the cache its work if that is sound. */
static job *vacate(scheduler *self, int32_t index, bool is_sound) {
    const seat left = self->seats[index];
    const int32_t length = sequence_length(left.sequence);
    const token_list *tokens = &left.job->tokens; /* with max_tokens 0, none follows the prompt */
    if (is_sound)
        sequence_checkpoint(left.sequence);
    if (is_sound &&
        ((size_t)length == tokens->count ||
         engine_settle(self->engine, left.sequence, tokens->ids[length], NULL) == GLOAM_OK))
        prefixes_keep(self->cache, left.sequence, &left.job->chain, left.job->n_prompt - 1);
    sequence_truncate(left.sequence, 0);
    self->figures.n_proposed += left.generation.stats.n_proposed;
    self->figures.n_accepted += left.generation.stats.n_accepted;
    self->n_running--;
    memmove(&self->seats[index], &self->seats[index + 1], (self->n_running - index) * sizeof left);
    self->seats[self->n_running] = (seat){.sequence = left.sequence};
    return left.job;
}

/* The figures come first, so that a client that has its answer finds it counted. */
static void retire(scheduler *self, int32_t index, gloam_status status, const gloam_error *error) {
    job *over = vacate(self, index, status == GLOAM_OK);
    ++*(status == GLOAM_OK ? &self->figures.n_finished : &self->figures.n_failed);
    pthread_mutex_lock(&self->lock);
    update_report(self);
    pthread_mutex_unlock(&self->lock);
    job_end(over, status, error);
}

static void end_abandoned(scheduler *self, job *abandoned) {
    self->figures.n_abandoned++;
    job_end(abandoned, GLOAM_ERROR_CANCELLED, &(gloam_error){"the client has left"});
}

static void admit(scheduler *self, job *next) {
    seat *place = &self->seats[self->n_running];
    gloam_error error;
    const gloam_status status = job_start(next, &place->generation, place->sequence, &error);
    if (status != GLOAM_OK) {
        self->figures.n_failed++;
        job_end(next, status, &error);
        return;
    }
    place->job = next;
    self->n_running++;
}

/* With the lock held. */
static void seat_jobs(scheduler *self) {
    for (int32_t i = self->n_running - 1; i >= 0; i--)
        if (self->seats[i].job->is_abandoned)
            end_abandoned(self, vacate(self, i, true));
    while (n_unclaimed_pages(self) < 0) {
        job *newest = vacate(self, self->n_running - 1, true);
        TAILQ_INSERT_HEAD(&self->queue, newest, in_queue);
        self->n_waiting++;
        self->figures.n_preempted++;
    }
    bool has_room = true;
    for (job *waiting = TAILQ_FIRST(&self->queue), *next; waiting; waiting = next) {
        next = TAILQ_NEXT(waiting, in_queue);
        const bool is_abandoned = waiting->is_abandoned;
        has_room = has_room &&
                   (is_abandoned || (self->n_running < engine_plan_of(self->engine)->n_sequences &&
                                     claim_of(self, waiting) <= n_unclaimed_pages(self)));
        if (!has_room && !is_abandoned)
            continue;
        TAILQ_REMOVE(&self->queue, waiting, in_queue);
        self->n_waiting--;
        (is_abandoned ? end_abandoned : admit)(self, waiting);
    }
}

/* `status` is that of the advance that the seat took part in. */
static void collect(scheduler *self, int32_t index, gloam_status status, gloam_error error) {
    seat *place = &self->seats[index];
    bool is_over = true;
    if (status == GLOAM_ERROR_NUMERIC && place->generation.stop != STOP_NAN)
        status = GLOAM_OK; /* the NaN was another request's */
    if (status == GLOAM_OK) {
        status = job_take(&is_over, place->job, &place->generation, &error);
        self->figures.n_generated += place->generation.n_tokens;
    }
    if (is_over || status != GLOAM_OK)
        retire(self, index, status, &error);
}

/* Prompts take turns, so that a short one does not wait for a long one. */
static seat *next_reader(const scheduler *self) {
    seat *reader = NULL;
    for (seat *place = self->seats; place < self->seats + self->n_running; place++)
        if (generation_in_prompt(&place->generation) &&
            (!reader || place->last_read < reader->last_read))
            reader = place;
    return reader;
}

/* The cache is asked before every chunk: a job with the same start may have got further. */
static bool restore(scheduler *self, const seat *reader) {
    job *work = reader->job;
    const int32_t n_before = sequence_length(reader->sequence);
    /* The last token is always computed, for its logits. */
    const bool is_complete =
        prefixes_restore(self->cache, reader->sequence, &work->chain, work->tokens.ids,
                         (int32_t)work->tokens.count - 1, clock_seconds() + RESTORE_SECONDS);
    if (sequence_length(reader->sequence) > n_before)
        sequence_truncate(reader->sequence, sequence_length(reader->sequence));
    const int32_t n_restored =
        work->n_generated > 0 ? 0 : sequence_length(reader->sequence) - n_before;
    self->figures.n_cached += n_restored;
    pthread_mutex_lock(&work->lock);
    work->n_cached += n_restored;
    pthread_mutex_unlock(&work->lock);
    return is_complete;
}

/* One batch: a round of the jobs that decode, and a chunk of the prompt whose turn it is. */
static void advance(scheduler *self) {
    seat *reader = next_reader(self);
    if (reader)
        reader->last_read = ++self->turn;
    const bool reads = reader && restore(self, reader);
    for (int32_t i = 0; i < self->n_running; i++) {
        generation *g = self->batch[i] = &self->seats[i].generation;
        g->is_paused = generation_in_prompt(g) && !(reads && g == &reader->generation);
    }
    prefixes_make_room(self->cache,
                       generation_n_pages_needed(self->engine, self->batch, self->n_running));
    gloam_error error = {0};
    const double start = clock_seconds();
    const gloam_status status =
        generation_advance(self->engine, self->batch, self->n_running, &error);
    const double taken = clock_seconds() - start;
    *(reads ? &self->figures.prefill_seconds : &self->figures.decode_seconds) += taken;
    self->save_seconds += SAVE_SHARE * taken;
    /* Backwards, since a job that ends moves the seats after it. */
    for (int32_t i = self->n_running - 1; i >= 0; i--) {
        seat *place = &self->seats[i];
        self->figures.n_computed += place->generation.n_read;
        if (place->generation.n_read > 0)
            prefixes_share(self->cache, place->sequence, &place->job->chain);
        collect(self, i, status, error);
    }
}

static void save(scheduler *self) {
    const double start = clock_seconds();
    if (self->n_running == 0)
        self->save_seconds = IDLE_SAVE_SECONDS;
    self->has_more_to_save = prefixes_save(self->cache, start + self->save_seconds);
    self->save_seconds = fmin(self->save_seconds - (clock_seconds() - start), 0);
}

/* Seats what can be seated, after a short wait if there is nothing to do. False once it is over. */
static bool begin_turn(scheduler *self, const atomic_bool *stop) {
    pthread_mutex_lock(&self->lock);
    self->figures.is_stopping = *stop || engine_is_broken(self->engine, NULL);
    update_report(self);
    if (self->n_running == 0 && self->n_waiting == 0)
        wait_briefly(&self->submitted, &self->lock,
                     self->has_more_to_save ? IDLE_SAVE_SECONDS / 5 : IDLE_SECONDS);
    seat_jobs(self);
    update_report(self);
    const bool goes_on = !self->figures.is_stopping || self->n_running > 0;
    pthread_mutex_unlock(&self->lock);
    return goes_on;
}

void scheduler_run(scheduler *self, const atomic_bool *stop) {
    while (begin_turn(self, stop)) {
        if (self->n_running > 0)
            advance(self);
        save(self);
    }
}
