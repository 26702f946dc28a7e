/* Keeps the part of some mapped files that is in memory within a limit. What is about to be read is
 * fetched in the background, and what was needed longest ago is let go. One thread uses it. */
#ifndef GLOAM_BASE_PAGER_H
#define GLOAM_BASE_PAGER_H

#include "base/os/mapping.h"

/* What is counted, and let go, at once: the most that one page fault can map. */
enum { PAGER_BLOCK_BYTES = 2 << 20 };

typedef struct pager pager;

gloam_status pager_open(pager **, size_t limit_bytes, gloam_error *);
gloam_status pager_add(pager *, const mapped_file *, gloam_error *);
void pager_close(pager *); /* accepts NULL */

/* Says that these bytes are about to be read. It does nothing without a pager, or for bytes outside
 * its files. Any byte may be read at any time; only the limit depends on saying so. */
void pager_need(pager *, const void *bytes, size_t size);

#endif
