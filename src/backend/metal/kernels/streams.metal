/* With hyper-connections, one kernel ends a sublayer and another mixes the next one's input. */

/* Grid: columns, rows. */
kernel void step_streams(constant streams_arguments &a, device float4 *streams,
                         device const float4 *x, device const float *mixing, THREAD_PLACE) {
    const int column = int(group.x) * ELEMENTWISE_THREADS + tid, n = a.width / 4;
    if (column >= n)
        return;
    streams += ulong(group.y) * ulong(N_STREAMS * n) + ulong(column);
    mixing += group.y * uint(N_MIXING);
    const float4 result = x[ulong(group.y) * ulong(n) + ulong(column)];
    if (a.step == STREAMS_START) {
        FOR_UNROLLED (j, N_STREAMS)
            streams[j * n] = result;
        return;
    }
    float4 old[N_STREAMS], input = float4(0.0F);
    FOR_UNROLLED (i, N_STREAMS) {
        old[i] = streams[i * n];
        input += mixing[MIXING_PRE + i] * old[i];
    }
    FOR_UNROLLED (j, N_STREAMS) {
        float4 sum = mixing[MIXING_POST + j] * (result - input);
        FOR_UNROLLED (i, N_STREAMS)
            sum += mixing[MIXING_C + i * N_STREAMS + j] * old[i];
        streams[j * n] = sum;
    }
}

/* Sums over four lanes at a stride of `apart`. */
INLINE float sum_of_four(float own, int apart) {
    own += simd_shuffle_xor(own, ushort(apart));
    return own + simd_shuffle_xor(own, ushort(2 * apart));
}

/* Runs the Sinkhorn iterations in a simdgroup, each half of which holds the matrix C. */
INLINE float balanced(constant streams_arguments &a, float score) {
    float highest = fmax(score, simd_shuffle_xor(score, 1));
    highest = fmax(highest, simd_shuffle_xor(highest, 2));
    float c = precise::exp(score - highest);
    c = c / sum_of_four(c, 1) + a.eps;
    for (int i = 0; i < a.n_iterations; i++) {
        if (i > 0)
            c /= sum_of_four(c, 1) + a.eps;
        c /= sum_of_four(c, N_STREAMS) + a.eps;
    }
    return c;
}

/* `products` are those of the weights with the streams before their norm. Grid: rows. */
kernel void mix_streams(constant streams_arguments &a, device float4 *x,
                        device const float4 *streams, device const float *products,
                        device const float *bias, device const float *scales, device float *mixing,
                        threadgroup float *simd_values [[threadgroup(0)]], THREAD_PLACE) {
    const int n = a.width / 4, first = int(group.x) * N_MIXING;
    streams += ulong(group.x) * ulong(N_STREAMS * n);
    float pre[N_STREAMS];
    FOR_UNROLLED (i, N_STREAMS)
        pre[i] = 1.0F / float(N_STREAMS);
    if (a.has_weights) {
        const Threads threads = {simd_values, a.n_threads, tid, simd, lane};
        float4 squares = float4(0.0F);
        for (int i = tid; i < N_STREAMS * n; i += a.n_threads)
            squares = fma(streams[i], streams[i], squares);
        const float factor = precise::rsqrt(
            threadgroup_sum(threads, sum_of(squares)) / float(N_STREAMS * a.width) + a.rms_eps);
        FOR_UNROLLED (i, N_STREAMS)
            pre[i] = logistic(products[first + i] * factor * scales[0] + bias[i]) + a.eps;
        if (simd == 0) {
            const int place = MIXING_C + lane % (N_STREAMS * N_STREAMS);
            const float c = balanced(a, products[first + place] * factor * scales[2] + bias[place]);
            if (lane < N_STREAMS * N_STREAMS)
                mixing[first + place] = c;
        }
        FOR_UNROLLED (i, N_STREAMS) {
            const int post = MIXING_POST + i;
            if (tid != i)
                continue;
            mixing[first + MIXING_PRE + i] = pre[i];
            mixing[first + post] =
                2.0F * logistic(products[first + post] * factor * scales[1] + bias[post]);
        }
    }
    for (int column = tid; column < n; column += a.n_threads) {
        float4 sum = float4(0.0F);
        FOR_UNROLLED (i, N_STREAMS)
            sum += pre[i] * streams[i * n + column];
        x[ulong(group.x) * ulong(n) + ulong(column)] = sum;
    }
}
