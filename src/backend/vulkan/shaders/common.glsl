/* What every shader starts with. Buffers are addresses, which arrive as push constants. */
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "definitions.glsl"

/* SignedZeroInfNanPreserve for F32, so that a NaN reaches the sampler, which reports it. */
spirv_execution_mode(capabilities = [4466], 4461, 32);

/* A launch's own constants are numbered from 0, and those that the driver sets follow them. */
layout(constant_id = CONSTANT_TYPE) const int TYPE = 0;
layout(constant_id = CONSTANT_SECOND_TYPE) const int SECOND_TYPE = 0;
layout(constant_id = CONSTANT_THREADS) const int THREADS = 32; /* It is a power of two. */
layout(constant_id = CONSTANT_SUBGROUP_SIZE) const int SUBGROUP_SIZE = 32;
layout(constant_id = CONSTANT_SHARED_WORDS) const int SHARED_WORDS = 1;
layout(local_size_x_id = CONSTANT_LOCAL_SIZE) in;

const int N_SUBGROUPS = THREADS / SUBGROUP_SIZE;

/* Counting threads by subgroups makes neighbours lanes of one subgroup on every device. */
#define THREAD (gl_SubgroupID * uint(SUBGROUP_SIZE) + gl_SubgroupInvocationID)
#define GROUP ivec3(gl_WorkGroupID)

/* Arrays stay in registers only if every index is a constant. */
#define FOR_UNROLLED(i, n) [[unroll]] for (int i = 0; i < (n); i++)
/* The workgroup's threads share out `n` items. */
#define FOR_SHARED_OUT(i, n) for (int i = int(THREAD); i < (n); i += THREADS)

/* ---- Memory ---- */

#define ARRAY_TYPES(Name, type, alignment)                                                         \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer Name {             \
        type at[];                                                                                 \
    };                                                                                             \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) readonly buffer           \
        Const##Name {                                                                              \
        type at[];                                                                                 \
    };
ARRAY_TYPES(Bytes, uint8_t, 1)
ARRAY_TYPES(Shorts, uint16_t, 2)
ARRAY_TYPES(Ints, int, 4)
ARRAY_TYPES(Uints, uint, 4)
ARRAY_TYPES(Uvec2s, uvec2, 8)
ARRAY_TYPES(Uvec4s, uvec4, 16)
ARRAY_TYPES(Floats, float, 4)
ARRAY_TYPES(Vec2s, vec2, 8)
ARRAY_TYPES(Vec4s, vec4, 16)

#define IS_PRESENT(array) (uint64_t(array) != 0UL)

layout(buffer_reference, scalar, buffer_reference_align = 16) readonly buffer Codebooks {
    codebook_tables tables;
};

/* The push constants are the codebooks, then the launch's buffers, then its arguments. If these
 * exceed MAX_PUSHED_BYTES, all but the codebooks lie in an ARGUMENT_BLOCK, whose address is pushed. */
#define PUSH_CONSTANTS layout(push_constant, scalar) uniform Pushed
#define ARGUMENT_BLOCK                                                                             \
    layout(buffer_reference, scalar, buffer_reference_align = 16) buffer ArgumentBlock

/* Entry `index` of an array that may be absent, or else `fallback`. It reads the codebooks then,
 * because lavapipe loads from a uniform address even in a branch that no thread takes. */
int entry_or(ConstInts array, int index, int fallback, Codebooks readable) {
    const uint64_t address = IS_PRESENT(array) ? uint64_t(array) + uint(4 * index) : uint64_t(readable);
    return mix(fallback, ConstInts(address).at[0], IS_PRESENT(array));
}

/* Where the cache row with that index lies, when a page has `page_rows` of them. */
uint64_t cache_offset(ConstInts pages, int table, uint index, uint page_rows, uint row_bytes) {
    const uint row = uint(pages.at[table + index / page_rows]) * page_rows + index % page_rows;
    return uint64_t(row) * row_bytes;
}

bool starts_segment(ConstInts positions, ConstInts tables, int row) {
    const int before = max(row - 1, 0);
    return tables.at[row] != tables.at[before] || positions.at[row] != positions.at[before] + 1;
}

/* ---- Arithmetic ---- */

#define INFINITY uintBitsToFloat(0x7F800000U)

int ceil_div(int a, int b) {
    return int(uint(a + b - 1) / uint(b));
}

bool is_nan(float x) {
    return (floatBitsToUint(x) & 0x7FFFFFFFU) > 0x7F800000U;
}

float sum_of(vec4 v) {
    return (v.x + v.y) + (v.z + v.w);
}

/* The bits of the largest magnitude. A NaN is larger than any number. */
uint magnitude_bits(vec4 v) {
    const uvec4 bits = floatBitsToUint(v) & 0x7FFFFFFFU;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

/* Vulkan does not say what a division by infinity gives, and the comparison keeps a NaN. */
float sigmoid(float z) {
    return 1.0 / (1.0 + exp(z < -87.0 ? 87.0 : -z));
}

float swiglu(float gate, float up, float limit) {
    if (limit > 0.0) {
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
    }
    return gate < -87.0 ? 0.0 * gate * up : gate * sigmoid(gate) * up;
}

/* An integer that sorts as the score does. NaN is the lowest, and no score gives 0. */
uint sort_key(float score) {
    const uint bits = score == 0.0 ? 0U : floatBitsToUint(score);
    return is_nan(score) ? 1U : bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

/* Rounds to F16's precision, to the nearest, since packHalf2x16 truncates on some devices. The
 * values must be finite. */
vec4 rounded_for_f16(vec4 v) {
    const uvec4 bits = floatBitsToUint(v);
    return uintBitsToFloat((bits + 0xFFFU + (bits >> 13 & 1U)) & ~0x1FFFU);
}

uvec2 pack_f16(vec4 v) {
    return uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw));
}

vec4 unpack_f16(uvec2 bits) {
    return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
}

/* ---- Reductions, which every thread of the workgroup must reach ---- */

/* Runs a statement for each `i` below a constant `n`, which is at most 6. NVIDIA's compiler unrolls
 * no loop that holds a subgroup operation. */
#define REPEAT_ONCE(i, value, n, statement) if (value < (n)) { const int i = value; statement; }
#define REPEAT(i, n, statement)                                                                    \
    REPEAT_ONCE(i, 0, n, statement) REPEAT_ONCE(i, 1, n, statement) REPEAT_ONCE(i, 2, n, statement) \
    REPEAT_ONCE(i, 3, n, statement) REPEAT_ONCE(i, 4, n, statement) REPEAT_ONCE(i, 5, n, statement)

/* These are over runs of `n_lanes` neighbours, a power of two. */
#define DEFINE_LANES_SUM(type)                                                                     \
    type lanes_sum(type own, int n_lanes) {                                                        \
        REPEAT(i, 6, if (1 << i < n_lanes) own += subgroupShuffleXor(own, 1 << i))                        \
        return own;                                                                                \
    }
DEFINE_LANES_SUM(float)
DEFINE_LANES_SUM(vec4)

float lanes_max(float own, int n_lanes) {
    REPEAT(i, 6, if (1 << i < n_lanes) own = max(own, subgroupShuffleXor(own, 1 << i)))
    return own;
}

shared uint subgroup_results[N_SUBGROUPS];

#define DEFINE_REDUCTION(name, type, reduce, neutral, to_bits, from_bits)                          \
    type name(type own) {                                                                          \
        own = reduce(own);                                                                         \
        if (N_SUBGROUPS == 1)                                                                      \
            return own;                                                                            \
        if (gl_SubgroupInvocationID == 0)                                                          \
            subgroup_results[gl_SubgroupID] = to_bits(own);                                        \
        barrier();                                                                                 \
        own = neutral;                                                                             \
        FOR_UNROLLED (round, (N_SUBGROUPS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE) {                  \
            const uint i = round * SUBGROUP_SIZE + gl_SubgroupInvocationID;                        \
            own = combine_##reduce(own, reduce(i < N_SUBGROUPS ? from_bits(subgroup_results[i]) : neutral)); \
        }                                                                                          \
        barrier();                                                                                 \
        return own;                                                                                \
    }
#define combine_subgroupAdd(a, b) (a + b)
#define combine_subgroupMax(a, b) max(a, b)
DEFINE_REDUCTION(group_sum, float, subgroupAdd, 0.0, floatBitsToUint, uintBitsToFloat)
DEFINE_REDUCTION(group_max, float, subgroupMax, -INFINITY, floatBitsToUint, uintBitsToFloat)
DEFINE_REDUCTION(group_max, uint, subgroupMax, 0U, uint, uint)

uint group_min(uint own) {
    return ~group_max(~own);
}
