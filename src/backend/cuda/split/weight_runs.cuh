/* Decodes GGUF rows into runs of 32 signed bytes with their scales, as the CPU's decoders do.
 *
 * A product has the CPU's bits only if each type has the same parts and the same minimums here as
 * in backend/cpu/kernels. A power of two may move between the bytes and the scale. */
#pragma once

#include "backend/cuda/weights/blocks.cuh"
#include "backend/cuda/weights/packed.cuh"

/* Half of a run: 16 weights, each scale * byte - minimum. */
struct HalfRun {
    uint4 bytes;
    float scale, minimum;
};

struct WeightRun {
    HalfRun halves[2];
};

/* Two neighbouring runs are decoded together, since in most types they share bytes. */
struct RunPair {
    WeightRun runs[2];
};

struct RunShape {
    bool has_halves; /* Each half of a run is scaled apart. */
    bool has_minimums;
    bool has_long_decoder; /* It is a grid, table or trellis type. */

    bool equals(RunShape other) const {
        return has_halves == other.has_halves && has_minimums == other.has_minimums &&
               has_long_decoder == other.has_long_decoder;
    }
};

/* A matrix whose planes are GGUF rows. */
struct RowMatrix : RunShape {
    const uint8_t *data;
    size_t plane_bytes;
    int row_bytes, n_in, n_out;
    int run_bits; /* It is the average, rounded down. */
    tensor_type type;
    uint8_t shift; /* It is that of table_format. */
    const Codebook *codebook;

    RowMatrix() = default;
    explicit RowMatrix(const matrix &m)
        : data((const uint8_t *)m.data), plane_bytes(m.plane_bytes),
          row_bytes((int)quant_row_bytes(m.type, m.n_in)), n_in(m.n_in), n_out(m.n_out),
          run_bits(row_bytes * 8 / CEIL_DIV(n_in, 32)), type(m.type),
          shift(table_format_of(type).shift), codebook(codebook_of(type)) {
        has_halves =
            is_among({TYPE_Q2_K, TYPE_Q3_K, TYPE_Q6_K, TYPE_IQ1_M, TYPE_IQ2_XS, TYPE_IQ2_S}) ||
            table_format_of(type).scale_weights == 16;
        has_minimums = is_among({TYPE_Q4_1, TYPE_Q5_1, TYPE_Q2_K, TYPE_Q4_K, TYPE_Q5_K, TYPE_IQ1_S,
                                 TYPE_IQ2_K, TYPE_IQ2_KS});
        has_long_decoder = has_grid(type) || type >= TYPE_NVFP4;
    }

    bool is_among(std::initializer_list<tensor_type> types) const {
        return std::find(types.begin(), types.end(), type) != types.end();
    }
    bool is_float() const {
        return is_among({TYPE_F32, TYPE_F16, TYPE_BF16});
    }
    DEVICE const uint8_t *row(int plane, int index) const {
        return data + plane * plane_bytes + (size_t)min(index, n_out - 1) * row_bytes;
    }
};

namespace runs {

constexpr uint32_t ONES = 0x01010101;

template <class Function>
DEVICE uint4 for_words(Function word) {
    return {word(0), word(1), word(2), word(3)};
}

/* From any address. Planes are aligned, so the words that hold these bytes can be read. */
DEVICE uint4 load_bytes(const void *from) {
    const uint32_t offset = (uintptr_t)from % 4, selector = 0x3210 + offset * 0x1111;
    const uint32_t *words = (const uint32_t *)((const uint8_t *)from - offset);
    const uint32_t w[5] = {words[0], words[1], words[2], words[3], words[offset ? 4 : 3]};
    return for_words([&](int i) { return permute_bytes(w[i], w[i + 1], selector); });
}

/* Bits from `first` on of each byte, moved to bit `to`. */
DEVICE uint4 fields(uint4 packed, int first, int n_bits, int to = 0) {
    return for_words(
        [&](int i) { return (word_of(packed, i) >> first & ((1U << n_bits) - 1) * ONES) << to; });
}

/* Joins the fields of codes below 128, and subtracts `zero` from each. */
DEVICE uint4 join(uint4 low, uint4 high, uint32_t zero) {
    return for_words([&](int i) {
        return ((word_of(low, i) | word_of(high, i)) + (128 - zero) * ONES) ^ 128 * ONES;
    });
}

/* A byte for each of the 16 lowest bits. */
DEVICE uint4 spread(uint32_t flags, int to) {
    return for_words([&](int i) { return (bits(flags, 4 * i, 4) * 0x00204081 & ONES) << to; });
}

/* The bytes level(0) to level(15). */
template <class Level>
DEVICE uint4 pack(Level level) {
    return for_words([&](int i) {
        return permute_bytes(permute_bytes(level(4 * i), level(4 * i + 1), 0x40),
                             permute_bytes(level(4 * i + 2), level(4 * i + 3), 0x40), 0x5410);
    });
}

DEVICE uint4 look_up(uint4 codes, const Codebook *book) {
    return pack([&](int i) {
        return __ldg(book->plain_levels + bits(word_of(codes, i / 4), i % 4 * 8, 8));
    });
}

/* The CPU takes 16 off five-bit codes that have a minimum. */
DEVICE HalfRun five_bit_half(uint4 low, uint4 high, float scale, float minimum) {
    return {join(low, high, 16), scale, fmaf(scale, -16, minimum)};
}

/* Each of these gives half `h` of a block's run `k`. */

DEVICE HalfRun half_of(const block_q8_0 &b, int, int h, const Codebook *) {
    return {load_bytes(b.qs + 16 * h), half_to_float(b.d), 0};
}
DEVICE HalfRun half_of(const block_q4_0 &b, int, int h, const Codebook *) {
    return {join(fields(load_bytes(b.qs), 4 * h, 4), {}, 8), half_to_float(b.d), 0};
}
DEVICE HalfRun half_of(const block_q4_1 &b, int, int h, const Codebook *) {
    return {fields(load_bytes(b.qs), 4 * h, 4), half_to_float(b.d), -half_to_float(b.m)};
}
DEVICE HalfRun half_of(const block_q5_0 &b, int, int h, const Codebook *) {
    return {join(fields(load_bytes(b.qs), 4 * h, 4), spread(short_from(b.qh + 2 * h), 4), 16),
            half_to_float(b.d), 0};
}
DEVICE HalfRun half_of(const block_q5_1 &b, int, int h, const Codebook *) {
    return five_bit_half(fields(load_bytes(b.qs), 4 * h, 4), spread(short_from(b.qh + 2 * h), 4),
                         half_to_float(b.d), -half_to_float(b.m));
}
DEVICE HalfRun half_of(const block_iq4_nl &b, int, int h, const Codebook *book) {
    return {look_up(fields(load_bytes(b.qs), 4 * h, 4), book), half_to_float(b.d), 0};
}
DEVICE HalfRun half_of(const block_mxfp4 &b, int, int h, const Codebook *book) {
    return {look_up(fields(load_bytes(b.qs), 4 * h, 4), book),
            __uint_as_float(b.e < 2 ? (b.e + 1) << 21 : (b.e - 1) << 23), 0};
}
DEVICE HalfRun half_of(const block_iq4_xs &b, int k, int h, const Codebook *book) {
    return {look_up(fields(load_bytes(b.qs + 16 * k), 4 * h, 4), book),
            half_to_float(b.d) * ((int)level_weight(b, 32 * k).scale - 32), 0};
}
DEVICE HalfRun half_of(const block_q2_k &b, int k, int h, const Codebook *) {
    const uint32_t both = b.sc[2 * k + h];
    return {fields(load_bytes(b.qs + k / 4 * 32 + 16 * h), k % 4 * 2, 2),
            half_to_float(b.d) * (both & 15), half_to_float(b.dmin) * (both >> 4)};
}
DEVICE HalfRun half_of(const block_q3_k &b, int k, int h, const Codebook *) {
    return {join(fields(load_bytes(b.qs + k / 4 * 32 + 16 * h), k % 4 * 2, 2),
                 fields(load_bytes(b.qh + 16 * h), k, 1, 2), 4),
            half_to_float(b.d) * ((int)scale(b, 2 * k + h) - 32), 0};
}
/* The scale and the minimum of a run of Q4_K or Q5_K, whose blocks are aligned to 16 bytes. */
DEVICE float2 scale_and_minimum_of(const void *block, int k) {
    const uint4 head = *(const uint4 *)block;
    const auto six_bits = [&](uint32_t word, uint32_t nibbles) {
        const uint32_t all = k < 4 ? word : blend_bits(nibbles, word >> 2, 15 * ONES);
        return (float)bits(all, k % 4 * 8, 6);
    };
    const float2 units = halves_to_floats(head.x);
    return {units.x * six_bits(head.y, head.w), units.y * six_bits(head.z, head.w >> 4)};
}
DEVICE HalfRun half_of(const block_q4_k &b, int k, int h, const Codebook *) {
    const float2 both = scale_and_minimum_of(&b, k);
    return {fields(((const uint4 *)b.qs)[k / 2 * 2 + h], k % 2 * 4, 4), both.x, both.y};
}
DEVICE HalfRun half_of(const block_q5_k &b, int k, int h, const Codebook *) {
    const float2 both = scale_and_minimum_of(&b, k);
    return five_bit_half(fields(((const uint4 *)b.qs)[k / 2 * 2 + h], k % 2 * 4, 4),
                         fields(((const uint4 *)b.qh)[h], k, 1, 4), both.x, both.y);
}
DEVICE HalfRun half_of(const block_q6_k &b, int k, int h, const Codebook *) {
    return {join(fields(load_bytes(b.ql + k / 4 * 64 + k % 2 * 32 + 16 * h), k / 2 % 2 * 4, 4),
                 fields(load_bytes(b.qh + k / 4 * 32 + 16 * h), k % 4 * 2, 2, 4), 32),
            half_to_float(b.d) * b.sc[2 * k + h], 0};
}

template <class Block>
DEVICE RunPair pair_of(const Block *row, int pair, int n_runs, const Codebook *book) {
    constexpr unsigned N_RUNS = BLOCK_WEIGHTS<Block> / 32;
    const auto run = [&](const Block &b, int k) {
        return WeightRun{half_of(b, k, 0, book), half_of(b, k, 1, book)};
    };
    if (N_RUNS == 1)
        return {run(row[2 * pair], 0), run(row[min(2 * pair + 1, n_runs - 1)], 0)};
    const Block &b = row[2U * pair / N_RUNS];
    return {run(b, 2U * pair % N_RUNS), run(b, 2U * pair % N_RUNS | 1)};
}

/* These give half `index` of a row. In a codebook's entries, IQ1's shifted levels start at 4. */

DEVICE HalfRun grid_half(const RowMatrix &m, const uint8_t *row, int index) {
    const bool is_iq3 = m.type == TYPE_IQ3_XXS || m.type == TYPE_IQ3_S;
    const uint2 levels = m.type == TYPE_IQ1_S   ? uint2{0x020100, 0x020100}
                         : m.type == TYPE_IQ1_M ? uint2{0x0901F9, 0x07FFF7}
                                                : __ldg((const uint2 *)m.codebook->plain_levels);
    const float unit = m.type == TYPE_IQ1_S || m.type == TYPE_IQ3_S ? 1 : is_iq3 ? 0.25F : 0.125F;
    HalfRun half = {};
#pragma unroll 1
    for (int g = 0; g < 2; g++) {
        const GridGroup group = grid_group(row, m.type, 16 * index + 8 * g);
        const uint32_t *entries = m.codebook->entries;
        const uint32_t codes = __ldg(entries + group.indices[0]) |
                               (is_iq3 ? __ldg(entries + group.indices[1]) << 16 : 0);
        const uint4 negative = spread(group.signs, 0);
        const auto four = [&](uint32_t nibbles, uint32_t flips) {
            return (permute_bytes(levels.x, levels.y, nibbles) ^ flips * 255) + flips;
        };
        half.bytes = {half.bytes.z, half.bytes.w, four(codes, negative.x),
                      four(codes >> 16, negative.y)};
        half.scale = unit * half_to_float(group.d) * (2 * group.scale + 1);
        /* The shift is IQ1_S's. */
        half.minimum = half.scale * (group.indices[0] >> 11 ? 1.125F : 0.875F);
    }
    return half;
}

/* The CPU takes IQ2's four levels as twice a small number, less a minimum. */
DEVICE HalfRun table_half(const RowMatrix &m, const uint8_t *row, int index) {
    const table_subblock sub = table_subblock_at(m.type, row, index, m.codebook->iq2_kl_pairs);
    const float scale = sub.d * sub.scale;
    const int shift = sub.is_shifted ? m.shift : 0, lift = m.has_halves ? 31 : -1;
    const uint4 bytes = pack([&](int i) {
        const int level = __ldg(m.codebook->plain_levels + sub.codes[i]);
        return m.has_minimums ? (level + lift) >> 1 : level + shift;
    });
    return {bytes, m.has_minimums ? 2 * scale : scale, scale * (lift - shift)};
}

DEVICE HalfRun trellis_half(const RowMatrix &m, const uint8_t *row, int index) {
    const trellis_subblock sub = trellis_subblock_at(m.type, row, index, m.codebook->plain_levels);
    const auto levels = [&](tensor_type type) {
        return pack([&](int i) { return trellis_level(type, &sub, i); });
    };
    return {m.type == TYPE_IQ4_KT ? levels(TYPE_IQ4_KT)
                                  : levels(m.type == TYPE_IQ3_KT ? TYPE_IQ3_KT : TYPE_IQ2_KT),
            sub.d * sub.scale, 0};
}

DEVICE RunPair long_pair(const RowMatrix &m, const uint8_t *row, int pair) {
    RunPair all = {};
#pragma unroll 1
    for (int i = 4 * pair; i < 4 * pair + 4; i++) {
        const int half = min(i, m.n_in / 16 - 1);
        all = {all.runs[0].halves[1], all.runs[1].halves[0], all.runs[1].halves[1],
               has_grid(m.type)          ? grid_half(m, row, half)
               : is_trellis_type(m.type) ? trellis_half(m, row, half)
                                         : table_half(m, row, half)};
    }
    return all;
}

} // namespace runs

/* Returns runs 2 * pair and 2 * pair + 1 of a row, of which the second may be past its end. Their
 * minimums mean nothing unless the matrix has them. `shape` is the matrix's own; where it is a
 * constant, only the decoders of that shape are compiled. */
DEVICE RunPair decode_runs(const RowMatrix &m, RunShape shape, const uint8_t *row, int pair) {
    const auto of = [&](const auto *blocks) {
        return runs::pair_of(blocks, pair, m.n_in / 32, m.codebook);
    };
    if (shape.has_long_decoder)
        return runs::long_pair(m, row, pair);
    if (shape.has_halves)
        return shape.has_minimums    ? of((const block_q2_k *)row)
               : m.type == TYPE_Q3_K ? of((const block_q3_k *)row)
                                     : of((const block_q6_k *)row);
    if (shape.has_minimums)
        return m.type == TYPE_Q4_K   ? of((const block_q4_k *)row)
               : m.type == TYPE_Q5_K ? of((const block_q5_k *)row)
               : m.type == TYPE_Q4_1 ? of((const block_q4_1 *)row)
                                     : of((const block_q5_1 *)row);
    switch (m.type) {
    case TYPE_Q8_0: return of((const block_q8_0 *)row);
    case TYPE_Q4_0: return of((const block_q4_0 *)row);
    case TYPE_Q5_0: return of((const block_q5_0 *)row);
    case TYPE_IQ4_NL: return of((const block_iq4_nl *)row);
    case TYPE_MXFP4: return of((const block_mxfp4 *)row);
    default: return of((const block_iq4_xs *)row);
    }
}
