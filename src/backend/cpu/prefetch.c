#include "backend/cpu/prefetch.h"

#include "backend/cpu/kernels.h"
#include "base/sizes.h"

/* A thread looks at `stop` after each step. Its second-level cache must also hold what it reads
 * before it comes to these rows. */
enum { STEP_BYTES = 2048, MOST_THREAD_BYTES = 1 << 20 };

typedef struct {
    const expert_guess *guess;
    size_t n_shares;
} prefetch_args;

static void prefetch_share(void *context, size_t share, int thread) {
    (void)thread;
    const prefetch_args *args = context;
    const expert_guess *guess = args->guess;
    const matrix *down = &guess->network->down;
    const size_t bytes = down->plane_bytes / args->n_shares;
    for (size_t done = 0; done < MIN(guess->n_experts * bytes, MOST_THREAD_BYTES);
         done += STEP_BYTES) {
        if (__atomic_load_n(guess->stop, __ATOMIC_RELAXED))
            return;
        const uintptr_t step = (uintptr_t)down->data +
                               guess->experts[done / bytes] * down->plane_bytes + share * bytes +
                               done % bytes;
        for (size_t at = 0; at < STEP_BYTES; at += CACHE_LINE)
            __builtin_prefetch((const void *)(step + at), 0, 2);
    }
}

void prefetch_experts(thread_pool *pool, const expert_guess *guess) {
    prefetch_args args = {guess, pool_size(pool)};
    pool_for(pool, args.n_shares, prefetch_share, &args);
}
