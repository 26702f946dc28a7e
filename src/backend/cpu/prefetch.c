#include "backend/cpu/prefetch.h"

#include "backend/cpu/products.h"

/* A thread looks at `stop` after each step. Its second-level cache must also hold what it reads
 * before it comes to these bytes. */
enum { STEP_BYTES = 1024, MOST_THREAD_BYTES = 1 << 20, MOST_PANELS = 256 };

typedef struct {
    const expert_guess *guess;
    const thread_pool *pool;
} prefetch_args;

typedef struct {
    const uint8_t *data;
    size_t bytes;
} panel_bytes;

typedef struct {
    panel_bytes panels[MOST_PANELS];
    size_t n_panels, most_bytes;
} panel_list;

static void add_panel(panel_list *list, const matrix *weights, int32_t expert, size_t index) {
    const panel found = panel_at(weights, expert, (int32_t)index * PANEL);
    const size_t bytes = found.n_out * found.row_bytes;
    if (list->n_panels < MOST_PANELS)
        list->panels[list->n_panels++] = (panel_bytes){found.data, bytes};
    list->most_bytes = MAX(list->most_bytes, bytes);
}

/* Lists the panels that experts.c deals to a thread if the guess is right. */
static void list_panels(panel_list *list, const prefetch_args *args, int thread) {
    const expert_guess *guess = args->guess;
    const ffn *network = guess->network;
    const size_t n_gates = CEIL_DIV(network->gate.n_out, PANEL),
                 n_downs = CEIL_DIV(network->down.n_out, PANEL);
    list->n_panels = list->most_bytes = 0;
    for (size_t task = pool_range_start(args->pool, guess->n_experts * n_gates, thread);
         task < pool_range_start(args->pool, guess->n_experts * n_gates, thread + 1); task++) {
        add_panel(list, &network->gate, guess->experts[task / n_gates], task % n_gates);
        add_panel(list, &network->up, guess->experts[task / n_gates], task % n_gates);
    }
    for (size_t task = pool_range_start(args->pool, n_downs, thread);
         task < pool_range_start(args->pool, n_downs, thread + 1); task++)
        for (int32_t i = 0; i < guess->n_experts; i++)
            add_panel(list, &network->down, guess->experts[i], task);
}

/* Returns false if it is time to stop. */
static bool fetch_step(const expert_guess *guess, panel_bytes from, size_t first) {
    for (size_t at = first; at < MIN(first + STEP_BYTES, from.bytes); at += CACHE_LINE)
        __builtin_prefetch(from.data + at, 0, 2);
    return !__atomic_load_n(guess->stop, __ATOMIC_RELAXED);
}

/* The first panel is fetched whole, since no kernel runs before it. The others advance together, so
 * that memory stays busy with the rest of each while they are multiplied. */
static void prefetch_share(void *context, size_t share, int thread) {
    const prefetch_args *args = context;
    if (share != (size_t)thread)
        return; /* The bytes would land in the wrong core's cache. */
    panel_list list;
    list_panels(&list, args, thread);
    for (size_t at = 0; list.n_panels > 0 && at < list.panels->bytes; at += STEP_BYTES)
        if (!fetch_step(args->guess, list.panels[0], at))
            return;
    for (size_t at = 0; at < list.most_bytes && at * list.n_panels < MOST_THREAD_BYTES;
         at += STEP_BYTES)
        for (size_t i = 1; i < list.n_panels; i++)
            if (!fetch_step(args->guess, list.panels[i], at))
                return;
}

void prefetch_experts(thread_pool *pool, const expert_guess *guess) {
    prefetch_args args = {guess, pool};
    pool_for(pool, pool_size(pool), prefetch_share, &args);
}
