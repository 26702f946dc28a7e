#include "server/turn_cache.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "base/os/clock.h"
#include "base/os/thread.h"

enum { MAX_BYTES = 32 << 20, N_BUCKETS = 1 << 14, MAX_FILE_BYTES = 1 << 20 };

typedef struct turn {
    digest key;
    LIST_ENTRY(turn) in_bucket;
    TAILQ_ENTRY(turn) by_use;
    size_t n_tokens;
    int32_t tokens[];
} turn;

struct turn_cache {
    digest identity;
    page_folder *folder; /* Or NULL. */
    os_mutex folder_lock, lock;
    size_t bytes;
    TAILQ_HEAD(, turn) by_use; /* Least recently used first. */
    LIST_HEAD(, turn) buckets[N_BUCKETS];
};

static size_t turn_bytes(size_t n_tokens) {
    return sizeof(turn) + n_tokens * sizeof(int32_t);
}

static turn *find(turn_cache *self, digest key) {
    turn *found = LIST_FIRST(&self->buckets[digest_index(key, N_BUCKETS)]);
    while (found && !digest_equals(found->key, key))
        found = LIST_NEXT(found, in_bucket);
    return found;
}

static void drop(turn_cache *self, turn *dropped) {
    LIST_REMOVE(dropped, in_bucket);
    TAILQ_REMOVE(&self->by_use, dropped, by_use);
    self->bytes -= turn_bytes(dropped->n_tokens);
    free(dropped);
}

static void shrink(turn_cache *self, size_t max_bytes) {
    for (turn *oldest = TAILQ_FIRST(&self->by_use), *next; oldest && self->bytes > max_bytes;
         oldest = next) {
        next = TAILQ_NEXT(oldest, by_use);
        drop(self, oldest);
    }
}

gloam_status turn_cache_create(turn_cache **created, digest identity, const disk_options *disk,
                               gloam_error *error) {
    turn_cache *self = *created = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->identity = identity;
    os_mutex_init(&self->folder_lock);
    os_mutex_init(&self->lock);
    TAILQ_INIT(&self->by_use);
    return disk->path && disk->max_bytes > 0 ? folder_open(&self->folder, disk, error) : GLOAM_OK;
}

void turn_cache_free(turn_cache *self) {
    if (!self)
        return;
    shrink(self, 0);
    folder_close(self->folder);
    os_mutex_destroy(&self->folder_lock);
    os_mutex_destroy(&self->lock);
    free(self);
}

static digest id_of(const turn_cache *self, digest key) {
    return digest_extend(digest_extend_text(self->identity, "turns"), key.bytes, sizeof key);
}

static void keep(turn_cache *self, digest key, const void *tokens, size_t n_tokens) {
    turn *added = malloc(turn_bytes(n_tokens));
    if (!added)
        return;
    added->key = key;
    added->n_tokens = n_tokens;
    memcpy(added->tokens, tokens, n_tokens * sizeof(int32_t));
    os_lock(&self->lock);
    turn *replaced = find(self, key);
    if (replaced)
        drop(self, replaced);
    LIST_INSERT_HEAD(&self->buckets[digest_index(key, N_BUCKETS)], added, in_bucket);
    TAILQ_INSERT_TAIL(&self->by_use, added, by_use);
    self->bytes += turn_bytes(n_tokens);
    shrink(self, MAX_BYTES);
    os_unlock(&self->lock);
}

void turn_cache_put(turn_cache *self, digest key, const int32_t *tokens, size_t n_tokens) {
    keep(self, key, tokens, n_tokens);
    const size_t size = n_tokens * sizeof *tokens;
    page_file *file = self->folder ? malloc(sizeof *file + size) : NULL;
    if (!file)
        return;
    os_lock(&self->folder_lock);
    folder_write(self->folder, file, id_of(self, key), tokens, size, clock_date_ns(), NULL);
    os_unlock(&self->folder_lock);
    free(file);
}

static void load(turn_cache *self, digest key) {
    page_file *file = malloc(sizeof *file + MAX_FILE_BYTES);
    const size_t size =
        file ? folder_read(file, MAX_FILE_BYTES, self->folder, id_of(self, key)) : 0;
    if (size > 0)
        keep(self, key, file->contents, size / sizeof(int32_t));
    free(file);
}

static gloam_status copy(token_list *tokens, turn_cache *self, digest key, gloam_error *error) {
    gloam_status status = GLOAM_OK;
    os_lock(&self->lock);
    turn *found = find(self, key);
    if (found) {
        TAILQ_REMOVE(&self->by_use, found, by_use);
        TAILQ_INSERT_TAIL(&self->by_use, found, by_use);
        status = token_list_append(tokens, found->tokens, found->n_tokens, error);
    }
    os_unlock(&self->lock);
    return status;
}

gloam_status turn_cache_get(token_list *tokens, turn_cache *self, digest key, gloam_error *error) {
    const size_t n_before = tokens->count;
    const digest id = id_of(self, key);
    TRY(copy(tokens, self, key, error));
    if (!self->folder || !folder_may_have(self->folder, id))
        return GLOAM_OK;
    if (tokens->count == n_before) {
        load(self, key);
        TRY(copy(tokens, self, key, error));
    }
    /* Touching a file before it is read would revive one that has expired. */
    if (tokens->count > n_before)
        folder_touch(self->folder, id, clock_date_ns());
    return GLOAM_OK;
}
