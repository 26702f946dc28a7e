/* Linear attention runs a position at a time, with the state matrix M in registers.
 *
 * A threadgroup takes one head of one segment, and has COLUMN_LANES threads for each dimension.
 * Each thread prepares one channel of the queries, the keys, the values or the decays, and then
 * works on every fourth row of one column of M. UNROLLED is the number of those rows. */

enum { LINEAR_DECAYS = N_LINEAR_INPUTS, MAX_OWN_ROWS = MAX_LINEAR_DIMS / COLUMN_LANES };

#define FOR_OWN_ROWS(r)                                                                            \
    FOR_UNROLLED (r, MAX_OWN_ROWS)                                                                 \
        if (r < UNROLLED)

INLINE float column_sum(float own) {
    own += simd_shuffle_xor(own, 1);
    return own + simd_shuffle_xor(own, 2);
}

/* This is the formula of ops/states.h. */
INLINE int steps_to_replay(float mark, int position, int undo_rows) {
    const int stored = mark >= 0.0F && mark <= float(undo_rows) ? int(mark) : 0;
    return min((position + undo_rows + 1 - stored) % (undo_rows + 1), position);
}

INLINE int log_offset(constant linear_arguments &a, int position) {
    return a.at.log + position % a.undo_rows * N_LOG_PARTS * a.head_dims;
}

INLINE int recent_offset(constant linear_arguments &a, int position) {
    return a.at.recent + position % a.at.n_recent * N_LINEAR_INPUTS * a.head_dims;
}

/* Grid: heads, and in decode rows. Only a row that starts a segment does any work. */
[[max_total_threads_per_threadgroup(LINEAR_THREADS)]] kernel void
run_delta_rule(constant linear_arguments &a, device float *state, device const float *queries,
               device const float *keys, device const float *values, device const float *decays,
               device const float4 *query_taps, device const float4 *key_taps,
               device const float4 *value_taps, device const float *decay_bias,
               device const float *rates, device const float *betas, device const float *gates,
               device const float *norm, device float *out, device const int *positions,
               device const int *tables, threadgroup float *vectors [[threadgroup(0)]],
               THREAD_PLACE) {
    const int head = int(group.x), first_row = int(group.y), n = a.head_dims;
    if (!starts_segment(positions, tables, first_row))
        return;
    int n_rows = a.is_prefill ? int(a.n_rows) : 1;
    while (first_row + n_rows < a.n_rows && !starts_segment(positions, tables, first_row + n_rows))
        n_rows++;
    const int first = positions[first_row], end = first + n_rows;
    const int settled = a.is_prefill ? end : max(first, end - a.undo_rows);
    const Threads threads = {vectors + COLUMN_LANES * n, COLUMN_LANES * n, tid, simd, lane};
    state +=
        ulong(tables[first_row] / a.table_length) * ulong(a.state_width) + ulong(head * a.at.size);

    const int column = tid / COLUMN_LANES, own = tid % COLUMN_LANES;
    float memory[MAX_OWN_ROWS];
    FOR_OWN_ROWS(r)
    memory[r] = first > 0 ? state[(r * COLUMN_LANES + own) * n + column] : 0.0F;
    for (int p = first - steps_to_replay(state[a.at.mark], first, a.undo_rows); p < first; p++) {
        device const float *step = state + log_offset(a, p);
        FOR_OWN_ROWS(r)
        memory[r] = fma(step[LOG_KEY * n + r * COLUMN_LANES + own], step[LOG_UPDATE * n + column],
                        memory[r] * step[LOG_DECAY * n + r * COLUMN_LANES + own]);
    }

    const int part = tid / n, channel = head * n + tid % n;
    device const float *inputs = part == LINEAR_QUERIES  ? queries
                                 : part == LINEAR_KEYS   ? keys
                                 : part == LINEAR_VALUES ? values
                                                         : decays;
    const float4 taps = part == LINEAR_QUERIES ? query_taps[channel]
                        : part == LINEAR_KEYS  ? key_taps[channel]
                                               : value_taps[channel];
    float4 recent = float4(0.0F);
    for (int p = max(first - CONV_TAPS + 1, 0); part != LINEAR_DECAYS && p < first; p++)
        recent = float4(recent.y, recent.z, recent.w, state[recent_offset(a, p) + tid]);

    for (int p = first;; p++) {
        if (p == settled) {
            FOR_OWN_ROWS(r)
            state[(r * COLUMN_LANES + own) * n + column] = memory[r];
        }
        if (p == end)
            break;
        const ulong row = ulong(first_row + p - first) * ulong(a.n_heads);
        const float input = inputs[row * ulong(n) + ulong(channel)];
        recent = float4(recent.y, recent.z, recent.w, input);
        const float mixed = sum_of(taps * recent);
        const float prepared =
            part == LINEAR_DECAYS
                ? precise::exp(a.decay_bound *
                               logistic(rates[head] * (input + decay_bias[channel])))
                : mixed * logistic(mixed);
        if (part != LINEAR_DECAYS && p >= end - a.at.n_recent)
            state[recent_offset(a, p) + tid] = input;
        vectors[tid] = prepared;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        threadgroup const float *query = vectors + LINEAR_QUERIES * n + own;
        threadgroup const float *key = vectors + LINEAR_KEYS * n + own;
        threadgroup const float *decay = vectors + LINEAR_DECAYS * n + own;
        float query_squares = 0.0F, key_squares = 0.0F, recalled = 0.0F, result = 0.0F;
        FOR_OWN_ROWS(r) {
            const int i = r * COLUMN_LANES;
            memory[r] *= decay[i];
            query_squares = fma(query[i], query[i], query_squares);
            key_squares = fma(key[i], key[i], key_squares);
            recalled = fma(key[i], memory[r], recalled);
        }
        const float key_scale = precise::rsqrt(column_sum(key_squares) + LINEAR_NORM_EPS);
        const float update =
            logistic(betas[row + ulong(head)]) *
            (vectors[LINEAR_VALUES * n + column] - key_scale * column_sum(recalled));
        FOR_OWN_ROWS(r) {
            memory[r] = fma(key[r * COLUMN_LANES] * key_scale, update, memory[r]);
            result = fma(query[r * COLUMN_LANES], memory[r], result);
        }
        if (p >= settled && own == 0) {
            device float *step = state + log_offset(a, p) + column;
            step[LOG_DECAY * n] = vectors[LINEAR_DECAYS * n + column];
            step[LOG_KEY * n] = vectors[LINEAR_KEYS * n + column] * key_scale;
            step[LOG_UPDATE * n] = update;
        }
        result = column_sum(result);
        result *= precise::rsqrt((column_sum(query_squares) + LINEAR_NORM_EPS) * float(n));
        const float squares = threadgroup_sum(threads, own == 0 ? result * result : 0.0F);
        const ulong place = (row + ulong(head)) * ulong(n) + ulong(column);
        if (own == 0)
            out[place] = result * precise::rsqrt(squares / float(n) + a.eps) * norm[column] *
                         logistic(gates[place]);
    }
    if (tid == 0)
        state[a.at.mark] = float(settled % (a.undo_rows + 1));
}
