/* Writing a row of a cache as TYPE; quant/encode.c is the definition. A thread encodes a block. */

shared float values[SHARED_WORDS]; /* The row waits here. */

const int BLOCK_VALUES = 32;

/* packHalf2x16 may truncate, and may stop at the largest number instead of overflowing. */
uint to_f16(float value) {
    const uint bits = floatBitsToUint(value), sign = bits >> 16 & 0x8000U, size = bits & 0x7FFFFFFFU;
    if (size >= 0x477FF000U)
        return sign | (size > 0x7F800000U ? 0x7E00U : 0x7C00U);
    if (size < 0x38800000U)
        return sign | uint(roundEven(abs(value) * 16777216.0));
    return sign | (size - 0x38000000U + 0xFFFU + (size >> 13 & 1U)) >> 13;
}

uint to_bf16(float value) {
    const uint bits = floatBitsToUint(value);
    return is_nan(value) ? bits >> 16 | 0x40U : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
}

/* The first value of the largest magnitude, with its sign. */
float block_extreme(int first) {
    float best = 0.0;
    for (int i = first; i < first + BLOCK_VALUES; i++)
        best = abs(values[i]) > abs(best) || is_nan(values[i]) ? values[i] : best;
    return best;
}

vec2 block_range(int first) {
    vec2 range = vec2(values[first]);
    for (int i = first + 1; i < first + BLOCK_VALUES; i++)
        range = vec2(values[i] < range.x || is_nan(values[i]) ? values[i] : range.x, max(values[i], range.y));
    return range;
}

/* Truncates into [low, high], NaN included. */
int code_within(float x, int low, int high) {
    return x > float(low) ? int(min(x, float(high))) : low;
}

float iq4_level(int code) {
    return float(bitfieldExtract(int(uint(codebooks.tables.levels[LEVELS_IQ4 + code])), 0, 8));
}

const bool HAS_MINIMUM = TYPE == TYPE_Q4_1 || TYPE == TYPE_Q5_1;
const bool HAS_FIFTH_BITS = TYPE == TYPE_Q5_0 || TYPE == TYPE_Q5_1;
const int TOP_CODE = HAS_FIFTH_BITS ? 31 : 15;

/* `x` is the value less the block's minimum, divided by its scale. */
uint code_of(float x) {
    if (TYPE == TYPE_Q8_0)
        return uint(code_within(sign(x) * floor(abs(x) + 0.5), -127, 127)) & 255U;
    if (TYPE != TYPE_IQ4_NL)
        return code_within(x + (HAS_MINIMUM ? 0.5 : 0.5 * float(TOP_CODE + 2)), 0, TOP_CODE);
    uint code = 0;
    for (int i = 1; i < 16; i++)
        code += x >= 0.5 * (iq4_level(i - 1) + iq4_level(i)) ? 1 : 0;
    return code;
}

/* Blocks are written 16 bits at a time: the scale, the minimum, the fifth bits, then the codes. */
void encode_block(Shorts row, int block) {
    const int first = block * BLOCK_VALUES, fifth_at = HAS_MINIMUM ? 2 : 1;
    const int codes_at = fifth_at + (HAS_FIFTH_BITS ? 2 : 0), n_pairs = TYPE == TYPE_Q8_0 ? 16 : 8;
    const int start = block * (codes_at + n_pairs);
    const vec2 range = HAS_MINIMUM ? block_range(first) : vec2(0.0, block_extreme(first));
    const float d = TYPE == TYPE_Q8_0     ? abs(range.y) / 127.0
                    : TYPE == TYPE_IQ4_NL ? range.y / iq4_level(0)
                    : HAS_MINIMUM         ? (range.y - range.x) / float(TOP_CODE)
                                          : range.y / (-0.5 * float(TOP_CODE + 1));
    const float inverse = d == 0.0 ? 0.0 : 1.0 / d;
    uint fifth = 0;
    [[dont_unroll]] for (int pair = 0; pair < n_pairs; pair++) {
        uint bits = 0;
        [[dont_unroll]] for (int k = 0; k < BLOCK_VALUES / n_pairs; k++) {
            const int i = 2 * pair + k % 2 + 16 * (k / 2);
            const uint code = code_of((values[first + i] - range.x) * inverse);
            bits |= (TYPE == TYPE_Q8_0 ? code : code & 15U) << (8 * (k % 2) + 4 * (k / 2));
            fifth |= code >> 4 << i;
        }
        row.at[start + codes_at + pair] = uint16_t(bits);
    }
    row.at[start] = uint16_t(to_f16(d));
    if (HAS_MINIMUM)
        row.at[start + 1] = uint16_t(to_f16(range.x));
    if (HAS_FIFTH_BITS) {
        row.at[start + fifth_at] = uint16_t(fifth);
        row.at[start + fifth_at + 1] = uint16_t(fifth >> 16);
    }
}

/* The whole workgroup calls it, after a barrier. */
void encode_row(uint64_t row, int n_values) {
    if (TYPE == TYPE_F32) {
        FOR_SHARED_OUT (i, n_values)
            Floats(row).at[i] = values[i];
    } else if (TYPE == TYPE_F16 || TYPE == TYPE_BF16) {
        FOR_SHARED_OUT (i, n_values)
            Shorts(row).at[i] = uint16_t(TYPE == TYPE_F16 ? to_f16(values[i]) : to_bf16(values[i]));
    } else {
        FOR_SHARED_OUT (block, n_values / BLOCK_VALUES)
            encode_block(Shorts(row), block);
    }
}
