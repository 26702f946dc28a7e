/* The folder that holds saved pages, encrypted. A page's file name and its key are both derived
 * from its id, so only someone who can compute the id can find the page or read it.
 *
 * Several processes may share the folder: each changes it only under a lock, and together they keep
 * it within its size. One thread at a time uses a page_folder. */
#ifndef GLOAM_CACHE_FOLDER_H
#define GLOAM_CACHE_FOLDER_H

#include <sodium.h>

#include "base/buffer.h"
#include "base/digest.h"

typedef struct {
    const char *path; /* The cache's folder. The pages are in a subfolder of it. */
    size_t max_bytes; /* The limit on all pages, including those of other models and processes. */
    double max_age_seconds; /* A page expires this long after its last use. */
} disk_options;

typedef struct page_folder page_folder;

/* A page as its file has it. The contents are encrypted with XChaCha20-Poly1305. */
typedef struct {
    char magic[8];
    uint8_t nonce[crypto_aead_xchacha20poly1305_ietf_NPUBBYTES];
    uint8_t tag[crypto_aead_xchacha20poly1305_ietf_ABYTES];
    uint8_t contents[];
} page_file;

/* Creates what is missing of the folder, private to the user, and sweeps it. */
gloam_status folder_open(page_folder **, const disk_options *, gloam_error *);
void folder_close(page_folder *); /* Accepts NULL. */

/* Deletes expired pages, unfinished ones, and the unencrypted ones of gloam 0.1. */
gloam_status folder_sweep(page_folder *, gloam_error *);

/* Encrypts the contents into `file`, which has room for them, and saves them. The least recently
 * used pages are deleted to make room. Times are in nanoseconds since 1970. */
gloam_status folder_write(page_folder *, page_file *file, digest id, const void *contents,
                          size_t size, int64_t last_use, gloam_error *);

/* The next four are for any thread. */

/* False if there is no such page. */
bool folder_touch(const page_folder *, digest id, int64_t last_use);

/* Decrypts a page into the file's contents, and returns their size. That is 0 if the page is
 * missing, damaged, expired or larger than `room`. */
size_t folder_read(page_file *, size_t room, const page_folder *, digest id);

/* A hint that costs no system call. It misses what others have written since the last sweep. */
bool folder_may_have(const page_folder *, digest id);

size_t folder_bytes(const page_folder *);

/* These two work on the cache at `path`, and create nothing if it has no pages. */
gloam_status folder_clear(size_t *n_bytes_freed, const char *path, gloam_error *);
gloam_status folder_delete_unencrypted(const char *path, gloam_error *);

#endif
