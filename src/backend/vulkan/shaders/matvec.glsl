/* Dot products of weights with a few input rows, for decode.
 *
 * LANES threads share OUTPUTS rows of weights. The workgroup takes the inputs a chunk at a time:
 * each thread asks for all its weights of the chunk, and while they come, the workgroup stages the
 * inputs in shared memory. With INTEGER_DOT, each 16 inputs are staged as 16-bit integers with one
 * scale, and meet the codes as a high and a low byte.
 *
 * If one chunk holds the whole row, the lanes may go on to further rows of weights, in ROUNDS
 * without a barrier. A shader then gets each round's totals in finish_round.
 *
 * The order of a row's sums follows from its width alone, and every operation is `precise`, so a
 * row has the same bits in any batch. A shader that defines GATED has a second matrix. */
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "decoders.glsl"

layout(constant_id = MATVEC_INPUTS) const int INPUTS = 1;
layout(constant_id = MATVEC_OUTPUTS) const int OUTPUTS = 1;
layout(constant_id = MATVEC_LANES) const int LANES = 4;
layout(constant_id = MATVEC_LANE_SUBBLOCKS) const int LANE_SUBBLOCKS = 1;
layout(constant_id = MATVEC_ADJACENT) const int ADJACENT = 1;
layout(constant_id = MATVEC_ROUNDS) const int ROUNDS = 1;
layout(constant_id = MATVEC_HAS_NORM) const bool HAS_NORM = false;

const int CHUNK_SUBBLOCKS = LANES * LANE_SUBBLOCKS, CHUNK_EIGHTS = 2 * CHUNK_SUBBLOCKS;

#define LANE (THREAD % LANES)
#define FIRST_OUTPUT(round)                                                                        \
    (int((gl_WorkGroupID.y * ROUNDS + (round)) * (THREADS / LANES) + THREAD / LANES) * OUTPUTS)

/* A lane has LANE_SUBBLOCKS of a chunk, in runs of ADJACENT, which share loads and scales. */
uint own_subblock(int s) {
    return (s / ADJACENT * LANES + LANE) * ADJACENT + s % ADJACENT;
}

/* Inputs are staged so that neighbouring lanes read neighbouring places. */
uint staged_place(uint subblock) {
    const uint run = subblock / ADJACENT;
    return (run / LANES * ADJACENT + subblock % ADJACENT) * LANES + run % LANES;
}

/* These are each thread's own parts of the sums. */
float totals[INPUTS][OUTPUTS], second_totals[INPUTS][OUTPUTS], squares[INPUTS];

#ifdef INTEGER_DOT

/* Eight inputs are their high bytes and then their low ones. A sub-block has a scale and a sum. */
shared uvec4 staged[INPUTS][2][CHUNK_SUBBLOCKS];
shared vec2 staged_scales[INPUTS][CHUNK_SUBBLOCKS];

const float LARGEST_INPUT = 127.0 * 256.0;

/* Adding 1.5 * 2^23 leaves an integer in the mantissa, and 128 more makes its low byte signed. */
uvec2 high_and_low_bytes(vec4 x, float factor) {
    precise const vec4 shifted = fma(x, vec4(factor), vec4(12582912.0 + 128.0));
    const uvec4 bits = floatBitsToUint(shifted);
    const uint even = (bits.x & 0xFFFFU) | bits.z << 16, odd = (bits.y & 0xFFFFU) | bits.w << 16;
    return uvec2((even >> 8 & 0x00FF00FFU) | (odd & 0xFF00FF00U),
                 ((even & 0x00FF00FFU) | (odd << 8 & 0xFF00FF00U)) ^ 0x80808080U);
}

void stage_eight(int row, uint eight, vec4 first, vec4 second) {
    uint largest = max(max(magnitude_bits(first), magnitude_bits(second)), 0x0D000000U);
    largest = max(largest, subgroupShuffleXor(largest, 1));
    precise const vec4 both = first + second;
    precise float sum = (both.x + both.y) + (both.z + both.w);
    sum += subgroupShuffleXor(sum, 1);
    precise const float scale = uintBitsToFloat(largest) * (1.0 / LARGEST_INPUT), factor = 1.0 / scale;
    const uvec4 bytes = uvec4(high_and_low_bytes(first, factor), high_and_low_bytes(second, factor));
    if (eight < CHUNK_EIGHTS)
        staged[row][eight % 2][staged_place(eight / 2)] = bytes.xzyw;
    if (eight < CHUNK_EIGHTS && eight % 2 == 0)
        staged_scales[row][staged_place(eight / 2)] = vec2(scale, sum);
}

struct Inputs {
    ivec4 high, low;
    vec2 scale_and_sum;
};

Inputs staged_inputs(int row, uint index) {
    const uvec4 first = staged[row][0][index], second = staged[row][1][index];
    return Inputs(ivec4(first.xy, second.xy), ivec4(first.zw, second.zw), staged_scales[row][index]);
}

float product(int type, Subblock weights, Inputs x) {
    const ivec4 codes = ivec4(weights.words[0]);
    int total = 0;
    FOR_UNROLLED (i, 4)
        total += dotPacked4x8EXT(codes[i], x.high[i]);
    total *= 256;
    FOR_UNROLLED (i, 4)
        total += dotPacked4x8EXT(codes[i], x.low[i]);
    precise const float result =
        fma(weights.scale * x.scale_and_sum.x, float(total), weights.offset * x.scale_and_sum.y);
    return result;
}

#else

shared vec4 staged[INPUTS][4][CHUNK_SUBBLOCKS];

void stage_eight(int row, uint eight, vec4 first, vec4 second) {
    if (eight >= CHUNK_EIGHTS)
        return;
    staged[row][eight % 2 * 2][staged_place(eight / 2)] = first;
    staged[row][eight % 2 * 2 + 1][staged_place(eight / 2)] = second;
}

struct Inputs {
    vec4 values[4];
};

Inputs staged_inputs(int row, uint index) {
    Inputs x;
    FOR_UNROLLED (i, 4)
        x.values[i] = staged[row][i][index];
    return x;
}

float product(int type, Subblock weights, Inputs x) {
    precise vec4 sums = vec4(0.0);
    FOR_UNROLLED (i, 4)
        sums = fma(four_values(type, weights, i), x.values[i], sums);
    precise const float result = (sums.x + sums.y) + (sums.z + sums.w);
    return result;
}

#endif

/* Rows of floats, `stride` apart, of which the first `count` exist. */
struct InputRows {
    uint64_t address;
    int stride, count;
    ConstVec4s norm;
};

/* Inputs past the row's end are zeros. */
void stage_chunk(InputRows inputs, uint first_eight, uint n_eights) {
    FOR_UNROLLED (round, (CHUNK_EIGHTS + THREADS - 1) / THREADS) {
        const uint eight = round * THREADS + THREAD;
        if (THREADS > CHUNK_EIGHTS && gl_SubgroupID * SUBGROUP_SIZE >= CHUNK_EIGHTS)
            continue;
        const uint at = 2 * min(first_eight + eight, n_eights - 1);
        const bool exists = eight < CHUNK_EIGHTS && first_eight + eight < n_eights;
        FOR_UNROLLED (r, INPUTS) {
            ConstVec4s row =
                ConstVec4s(inputs.address + uint(4 * min(r, inputs.count - 1) * inputs.stride));
            precise vec4 first = mix(vec4(0.0), row.at[at], bvec4(exists));
            precise vec4 second = mix(vec4(0.0), row.at[at + 1], bvec4(exists));
            if (HAS_NORM) {
                precise const vec4 both = fma(first, first, second * second);
                precise const float sum = squares[r] + ((both.x + both.y) + (both.z + both.w));
                squares[r] = sum;
                first *= inputs.norm.at[at];
                second *= inputs.norm.at[at + 1];
            }
            stage_eight(r, eight, first, second);
        }
    }
}

void clear_totals() {
    FOR_UNROLLED (r, INPUTS)
        FOR_UNROLLED (o, OUTPUTS)
            totals[r][o] = second_totals[r][o] = 0.0;
}

void add_to(inout float total, float factor, float term) {
    precise const float sum = fma(factor, term, total);
    total = sum;
}

/* One plane of a matrix. */
struct Plane {
    uint64_t address;
    weights_layout shape;
};

Subblock fetched[LANE_SUBBLOCKS][OUTPUTS], second_fetched[LANE_SUBBLOCKS][OUTPUTS];

/* With GATED, it fetches from `second` too, which is of SECOND_TYPE. */
void fetch_weights(int type, Plane plane, Plane second, uint chunk, int round) {
    FOR_UNROLLED (s, LANE_SUBBLOCKS)
        FOR_UNROLLED (o, OUTPUTS) {
            const uint index = chunk * CHUNK_SUBBLOCKS + own_subblock(s);
            const int row = FIRST_OUTPUT(round) + o;
            fetched[s][o] = load_subblock(type, weight_row(plane.address, plane.shape, row), index);
#ifdef GATED
            second_fetched[s][o] =
                load_subblock(SECOND_TYPE, weight_row(second.address, second.shape, row), index);
#endif
        }
}

/* Adds `factor` times the products of the fetched weights with the staged inputs to the totals. */
void add_fetched(int type, float factor) {
    FOR_UNROLLED (s, LANE_SUBBLOCKS)
        FOR_UNROLLED (r, INPUTS) {
            const Inputs x = staged_inputs(r, s * LANES + LANE);
            FOR_UNROLLED (o, OUTPUTS) {
                add_to(totals[r][o], factor, product(type, fetched[s][o], x));
#ifdef GATED
                add_to(second_totals[r][o], factor, product(SECOND_TYPE, second_fetched[s][o], x));
#endif
            }
        }
}

/* It leaves the last chunk staged. */
void add_products(int type, Plane plane, Plane second, InputRows inputs, float factor) {
    const uint n_eights = uint(plane.shape.n_in) / 8;
    [[dont_unroll]] for (uint chunk = 0; chunk * CHUNK_EIGHTS < n_eights; chunk++) {
        fetch_weights(type, plane, second, chunk, 0);
        stage_chunk(inputs, chunk * CHUNK_EIGHTS, n_eights);
        barrier();
        add_fetched(type, factor);
        barrier();
    }
}

shared float subgroup_totals[N_SUBGROUPS];

/* The sum over a row's lanes, which may be several subgroups. */
float row_sum(float own) {
    if (LANES <= SUBGROUP_SIZE)
        return lanes_sum(own, LANES);
    own = subgroupAdd(own);
    if (gl_SubgroupInvocationID == 0)
        subgroup_totals[gl_SubgroupID] = own;
    barrier();
    precise float total = 0.0;
    FOR_UNROLLED (i, LANES / SUBGROUP_SIZE)
        total += subgroup_totals[THREAD / LANES * (LANES / SUBGROUP_SIZE) + i];
    barrier();
    return total;
}

/* Lane `o` gets the whole sum for output `o`. */
float own_total(float parts[OUTPUTS]) {
    float own = 0.0;
    FOR_UNROLLED (o, OUTPUTS) {
        const float total = row_sum(parts[o]);
        own = LANE == o ? total : own;
    }
    return own;
}

/* The products are taken before the norm's division, which these make up for. */
float norm_factors[INPUTS];

/* Lane `o` has to write output `first_output + o`. */
void finish_round(int first_output);

void multiply_rows(int type, Plane plane, Plane second, InputRows inputs, float eps) {
    FOR_UNROLLED (r, INPUTS)
        squares[r] = 0.0;
    clear_totals();
    add_products(type, plane, second, inputs, 1.0);
    FOR_UNROLLED (r, INPUTS) {
        norm_factors[r] = 1.0;
        if (HAS_NORM) {
            precise const float mean = fma(group_sum(squares[r]), 1.0 / float(plane.shape.n_in), eps);
            norm_factors[r] = inversesqrt(mean);
        }
    }
    [[dont_unroll]] for (int round = 1; round < ROUNDS; round++) {
        fetch_weights(type, plane, second, 0, round);
        finish_round(FIRST_OUTPUT(round - 1));
        clear_totals();
        add_fetched(type, 1.0);
    }
    finish_round(FIRST_OUTPUT(ROUNDS - 1));
}
