/* Small copies within the card's memory, collected into one launch. The driver takes 4 µs for each
 * copy of its own, and a step of 128 sequences with an MTP block makes one for each of them. */
#pragma once

#include "backend/cuda/device.cuh"

struct CopyQueue {
    static constexpr int CAPACITY = 128; /* It is passed to its kernel, whose limit is 4 KB. */

    struct Copy {
        uint4 *to;
        const uint4 *from;
        size_t n_vectors;
    } copies[CAPACITY];
    int n_copies = 0;

    /* Takes effect after earlier work on the stream, and at the latest with the next `flush`. */
    void add(Device &, void *to, const void *from, size_t bytes);
    void flush(Device &);
};
