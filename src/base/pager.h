/* Limits how much of some mapped files is in memory. It prefetches what is about to be read, and
 * evicts what was used least recently. Only one thread may use it. */
#ifndef GLOAM_BASE_PAGER_H
#define GLOAM_BASE_PAGER_H

#include "base/os/mapping.h"

/* Memory is counted and evicted in blocks of this size, the most that one page fault can map. */
enum { PAGER_BLOCK_BYTES = 2 << 20 };

typedef struct pager pager;

gloam_status pager_open(pager **, size_t limit_bytes, gloam_error *);
gloam_status pager_add(pager *, const mapped_file *, gloam_error *);
void pager_close(pager *); /* Accepts NULL. */

/* Announces a read of these bytes. It does nothing without a pager, or for bytes outside its files.
 * Reading without it is safe, but is not counted against the limit. */
void pager_need(pager *, const void *bytes, size_t size);

#endif
