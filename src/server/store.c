#include "server/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "server/wait.h"

#define MAGIC "gloampg"
#define NAME_FORMAT "%016" PRIx64 "%016" PRIx64 "-%016" PRIx64 "%016" PRIx64 ".page"
#define NAME_PATTERN "%16" SCNx64 "%16" SCNx64 "-%16" SCNx64 "%16" SCNx64 ".page"
#define UNFINISHED ".part"

enum { FORMAT_VERSION = 1, MAX_QUEUED_BYTES = 256 << 20, NANOSECONDS = 1000000000 };

static const double SPARE_SECONDS = 0.9;

typedef enum { CHORE_WRITE, CHORE_TOUCH, CHORE_REMOVE } chore_kind;

typedef struct chore {
    chore_kind kind;
    stored_page page;
    page_file *file;
    STAILQ_ENTRY(chore) link;
} chore;

struct store {
    DIR *folder;
    size_t row_bytes;
    logger log;
    pthread_t writer;
    bool is_failing; /* the writer's: its last write failed, and was reported */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, chore) chores; /* the first stays until it is done */
    /* Finished writes, whose memory serves the next: fresh memory faults on every 4 KB. */
    STAILQ_HEAD(, chore) spares;
    size_t queued_bytes;
    bool is_closing;
};

prefix_id prefix_id_of(prefix_id before, const void *bytes, size_t size) {
    const XXH128_hash_t own = XXH3_128bits(bytes, size);
    const uint64_t both[] = {before.high, before.low, own.high64, own.low64};
    const XXH128_hash_t joined = XXH3_128bits(both, sizeof both);
    return (prefix_id){joined.high64, joined.low64};
}

typedef struct {
    char text[128];
} file_name;

static file_name name_of(page_key key, const char *suffix) {
    file_name name;
    snprintf(name.text, sizeof name.text, NAME_FORMAT "%s", key.parent.high, key.parent.low,
             key.id.high, key.id.low, suffix);
    return name;
}

size_t store_file_bytes(const store *self, int32_t n_tokens) {
    return sizeof(page_file) + n_tokens * self->row_bytes;
}

static uint64_t checksum_of(const store *self, const page_file *file, page_key key) {
    return XXH3_64bits_withSeed(file->rows, file->n_tokens * self->row_bytes, key.id.low);
}

static FILE *open_file(const store *self, const char *name, bool writes) {
    const int flags = (writes ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY) | O_CLOEXEC | O_NOFOLLOW;
    const int descriptor = openat(dirfd(self->folder), name, flags, 0600);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, writes ? "wb" : "rb");
    if (descriptor >= 0 && !stream)
        close(descriptor);
    return stream;
}

/* It gets its name only once it is whole. Nothing is synced: what a power cut spoils fails its
 * checksum. */
static void write_file(store *self, const stored_page *page, page_file *file) {
    const int folder = dirfd(self->folder);
    const file_name draft = name_of(page->key, UNFINISHED);
    memcpy(file->magic, MAGIC, sizeof file->magic);
    file->version = FORMAT_VERSION;
    file->checksum = checksum_of(self, file, page->key);
    FILE *stream = open_file(self, draft.text, true);
    bool written = stream && fwrite(file, page->bytes, 1, stream) == 1;
    written &= stream && fclose(stream) == 0;
    written = written && renameat(folder, draft.text, folder, name_of(page->key, "").text) == 0;
    if (!written && !self->is_failing)
        self->log("cannot write to the cache folder: %s", strerror(errno));
    if (!written)
        unlinkat(folder, draft.text, 0);
    self->is_failing = !written;
}

static void do_chore(store *self, const chore *next) {
    const file_name name = name_of(next->page.key, "");
    const struct timespec time = {next->page.last_use / NANOSECONDS,
                                  next->page.last_use % NANOSECONDS};
    if (next->kind == CHORE_WRITE)
        write_file(self, &next->page, next->file);
    if (next->kind == CHORE_REMOVE)
        unlinkat(dirfd(self->folder), name.text, 0);
    else
        utimensat(dirfd(self->folder), name.text, (struct timespec[]){time, time},
                  AT_SYMLINK_NOFOLLOW);
}

static size_t chore_bytes(const store *self, const chore *queued) {
    return sizeof *queued + (queued->file ? store_file_bytes(self, PAGE_ROWS) : 0);
}

/* Under the lock. NULL if there is none. */
static page_file *take_spare(store *self) {
    chore *spare = STAILQ_FIRST(&self->spares);
    if (!spare)
        return NULL;
    page_file *file = spare->file;
    STAILQ_REMOVE_HEAD(&self->spares, link);
    free(spare);
    return file;
}

/* Under the lock. The spares are freed once the writer has been idle for SPARE_SECONDS. */
static chore *await_chore(store *self) {
    if (STAILQ_EMPTY(&self->chores) && !self->is_closing)
        wait_briefly(&self->changed, &self->lock, SPARE_SECONDS);
    while (STAILQ_EMPTY(&self->chores) && !STAILQ_EMPTY(&self->spares))
        free(take_spare(self));
    while (STAILQ_EMPTY(&self->chores) && !self->is_closing)
        pthread_cond_wait(&self->changed, &self->lock);
    return STAILQ_FIRST(&self->chores);
}

static void *do_chores(void *argument) {
    store *self = argument;
    pthread_mutex_lock(&self->lock);
    for (chore *next; (next = await_chore(self));) {
        pthread_mutex_unlock(&self->lock);
        do_chore(self, next);
        pthread_mutex_lock(&self->lock);
        STAILQ_REMOVE_HEAD(&self->chores, link);
        self->queued_bytes -= chore_bytes(self, next);
        if (next->file)
            STAILQ_INSERT_HEAD(&self->spares, next, link);
        else
            free(next);
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void queue_chore(store *self, chore_kind kind, const stored_page *page, page_file *file) {
    chore *added = malloc(sizeof *added);
    if (!added) {
        free(file);
        return;
    }
    *added = (chore){.kind = kind, .page = *page, .file = file};
    pthread_mutex_lock(&self->lock);
    STAILQ_INSERT_TAIL(&self->chores, added, link);
    self->queued_bytes += chore_bytes(self, added);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

static bool has_room(store *self) {
    pthread_mutex_lock(&self->lock);
    const bool is_short = self->queued_bytes < MAX_QUEUED_BYTES;
    pthread_mutex_unlock(&self->lock);
    return is_short;
}

page_file *store_new_file(store *self) {
    if (!has_room(self))
        return NULL;
    pthread_mutex_lock(&self->lock);
    page_file *spare = take_spare(self);
    pthread_mutex_unlock(&self->lock);
    return spare ? spare : malloc(store_file_bytes(self, PAGE_ROWS));
}

void store_write(store *self, const stored_page *page, page_file *file) {
    queue_chore(self, CHORE_WRITE, page, file);
}

void store_touch(store *self, const stored_page *page) {
    if (has_room(self))
        queue_chore(self, CHORE_TOUCH, page, NULL);
}

void store_remove(store *self, const stored_page *page) {
    queue_chore(self, CHORE_REMOVE, page, NULL);
}

static bool is_being_written(const store *self, page_key key) {
    for (const chore *c = STAILQ_FIRST(&self->chores); c; c = STAILQ_NEXT(c, link))
        if (c->kind == CHORE_WRITE && prefix_id_equals(c->page.key.id, key.id))
            return true;
    return false;
}

bool store_read(page_file *file, store *self, page_key key, bool with_rows) {
    pthread_mutex_lock(&self->lock);
    while (is_being_written(self, key))
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);

    FILE *stream = open_file(self, name_of(key, "").text, false);
    if (!stream)
        return false;
    const size_t n_read = fread(file, 1, store_file_bytes(self, with_rows ? PAGE_ROWS : 0), stream);
    fclose(stream);
    if (n_read < sizeof *file || memcmp(file->magic, MAGIC, sizeof file->magic) != 0 ||
        file->version != FORMAT_VERSION || file->n_tokens < 1 || file->n_tokens > PAGE_ROWS)
        return false;
    if (!prefix_id_equals(
            key.id, prefix_id_of(key.parent, file->tokens, file->n_tokens * sizeof *file->tokens)))
        return false;
    return !with_rows || (n_read == store_file_bytes(self, file->n_tokens) &&
                          file->checksum == checksum_of(self, file, key));
}

gloam_status store_list(buffer *pages, store *self, gloam_error *error) {
    const int folder = dirfd(self->folder);
    for (const struct dirent *item; (item = readdir(self->folder));) {
        page_key key;
        struct stat facts;
        if (sscanf(item->d_name, NAME_PATTERN, &key.parent.high, &key.parent.low, &key.id.high,
                   &key.id.low) != 4)
            continue;
        if (strcmp(item->d_name, name_of(key, UNFINISHED).text) == 0)
            unlinkat(folder, item->d_name, 0);
        if (strcmp(item->d_name, name_of(key, "").text) != 0 ||
            fstatat(folder, item->d_name, &facts, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(facts.st_mode))
            continue;
        const stored_page page = {key, (size_t)facts.st_size,
                                  facts.st_mtime * (int64_t)NANOSECONDS + facts.st_mtim.tv_nsec};
        buffer_append(pages, &page, sizeof page);
    }
    return buffer_status(pages, error);
}

static gloam_status open_folder(DIR **folder, char *path, gloam_error *error) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    if ((mkdir(path, 0700) != 0 && errno != EEXIST) || !(*folder = opendir(path)))
        return FAIL(error, GLOAM_ERROR_IO, "cannot use the cache folder %s: %s", path,
                    strerror(errno));
    struct stat facts;
    if (fstat(dirfd(*folder), &facts) == 0 && facts.st_uid == geteuid() &&
        fchmod(dirfd(*folder), 0700) == 0)
        return GLOAM_OK;
    closedir(*folder);
    return FAIL(error, GLOAM_ERROR_IO, "cannot make the cache folder %s private to this user",
                path);
}

gloam_status store_open(store **opened, const char *folder, size_t row_bytes, logger log,
                        gloam_error *error) {
    store *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (store){.row_bytes = row_bytes,
                    .log = log,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .changed = PTHREAD_COND_INITIALIZER,
                    .chores = STAILQ_HEAD_INITIALIZER(self->chores),
                    .spares = STAILQ_HEAD_INITIALIZER(self->spares)};
    /* A folder of its own, since the given one may hold other things and be open to others. */
    buffer path = {0};
    buffer_format(&path, "%s/pages", folder);
    gloam_status status =
        path.failed ? FAIL_MEMORY(error) : open_folder(&self->folder, path.data, error);
    buffer_free(&path);
    if (status == GLOAM_OK && pthread_create(&self->writer, NULL, do_chores, self) != 0) {
        closedir(self->folder);
        status = FAIL(error, GLOAM_ERROR_MEMORY, "cannot start a thread");
    }
    if (status == GLOAM_OK)
        *opened = self;
    else
        free(self);
    return status;
}

void store_close(store *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->is_closing = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->writer, NULL);
    closedir(self->folder);
    free(self);
}
