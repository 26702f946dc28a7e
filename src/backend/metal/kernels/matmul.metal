/* Prefill multiplies simdgroup matrices of F32, so that no activation can overflow. */

enum {
    SIMD_BLOCKS = TILE_SIDE / BLOCK_SIDE / 2, /* Four simdgroups share a tile, two by two. */
    RESULT_STRIDE = TILE_SIDE + 4
};

INLINE simdgroup_float8x8 zero_block() {
    return make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
}

/* A simdgroup takes every other block of rows, so that all four share the work of a short tile. */
INLINE int tile_row(int simd, int block) {
    return (2 * block + simd / 2) * BLOCK_SIDE;
}

INLINE int tile_output(int simd, int block) {
    return (simd % 2 * SIMD_BLOCKS + block) * BLOCK_SIDE;
}

INLINE void multiply_staged(thread simdgroup_float8x8 *totals, threadgroup const float *inputs,
                            threadgroup const float *weights, int n_rows, int simd) {
    FOR_UNROLLED (k, TILE_DEPTH / BLOCK_SIDE) {
        simdgroup_float8x8 w[SIMD_BLOCKS];
        FOR_UNROLLED (o, SIMD_BLOCKS)
            simdgroup_load(w[o], weights + tile_output(simd, o) * TILE_STRIDE + k * BLOCK_SIDE,
                           TILE_STRIDE, ulong2(0UL), true);
        FOR_UNROLLED (r, SIMD_BLOCKS) {
            if (tile_row(simd, r) >= n_rows)
                continue;
            simdgroup_float8x8 x;
            simdgroup_load(x, inputs + tile_row(simd, r) * TILE_STRIDE + k * BLOCK_SIDE,
                           TILE_STRIDE);
            FOR_UNROLLED (o, SIMD_BLOCKS)
                simdgroup_multiply_accumulate(totals[r * SIMD_BLOCKS + o], x, w[o],
                                              totals[r * SIMD_BLOCKS + o]);
        }
    }
}

/* Multiplies TILE_SIDE rows by TILE_SIDE rows of weights. If IS_FUSED, half of those are the gate's
 * and half the up matrix's, so both meet the same staged inputs, and SiLU joins them as they are
 * written. With routes, the rows are slots that chose one expert. Grid: rows, outputs, planes. */
[[max_total_threads_per_threadgroup(TILE_THREADS)]] kernel void
matmul(constant matmul_arguments &a, device const uint8_t *weights, device const uint8_t *second,
       device const expert_tile *tiles, device const int *sorted_slots, device const float *in,
       device float *out, threadgroup float *staged [[threadgroup(0)]], THREAD_PLACE) {
    const int plane = a.is_routed ? int(tiles[group.x].expert) : int(group.z);
    const int first_row = a.is_routed ? int(tiles[group.x].first) : int(group.x) * TILE_SIDE;
    const int n_rows =
        a.is_routed ? int(tiles[group.x].count) : min(a.n_rows - first_row, int(TILE_SIDE));
    if (n_rows == 0)
        return;
    const int n_outputs = IS_FUSED ? TILE_SIDE / 2 : int(TILE_SIDE), n_in = a.weights.n_in;
    const int first_output = int(group.y) * n_outputs;

    /* Each thread stages one subblock of weights and one of inputs. */
    const int own = tid / 2, own_row = first_row + min(own, n_rows - 1);
    const bool is_second = IS_FUSED && own >= n_outputs;
    device const uint8_t *own_weights =
        is_second ? weight_row(second, a.second, plane, first_output + own - n_outputs)
                  : weight_row(weights, a.weights, plane, first_output + own);
    device const float *own_inputs =
        in + group.z * uint(a.in_plane_stride) +
        ulong(a.is_routed ? sorted_slots[own_row] / a.slots_per_input : own_row) *
            ulong(a.in_stride);
    threadgroup float *staged_inputs = staged + TILE_SIDE * TILE_STRIDE;
    const int own_place = own * TILE_STRIDE + tid % 2 * SUBBLOCK_WEIGHTS;

    simdgroup_float8x8 totals[SIMD_BLOCKS * SIMD_BLOCKS];
    FOR_UNROLLED (i, SIMD_BLOCKS * SIMD_BLOCKS)
        totals[i] = zero_block();
    for (int depth = 0; depth < n_in; depth += TILE_DEPTH) {
        const int index = depth / SUBBLOCK_WEIGHTS + tid % 2;
        Subblock subblock = zero_subblock();
        Inputs x = {};
        if (!is_plain(TYPE) || SUBBLOCK_WEIGHTS * index < n_in) {
            if (is_second && SECOND_TYPE != TYPE)
                subblock = weight_subblock(SECOND_TYPE, own_weights, index, n_in);
            else
                subblock = weight_subblock(TYPE, own_weights, index, n_in);
            x = load_inputs(own_inputs, index, is_half_subblock(TYPE, index, n_in));
        }
        stage_subblock(staged + own_place, subblock);
        FOR_UNROLLED (i, 4)
            reinterpret_cast<threadgroup float4 *>(staged_inputs + own_place)[i] = x.values[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        multiply_staged(totals, staged_inputs, staged, n_rows, simd);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    FOR_UNROLLED (i, SIMD_BLOCKS * SIMD_BLOCKS)
        simdgroup_store(totals[i],
                        staged + tile_row(simd, i / SIMD_BLOCKS) * RESULT_STRIDE +
                            tile_output(simd, i % SIMD_BLOCKS),
                        RESULT_STRIDE);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    out += group.z * uint(a.out_plane_stride) + uint(first_output);
    for (int r = simd; r < n_rows; r += TILE_THREADS / SIMD_LANES) {
        const int row = a.is_routed ? int(sorted_slots[first_row + r]) : first_row + r;
        threadgroup const float *results = staged + r * RESULT_STRIDE;
        device float *to = out + ulong(row) * ulong(a.out_stride);
        for (int o = lane; o < min(n_outputs, a.weights.n_out - first_output); o += SIMD_LANES) {
            const float result =
                IS_FUSED ? gated(results[o], results[o + n_outputs], a.limit) : results[o];
            to[o] = a.accumulates ? to[o] + result : result;
        }
    }
}
