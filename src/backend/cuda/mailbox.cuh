/* How running blocks hand their results to each other.
 *
 * Each result has a mailbox of its own, which is written once in a launch. Before the launch all
 * bits of the mailboxes are set, and no posted value looks like that. So a reader just reads until
 * the value is there: one trip through the L2 cache, where a flag would take three. */
#pragma once

#include "backend/cuda/warp.cuh"

constexpr uint32_t NOT_POSTED = ~0U;

/* Turns a wait of seconds, which only a fault can cause, into an error. */
class Watchdog {
    int n_tries = 0;

  public:
    DEVICE void tick() {
        if (++n_tries == 1 << 24)
            abandon_launch();
    }
};

/* NOT_POSTED is a NaN, so a value with those bits is posted as another NaN. The card's arithmetic
 * never makes them, so a computed result needs only store_live(). */
DEVICE void post(float *to, float value) {
    store_live((uint32_t *)to, min(__float_as_uint(value), NOT_POSTED - 1));
}

/* Reads values that may not be there yet, and notes whether any was not. */
struct Peek {
    uint32_t highest = 0;

    DEVICE uint32_t operator()(const uint32_t *from) {
        const uint32_t bits = load_live(from);
        highest = max(highest, bits);
        return bits;
    }
    DEVICE float operator()(const float *from) {
        return __uint_as_float((*this)((const uint32_t *)from));
    }
    DEVICE uint2 operator()(const uint2 *from) {
        const uint2 v = load_live(from);
        highest = max(highest, max(v.x, v.y));
        return v;
    }
    DEVICE float2 operator()(const float2 *from) {
        const uint2 v = (*this)((const uint2 *)from);
        return {__uint_as_float(v.x), __uint_as_float(v.y)};
    }
    DEVICE float4 operator()(const float4 *from) {
        const uint4 v = load_live((const uint4 *)from);
        highest = max(max(highest, max(v.x, v.y)), max(v.z, v.w));
        return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z),
                __uint_as_float(v.w)};
    }
};

/* Calls reader(peek) until all that it peeks at is there. All lanes retry together, since
 * shuffles are slow after a warp has diverged. */
template <class Read>
DEVICE void receive_all(Read reader) {
    for (Watchdog watchdog;; watchdog.tick()) {
        Peek peek;
        reader(peek);
        if (!any_active_lane(peek.highest == NOT_POSTED))
            return;
    }
}

struct ReceiveAll {
    template <class Read>
    DEVICE void operator()(Read reader) const {
        receive_all(reader);
    }
};

template <class T>
DEVICE T receive(const T *from) {
    T value;
    receive_all([&](Peek &peek) { value = peek(from); });
    return value;
}

/* Counts the jobs that have ended. Its word starts at NOT_POSTED, as all mailboxes do. */
struct Counter {
    uint32_t *word;
    uint32_t n_jobs;

    /* One warp calls this, before a barrier. */
    DEVICE void await() const {
        for (Watchdog watchdog; load_before_reads(word) - NOT_POSTED != n_jobs;)
            watchdog.tick();
    }
    DEVICE void block_await() const {
        if (warp_index() == 0)
            await();
        __syncthreads();
    }
};
