/* The compiler moves a calculation down to its first use. These functions keep one in place, so
 * that a kernel makes it while it waits for the kernel before. */
#pragma once

#include "backend/cuda/ptx.cuh"

DEVICE int precomputed(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE float precomputed(float value) {
    asm volatile("" : "+f"(value));
    return value;
}

/* This form takes an address in the card's memory. */
template <class T>
DEVICE T *precomputed(T *address) {
    size_t global = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(global));
    return (T *)__cvta_global_to_generic(global);
}

template <class T>
DEVICE T *precomputed_shared(T *address) {
    return (T *)__cvta_shared_to_generic((uint32_t)precomputed((int)shared_address(address)));
}
