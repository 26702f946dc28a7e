/* Dot products of weights with a few input rows, for decode.
 *
 * LANES threads share a row of weights, and take its runs of RUN sub-blocks in turn. They first
 * prefetch the row, and while it comes, the workgroup stages a chunk of the inputs in shared memory.
 * With INTEGER_DOT, each 16 inputs are staged as 16-bit integers with one scale, and meet the codes
 * as a high and a low byte.
 *
 * The order of a row's sums follows from LANES and RUN alone, and every operation is `precise`, so
 * a row has the same bits in any batch. */
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "decoders.glsl"

layout(constant_id = MATVEC_INPUTS) const int INPUTS = 1;
layout(constant_id = MATVEC_LANES) const int LANES = 4;
layout(constant_id = MATVEC_RUN) const int RUN = 1; /* It is 1 or 2. */
layout(constant_id = MATVEC_CHUNK_RUNS) const int CHUNK_RUNS = 4; /* It is a multiple of LANES. */
layout(constant_id = MATVEC_PREFETCHES) const int PREFETCHES = 0;
layout(constant_id = MATVEC_HAS_NORM) const bool HAS_NORM = false;

const int CHUNK_SUBBLOCKS = CHUNK_RUNS * RUN, CHUNK_EIGHTS = 2 * CHUNK_SUBBLOCKS;
const int GROUP_OUTPUTS = THREADS / LANES;

#define LANE (THREAD % LANES)

/* ---- Staging the inputs ---- */

/* Neighbouring lanes read neighbouring places. */
uint staged_place(uint run, uint subblock_of_run) {
    return subblock_of_run * CHUNK_RUNS + run;
}

/* Each sub-block's sum of squares, before the norm's weights. */
shared float staged_squares[INPUTS][CHUNK_SUBBLOCKS];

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

void stage_eight(uint row, uint place, vec4 first, vec4 second, bool stores) {
    uint largest = max(max(magnitude_bits(first), magnitude_bits(second)), 0x0D000000U);
    largest = max(largest, subgroupShuffleXor(largest, 1));
    precise const vec4 both = first + second;
    precise float sum = (both.x + both.y) + (both.z + both.w);
    sum += subgroupShuffleXor(sum, 1);
    precise const float scale = uintBitsToFloat(largest) * (1.0 / LARGEST_INPUT), factor = 1.0 / scale;
    const uvec4 bytes = uvec4(high_and_low_bytes(first, factor), high_and_low_bytes(second, factor));
    if (stores)
        staged[row][THREAD % 2][place] = bytes.xzyw;
    if (stores && THREAD % 2 == 0)
        staged_scales[row][place] = vec2(scale, sum);
}

struct Inputs {
    ivec4 high, low;
    vec2 scale_and_sum;
};

Inputs staged_inputs(int row, uint index) {
    const uvec4 first = staged[row][0][index], second = staged[row][1][index];
    return Inputs(ivec4(first.xy, second.xy), ivec4(first.zw, second.zw), staged_scales[row][index]);
}

float plus_product(float sum, int type, Subblock weights, Inputs x) {
    const ivec4 codes = ivec4(weights.words[0]);
    int total = 0;
    FOR_UNROLLED (i, 4)
        total += dotPacked4x8EXT(codes[i], x.high[i]);
    total *= 256;
    FOR_UNROLLED (i, 4)
        total += dotPacked4x8EXT(codes[i], x.low[i]);
    precise const float result =
        fma(weights.scale * x.scale_and_sum.x, float(total), fma(weights.offset, x.scale_and_sum.y, sum));
    return result;
}

#else

shared vec4 staged[INPUTS][4][CHUNK_SUBBLOCKS];

void stage_eight(uint row, uint place, vec4 first, vec4 second, bool stores) {
    if (!stores)
        return;
    staged[row][THREAD % 2 * 2][place] = first;
    staged[row][THREAD % 2 * 2 + 1][place] = second;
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

float plus_product(float sum, int type, Subblock weights, Inputs x) {
    precise vec4 sums = vec4(sum, 0.0, 0.0, 0.0);
    FOR_UNROLLED (i, 4)
        sums = fma(four_values(type, weights, i), x.values[i], sums);
    precise const float result = (sums.x + sums.y) + (sums.z + sums.w);
    return result;
}

#endif

struct InputRow {
    uint64_t address;
    uint n_values;
};

/* The shader defines it, for each of the INPUTS rows. */
InputRow input_row(int index);

/* Eight inputs after the norm's weights, which one thread stages. Those past a row's end are zeros. */
struct Eight {
    vec4 first, second;
    float squares;
};

Eight load_eight(uint item, uint first_run, ConstVec4s norm) {
    const InputRow row = input_row(int(min(item / CHUNK_EIGHTS, INPUTS - 1)));
    const uint eight = 2 * RUN * first_run + item % CHUNK_EIGHTS, at = 2 * min(eight, row.n_values / 8 - 1);
    const bvec4 exists = bvec4(eight < row.n_values / 8);
    precise vec4 first = mix(vec4(0.0), ConstVec4s(row.address).at[at], exists);
    precise vec4 second = mix(vec4(0.0), ConstVec4s(row.address).at[at + 1], exists);
    precise const vec4 both = fma(first, first, second * second);
    precise const float squares = (both.x + both.y) + (both.z + both.w);
    if (HAS_NORM) {
        first *= norm.at[at];
        second *= norm.at[at + 1];
    }
    return Eight(first, second, squares);
}

/* Two neighbouring threads stage a sub-block together. Threads without an item shuffle too: one
 * shuffle in a divergent branch makes NVIDIA's compiler slow down all of them. */
void stage_item(uint item, Eight x) {
    const bool stores = INPUTS * CHUNK_EIGHTS % THREADS == 0 || item < INPUTS * CHUNK_EIGHTS;
    const uint row = item / CHUNK_EIGHTS, subblock = item % CHUNK_EIGHTS / 2;
    const uint place = staged_place(subblock / RUN, subblock % RUN);
    stage_eight(row, place, x.first, x.second, stores);
    if (HAS_NORM) {
        const float squares = lanes_sum(x.squares, 2);
        if (stores && THREAD % 2 == 0)
            staged_squares[row][place] = squares;
    }
}

void stage_chunk(uint first_run, ConstVec4s norm) {
    const int N_TURNS = (INPUTS * CHUNK_EIGHTS + THREADS - 1) / THREADS;
    Eight loaded[MAX_STAGED_EIGHTS];
    FOR_UNROLLED (turn, N_TURNS)
        loaded[turn] = load_eight(turn * THREADS + THREAD, first_run, norm);
    REPEAT(turn, N_TURNS, stage_item(turn * THREADS + THREAD, loaded[turn]))
}

/* ---- Prefetching the weights ---- */

/* Vulkan has no instruction for it, so threads load one word of every PREFETCH_BYTES. That puts
 * whole rows under way at the cost of a few registers. */
struct Prefetch {
    uint words[MAX_PREFETCHES];
};

/* `n_sharing` threads call it with the same bytes, and `own` counts them. */
Prefetch start_prefetch(uint64_t address, uint n_bytes, uint own, uint n_sharing) {
    Prefetch started;
    FOR_UNROLLED (i, PREFETCHES)
        started.words[i] = word_at(address + min((i * n_sharing + own) * PREFETCH_BYTES, (n_bytes - 1) & ~3U));
    return started;
}

/* Returns 0, since widths are even. The compiler does not know that, and so keeps the loads. */
float finish_prefetch(Prefetch started, weights_layout shape) {
    uint bits = 0;
    FOR_UNROLLED (i, PREFETCHES)
        bits |= started.words[i];
    return uintBitsToFloat(bits & shape.n_in & 1);
}

/* ---- Multiplying ---- */

uint n_runs_of(uint n_values) {
    return ceil_div(int(n_values), RUN * SUBBLOCK_WEIGHTS);
}

/* The two sub-blocks of a run share most of their addresses and scales. */
Subblock load_from_run(int type, Row row, uint run, uint subblock_of_run) {
    return load_subblock(type, row, RUN == 2 ? run : run / 2, RUN == 2 ? subblock_of_run : run % 2);
}

/* A lane's runs of the staged chunk, counted from the chunk's start. */
#define FOR_OWN_RUNS(run, first_run, row)                                                          \
    [[dont_unroll]] for (uint done = 0, run = LANE; done < CHUNK_RUNS && first_run + done < n_runs_of(row.n_values); done += LANES, run += LANES)
