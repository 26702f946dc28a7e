#include "ops/reference.h"

#include "base/random.h"
#include "base/sizes.h"

enum { N_SUMS = 8, INT8_BLOCK = 32 };

/* One rounding to F16 moves a value by up to 2^-11 of itself. A product has up to eight in all:
 * those of its input, and of a weight's scales and value, or of a cache row and its rotation. */
static const float F16_ERROR = 8 * 0x1p-11F;
/* Attention on x86 rounds to 16-bit integers, with a row's length as the largest of them. */
static const float INT16_ERROR = 0x1p-16F;

static void add_noise(uint64_t *state, float *values, int32_t n) {
    const float least = INT16_ERROR * sqrtf(ref_dot(values, values, n));
    for (int32_t i = 0; i < n; i++)
        values[i] += (F16_ERROR * fabsf(values[i]) + least) * random_signed(state);
}

static void round_to_int8(float *block) {
    float largest = 0;
    for (int32_t i = 0; i < INT8_BLOCK; i++)
        largest = fmaxf(largest, fabsf(block[i]));
    for (int32_t i = 0; i < INT8_BLOCK && largest > 0; i++)
        block[i] = rintf(block[i] * (127 / largest)) * (largest / 127);
}

void simulate_rounding(simulation *how, float *operands, int32_t n, const matrix *weights) {
    const bool int8 = how->int8 && weights && quant_format_of(weights->type)->block_weights > 1;
    if (how->noise && (!int8 || how->int8_noise))
        add_noise(&how->noise, operands, n);
    for (int32_t first = 0; int8 && first < n; first += INT8_BLOCK)
        round_to_int8(operands + first);
}

typedef float four_floats __attribute__((vector_size(16), aligned(4)));

/* Several running sums round less than one, and do not wait for each other. */
float ref_dot(const float *a, const float *b, int32_t n) {
    four_floats low = {0}, high = {0};
    float total = 0;
    int32_t i = 0;
    for (; i + N_SUMS <= n; i += N_SUMS) {
        const four_floats *x = (const four_floats *)(a + i), *y = (const four_floats *)(b + i);
        low += x[0] * y[0];
        high += x[1] * y[1];
    }
    for (; i < n; i++)
        total += a[i] * b[i];
    return total + low[0] + low[1] + low[2] + low[3] + high[0] + high[1] + high[2] + high[3];
}

void ref_decode_row(float *values, const matrix *weights, int32_t plane, int32_t row) {
    const char *blocks = (const char *)weights->data + plane * weights->plane_bytes +
                         row * quant_row_bytes(weights->type, weights->n_in);
    quant_format_of(weights->type)->decode(values, blocks, weights->n_in);
}

void ref_multiply(float *out, size_t out_stride, const matrix *weights, int32_t plane,
                  const float *in, size_t in_stride, int32_t n_rows, float *decoded) {
    for (int32_t o = 0; o < weights->n_out; o++) {
        ref_decode_row(decoded, weights, plane, o);
        for (int32_t r = 0; r < n_rows; r++)
            out[r * out_stride + o] = ref_dot(decoded, in + r * in_stride, weights->n_in);
    }
}

void ref_store(const simulation *how, const cache_rows *cache, const row_places *places,
               int32_t row, float *values) {
    if (!how->keeps_cache)
        cache_store(cache, places, row, values);
}

/* Kernels round a rotated row as it is stored, so the noise comes before rotating it back. */
void ref_load(float *values, simulation *how, const cache_rows *cache, const row_places *places,
              int32_t row, int32_t position) {
    const void *stored = cache_row(cache, places, row, position);
    quant_format_of(cache->type)->decode(values, stored, cache->width);
    simulate_rounding(how, values, cache->width, NULL);
    if (cache->rotated)
        hadamard_apply(values, cache->width);
}
