/* Small pieces that many kernels share. Every reduction has a fixed order. */
#pragma once

#include "backend/cuda/ptx.cuh"

extern "C" {
#include "base/sizes.h"
#include "ops/ops.h"
}

#define HOST_DEVICE __host__ __device__ __forceinline__

using Half = uint16_t; /* The bits of an F16 value. */

constexpr unsigned ALL_LANES = ~0U;

DEVICE int lane_index() {
    return threadIdx.x % 32;
}
DEVICE int warp_index() {
    return threadIdx.x / 32;
}
/* The same, such that the compiler knows all lanes to agree. */
DEVICE int uniform_warp_index() {
    return __shfl_sync(ALL_LANES, warp_index(), 0);
}
DEVICE int warp_count() {
    return blockDim.x / 32;
}

/* Waits for the kernel before, and lets the one after get ready. With more kernels in flight, their
 * blocks would pile up on whichever multiprocessors fell free first. So when a kernel starts after
 * one that calls this, all before that one have ended. */
DEVICE void follow_previous_kernel() {
    await_earlier_kernels();
    let_next_kernel_start();
}

DEVICE Half half_from(float value) {
    return (Half)halves_from(value, 0);
}
DEVICE float half_to_float(Half bits) {
    return halves_to_floats(bits).x;
}

/* Combines the values of each LANES neighbouring lanes, all of which get the result. */
template <int LANES = 32, class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

struct Add {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};
struct Larger {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a < b ? b : a;
    }
    DEVICE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

template <int LANES = 32, class T>
DEVICE T warp_sum(T value) {
    return warp_reduce<LANES>(value, Add());
}

/* The sum over this lane and those below it. */
template <class T>
DEVICE T warp_running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const T below = __shfl_up_sync(ALL_LANES, value, distance);
        value += lane_index() >= distance ? below : 0;
    }
    return value;
}

/* The sum over the threads below this one. Once per kernel. */
template <class T>
DEVICE T block_sum_below(T value) {
    __shared__ T totals[32];
    const T running = warp_running_sum(value);
    if (lane_index() == 31)
        totals[warp_index()] = running;
    __syncthreads();
    return warp_sum(lane_index() < warp_index() ? totals[lane_index()] : 0) + running - value;
}

template <class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[32];
    value = warp_reduce(value, combine);
    __syncthreads();
    if (lane_index() == 0)
        of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < warp_count(); warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

/* An integer that sorts as the float does, and is never 0. */
DEVICE uint32_t sort_key(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0F); /* This turns -0 into +0. */
    return max(bits >> 31 ? ~bits : bits | 0x80000000U, 1U);
}

DEVICE float from_sort_key(uint32_t key) {
    return __uint_as_float(key >> 31 ? key ^ 0x80000000U : ~key);
}

DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
DEVICE float4 operator*(float4 a, float b) {
    return {a.x * b, a.y * b, a.z * b, a.w * b};
}
DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
DEVICE float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}
DEVICE float4 load_4(const float *from) {
    return *(const float4 *)from;
}
DEVICE uint2 halves_from(float4 v) {
    return {halves_from(v.x, v.y), halves_from(v.z, v.w)};
}
DEVICE uint4 halves_from(float4 low, float4 high) {
    const uint2 first = halves_from(low), second = halves_from(high);
    return {first.x, first.y, second.x, second.y};
}
DEVICE float4 floats_from(Halves first, Halves second) {
    const float2 a = halves_to_floats(first), b = halves_to_floats(second);
    return {a.x, a.y, b.x, b.y};
}

/* The bits of the largest magnitude, which compare as the magnitudes do. */
DEVICE uint32_t magnitude_bits(float4 v) {
    return __float_as_uint(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
}

/* Activations can pass F16's range. Values up to `magnitude`, times `to_half`, lie below 2^15;
 * `back` undoes that. Both are powers of two, so neither rounds. */
struct HalfRange {
    float to_half, back;
    DEVICE explicit HalfRange(uint32_t magnitude) {
        const uint32_t exponent = min(max(magnitude >> 23, 15U), 254U);
        to_half = __uint_as_float((268 - exponent) << 23);
        back = __uint_as_float((exponent - 14) << 23);
    }
};

/* What rms_norm multiplies by, besides its weight. */
DEVICE float norm_factor(const rms_norm &norm, float squares, int width) {
    return norm.weight ? rsqrtf(__fdividef(squares, (float)width) + norm.eps) : 1.0F;
}

/* The same for a whole row, which the block reads. */
DEVICE float block_norm_factor(const rms_norm &norm, const float *row, int width) {
    float squares = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x)
        squares += row[i] * row[i];
    return norm_factor(norm, block_reduce(squares, Add()), width);
}

DEVICE float swiglu(float gate, float up) {
    return __fdividef(gate, 1.0F + __expf(-gate)) * up;
}

/* The rotation of dimension i's pair; none for a dimension outside the rotated ones. */
struct Rotation {
    float sine = 0, cosine = 1;
    bool rotates;

    DEVICE Rotation(const rope &r, int position, int i) : rotates(i >= 0 && i < r.n_dims) {
        if (!rotates)
            return;
        /* The angle reaches a million radians: reduce it in F64. */
        const double half_turns = (double)((float)position * r.frequencies[i / 2]) * M_1_PI;
        sincospif((float)(half_turns - 2 * rint(half_turns / 2)), &sine, &cosine);
    }

    /* Lanes hold consecutive dimensions, and all take part. */
    DEVICE float warp_apply(float value) const {
        const float partner = __shfl_xor_sync(ALL_LANES, value, 1);
        return rotates ? value * cosine + (lane_index() % 2 ? partner : -partner) * sine : value;
    }
};

DEVICE float warp_rope(const rope &r, int position, int i, float value) {
    return Rotation(r, position, i).warp_apply(value);
}
