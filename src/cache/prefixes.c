#include "cache/prefixes.h"

#include <math.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "vision/image.h"

enum { N_BUCKETS = 1 << 16 };

/* Saving at the end may take this long, which is half of what Docker allows a server to stop. */
static const double CLOSE_SECONDS = 5;

/* A page in the engine's pool. */
typedef struct entry {
    digest parent, id; /* The hashes of the text before the page, and of the text up to its end. */
    int32_t page, n_tokens;
    int32_t n_repeatable; /* If not 0, this many of its tokens are also saved as a page. */
    int64_t last_use;     /* In nanoseconds since 1970. */
    bool is_unsaved;
    uint64_t unsaved_since; /* The cache's n_batches when that was set. */
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) in_resident, in_unsaved;
    int32_t tokens[PAGE_ROWS];
} entry;

struct prefix_cache {
    page_cache *pages;
    digest identity;
    store *store; /* NULL without a disk cache. */
    size_t n_resident, n_unsaved;
    uint64_t n_batches; /* Calls of prefixes_save_concurrently. */
    logger log;
    /* In each list, the next entry to be evicted or saved comes first. */
    TAILQ_HEAD(entry_list, entry) resident, unsaved;
    /* Entries are hashed by parent, so that siblings share a bucket. */
    LIST_HEAD(bucket, entry) buckets[N_BUCKETS];
};

/* ---- Hashes ---- */

static digest id_after(digest parent, const int32_t *tokens, int32_t n_tokens) {
    return digest_extend(parent, tokens, n_tokens * sizeof *tokens);
}

/* The most drafts of a round change a checkpoint's size, but not the pages. */
static digest checkpoint_id_after(const prefix_cache *self, digest parent, const int32_t *tokens,
                                  int32_t n_tokens) {
    const digest id = digest_extend_text(id_after(parent, tokens, n_tokens), "checkpoint");
    const size_t bytes = cache_checkpoint_bytes(self->pages);
    return digest_extend(id, &bytes, sizeof bytes);
}

/* The id of the text before the page of that index. */
static digest chain_at(const prefix_chain *chain, int32_t index) {
    return ((const digest *)(void *)chain->ids.data)[index];
}

/* Returns false if memory runs out. */
static bool chain_extend(prefix_chain *chain, const int32_t *tokens, int32_t n_tokens) {
    for (int32_t i = (int32_t)(chain->ids.length / sizeof(digest)) - 1;
         i < n_tokens / PAGE_ROWS && !chain->ids.failed; i++) {
        const digest id = id_after(chain_at(chain, i), tokens + (size_t)i * PAGE_ROWS, PAGE_ROWS);
        buffer_append(&chain->ids, &id, sizeof id);
    }
    return !chain->ids.failed;
}

gloam_status prefix_chain_create(prefix_chain *chain, const prefix_cache *self, digest scope,
                                 const int32_t *tokens, int32_t n_tokens, gloam_error *error) {
    const digest root = digest_extend(self->identity, &scope, sizeof scope);
    *chain = (prefix_chain){0};
    buffer_append(&chain->ids, &root, sizeof root);
    return chain_extend(chain, tokens, n_tokens) ? GLOAM_OK : FAIL_MEMORY(error);
}

bool prefix_chains_agree(const prefix_chain *a, const prefix_chain *b, int32_t index) {
    return MIN(a->ids.length, b->ids.length) / sizeof(digest) > (size_t)index + 1 &&
           digest_equals(chain_at(a, index + 1), chain_at(b, index + 1));
}

void prefix_chain_free(prefix_chain *chain) {
    buffer_free(&chain->ids);
}

/* ---- Entries ---- */

static struct bucket *bucket_of(prefix_cache *self, digest parent) {
    return &self->buckets[digest_index(parent, N_BUCKETS)];
}

static int32_t n_in_common(const entry *e, const int32_t *tokens, int32_t n_tokens) {
    int32_t n = 0;
    while (n < MIN(e->n_tokens, n_tokens) && e->tokens[n] == tokens[n])
        n++;
    return n;
}

/* The page after `parent` that goes furthest with these tokens; NULL if none has the first. */
static entry *best_child(int32_t *n_common, prefix_cache *self, digest parent,
                         const int32_t *tokens, int32_t n_tokens) {
    entry *best = NULL;
    *n_common = 0;
    for (entry *e = LIST_FIRST(bucket_of(self, parent)); e && *n_common < n_tokens;
         e = LIST_NEXT(e, in_bucket)) {
        const int32_t n = digest_equals(e->parent, parent) ? n_in_common(e, tokens, n_tokens) : 0;
        if (n > *n_common) {
            best = e;
            *n_common = n;
        }
    }
    return best;
}

static void set_unsaved(prefix_cache *self, entry *e, bool is_unsaved) {
    if (!self->store || e->is_unsaved == is_unsaved)
        return;
    e->is_unsaved = is_unsaved;
    e->unsaved_since = self->n_batches;
    self->n_unsaved += is_unsaved ? 1 : -1;
    if (is_unsaved)
        TAILQ_INSERT_TAIL(&self->unsaved, e, in_unsaved);
    else
        TAILQ_REMOVE(&self->unsaved, e, in_unsaved);
}

static stored_page stored_form(const prefix_cache *self, const entry *e, int32_t n_tokens) {
    return (stored_page){.id = n_tokens == e->n_tokens ? e->id
                                                       : id_after(e->parent, e->tokens, n_tokens),
                         .parent = e->parent,
                         .bytes = cache_page_bytes(self->pages, n_tokens),
                         .last_use = e->last_use};
}

/* NULL if it has none. */
static cache_checkpoint *checkpoint_of(const prefix_cache *self, const entry *e) {
    return cache_checkpoint_within(self->pages, e->page, e->n_tokens);
}

static bool has_unsaved_checkpoint(const prefix_cache *self, const entry *e) {
    return checkpoint_of(self, e) && checkpoint_of(self, e)->stored_use == 0;
}

static stored_page stored_checkpoint(const prefix_cache *self, const entry *e) {
    const int32_t n_rows = self->pages->pages[e->page].checkpoint_rows;
    return (stored_page){.id = checkpoint_id_after(self, e->parent, e->tokens, n_rows),
                         .parent = e->parent,
                         .bytes = cache_page_bytes(self->pages, n_rows) +
                                  cache_checkpoint_bytes(self->pages),
                         .last_use = e->last_use};
}

static size_t most_stored_bytes(const page_cache *pages) {
    return cache_page_bytes(pages, PAGE_ROWS) + cache_checkpoint_bytes(pages);
}

/* These are false if the disk is behind. What cannot be read from the engine is passed over. */

static bool save_rows(prefix_cache *self, const entry *e, int32_t n_tokens, unsigned options) {
    void *contents = store_buffer(self->store, cache_page_bytes(self->pages, PAGE_ROWS));
    const stored_page page = stored_form(self, e, n_tokens);
    if (contents &&
        cache_read_page(contents, self->pages, e->page, n_tokens, options, NULL) == GLOAM_OK)
        store_write(self->store, &page);
    return contents != NULL;
}

static bool save_checkpoint(prefix_cache *self, const entry *e, unsigned options) {
    page_cache *pages = self->pages;
    char *contents = store_buffer(self->store, most_stored_bytes(pages));
    if (!contents)
        return false;
    const int32_t n_rows = pages->pages[e->page].checkpoint_rows;
    char *states = contents + cache_page_bytes(pages, n_rows);
    const stored_page file = stored_checkpoint(self, e);
    if (cache_read_page(contents, pages, e->page, n_rows, options, NULL) == GLOAM_OK &&
        cache_read_checkpoint(states, pages, e->page, options, NULL) == GLOAM_OK)
        store_write(self->store, &file);
    checkpoint_of(self, e)->stored_use = checkpoint_of(self, e)->last_use;
    return true;
}

static bool save(prefix_cache *self, entry *e, unsigned options) {
    options |= READ_HIDING_NEXT_TOKEN;
    if ((has_unsaved_checkpoint(self, e) && !save_checkpoint(self, e, options)) ||
        (e->n_repeatable > 0 && !save_rows(self, e, e->n_repeatable, options)) ||
        !save_rows(self, e, e->n_tokens, options))
        return false;
    set_unsaved(self, e, false);
    return true;
}

/* Saves it first, unless the disk is behind. */
static void drop(prefix_cache *self, entry *e) {
    if (e->is_unsaved)
        save(self, e, 0);
    set_unsaved(self, e, false);
    cache_release_page(self->pages, e->page);
    TAILQ_REMOVE(&self->resident, e, in_resident);
    LIST_REMOVE(e, in_bucket);
    self->n_resident--;
    free(e);
}

/* A page that has grown makes its earlier, shorter forms useless in memory. */
static void drop_shorter_forms(prefix_cache *self, const entry *longer) {
    for (entry *e = LIST_FIRST(bucket_of(self, longer->parent)), *next; e; e = next) {
        next = LIST_NEXT(e, in_bucket);
        if (e != longer && digest_equals(e->parent, longer->parent) &&
            n_in_common(e, longer->tokens, longer->n_tokens) == e->n_tokens)
            drop(self, e);
    }
}

/* A page is of no use without those before it, so each counts as used a moment after its successor.
 * The files' times carry that order over a restart. */
static int64_t time_of_use(int64_t now, int32_t page_index) {
    return now - page_index * INT64_C(1000);
}

/* Takes over the hold on `page`. NULL without memory. */
static entry *add_entry(prefix_cache *self, int32_t page, const prefix_chain *chain, int32_t index,
                        const int32_t *tokens, int32_t n_tokens) {
    entry *e = malloc(sizeof *e);
    if (!e) {
        cache_release_page(self->pages, page);
        return NULL;
    }
    const digest parent = chain_at(chain, index);
    *e = (entry){.parent = parent,
                 .id = n_tokens == PAGE_ROWS ? chain_at(chain, index + 1)
                                             : id_after(parent, tokens, n_tokens),
                 .page = page,
                 .n_tokens = n_tokens,
                 .last_use = time_of_use(clock_date_ns(), index)};
    memcpy(e->tokens, tokens, n_tokens * sizeof *tokens);
    LIST_INSERT_HEAD(bucket_of(self, parent), e, in_bucket);
    TAILQ_INSERT_TAIL(&self->resident, e, in_resident);
    self->n_resident++;
    drop_shorter_forms(self, e);
    return e;
}

/* ---- Saving ---- */

/* A page or a checkpoint that is still in use is saved again if its file was evicted or deleted. */
static void note_lost_pages(prefix_cache *self) {
    for (stored_page lost; store_take_lost(&lost, self->store);)
        for (entry *e = LIST_FIRST(bucket_of(self, lost.parent)); e; e = LIST_NEXT(e, in_bucket)) {
            if (checkpoint_of(self, e) && digest_equals(stored_checkpoint(self, e).id, lost.id))
                checkpoint_of(self, e)->stored_use = 0;
            if (digest_equals(e->id, lost.id) || has_unsaved_checkpoint(self, e))
                set_unsaved(self, e, true);
        }
}

bool prefixes_save(prefix_cache *self, double deadline) {
    if (!self->store)
        return false;
    note_lost_pages(self);
    while (self->n_unsaved > 0 && clock_seconds() < deadline &&
           save(self, TAILQ_FIRST(&self->unsaved), 0))
        continue;
    return self->n_unsaved > 0 && !store_state_of(self->store).is_failing;
}

/* A page's MTP rows and copies may be queued just before a batch, and are only known to be written
 * once that has ended. So a page waits for the batch after the one that it first sees. */
void prefixes_save_concurrently(prefix_cache *self, double deadline) {
    if (!self->store)
        return;
    note_lost_pages(self);
    for (entry *e; (e = TAILQ_FIRST(&self->unsaved)) && e->unsaved_since < self->n_batches;)
        if (clock_seconds() > deadline || !save(self, e, READ_CONCURRENTLY))
            break;
    self->n_batches++;
}

/* There may be no time for all, so this starts with the texts that were used last, and with the
 * first pages of each. */
static void save_before_closing(prefix_cache *self) {
    const double deadline = clock_seconds() + CLOSE_SECONDS;
    if (!store_flush(self->store))
        return;
    note_lost_pages(self);
    for (entry *e = TAILQ_LAST(&self->resident, entry_list); e && clock_seconds() < deadline;
         e = TAILQ_PREV(e, entry_list, in_resident))
        if (e->is_unsaved && !save(self, e, 0) && !(store_flush(self->store) && save(self, e, 0)))
            return;
    if (self->n_unsaved > 0)
        self->log("the disk is too slow to take the %zu oldest pages of the cache before the end",
                  self->n_unsaved);
}

static void move_to_end(prefix_cache *self, entry *e) {
    TAILQ_REMOVE(&self->resident, e, in_resident);
    TAILQ_INSERT_TAIL(&self->resident, e, in_resident);
}

/* Dropping a page that a sequence also holds frees nothing, and only spares that sequence a copy.
 * So such pages go last. */
void prefixes_make_room(prefix_cache *self, int32_t n_pages) {
    size_t n_passed_over = 0;
    while (self->n_resident > 0 && cache_n_free_pages(self->pages) < n_pages) {
        entry *e = TAILQ_FIRST(&self->resident);
        if (n_passed_over < self->n_resident && cache_is_shared(self->pages, e->page)) {
            move_to_end(self, e);
            n_passed_over++;
            continue;
        }
        drop(self, e);
    }
}

/* ---- Restoring ---- */

/* The text that a sequence is being brought to. */
typedef struct {
    sequence *sequence;
    const prefix_chain *chain;
    const int32_t *tokens;
    int32_t n_tokens;
} restore_target;

/* Gives the sequence the first n_tokens of a page, in place of what it has of that page. */
static void append(const restore_target *to, int32_t index, const entry *e, int32_t n_tokens) {
    sequence_share_checkpoint(to->sequence, index, e->page, n_tokens);
    sequence_put_page(to->sequence, index, e->page, e->tokens, n_tokens);
}

/* Makes a held page of what was read from the disk, or returns NO_PAGE. */
static int32_t write_page(prefix_cache *self, const void *contents, size_t n_bytes,
                          int32_t n_rows) {
    prefixes_make_room(self, 1);
    return cache_n_free_pages(self->pages) > 0
               ? cache_write_page(self->pages, contents, n_bytes, n_rows)
               : NO_PAGE;
}

/* Loads pages of n_rows each, from that index on, and appends them. Returns how many it could. */
static int32_t load(prefix_cache *self, const restore_target *to, int32_t index, stored_page *pages,
                    int32_t n_pages, int32_t n_rows) {
    const void *contents[MAX_PAGES_READ];
    const int32_t n_read = store_read(contents, self->store, pages, n_pages);
    for (int32_t i = 0; i < n_read; i++) {
        const int32_t page = write_page(self, contents[i], pages[i].bytes, n_rows);
        if (page == NO_PAGE)
            return i;
        const entry *e = add_entry(self, page, to->chain, index + i,
                                   to->tokens + (size_t)(index + i) * PAGE_ROWS, n_rows);
        if (!e)
            return i;
        append(to, index + i, e, n_rows);
    }
    return n_read;
}

/* The first is tried without a hint, since another server may have written it. */
static int32_t load_whole_pages(prefix_cache *self, const restore_target *to, int32_t index) {
    stored_page pages[MAX_PAGES_READ];
    int32_t n = 0;
    for (; n < MIN(to->n_tokens / PAGE_ROWS - index, MAX_PAGES_READ); n++) {
        const int32_t *tokens = to->tokens + (size_t)(index + n) * PAGE_ROWS;
        int32_t n_resident;
        pages[n] = (stored_page){.id = chain_at(to->chain, index + n + 1)};
        best_child(&n_resident, self, chain_at(to->chain, index + n), tokens, PAGE_ROWS);
        if (n > 0 && (n_resident == PAGE_ROWS || !store_may_have(self->store, pages[n].id)))
            break;
    }
    return n > 0 ? load(self, to, index, pages, n, PAGE_ROWS) : 0;
}

/* Loads the longest part of a page that has more than `n_known` tokens. */
static bool load_part(prefix_cache *self, const restore_target *to, int32_t index,
                      int32_t n_known) {
    const int32_t start = index * PAGE_ROWS;
    for (int32_t n = MIN(to->n_tokens - start, PAGE_ROWS - 1); n > n_known; n--) {
        stored_page part = {.id = id_after(chain_at(to->chain, index), to->tokens + start, n)};
        if (store_may_have(self->store, part.id) && load(self, to, index, &part, 1, n) == 1)
            return true;
    }
    return false;
}

/* Ends the sequence at the checkpoint of that length, if the disk has it. If there is no hint of
 * the page before, another server may have written both. */
static bool load_checkpoint(prefix_cache *self, const restore_target *to, int32_t length) {
    const int32_t index = (length - 1) / PAGE_ROWS, n_rows = length - index * PAGE_ROWS;
    const int32_t *tokens = to->tokens + (size_t)index * PAGE_ROWS;
    const digest parent = chain_at(to->chain, index);
    stored_page file = {.id = checkpoint_id_after(self, parent, tokens, n_rows)};
    const void *contents;
    if (!store_may_have(self->store, file.id) &&
        (index == 0 || store_may_have(self->store, parent)))
        return false;
    if (store_read(&contents, self->store, &file, 1) == 0)
        return false;
    sequence_drop_pages(to->sequence, index); /* They may fill the pool. */
    const int32_t page = write_page(self, contents, file.bytes, n_rows);
    if (page == NO_PAGE)
        return false;
    sequence_put_page(to->sequence, index, page, tokens, n_rows);
    cache_release_page(self->pages, page);
    store_touch(self->store, &(stored_page){file.id, .last_use = clock_date_ns()});
    return true;
}

/* Each position is tried, which takes far less time than computing it. The page of a checkpoint in
 * memory is passed over, since a few tokens do not repay the reading of another. */
static bool load_last_checkpoint(prefix_cache *self, const restore_target *to, int32_t n_trusted) {
    const int32_t n_pages = sequence_settled_length(to->sequence) / PAGE_ROWS;
    const int32_t n_reached = ROUND_UP(sequence_reach(to->sequence, n_trusted), PAGE_ROWS);
    for (int32_t n = MIN(to->n_tokens, (n_pages + 1) * PAGE_ROWS); n > n_reached; n--)
        if ((n <= n_trusted || image_trusted_length(to->tokens, n) == n) &&
            load_checkpoint(self, to, n))
            return true;
    return false;
}

static bool restore_pages(prefix_cache *self, sequence *seq, prefix_chain *chain,
                          const int32_t *tokens, int32_t n_tokens, double deadline) {
    const restore_target to = {seq, chain, tokens, n_tokens};
    for (;;) {
        const int32_t index = sequence_settled_length(seq) / PAGE_ROWS, start = index * PAGE_ROWS;
        const int32_t n_wanted = MIN(n_tokens - start, PAGE_ROWS);
        /* A page is of use if it settles more than the sequence has, and loses nothing. */
        const int32_t n_held = MAX(sequence_settled_length(seq), sequence_length(seq) - 1) - start;
        if (n_wanted <= n_held)
            return true;
        int32_t n_common;
        const entry *e =
            best_child(&n_common, self, chain_at(chain, index), tokens + start, n_wanted);
        if (n_common > n_held)
            append(&to, index, e, n_common);
        if (n_common == PAGE_ROWS)
            continue;
        if (n_common == n_wanted || !self->store || index < chain->n_missed)
            return true;
        if (load_whole_pages(self, &to, index) == 0) {
            chain->n_missed = index + 1;
            load_part(self, &to, index, MAX(n_common, n_held));
            return true;
        }
        if (clock_seconds() > deadline)
            return false;
    }
}

int32_t prefixes_n_pages_in_use(prefix_cache *self, const prefix_chain *chain,
                                const int32_t *tokens, int32_t n_tokens) {
    const int32_t n_most = MIN(n_tokens / PAGE_ROWS, (int32_t)(chain->ids.length / sizeof(digest)));
    for (int32_t i = 0; i < n_most; i++) {
        int32_t n_common;
        const entry *e = best_child(&n_common, self, chain_at(chain, i),
                                    tokens + (size_t)i * PAGE_ROWS, PAGE_ROWS);
        if (n_common < PAGE_ROWS || !cache_is_shared(self->pages, e->page))
            return i;
    }
    return n_most;
}

bool prefixes_restore(prefix_cache *self, sequence *seq, prefix_chain *chain, const int32_t *tokens,
                      int32_t n_tokens, double deadline) {
    const int32_t n_before = sequence_length(seq);
    if (!chain_extend(chain, tokens, n_tokens))
        return true;
    const bool is_done = restore_pages(self, seq, chain, tokens, n_tokens, deadline);
    const int32_t n_trusted = MAX(image_trusted_length(tokens, sequence_length(seq)), n_before);
    if (is_done && self->store && cache_has_states(self->pages) && !chain->has_sought_checkpoint) {
        chain->has_sought_checkpoint = true;
        if (load_last_checkpoint(self, &(restore_target){seq, chain, tokens, n_tokens}, n_trusted))
            return true;
    }
    if (n_trusted < sequence_length(seq))
        sequence_truncate(seq, n_trusted);
    return is_done;
}

/* ---- Keeping ---- */

/* The entry that holds the sequence's page of that index, or a longer form of it; NULL without
 * memory. */
static entry *keep_page(prefix_cache *self, const sequence *seq, const prefix_chain *chain,
                        int32_t index) {
    const int32_t *tokens = sequence_tokens(seq) + (size_t)index * PAGE_ROWS;
    const int32_t n_rows = MIN(sequence_settled_length(seq) - index * PAGE_ROWS, PAGE_ROWS);
    int32_t n_common;
    entry *e = best_child(&n_common, self, chain_at(chain, index), tokens, n_rows);
    if (n_common == n_rows) {
        sequence_share_checkpoint(seq, index, e->page, n_rows);
        if (has_unsaved_checkpoint(self, e))
            set_unsaved(self, e, true);
        return e;
    }
    e = add_entry(self, sequence_hold_page(seq, index), chain, index, tokens, n_rows);
    if (e)
        set_unsaved(self, e, true);
    return e;
}

void prefixes_share(prefix_cache *self, const sequence *seq, prefix_chain *chain) {
    const int32_t n_settled = sequence_settled_length(seq);
    if (chain_extend(chain, sequence_tokens(seq), n_settled))
        for (; chain->n_shared < n_settled / PAGE_ROWS; chain->n_shared++)
            keep_page(self, seq, chain, chain->n_shared);
}

static void mark_used(prefix_cache *self, entry *e, int64_t time) {
    e->last_use = time;
    move_to_end(self, e);
    cache_checkpoint *checkpoint = checkpoint_of(self, e);
    if (checkpoint && checkpoint->stored_use > 0 && checkpoint->stored_use < checkpoint->last_use) {
        const stored_page file = stored_checkpoint(self, e);
        store_touch(self->store, &file);
        checkpoint->stored_use = checkpoint->last_use;
    }
    if (!self->store || e->is_unsaved)
        return;
    const stored_page whole = stored_form(self, e, e->n_tokens);
    store_touch(self->store, &whole);
    if (e->n_repeatable > 0) {
        const stored_page part = stored_form(self, e, e->n_repeatable);
        store_touch(self->store, &part);
    }
}

void prefixes_keep(prefix_cache *self, const sequence *seq, prefix_chain *chain,
                   int32_t n_repeatable) {
    const int32_t n_settled = sequence_settled_length(seq);
    const int64_t now = clock_date_ns();
    prefixes_share(self, seq, chain);
    *chain = (prefix_chain){.ids = chain->ids};
    for (int32_t i = CEIL_DIV(n_settled, PAGE_ROWS) - 1; i >= 0 && !chain->ids.failed; i--) {
        entry *e = keep_page(self, seq, chain, i);
        const int32_t n_rows = n_repeatable - i * PAGE_ROWS;
        if (!e)
            continue;
        if (n_repeatable <= n_settled && n_rows > 0 && n_rows < e->n_tokens &&
            n_rows != e->n_repeatable) {
            e->n_repeatable = n_rows;
            set_unsaved(self, e, true);
        }
        mark_used(self, e, time_of_use(now, i));
    }
}

gloam_status prefixes_open(prefix_cache **opened, page_cache *pages, digest identity,
                           const disk_options *disk, logger log, gloam_error *error) {
    prefix_cache *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->pages = pages;
    self->identity = identity;
    self->log = log;
    TAILQ_INIT(&self->resident);
    TAILQ_INIT(&self->unsaved);
    const gloam_status status =
        disk->path ? store_open(&self->store, disk, most_stored_bytes(pages), log, error)
                   : GLOAM_OK;
    if (status == GLOAM_OK)
        *opened = self;
    else
        free(self);
    return status;
}

void prefixes_close(prefix_cache *self) {
    if (!self)
        return;
    if (self->store)
        save_before_closing(self);
    store_close(self->store);
    for (entry *e = TAILQ_FIRST(&self->resident), *next; e; e = next) {
        next = TAILQ_NEXT(e, in_resident);
        cache_release_page(self->pages, e->page);
        free(e);
    }
    free(self);
}

prefix_counts prefixes_count(const prefix_cache *self) {
    const store_state disk = self->store ? store_state_of(self->store) : (store_state){0};
    return (prefix_counts){self->n_resident, self->n_unsaved + disk.n_queued, disk.disk_bytes};
}
