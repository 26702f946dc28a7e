/* A page's file is named by 64 hexadecimal digits, and its modification time is its last use. The
 * file pages.lock, beside the folder, is the lock, and holds the total size of the pages. */
#include "cache/folder.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/sizes.h"

#define MAGIC "gloampg2"
#define HEX_DIGITS "0123456789abcdef"

enum { N_HINTS = 1 << 22 };

static const double LOCK_SECONDS = 10; /* How long to wait for another process's lock. */
/* An older count of the folder is too stale to evict by. */
static const double RECOUNT_SECONDS = 60;

typedef struct {
    digest name;
    int64_t last_use;
} listed_page;

struct page_folder {
    disk_options options;
    os_file *lock;       /* NULL unless the lock is held. */
    atomic_size_t bytes; /* The size of all pages when the lock was last held. */

    /* What the last sweep found, least recently used first. Whatever any process has written or
     * touched since is newer than all of these. */
    buffer listed;
    size_t n_evicted;
    double swept_at;
    atomic_uchar hints[N_HINTS / CHAR_BIT]; /* A Bloom filter of the pages' names. */
};

typedef struct {
    char text[OS_MAX_PATH];
} file_path;

static digest name_of(digest id) {
    return digest_extend_text(id, "name of the file");
}

static digest key_of(digest id) {
    return digest_extend_text(id, "key for the contents");
}

static file_path path_in(const char *cache, const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", cache, name);
    return path;
}

static file_path page_path(const page_folder *self, digest name) {
    char digits[2 * sizeof name + 1];
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/pages/%s.page", self->options.path,
             sodium_bin2hex(digits, sizeof digits, name.bytes, sizeof name));
    return path;
}

typedef enum { FILE_FOREIGN, FILE_PAGE, FILE_UNFINISHED, FILE_UNENCRYPTED } file_kind;

/* gloam 0.1 named a page by two halves with a dash between them. */
static file_kind kind_of(const char *name) {
    const size_t half = sizeof(digest), n_digits = strspn(name, HEX_DIGITS);
    const bool is_old =
        n_digits == half && name[half] == '-' && strspn(name + half + 1, HEX_DIGITS) == half;
    if (!is_old && n_digits != 2 * half)
        return FILE_FOREIGN;
    const char *suffix = name + 2 * half + is_old;
    const bool is_whole = strcmp(suffix, ".page") == 0;
    if (!is_whole && strcmp(suffix, is_old ? ".page.part" : ".page" OS_PARTIAL_SUFFIX) != 0)
        return FILE_FOREIGN;
    return is_old ? FILE_UNENCRYPTED : is_whole ? FILE_PAGE : FILE_UNFINISHED;
}

static bool has_expired(const page_folder *self, int64_t last_use) {
    return ((double)clock_date_ns() - (double)last_use) / 1e9 > self->options.max_age_seconds;
}

static void add_hint(page_folder *self, digest name) {
    const size_t bit = digest_index(name, N_HINTS);
    self->hints[bit / CHAR_BIT] |= 1 << bit % CHAR_BIT;
}

bool folder_may_have(const page_folder *self, digest id) {
    const size_t bit = digest_index(name_of(id), N_HINTS);
    return self->hints[bit / CHAR_BIT] >> bit % CHAR_BIT & 1;
}

size_t folder_bytes(const page_folder *self) {
    return self->bytes;
}

static int by_last_use(const void *a, const void *b) {
    const listed_page *first = a, *second = b;
    return (first->last_use > second->last_use) - (first->last_use < second->last_use);
}

/* Under the lock, so an unfinished file is one that a crash has left. */
static void sweep_file(void *user, const char *name, const char *path) {
    page_folder *self = user;
    const file_kind kind = kind_of(name);
    if (kind == FILE_FOREIGN)
        return;
    const os_file_info info = os_path_info(path);
    if (kind != FILE_PAGE || has_expired(self, info.modified_ns)) {
        os_remove(path);
        return;
    }
    listed_page page = {.last_use = info.modified_ns};
    sodium_hex2bin(page.name.bytes, sizeof page.name, name, 2 * sizeof page.name, NULL, NULL, NULL);
    buffer_append(&self->listed, &page, sizeof page);
    add_hint(self, page.name);
    self->bytes += info.size;
}

static gloam_status sweep(page_folder *self, gloam_error *error) {
    buffer_free(&self->listed);
    self->bytes = self->n_evicted = 0;
    self->swept_at = clock_seconds();
    TRY(os_list_folder(path_in(self->options.path, "pages").text, sweep_file, self, error));
    if (self->listed.length > 0)
        qsort(self->listed.data, self->listed.length / sizeof(listed_page), sizeof(listed_page),
              by_last_use);
    return buffer_status(&self->listed, error);
}

/* Deletes a page, unless `last_use` is given and it has been used since. */
static void delete_page(page_folder *self, digest name, const int64_t *last_use) {
    const file_path path = page_path(self, name);
    const os_file_info info = os_path_info(path.text);
    if (info.kind == OS_REGULAR && (!last_use || info.modified_ns == *last_use) &&
        os_remove(path.text))
        self->bytes -= MIN(self->bytes, info.size);
}

static bool has_room(const page_folder *self, size_t size) {
    return self->bytes <= self->options.max_bytes - size;
}

static void evict_listed(page_folder *self, size_t size) {
    const listed_page *pages = (const listed_page *)(void *)self->listed.data;
    for (; !has_room(self, size) && self->n_evicted < self->listed.length / sizeof *pages;
         self->n_evicted++)
        delete_page(self, pages[self->n_evicted].name, &pages[self->n_evicted].last_use);
}

static gloam_status make_room(page_folder *self, size_t size, gloam_error *error) {
    if (clock_seconds() < self->swept_at + RECOUNT_SECONDS)
        evict_listed(self, size);
    if (has_room(self, size))
        return GLOAM_OK;
    TRY(sweep(self, error));
    evict_listed(self, size);
    return has_room(self, size)
               ? GLOAM_OK
               : FAIL(error, GLOAM_ERROR_IO, "cannot delete old pages in %s", self->options.path);
}

static gloam_status take_lock(os_file **lock, const char *cache, gloam_error *error) {
    const file_path path = path_in(cache, "pages.lock");
    TRY(os_file_open(lock, path.text, OS_WRITE | OS_PRIVATE, error));
    const double deadline = clock_seconds() + LOCK_SECONDS;
    while (!os_file_lock(*lock, false)) {
        if (clock_seconds() > deadline)
            return FAIL(error, GLOAM_ERROR_IO, "another process keeps %s locked", path.text);
        clock_sleep(1e-3);
    }
    return GLOAM_OK;
}

static gloam_status record_size(os_file *lock, uint64_t bytes, gloam_error *error) {
    return os_file_write(lock, 0, &bytes, sizeof bytes, error);
}

/* Takes the lock, and learns the size of the pages from it or else by a sweep. The pages have a
 * folder of their own, since the cache's may hold other things and be open to others. It is made
 * anew if the user has deleted it. */
static gloam_status begin_change(page_folder *self, bool must_sweep, gloam_error *error) {
    const file_path pages = path_in(self->options.path, "pages");
    must_sweep = must_sweep || !os_exists(pages.text);
    TRY(must_sweep ? os_make_parents(pages.text, error) : GLOAM_OK);
    TRY(os_make_private_folder(pages.text, error));
    TRY(take_lock(&self->lock, self->options.path, error));
    uint64_t bytes = 0;
    size_t n_read;
    TRY(os_file_read(&n_read, self->lock, 0, &bytes, sizeof bytes, error));
    self->bytes = bytes;
    return must_sweep || n_read < sizeof bytes ? sweep(self, error) : GLOAM_OK;
}

/* Ends a change that begin_change began with that status. */
static void end_change(page_folder *self, gloam_status begun) {
    if (begun == GLOAM_OK)
        record_size(self->lock, self->bytes, NULL);
    os_file_close(self->lock);
    self->lock = NULL;
}

gloam_status folder_sweep(page_folder *self, gloam_error *error) {
    const gloam_status begun = begin_change(self, true, error);
    if (begun == GLOAM_OK)
        evict_listed(self, 0);
    end_change(self, begun);
    return begun;
}

bool folder_touch(const page_folder *self, digest id, int64_t last_use) {
    return os_set_modified(page_path(self, name_of(id)).text, last_use);
}

/* The file is counted before it is written, so that a crash cannot leave the count too low. Nothing
 * is synced: what a power cut spoils fails to decrypt. */
static gloam_status add_page(page_folder *self, digest name, const void *bytes, size_t size,
                             gloam_error *error) {
    delete_page(self, name, NULL);
    TRY(make_room(self, size, error));
    TRY(record_size(self->lock, self->bytes + size, error));
    TRY(os_write_file(page_path(self, name).text, bytes, size, OS_PRIVATE, error));
    self->bytes += size;
    add_hint(self, name);
    return GLOAM_OK;
}

gloam_status folder_write(page_folder *self, page_file *file, digest id, const void *contents,
                          size_t size, int64_t last_use, gloam_error *error) {
    if (sizeof *file + size > self->options.max_bytes)
        return GLOAM_OK;
    memcpy(file->magic, MAGIC, sizeof file->magic);
    randombytes_buf(file->nonce, sizeof file->nonce);
    crypto_aead_xchacha20poly1305_ietf_encrypt_detached(file->contents, file->tag, NULL, contents,
                                                        size, NULL, 0, NULL, file->nonce,
                                                        key_of(id).bytes);
    const gloam_status begun = begin_change(self, false, error);
    const gloam_status status =
        begun == GLOAM_OK ? add_page(self, name_of(id), file, sizeof *file + size, error) : begun;
    if (status == GLOAM_OK)
        folder_touch(self, id, last_use);
    end_change(self, begun);
    return status;
}

size_t folder_read(page_file *file, size_t room, const page_folder *self, digest id) {
    os_file *opened;
    if (os_file_open(&opened, page_path(self, name_of(id)).text, OS_PRIVATE, NULL) != GLOAM_OK)
        return 0;
    const os_file_info info = os_file_info_of(opened);
    size_t n_read = 0;
    if (info.size <= sizeof *file + room && !has_expired(self, info.modified_ns))
        os_file_read(&n_read, opened, 0, file, info.size, NULL);
    os_file_close(opened);
    const size_t size = n_read - sizeof *file;
    const bool is_sound =
        n_read >= sizeof *file && memcmp(file->magic, MAGIC, sizeof file->magic) == 0 &&
        crypto_aead_xchacha20poly1305_ietf_decrypt_detached(file->contents, NULL, file->contents,
                                                            size, file->tag, NULL, 0, file->nonce,
                                                            key_of(id).bytes) == 0;
    return is_sound ? size : 0;
}

gloam_status folder_open(page_folder **opened, const disk_options *options, gloam_error *error) {
    if (sodium_init() < 0)
        return FAIL(error, GLOAM_ERROR_IO, "cannot start libsodium");
    page_folder *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->options = *options;
    const gloam_status status = folder_sweep(self, error);
    if (status == GLOAM_OK) {
        *opened = self;
    } else {
        error_prefix(error, "cannot use the cache folder");
        folder_close(self);
    }
    return status;
}

void folder_close(page_folder *self) {
    if (self)
        buffer_free(&self->listed);
    free(self);
}

typedef struct {
    bool only_unencrypted;
    size_t n_bytes_freed, n_left;
} deletion;

static void delete_file(void *user, const char *name, const char *path) {
    deletion *self = user;
    const file_kind kind = kind_of(name);
    if (kind == FILE_FOREIGN || (self->only_unencrypted && kind != FILE_UNENCRYPTED))
        return;
    const size_t size = os_path_info(path).size;
    if (os_remove(path))
        self->n_bytes_freed += size;
    else
        self->n_left += os_exists(path);
}

static gloam_status delete_files(deletion *self, const char *cache, gloam_error *error) {
    const file_path pages = path_in(cache, "pages");
    TRY(os_list_folder(pages.text, delete_file, self, error));
    return self->n_left == 0 ? GLOAM_OK
                             : FAIL(error, GLOAM_ERROR_IO, "cannot delete %zu pages in %s",
                                    self->n_left, pages.text);
}

static bool has_pages(const char *cache) {
    return os_path_info(path_in(cache, "pages").text).kind != OS_MISSING;
}

gloam_status folder_clear(size_t *n_bytes_freed, const char *path, gloam_error *error) {
    *n_bytes_freed = 0;
    if (!has_pages(path))
        return GLOAM_OK;
    os_file *lock = NULL;
    deletion all = {0};
    gloam_status status = take_lock(&lock, path, error);
    if (status == GLOAM_OK)
        status = delete_files(&all, path, error);
    if (status == GLOAM_OK)
        record_size(lock, 0, NULL);
    os_file_close(lock);
    *n_bytes_freed = all.n_bytes_freed;
    return status;
}

gloam_status folder_delete_unencrypted(const char *path, gloam_error *error) {
    return has_pages(path) ? delete_files(&(deletion){.only_unencrypted = true}, path, error)
                           : GLOAM_OK;
}
