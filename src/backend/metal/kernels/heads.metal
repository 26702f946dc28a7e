/* Keys, values and queries on their way to the cache or to attention. */

INLINE ulong cache_offset(device const int *table, int position, uint row_bytes) {
    return (ulong(table[position / PAGE_ROWS]) * PAGE_ROWS + ulong(position % PAGE_ROWS)) *
           row_bytes;
}

/* H32 / sqrt(32) over each eight lanes' values. All the lanes of a simdgroup call it. */
INLINE float4 hadamard(float4 v, int lane) {
    v = float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = float4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);
    FOR_UNROLLED (i, 3) {
        const float4 other = simd_shuffle_xor(v, ushort(1 << i));
        v = lane & 1 << i ? other - v : v + other;
    }
    return v * 0.17677669529663687F;
}

/* A lane touches only every 32nd value. */
INLINE void normalize_head(constant prepare_arguments &a, threadgroup float *values,
                           device const float *weight, device const float *shift, int lane) {
    float total = 0.0F, squares = 0.0F;
    for (int i = lane; i < a.n_normed; i += SIMD_LANES)
        total += values[i];
    const float mean = a.is_centred ? simd_sum(total) / float(a.n_normed) : 0.0F;
    for (int i = lane; i < a.n_normed; i += SIMD_LANES)
        squares += (values[i] - mean) * (values[i] - mean);
    const float scale = precise::rsqrt(simd_sum(squares) / float(a.n_normed) + a.eps);
    for (int i = lane; i < a.n_normed; i += SIMD_LANES)
        values[i] = (values[i] - mean) * scale * weight[i] + (a.has_shift ? shift[i] : 0.0F);
}

INLINE void apply_rope(constant prepare_arguments &a, threadgroup float *values,
                       device const float *frequencies, int position, int lane) {
    const int n_pairs = a.rope_dims / 2, apart = a.rope_halves ? n_pairs : 1;
    for (int i = lane; i < n_pairs; i += SIMD_LANES) {
        threadgroup float *pair = values + a.rope_offset + (a.rope_halves ? i : 2 * i);
        const float angle = float(position) * frequencies[i];
        const float cosine = precise::cos(angle), sine = precise::sin(angle);
        const float u = pair[0], v = pair[apart];
        pair[0] = u * cosine - v * sine;
        pair[apart] = u * sine + v * cosine;
    }
}

INLINE void rotate_head(threadgroup float *values, int width, int lane) {
    threadgroup float4 *fours = reinterpret_cast<threadgroup float4 *>(values);
    for (int i = lane; i - lane < width / 4; i += SIMD_LANES) {
        const float4 rotated = hadamard(i < width / 4 ? fours[i] : float4(0.0F), lane);
        if (i < width / 4)
            fours[i] = rotated;
    }
}

/* One simdgroup, which writes its head as TYPE. Grid: heads, rows. */
kernel void prepare_heads(constant prepare_arguments &a, device uint8_t *out,
                          device const float *in, device const float *biases,
                          device const float *weight, device const float *shift,
                          device const float *frequencies, device const int *positions,
                          device const int *tables, device const int *pages,
                          threadgroup float *values [[threadgroup(0)]], THREAD_PLACE) {
    const int head = int(group.x), position = positions[group.y];
    if (a.is_in_place)
        in = reinterpret_cast<device const float *>(out);
    in += ulong(group.y) * ulong(a.in_stride) + ulong(head * a.in_head_stride);
    for (int i = lane; i < a.width; i += SIMD_LANES)
        values[i] = in[i] + (a.has_bias ? biases[head * a.width + i] : 0.0F);
    if (a.n_normed)
        normalize_head(a, values, weight, shift, lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    apply_rope(a, values, frequencies, position, lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    if (a.is_rotated) {
        rotate_head(values, a.width, lane);
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }
    out += a.is_cached ? cache_offset(pages + tables[group.y], position, a.out_row_bytes)
                       : ulong(group.y) * a.out_row_bytes;
    out += ulong(head / a.group_heads) * a.out_group_bytes +
           ulong(head % a.group_heads) * a.out_head_bytes + a.out_skipped_bytes;
    encode_row(TYPE, out, values, a.width, lane);
}

/* Metal has no error function. This is formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7. */
INLINE float gelu(float x) {
    const float t = 1.0F / (1.0F + 0.3275911F * 0.70710678F * fabs(x));
    const float series =
        0.254829592F +
        t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
    const float tail = 0.5F * t * series * precise::exp(-0.5F * x * x);
    return x * (x < 0.0F ? tail : 1.0F - tail);
}

/* One simdgroup takes a head, and a lane both dimensions of each of its pairs. Grid: heads, rows.
 */
kernel void apply_epilogue(constant epilogue_arguments &a, device float *x,
                           device const float *bias, device const float *weight,
                           device const float *norm_bias, device const float *rotations,
                           device const float *gates, device const float *gate_bias, THREAD_PLACE) {
    const int n = a.head_dims, n_pairs = n / 2, first = int(group.x) * n;
    const ulong start = ulong(group.y) * ulong(a.n_heads * n) + ulong(first);
    x += start;
    float total = 0.0F, squares = 0.0F;
    for (int i = lane; i < n_pairs; i += SIMD_LANES)
        for (int at = i; at < n; at += n_pairs) {
            if (a.has_bias)
                x[at] += bias[first + at];
            total += x[at];
        }
    const float mean = a.has_norm_bias ? simd_sum(total) / float(n) : 0.0F;
    for (int i = lane; a.has_norm && i < n_pairs; i += SIMD_LANES)
        for (int at = i; at < n; at += n_pairs)
            squares += (x[at] - mean) * (x[at] - mean);
    const float scale = precise::rsqrt(simd_sum(squares) / float(n) + a.eps);
    for (int i = lane; i < n_pairs; i += SIMD_LANES) {
        for (int at = i; a.has_norm && at < n; at += n_pairs)
            x[at] = (x[at] - mean) * scale * weight[at] + (a.has_norm_bias ? norm_bias[at] : 0.0F);
        if (a.has_rotations) {
            device const float *turn = rotations + ulong(group.y) * ulong(n) + ulong(2 * i);
            const float u = x[i], v = x[i + n_pairs];
            x[i] = u * turn[0] - v * turn[1];
            x[i + n_pairs] = u * turn[1] + v * turn[0];
        }
        for (int at = i; a.has_gelu && at < n; at += n_pairs)
            x[at] = gelu(x[at]);
        for (int at = i; a.has_gates && at < n; at += n_pairs)
            x[at] =
                gated(gates[start + ulong(at)] + (a.has_gate_bias ? gate_bias[first + at] : 0.0F),
                      x[at], a.limit);
    }
}
