#include "metal_emulator/threads.h"

#include <assert.h>
#include <pmmintrin.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>

#include "base/sizes.h"
#include "fibers/fiber.h"
#include "metal_emulator/emulator.h"
#include "metal_emulator/probes.h"

enum {
    STACK_BYTES = (32 << 10) + 5 * 64, /* no power of two, lest all stacks share a cache set */
    MAX_SIMDS = MAX_THREADS / EMULATED_LANES,
    ENDED = MAX_SITES
};

emulated_thread emulated;
bool barriers_reached[MAX_SITES];
int barrier_removed = NO_SITE;

typedef struct {
    int site; /* or ENDED */
    bool whole_group;
    unsigned long matrix_calls;
} stop;

static _Alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
/* Two in turn: some lanes write the next meeting's while others still read the last one's. */
static _Alignas(64) char boards[2][EMULATED_LANES * EMULATED_VALUE_BYTES];
static fiber fibers[MAX_THREADS], scheduler;
static sigjmp_buf escape;
static const char *volatile fault;
static int running_kernel, direction = 1;
static unsigned first_lane, last_lane;
static stop first_stop;

static _Noreturn void fail(const char *what) {
    fault = what;
    siglongjmp(escape, 1);
}

/* Each lane hands over to the next, and the last to the scheduler. */
static void arrive(int site, bool whole_group) {
    const unsigned own = emulated.tid;
    if (own == first_lane)
        first_stop = (stop){site, whole_group, emulated.matrix_calls};
    else if (site != first_stop.site || emulated.matrix_calls != first_stop.matrix_calls)
        fault = "reaches a barrier or a simdgroup function in only some lanes";
    emulated.matrix_calls = 0;
    emulated.is_first_back = false;
    emulated.tid += direction;
    fiber_switch(&fibers[own], own == last_lane ? scheduler : fibers[emulated.tid]);
}

void emulated_meet(int site) {
    arrive(site, false);
}

void emulated_barrier(int site, int whole_group) {
    assert(site < MAX_SITES);
    barriers_reached[site] = true;
    if (site != barrier_removed && barrier_removed != EVERY_SITE)
        arrive(site, whole_group);
}

static void live(void) {
    for (;;) {
        emulated_run_kernel(running_kernel);
        arrive(ENDED, true);
    }
}

/* Until it ends or comes to a barrier of the whole group, whose site it returns. */
static int run_simdgroup(int simd) {
    first_lane = simd * EMULATED_LANES + (direction > 0 ? 0 : EMULATED_LANES - 1);
    last_lane = first_lane + direction * (EMULATED_LANES - 1);
    do {
        emulated.tid = first_lane;
        emulated.board = boards[emulated.board == boards[0]];
        emulated.is_first_back = true;
        fiber_switch(&scheduler, fibers[first_lane]);
        if (fault)
            fail(fault);
    } while (!first_stop.whole_group);
    return first_stop.site;
}

static void run_group(int n_simds) {
    int site = NO_SITE;
    while (site != ENDED)
        for (int i = 0; i < n_simds; i++) {
            const int reached = run_simdgroup(direction > 0 ? i : n_simds - 1 - i);
            if (i > 0 && reached != site)
                fail("reaches a barrier in only some simdgroups");
            site = reached;
        }
}

static void on_signal(int number) {
    fail(number == SIGILL   ? "makes a misaligned access"
         : number == SIGFPE ? "divides an integer by zero"
                            : "reaches outside a buffer");
}

static void run_grid(const int32_t n_groups[3], int n_threads, size_t shared_bytes) {
    for (int i = 0; i < n_threads; i++)
        fibers[i] = fiber_create(stacks[i], STACK_BYTES, live);
    unsigned *group = emulated.group;
    for (group[2] = 0; group[2] < (unsigned)n_groups[2]; group[2]++)
        for (group[1] = 0; group[1] < (unsigned)n_groups[1]; group[1]++)
            for (group[0] = 0; group[0] < (unsigned)n_groups[0]; group[0]++) {
                memset(emulated.shared, 0xFF, shared_bytes); /* NaN */
                direction = -direction;
                run_group(n_threads / EMULATED_LANES);
            }
}

const char *threads_run(int kernel, const int32_t n_groups[3], int n_threads, size_t shared_bytes) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    struct sigaction before[COUNT_OF(signals)];
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_NODEFER},
                  &before[i]);
    running_kernel = kernel;
    fault = NULL;
    emulated.matrix_calls = 0;
    const unsigned host_mode = _mm_getcsr();
    _mm_setcsr(host_mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); /* as Metal may */
    if (!sigsetjmp(escape, 0))
        run_grid(n_groups, n_threads, shared_bytes);
    _mm_setcsr(host_mode);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &before[i], NULL);
    return fault;
}
