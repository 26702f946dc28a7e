/* These kernels make one pass over their rows. */

/* Grid: subblocks, rows. */
kernel void embed_rows(constant embed_arguments &a, device const uint8_t *table,
                       device const int *tokens, device float4 *out, THREAD_PLACE) {
    const int index = int(group.x) * SIMD_LANES + tid, n = a.table.n_in;
    if (SUBBLOCK_WEIGHTS * index >= n)
        return;
    const int token = max(tokens[group.y], 0);
    const Subblock subblock = weight_subblock(TYPE, weight_row(table, a.table, 0, token), index, n);
    FOR_UNROLLED (i, 4)
        if (4 * index + i < n / 4)
            out[ulong(group.y) * ulong(n / 4) + ulong(4 * index + i)] =
                subblock_values(subblock, i) * a.scale;
}

/* Grid: rows. */
kernel void normalize_rows(constant normalize_arguments &a, device const float4 *in,
                           device const int *sources, device const float4 *weight,
                           device float4 *out, threadgroup float *simd_values [[threadgroup(0)]],
                           THREAD_PLACE) {
    const Threads threads = {simd_values, a.n_threads, tid, simd, lane};
    const int n = a.width / 4;
    in += ulong(a.gathers ? uint(sources[group.x]) : group.x) * ulong(n);
    out += ulong(group.x) * ulong(a.out_stride / 4);
    float4 squares = float4(0.0F);
    for (int i = tid; i < n; i += a.n_threads)
        squares = fma(in[i], in[i], squares);
    const float scale =
        precise::rsqrt(threadgroup_sum(threads, sum_of(squares)) / float(a.width) + a.eps);
    for (int i = tid; i < n; i += a.n_threads)
        out[i] = a.has_weight ? in[i] * scale * weight[i] : in[i];
}

/* gates = silu(gates) * ups. Grid: columns, rows. */
kernel void apply_gates(constant slots_arguments &a, device float *gates, device const float *ups,
                        THREAD_PLACE) {
    const int column = int(group.x) * ELEMENTWISE_THREADS + tid;
    const ulong i = ulong(group.y) * ulong(a.width) + ulong(column);
    if (column < a.width)
        gates[i] = gated(gates[i], ups[i], a.limit);
}

/* x += the weighted outputs of its slots, in order. Grid: columns, rows. */
kernel void add_slots(constant slots_arguments &a, device const int *experts,
                      device const float *weights, device const float4 *outputs, device float4 *x,
                      THREAD_PLACE) {
    const int column = int(group.x) * ELEMENTWISE_THREADS + tid, n = a.width / 4;
    if (column >= n)
        return;
    const int first = int(group.y) * a.n_slots;
    float4 total = float4(0.0F);
    for (int slot = first; slot < first + a.n_slots; slot++)
        if (experts[slot] != NO_EXPERT)
            total += weights[slot] * outputs[ulong(slot) * ulong(n) + ulong(column)];
    x[ulong(group.y) * ulong(n) + ulong(column)] += total;
}

/* ---- The roofline ---- */

kernel void measure_reads(constant measure_arguments &a, device const float4 *in, device float *out,
                          THREAD_PLACE) {
    const int first = int(group.x) * SMALL_GROUP + tid;
    float4 total = float4(0.0F);
    for (int i = 0; i < a.n_steps; i++)
        total += in[i * a.n_threads + first];
    out[first] = sum_of(total);
}

/* Each step is BLOCK_SIDE products of simdgroup matrices. */
kernel void measure_products(constant measure_arguments &a, device const float *in,
                             device float *out, THREAD_PLACE) {
    const int block_floats = BLOCK_SIDE * BLOCK_SIDE;
    simdgroup_float8x8 factor, totals[BLOCK_SIDE];
    simdgroup_load(factor, in);
    FOR_UNROLLED (i, BLOCK_SIDE)
        simdgroup_load(totals[i], in + i * block_floats);
    for (int n = 0; n < a.n_steps; n++)
        FOR_UNROLLED (i, BLOCK_SIDE)
            simdgroup_multiply_accumulate(totals[i], factor, factor, totals[i]);
    const int first = (int(group.x) * SMALL_GROUP / SIMD_LANES + simd) * BLOCK_SIDE;
    FOR_UNROLLED (i, BLOCK_SIDE)
        simdgroup_store(totals[i], out + (first + i) * block_floats);
}
