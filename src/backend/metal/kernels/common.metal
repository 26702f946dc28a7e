/* These are the definitions that all kernels share. cmake/metal_source.cmake joins these files into
 * one source. */

/* A pipeline is compiled for the values that a model needs, and loses the code for all others. */
constant int TYPE [[function_constant(0)]];          /* The weights' or the cache's type. */
constant int SECOND_TYPE [[function_constant(1)]];   /* A second matrix's type. */
constant int UNROLLED [[function_constant(2)]];      /* A count of rows, slots or blocks. */
constant int LANES_PER_ROW [[function_constant(3)]]; /* The lanes of one dot product. */
constant int IS_FUSED [[function_constant(4)]];      /* A norm or SiLU is fused in. */

#define INLINE inline __attribute__((always_inline))

/* Arrays stay in registers only if every index is a constant. */
#define FOR_UNROLLED(i, n) _Pragma("clang loop unroll(full)") for (int i = 0; i < (n); i++)

/* A kernel's buffers are bound in the order of its parameters, and these come last. */
#define THREAD_PLACE                                                                               \
    uint3 group [[threadgroup_position_in_grid]], ushort tid [[thread_index_in_threadgroup]],      \
        ushort simd [[simdgroup_index_in_threadgroup]], ushort lane [[thread_index_in_simdgroup]]

INLINE int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

INLINE float sum_of(float4 v) {
    return (v.x + v.y) + (v.z + v.w);
}

INLINE float logistic(float z) {
    return 1.0F / (1.0F + precise::exp(-z));
}

/* The comparisons keep a NaN, which fmin would not. */
INLINE float gated(float gate, float up, float limit) {
    if (limit > 0.0F) {
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
    }
    return gate / (1.0F + precise::exp(-gate)) * up;
}

INLINE bool starts_segment(device const int *positions, device const int *tables, int row) {
    return row == 0 || tables[row] != tables[row - 1] || positions[row] != positions[row - 1] + 1;
}

/* Returns an integer that sorts as the score does. NaN is the lowest, and no score gives 0. */
INLINE uint sort_key(float score) {
    const uint bits = score == 0.0F ? 0U : as_type<uint>(score);
    return isnan(score) ? 1U : bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* This describes a threadgroup, and has room to combine one value from each of its simdgroups. */
struct Threads {
    threadgroup float *simd_values; /* [SIMD_LANES] */
    int n_threads, tid, simd, lane;
};

/* Lane i gets the value of simdgroup i, or `neutral`. */
INLINE float exchange(thread const Threads &threads, float own, float neutral) {
    if (threads.lane == 0)
        threads.simd_values[threads.simd] = own;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const float other =
        threads.lane * SIMD_LANES < threads.n_threads ? threads.simd_values[threads.lane] : neutral;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return other;
}

INLINE float threadgroup_sum(thread const Threads &threads, float own) {
    return simd_sum(exchange(threads, simd_sum(own), 0.0F));
}

INLINE float threadgroup_max(thread const Threads &threads, float own) {
    return simd_max(exchange(threads, simd_max(own), -INFINITY));
}
