/* The tensor cores. A warp's lanes run in order, so each writes its share of the operands, the last
 * multiplies for all of them, and after they meet each reads its share of the product. */
#include <assert.h>
#include <emmintrin.h>

#include "emulator.h"

namespace emulator {

namespace {

constexpr int ROWS = 16, DEPTH = 16, MAX_COLUMNS = 256;

using Floats = float __attribute__((vector_size(32)));

/* The operands are F16 or BF16. The last two are held in groups of eight columns. */
alignas(32) uint16_t a_rows[ROWS][DEPTH], b_groups[MAX_COLUMNS / 8][DEPTH][8];
Floats products[MAX_COLUMNS / 8][ROWS];

template <bool BF16>
Floats widen(const uint16_t *eight) {
    using Words = uint32_t __attribute__((vector_size(32)));
    if (BF16)
        return (Floats)(__builtin_convertvector(*(const __v8hu *)eight, Words) << 16);
    return __builtin_ia32_vcvtph2ps256(*(const __v8hi *)eight);
}

bool is_last_lane() {
    return threadIdx.x % 32 == 31;
}

template <bool BF16>
void multiply(int n) {
    Floats a[ROWS][DEPTH / 8];
    for (int row = 0; row < ROWS; row++)
        a[row][0] = widen<BF16>(a_rows[row]), a[row][1] = widen<BF16>(a_rows[row] + 8);
    for (int group = 0; group < n / 8; group++)
        for (int first = 0; first < ROWS; first += 8) {
            Floats sums[8] = {};
            for (int k = 0; k < DEPTH; k++) {
                const Floats b = widen<BF16>(b_groups[group][k]);
#pragma GCC unroll 8
                for (int row = 0; row < 8; row++)
                    sums[row] += ((const float *)a[first + row])[k] * b;
            }
            memcpy(products[group] + first, sums, sizeof sums);
        }
}

void add_product(float *c, int n, bool is_bf16 = false) {
    if (is_last_lane())
        is_bf16 ? multiply<true>(n) : multiply<false>(n);
    warp_meet();
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int group = 0; group < n / 8; group++, c += 4) {
        const float *upper = (const float *)&products[group][row] + column, *lower = upper + 64;
        c[0] += upper[0], c[1] += upper[1], c[2] += lower[0], c[3] += lower[1];
    }
}

void write_a(uint4 a) {
    uint32_t *upper = (uint32_t *)a_rows[threadIdx.x % 32 / 4] + threadIdx.x % 4,
             *lower = upper + 64;
    upper[0] = a.x, lower[0] = a.y, upper[4] = a.z, lower[4] = a.w;
}

/* Eight consecutive values of the operand that a descriptor names, plain or with a 128-byte
 * swizzle. They run along the row, or across the rows if it is transposed. */
const uint16_t *described_values(uint64_t descriptor, int row, int k, bool transposed) {
    const bool swizzled = descriptor >> 62 == 1;
    assert(swizzled || (descriptor >> 62 == 0 && !transposed));
    const auto field = [&](int first) { return (int)(descriptor >> first & 0x3FFF) * 16; };
    const int start = field(0), leading = field(16), stride = field(32);
    const int at =
        start + (transposed ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                            : row / 8 * stride + row % 8 * 128 + k * 2);
    const int plain = start + row / 8 * stride + k / 8 * leading + row % 8 * 16;
    return (const uint16_t *)(shared + (swizzled ? at ^ (at >> 3 & 0x70) : plain));
}

void read_b(uint64_t b, int n, bool transposed) {
    for (int first = 0; first < n; first += 8)
        for (int i = 0; i < DEPTH; i++) {
            if (transposed) {
                memcpy(b_groups[first / 8][i], described_values(b, first, i, true), 16);
                continue;
            }
            const uint16_t *values = described_values(b, first + i / 2, i % 2 * 8, false);
            for (int k = 0; k < 8; k++)
                b_groups[first / 8][i % 2 * 8 + k][i / 2] = values[k];
        }
}

} // namespace

void mma(float *c, uint4 a, uint32_t b0, uint32_t b1, bool is_bf16) {
    write_a(a);
    uint16_t(*b)[8] = b_groups[0] + threadIdx.x % 4 * 2;
    const int column = threadIdx.x % 32 / 4;
    b[0][column] = b0, b[1][column] = b0 >> 16, b[8][column] = b1, b[9][column] = b1 >> 16;
    add_product(c, 8, is_bf16);
}

void wgmma(float *c, uint4 a, uint64_t b, int n, bool transposed) {
    write_a(a);
    if (is_last_lane())
        read_b(b, n, transposed);
    add_product(c, n);
}

void wgmma(float *c, uint64_t a, uint64_t b, int n, bool transposed) {
    const int row = threadIdx.x % 32 / 2, k = threadIdx.x % 2 * 8;
    memcpy(a_rows[row] + k, described_values(a, threadIdx.x % 128 / 32 * ROWS + row, k, false), 16);
    if (is_last_lane())
        read_b(b, n, transposed);
    add_product(c, n);
}

} // namespace emulator
