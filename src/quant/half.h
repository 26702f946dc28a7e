/* F16 (IEEE binary16) and BF16, as bits. Rounding is to nearest even, and subnormals are kept. */
#ifndef GLOAM_QUANT_HALF_H
#define GLOAM_QUANT_HALF_H

#include <stdint.h>
#include <string.h>

#define F16_LARGEST 65504.0F

/* For what CUDA's kernels call too. */
#ifdef __CUDACC__
#define QUANT_INLINE __host__ __device__ static inline
#else
#define QUANT_INLINE static inline
#endif

QUANT_INLINE float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

QUANT_INLINE uint32_t f32_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

QUANT_INLINE float f16_to_f32(uint16_t bits) {
    const uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    const uint32_t magnitude = bits & 0x7FFF;
    if (magnitude < 0x0400)
        return f32_from_bits(sign | f32_to_bits((float)magnitude * 0x1p-24F));
    const uint32_t rebias = magnitude < 0x7C00 ? 127 - 15 : 255 - 31;
    return f32_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    const uint32_t sign = (f32_to_bits(value) >> 16) & 0x8000;
    const uint32_t magnitude = f32_to_bits(value) & 0x7FFFFFFF;
    if (magnitude >= f32_to_bits(65536.0F))
        return (uint16_t)(sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00));
    /* Floats next to 0.5 lie 2^-24 apart, as F16's subnormals do: the addition does the rounding.
     */
    if (magnitude < f32_to_bits(0x1p-14F))
        return (uint16_t)(sign | (f32_to_bits(f32_from_bits(magnitude) + 0.5F) & 0x07FF));
    const uint32_t rounded = magnitude + 0x0FFF + ((magnitude >> 13) & 1);
    return (uint16_t)(sign | ((rounded >> 13) - ((127 - 15) << 10)));
}

static inline float bf16_to_f32(uint16_t bits) {
    return f32_from_bits((uint32_t)bits << 16);
}

static inline uint16_t f32_to_bf16(float value) {
    const uint32_t bits = f32_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000)
        return (uint16_t)((bits >> 16) | 0x0040); /* Rounding could make a NaN infinite. */
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

#endif
