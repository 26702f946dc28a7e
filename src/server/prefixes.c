#include "server/prefixes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/sizes.h"

enum { N_BUCKETS = 1 << 16, NO_PAGE = -1 };

/* A page that is resident, or filed, or both. One that is filed may still be unsaved. */
typedef struct entry {
    stored_page stored;
    int32_t page;     /* NO_PAGE unless it is resident */
    int32_t n_tokens; /* 0 until its file has been looked into */
    bool is_filed, is_unsaved;
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) in_resident, in_filed, in_unsaved;
    int32_t tokens[PAGE_ROWS];
} entry;

struct prefixes {
    engine *engine;
    prefix_id root;
    store *store; /* or NULL */
    size_t max_disk_bytes;
    prefix_counts counts;
    TAILQ_HEAD(, entry) resident, filed, unsaved; /* the next to go comes first */
    LIST_HEAD(bucket, entry) buckets[N_BUCKETS];  /* by parent, so that siblings are together */
    entry **path;                                 /* room for a text's pages */
    page_file *file;                              /* room for one */
};

static struct bucket *bucket_of(prefixes *self, prefix_id parent) {
    return &self->buckets[parent.low % N_BUCKETS];
}

static page_key key_of(prefix_id parent, const int32_t *tokens, int32_t n_tokens) {
    return (page_key){parent, prefix_id_of(parent, tokens, n_tokens * sizeof *tokens)};
}

static entry *find(prefixes *self, page_key key) {
    entry *e = LIST_FIRST(bucket_of(self, key.parent));
    while (e && !prefix_id_equals(e->stored.key.id, key.id))
        e = LIST_NEXT(e, in_bucket);
    return e;
}

static entry *create(prefixes *self, stored_page stored) {
    entry *e = malloc(sizeof *e);
    if (!e)
        return NULL;
    *e = (entry){.stored = stored, .page = NO_PAGE};
    LIST_INSERT_HEAD(bucket_of(self, stored.key.parent), e, in_bucket);
    return e;
}

static void set_tokens(entry *e, const int32_t *tokens, int32_t n_tokens) {
    memcpy(e->tokens, tokens, n_tokens * sizeof *tokens);
    e->n_tokens = n_tokens;
}

static void make_resident(prefixes *self, entry *e, int32_t page) {
    e->page = page;
    TAILQ_INSERT_TAIL(&self->resident, e, in_resident);
    self->counts.n_resident++;
}

static void file(prefixes *self, entry *e) {
    e->is_filed = true;
    TAILQ_INSERT_TAIL(&self->filed, e, in_filed);
    self->counts.disk_bytes += e->stored.bytes;
}

static void mark_saved(prefixes *self, entry *e) {
    e->is_unsaved = false;
    TAILQ_REMOVE(&self->unsaved, e, in_unsaved);
    self->counts.n_unsaved--;
}

/* Takes it out of one tier or both, and frees it if that leaves it in neither. */
static void drop(prefixes *self, entry *e, bool from_memory, bool from_disk) {
    if (e->is_filed && (from_disk || e->is_unsaved)) {
        if (e->is_unsaved)
            mark_saved(self, e);
        else
            store_remove(self->store, &e->stored);
        e->is_filed = false;
        TAILQ_REMOVE(&self->filed, e, in_filed);
        self->counts.disk_bytes -= e->stored.bytes;
    }
    if (e->page != NO_PAGE && from_memory) {
        engine_release_page(self->engine, e->page);
        e->page = NO_PAGE;
        TAILQ_REMOVE(&self->resident, e, in_resident);
        self->counts.n_resident--;
    }
    if (e->page == NO_PAGE && !e->is_filed) {
        LIST_REMOVE(e, in_bucket);
        free(e);
    }
}

static bool save(prefixes *self, entry *e) {
    page_file *contents = store_new_file(self->store);
    if (!contents)
        return false;
    *contents = (page_file){.n_tokens = e->n_tokens};
    memcpy(contents->tokens, e->tokens, sizeof e->tokens);
    if (engine_read_page(contents->rows, self->engine, e->page, e->n_tokens, NULL) == GLOAM_OK)
        store_write(self->store, &e->stored, contents);
    else
        free(contents);
    mark_saved(self, e);
    return true;
}

void prefixes_save(prefixes *self, double deadline) {
    while (!TAILQ_EMPTY(&self->unsaved) && clock_seconds() < deadline &&
           save(self, TAILQ_FIRST(&self->unsaved)))
        continue;
}

void prefixes_make_room(prefixes *self, int32_t n_pages) {
    for (entry *e = TAILQ_FIRST(&self->resident), *next;
         e && engine_n_free_pages(self->engine) < n_pages; e = next) {
        next = TAILQ_NEXT(e, in_resident);
        if (e->is_unsaved)
            save(self, e);
        drop(self, e, true, false);
    }
}

static void trim_disk(prefixes *self) {
    for (entry *e = TAILQ_FIRST(&self->filed), *next;
         e && self->counts.disk_bytes > self->max_disk_bytes; e = next) {
        next = TAILQ_NEXT(e, in_filed);
        drop(self, e, false, true);
    }
}

static int32_t n_in_common(const entry *e, const int32_t *tokens, int32_t n_tokens) {
    int32_t n = 0;
    while (n < MIN(e->n_tokens, n_tokens) && e->tokens[n] == tokens[n])
        n++;
    return n;
}

/* The page after `parent` that goes furthest with these tokens, a resident one among equals. */
static entry *best_child(int32_t *n_common, prefixes *self, prefix_id parent, const int32_t *tokens,
                         int32_t n_tokens) {
    entry *best = find(self, key_of(parent, tokens, n_tokens));
    *n_common = best ? n_tokens : 0;
    if (best)
        return best;
    for (entry *e = LIST_FIRST(bucket_of(self, parent)), *next; e; e = next) {
        next = LIST_NEXT(e, in_bucket);
        if (!prefix_id_equals(e->stored.key.parent, parent))
            continue;
        if (e->n_tokens == 0 && !store_read(self->file, self->store, e->stored.key, false)) {
            drop(self, e, false, true);
            continue;
        }
        if (e->n_tokens == 0)
            set_tokens(e, self->file->tokens, self->file->n_tokens);
        const int32_t n = n_in_common(e, tokens, n_tokens);
        if (n > *n_common || (best && n == *n_common && e->page != NO_PAGE)) {
            best = e;
            *n_common = n;
        }
    }
    return best;
}

static bool load(prefixes *self, entry *e) {
    prefixes_make_room(self, 1);
    if (engine_n_free_pages(self->engine) == 0)
        return false;
    if (!store_read(self->file, self->store, e->stored.key, true)) {
        drop(self, e, false, true);
        return false;
    }
    set_tokens(e, self->file->tokens, self->file->n_tokens);
    make_resident(self, e, engine_write_page(self->engine, self->file->rows, e->n_tokens));
    return true;
}

bool prefixes_restore(prefixes *self, sequence *text, const int32_t *tokens, int32_t n_tokens,
                      double deadline) {
    prefix_id parent = self->root;
    for (int32_t start = 0; start < n_tokens; start += PAGE_ROWS) {
        const int32_t n_rows = MIN(n_tokens - start, PAGE_ROWS),
                      n_settled = sequence_settled_length(text);
        if (start + n_rows > n_settled) {
            int32_t n_common;
            entry *e = best_child(&n_common, self, parent, tokens + start, n_rows);
            if (!e || start + n_common <= n_settled || start + n_common < sequence_length(text))
                return true;
            const bool is_on_disk = e->page == NO_PAGE;
            if (is_on_disk && !load(self, e))
                return true;
            sequence_truncate(text, start);
            sequence_append_page(text, e->page, tokens + start, n_common);
            if (n_common < PAGE_ROWS)
                return true;
            if (is_on_disk && clock_seconds() > deadline)
                return false;
        }
        parent = key_of(parent, tokens + start, n_rows).id;
    }
    return true;
}

/* A page that has grown makes its earlier, shorter forms useless. */
static void drop_shorter_forms(prefixes *self, const entry *longer) {
    const prefix_id parent = longer->stored.key.parent;
    for (entry *e = LIST_FIRST(bucket_of(self, parent)), *next; e; e = next) {
        next = LIST_NEXT(e, in_bucket);
        if (e != longer && e->n_tokens > 0 && prefix_id_equals(e->stored.key.parent, parent) &&
            n_in_common(e, longer->tokens, longer->n_tokens) == e->n_tokens)
            drop(self, e, true, true);
    }
}

/* The entry that now holds the sequence's page of that index; NULL without memory. */
static entry *keep_page(prefixes *self, const sequence *text, prefix_id parent, int32_t index,
                        int32_t n_rows) {
    const int32_t *tokens = sequence_tokens(text) + (size_t)index * PAGE_ROWS;
    const page_key key = key_of(parent, tokens, n_rows);
    int32_t n_common = n_rows;
    entry *e =
        n_rows < PAGE_ROWS ? best_child(&n_common, self, parent, tokens, n_rows) : find(self, key);
    if (e && n_common == n_rows && !prefix_id_equals(e->stored.key.id, key.id))
        return e; /* a longer page starts with these tokens */
    if (!e || n_common < n_rows)
        e = create(self, (stored_page){.key = key});
    if (e && e->page == NO_PAGE) {
        set_tokens(e, tokens, n_rows);
        make_resident(self, e, sequence_hold_page(text, index));
        drop_shorter_forms(self, e);
    }
    if (e && self->store && !e->is_filed) {
        e->stored.bytes = store_file_bytes(self->store, n_rows);
        file(self, e);
        e->is_unsaved = true;
        TAILQ_INSERT_TAIL(&self->unsaved, e, in_unsaved);
        self->counts.n_unsaved++;
    }
    return e;
}

static void mark_used(prefixes *self, entry *e, int64_t time) {
    e->stored.last_use = time;
    if (e->page != NO_PAGE) {
        TAILQ_REMOVE(&self->resident, e, in_resident);
        TAILQ_INSERT_TAIL(&self->resident, e, in_resident);
    }
    if (e->is_filed) {
        TAILQ_REMOVE(&self->filed, e, in_filed);
        TAILQ_INSERT_TAIL(&self->filed, e, in_filed);
    }
}

void prefixes_keep(prefixes *self, const sequence *text, bool is_final) {
    const int32_t n_settled = sequence_settled_length(text);
    const int32_t n_pages = is_final ? CEIL_DIV(n_settled, PAGE_ROWS) : n_settled / PAGE_ROWS;
    int32_t n = 0;
    for (prefix_id parent = self->root; n < n_pages; parent = self->path[n++]->stored.key.id) {
        self->path[n] = keep_page(self, text, parent, n, MIN(n_settled - n * PAGE_ROWS, PAGE_ROWS));
        if (!self->path[n])
            break;
    }
    /* A page is of no use without those before it, so each counts as used after its successor. The
     * files' times carry that order over a restart. */
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    while (n-- > 0) {
        entry *e = self->path[n];
        mark_used(self, e, now.tv_sec * INT64_C(1000000000) + now.tv_nsec - n * INT64_C(1000));
        if (is_final && e->is_filed && !e->is_unsaved)
            store_touch(self->store, &e->stored);
    }
    trim_disk(self);
}

static int by_last_use(const void *a, const void *b) {
    const stored_page *first = a, *second = b;
    return (first->last_use > second->last_use) - (first->last_use < second->last_use);
}

static gloam_status open_disk(prefixes *self, const char *folder, logger log, gloam_error *error) {
    TRY(store_open(&self->store, folder, engine_position_bytes(self->engine), log, error));
    self->file = malloc(store_file_bytes(self->store, PAGE_ROWS));
    buffer listing = {0};
    gloam_status status =
        self->file ? store_list(&listing, self->store, error) : FAIL_MEMORY(error);
    stored_page *pages = (stored_page *)(void *)listing.data;
    const size_t n_pages = listing.length / sizeof *pages;
    if (n_pages > 0)
        qsort(pages, n_pages, sizeof *pages, by_last_use);
    for (size_t i = 0; i < n_pages && status == GLOAM_OK; i++) {
        entry *e = create(self, pages[i]);
        if (e)
            file(self, e);
        else
            status = FAIL_MEMORY(error);
    }
    buffer_free(&listing);
    trim_disk(self);
    return status;
}

gloam_status prefixes_open(prefixes **opened, engine *runner, prefix_id root,
                           const disk_options *disk, logger log, gloam_error *error) {
    prefixes *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->engine = runner;
    self->root = root;
    self->max_disk_bytes = disk->max_bytes;
    TAILQ_INIT(&self->resident);
    TAILQ_INIT(&self->filed);
    TAILQ_INIT(&self->unsaved);
    self->path = calloc(CEIL_DIV(engine_plan_of(runner)->context, PAGE_ROWS), sizeof(entry *));
    gloam_status status = self->path ? GLOAM_OK : FAIL_MEMORY(error);
    if (status == GLOAM_OK && disk->folder)
        status = open_disk(self, disk->folder, log, error);
    if (status == GLOAM_OK)
        *opened = self;
    else
        prefixes_close(self);
    return status;
}

void prefixes_close(prefixes *self) {
    if (!self)
        return;
    for (prefixes_save(self, INFINITY); self->counts.n_unsaved > 0; prefixes_save(self, INFINITY))
        usleep(1000);
    store_close(self->store);
    for (size_t i = 0; i < N_BUCKETS; i++)
        for (entry *e = LIST_FIRST(&self->buckets[i]), *next; e; e = next) {
            next = LIST_NEXT(e, in_bucket);
            if (e->page != NO_PAGE)
                engine_release_page(self->engine, e->page);
            free(e);
        }
    free(self->path);
    free(self->file);
    free(self);
}

prefix_counts prefixes_count(const prefixes *self) {
    return self->counts;
}
