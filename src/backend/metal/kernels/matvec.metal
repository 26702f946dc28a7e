/* Matrix-vector products, for decode. LANES_PER_ROW lanes read MATVEC_OUTPUTS rows of weights once,
 * a subblock at a time. Every multiply-add is spelt out, so that the compiler has no choice in
 * rounding, and a row gets the same bits from the pipeline for one row as from that for four. */

/* The first two rows have one type, and the others another. */
struct WeightRows {
    device const uint8_t *at[MATVEC_OUTPUTS];
    int type, second_type, n_in;
};

INLINE WeightRows consecutive_rows(int type, device const uint8_t *weights,
                                   constant weights_layout &layout, int plane, int first) {
    WeightRows rows;
    FOR_UNROLLED (i, MATVEC_OUTPUTS)
        rows.at[i] = weight_row(weights, layout, plane, first + i);
    rows.type = rows.second_type = type;
    rows.n_in = layout.n_in;
    return rows;
}

/* These are the inputs that one subblock of weights multiplies. */
struct Inputs {
    float4 values[4];
    float sum;
};

INLINE Inputs load_inputs(device const float *row, int index, bool is_half) {
    device const float4 *fours = reinterpret_cast<device const float4 *>(row) + 4 * index;
    Inputs x;
    FOR_UNROLLED (i, 4)
        x.values[i] = i >= 2 && is_half ? float4(0.0F) : fours[i];
    x.sum = sum_of((x.values[0] + x.values[1]) + (x.values[2] + x.values[3]));
    return x;
}

/* Applies a norm's weights, and gathers the squares from which its scale will come. */
INLINE void weigh_inputs(thread Inputs &x, thread float &squares, Inputs weights) {
    float4 own = float4(0.0F), sums = float4(0.0F);
    FOR_UNROLLED (i, 4) {
        own = fma(x.values[i], x.values[i], own);
        sums = fma(x.values[i], weights.values[i], sums);
        x.values[i] *= weights.values[i];
    }
    squares += sum_of(own);
    x.sum = sum_of(sums);
}

INLINE float add_subblock(float total, Subblock subblock, thread const Inputs &x) {
    float4 products = subblock.codes[0] * x.values[0];
    FOR_UNROLLED (i, 3)
        products = fma(subblock.codes[i + 1], x.values[i + 1], products);
    return fma(subblock.offset, x.sum, fma(subblock.scale, sum_of(products), total));
}

INLINE Subblock row_subblock(thread const WeightRows &rows, int output, int index) {
    return weight_subblock(output < 2 ? rows.type : rows.second_type, rows.at[output], index,
                           rows.n_in);
}

template <class T>
INLINE T row_sum(T own) {
    if (LANES_PER_ROW == SIMD_LANES)
        return simd_sum(own);
    for (int distance = LANES_PER_ROW / 2; distance > 0; distance /= 2)
        own += simd_shuffle_xor(own, ushort(distance));
    return own;
}

/* All the lanes of a simdgroup call it. */
INLINE float4 dot_products(WeightRows rows, device const float *in, int lane) {
    float4 totals = float4(0.0F);
    for (int index = lane % LANES_PER_ROW; SUBBLOCK_WEIGHTS * index < rows.n_in;
         index += LANES_PER_ROW) {
        const Inputs x = load_inputs(in, index, is_half_subblock(rows.type, index, rows.n_in));
        FOR_UNROLLED (o, MATVEC_OUTPUTS)
            totals[o] = add_subblock(totals[o], row_subblock(rows, o, index), x);
    }
    return row_sum(totals);
}

/* Multiplies UNROLLED rows at a time, after their RMS norm if IS_FUSED. Grid: rows, outputs,
 * planes. Rows come first, so that threadgroups that read the same weights run together. */
kernel void matvec(constant matmul_arguments &a, device const uint8_t *weights,
                   device const float *in, device const float *norm, device float *out,
                   THREAD_PLACE) {
    const int first_row = int(group.x) * UNROLLED, row_lane = lane % LANES_PER_ROW;
    const int first = (int(group.y) * MATVEC_THREADS + tid) / LANES_PER_ROW * MATVEC_OUTPUTS;
    const WeightRows rows = consecutive_rows(TYPE, weights, a.weights, int(group.z), first);
    in += group.z * uint(a.in_plane_stride);
    out += group.z * uint(a.out_plane_stride);

    float4 totals[MATVEC_INPUTS];
    float squares[MATVEC_INPUTS];
    FOR_UNROLLED (r, MATVEC_INPUTS) {
        totals[r] = float4(0.0F);
        squares[r] = 0.0F;
    }
    for (int index = row_lane; SUBBLOCK_WEIGHTS * index < rows.n_in; index += LANES_PER_ROW) {
        const bool is_half = is_half_subblock(TYPE, index, rows.n_in);
        Inputs x[MATVEC_INPUTS];
        FOR_UNROLLED (r, MATVEC_INPUTS) {
            if (r < UNROLLED)
                x[r] = load_inputs(in + min(first_row + r, a.n_rows - 1) * a.in_stride, index,
                                   is_half);
            if (r < UNROLLED && IS_FUSED)
                weigh_inputs(x[r], squares[r], load_inputs(norm, index, is_half));
        }
        FOR_UNROLLED (o, MATVEC_OUTPUTS) {
            const Subblock subblock = row_subblock(rows, o, index);
            FOR_UNROLLED (r, MATVEC_INPUTS)
                if (r < UNROLLED)
                    totals[r][o] = add_subblock(totals[r][o], subblock, x[r]);
        }
    }
    FOR_UNROLLED (r, MATVEC_INPUTS) {
        if (r >= UNROLLED || first_row + r >= a.n_rows)
            continue;
        const float4 products = row_sum(totals[r]);
        const float scale =
            IS_FUSED ? precise::rsqrt(fma(row_sum(squares[r]), 1.0F / float(rows.n_in), a.eps))
                     : 1.0F;
        if (row_lane < MATVEC_OUTPUTS && first + row_lane < a.weights.n_out) {
            device float *to = out + (first_row + r) * a.out_stride + first + row_lane;
            *to = fma(products[row_lane], scale, a.accumulates ? *to : 0.0F);
        }
    }
}

/* Runs the first phase of the experts. If IS_FUSED, that is silu(gate x) * (up x) for two outputs
 * at a time, and otherwise it is one matrix's product. A slot that is switched off reads nothing.
 * Grid: slots, outputs. */
kernel void matvec_experts(constant matmul_arguments &a, device const uint8_t *weights,
                           device const uint8_t *second, device const int *experts,
                           device const float *in, device float *out, THREAD_PLACE) {
    const int slot = int(group.x), expert = a.is_routed ? experts[slot] : 0;
    if (expert == NO_EXPERT)
        return;
    const int n_outputs = IS_FUSED ? MATVEC_OUTPUTS / 2 : int(MATVEC_OUTPUTS);
    const int first = (int(group.y) * MATVEC_THREADS + tid) / LANES_PER_ROW * n_outputs;
    WeightRows rows = consecutive_rows(TYPE, weights, a.weights, expert, first);
    if (IS_FUSED) {
        rows.at[2] = weight_row(second, a.second, expert, first);
        rows.at[3] = weight_row(second, a.second, expert, first + 1);
        rows.second_type = SECOND_TYPE;
    }
    const float4 products = dot_products(rows, in + slot / a.slots_per_input * a.in_stride, lane);
    const int row_lane = lane % LANES_PER_ROW;
    if (row_lane < n_outputs && first + row_lane < a.weights.n_out)
        out[slot * a.out_stride + first + row_lane] =
            IS_FUSED ? gated(products[row_lane], products[row_lane + 2], a.limit)
                     : products[row_lane];
}

/* The second phase has a simdgroup for each slot and one for the shared expert. Their outputs meet
 * in threadgroup memory and are added to x in order. UNROLLED is the number of slots, or 0 for any.
 * Grid: rows, outputs. */
[[max_total_threads_per_threadgroup(DOWN_THREADS)]] kernel void
down_slots(constant down_arguments &a, device const uint8_t *routed, device const uint8_t *shared,
           device const int *experts, device const float *slot_weights, device const float *hidden,
           device const float *shared_hidden, device float *x,
           threadgroup float *parts [[threadgroup(0)]], THREAD_PLACE) {
    const int row = int(group.x), n_slots = UNROLLED ? int(UNROLLED) : int(a.n_slots);
    const int n_outputs = SIMD_LANES / LANES_PER_ROW * MATVEC_OUTPUTS,
              first = int(group.y) * n_outputs;
    const int own = lane / LANES_PER_ROW * MATVEC_OUTPUTS, row_lane = lane % LANES_PER_ROW;
    for (int part = simd; part < n_slots + a.has_shared; part += a.n_simds) {
        const int slot = row * n_slots + part;
        float4 products = float4(0.0F);
        if (part == n_slots)
            products = dot_products(consecutive_rows(SECOND_TYPE, shared, a.shared, 0, first + own),
                                    shared_hidden + row * a.shared.n_in, lane);
        else if (experts[slot] != NO_EXPERT)
            products =
                slot_weights[slot] *
                dot_products(consecutive_rows(TYPE, routed, a.routed, experts[slot], first + own),
                             hidden + slot * a.routed.n_in, lane);
        if (row_lane < MATVEC_OUTPUTS)
            parts[part * SIMD_LANES + own + row_lane] = products[row_lane];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (tid >= n_outputs || first + tid >= a.routed.n_out)
        return;
    float total = 0.0F;
    for (int part = 0; part < n_slots; part++)
        total += parts[part * SIMD_LANES + tid];
    if (a.has_shared)
        total += parts[n_slots * SIMD_LANES + tid];
    x[row * a.routed.n_out + first + tid] += total;
}
