#include "emulator.h"

#include <assert.h>

#include <deque>
#include <vector>

#include "fibers/fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

alignas(1024) uint8_t shared[SHARED_LIMIT];
uint8_t *warp_board;

namespace {

struct Copy {
    void *to;
    const void *from; /* NULL: zeros */
};

struct Thread {
    enum { READY, WAITING, AT_BARRIER, ENDED } state;
    fiber place;
    std::deque<std::vector<Copy>> committed;
    std::vector<Copy> copies;
    alignas(64) uint8_t stack[48 << 10];
};

Thread threads[1024];
fiber scheduler;
const std::function<void()> *kernel;

/* Two in turn: some lanes write the next meeting's while others still read the last one's. */
alignas(64) uint8_t boards[2][2048];
unsigned warp_end; /* The first thread after the running warp. */

/* The warp's first thread from `first` on that can run, or NULL if there is none. */
fiber next_fiber(unsigned first) {
    for (unsigned i = first; i < warp_end; i++)
        if (threads[i].state == Thread::READY)
            return threadIdx.x = i, threads[i].place;
    return nullptr;
}

void live() {
    for (Thread &self = threads[threadIdx.x];;) {
        (*kernel)();
        self.committed.clear();
        self.state = Thread::ENDED;
        warp_meet();
    }
}

/* Each lane hands over to the next, which waits at the same call, so the processor predicts the
 * return. Only the last lane comes back here. */
void run_warp(unsigned first) {
    warp_end = min(first + 32, blockDim.x);
    while (fiber lane = next_fiber(first)) {
        warp_board = boards[warp_board == boards[0]];
        fiber_switch(&scheduler, lane);
    }
}

/* Returns whether there were any. */
bool resume_threads(int state) {
    bool found = false;
    for (unsigned i = 0; i < blockDim.x; i++)
        if (threads[i].state == state)
            threads[i].state = Thread::READY, found = true;
    return found;
}

void run_block() {
    for (unsigned i = 0; i < blockDim.x; i++)
        threads[i].state = Thread::READY;
    do {
        for (unsigned first = 0; first < blockDim.x; first += 32)
            run_warp(first);
    } while (resume_threads(Thread::WAITING) || resume_threads(Thread::AT_BARRIER));
}

bool is_untouched(const uint8_t *bytes, size_t n) {
    return n == 0 || (bytes[0] == 0xFF && memcmp(bytes, bytes + 1, n - 1) == 0);
}

} // namespace

void run_grid(dim3 grid, unsigned n_threads, size_t shared_bytes,
              const std::function<void()> &body) {
    assert(grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536);
    assert(n_threads && n_threads <= 1024 && shared_bytes <= SHARED_LIMIT);
    gridDim = grid, blockDim = n_threads, kernel = &body;
    for (Thread *thread = threads; thread < threads + n_threads; thread++)
        if (!thread->place)
            thread->place = fiber_create(thread->stack, sizeof thread->stack, live);
    const size_t guarded = min<size_t>(shared_bytes + 4096, SHARED_LIMIT);
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                memset(shared, 0xFF, guarded); /* NaN, as F16 and as F32 */
                run_block();
                assert(is_untouched(shared + shared_bytes, guarded - shared_bytes));
            }
}

void warp_meet() {
    fiber *own = &threads[threadIdx.x].place;
    fiber next = next_fiber(threadIdx.x + 1);
    fiber_switch(own, next ? next : scheduler);
}

void block_meet() {
    threads[threadIdx.x].state = Thread::AT_BARRIER;
    warp_meet();
}

void let_other_warps_run() {
    threads[threadIdx.x].state = Thread::WAITING;
    warp_meet();
}

void copy_later(void *to, const void *from) {
    assert(((uintptr_t)to | (uintptr_t)from) % 16 == 0);
    threads[threadIdx.x].copies.push_back({to, from});
}

void commit_copies() {
    Thread &self = threads[threadIdx.x];
    self.committed.emplace_back().swap(self.copies);
}

void finish_copies(size_t n_pending) {
    auto &groups = threads[threadIdx.x].committed;
    for (; groups.size() > n_pending; groups.pop_front())
        for (const Copy &copy : groups.front())
            *(uint4 *)copy.to = copy.from ? *(const uint4 *)copy.from : uint4{};
}

void finish_oldest_copies() {
    const size_t n_pending = threads[threadIdx.x].committed.size();
    assert(n_pending > 0);
    finish_copies(n_pending - 1);
}

} // namespace emulator
