#version 460
/* Takes a head of keys, values or queries through the steps of prepare_arguments, and writes it as
 * TYPE. Grid: heads, rows. */
#include "common.glsl"

ARGUMENT_BLOCK {
    uint64_t results, inputs;
    ConstFloats biases, weight, shift, frequencies;
    ConstInts positions, tables, pages;
    prepare_arguments a;
};

PUSH_CONSTANTS {
    Codebooks codebooks;
    ArgumentBlock p;
};

#include "encoders.glsl"
#include "hadamard.glsl"

/* Vulkan's cos and sin need be accurate only to 2^-11, and only near 0. This takes the angle, which
 * is between 0 and 2^24, modulo a turn in fixed point, and sums Taylor series within an eighth. */
vec2 cosine_and_sine(float angle) {
    const uint bits = floatBitsToUint(angle), shift = min(150 - (bits >> 23), 63);
    const uint64_t mantissa = (bits & 0x7FFFFFU) | 0x800000U;
    const uint turn = uint((mantissa * 0x28BE60DBUL + (mantissa * 0x9391054AUL >> 32)) >> shift);
    const uint quadrant = (turn + 0x20000000U) >> 30;
    const float x = float(int(turn - (quadrant << 30))) * (6.283185307179586 / 4294967296.0), y = x * x;
    const float c = 1.0 - y / 2.0 * (1.0 - y / 12.0 * (1.0 - y / 30.0 * (1.0 - y / 56.0)));
    const float s = x * (1.0 - y / 6.0 * (1.0 - y / 20.0 * (1.0 - y / 42.0 * (1.0 - y / 72.0))));
    const vec2 within_half = quadrant % 2 == 0 ? vec2(c, s) : vec2(-s, c);
    return quadrant < 2 ? within_half : -within_half;
}

/* A thread touches only the values that it loaded. */
void normalize_head(prepare_arguments a) {
    float total = 0.0, squares = 0.0;
    FOR_SHARED_OUT (i, a.is_centred != 0 ? a.n_normed : 0)
        total += values[i];
    const float mean = group_sum(total) / float(a.n_normed);
    FOR_SHARED_OUT (i, a.n_normed)
        squares += (values[i] - mean) * (values[i] - mean);
    const float scale = inversesqrt(group_sum(squares) / float(a.n_normed) + a.eps);
    FOR_SHARED_OUT (i, a.n_normed)
        values[i] = (values[i] - mean) * scale * p.weight.at[i] + (a.has_shift != 0 ? p.shift.at[i] : 0.0);
}

void apply_rope(prepare_arguments a, int position) {
    const int n_pairs = a.rope_dims / 2, apart = a.rope_halves != 0 ? n_pairs : 1;
    FOR_SHARED_OUT (i, n_pairs) {
        const int at = a.rope_offset + (a.rope_halves != 0 ? i : 2 * i);
        const vec2 turn = cosine_and_sine(float(position) * p.frequencies.at[i]);
        const float u = values[at], v = values[at + apart];
        values[at] = u * turn.x - v * turn.y;
        values[at + apart] = u * turn.y + v * turn.x;
    }
}

void rotate_head(int width) {
    for (int first = 0; first < width; first += 4 * THREADS) {
        const int at = first + 4 * int(THREAD);
        vec4 four = vec4(0.0);
        if (at < width)
            four = vec4(values[at], values[at + 1], values[at + 2], values[at + 3]);
        four = hadamard(four);
        if (at < width)
            FOR_UNROLLED (i, 4)
                values[at + i] = four[i];
    }
}

void main() {
    const prepare_arguments a = p.a;
    const int head = GROUP.x, row = GROUP.y, position = p.positions.at[row];
    Floats from = Floats((a.is_in_place != 0 ? p.results : p.inputs) +
                               4 * (uint64_t(row) * uint(a.in_stride) + uint(head * a.in_head_stride)));
    uint64_t to = p.results + uint64_t(head / a.group_heads) * a.out_group_bytes +
                  (head % a.group_heads * a.out_head_bytes + a.out_skipped_bytes);
    to += a.is_cached != 0 ? cache_offset(p.pages, p.tables.at[row], position, PAGE_ROWS, a.out_row_bytes)
                           : uint64_t(row) * a.out_row_bytes;
    FOR_SHARED_OUT (i, a.width)
        values[i] = from.at[i] + (a.has_bias != 0 ? p.biases.at[head * a.width + i] : 0.0);
    if (a.n_normed != 0)
        normalize_head(a);
    barrier();
    apply_rope(a, position);
    barrier();
    if (a.is_rotated != 0) {
        rotate_head(a.width);
        barrier();
    }
    encode_row(to, a.width);
}
