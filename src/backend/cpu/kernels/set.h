/* Gathers the kernels as KERNEL_SET, for the instruction set whose source includes this. */
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/floats.h"
#include "backend/cpu/kernels/inputs.h"
#include "backend/cpu/kernels/linear.h"
#include "backend/cpu/kernels/quantized.h"

static void multiply(float *tile, const panel *weights, const input_row *rows, int32_t n_rows) {
    switch (weights->type) {
    case TYPE_F32: multiply_floats(tile, weights, rows, n_rows, TYPE_F32); break;
    case TYPE_F16: multiply_floats(tile, weights, rows, n_rows, TYPE_F16); break;
    case TYPE_BF16: multiply_floats(tile, weights, rows, n_rows, TYPE_BF16); break;
    default: multiply_quantized(tile, weights, rows, n_rows);
    }
}

/* Several streams at once keep more reads in flight than one does. */
static uint32_t read_memory(const void *data, size_t n_bytes) {
    enum { N_READ_STREAMS = 8 };
    const size_t stream_bytes = n_bytes / N_READ_STREAMS;
    words seen = {0};
    for (size_t at = 0; at < stream_bytes; at += sizeof seen)
        FOR_UNROLLED (int i = 0; i < N_READ_STREAMS; i++)
            seen |= (words)load((const uint8_t *)data + i * stream_bytes + at);
    return (uint32_t)add_lanes(to_floats((ints)(seen & 1)));
}

static uint32_t repeat_products(size_t n_products) {
    enum { N_CHAINS = 12 };
    ints chains[N_CHAINS], all = {0};
    FOR_UNROLLED (int i = 0; i < N_CHAINS; i++)
        chains[i] = all + i;
    const int8_t inputs[RUN] = {(int8_t)(n_products % 127)};
    /* A chain is its own weights, or the compiler would multiply once for all steps. */
    for (size_t done = 0; done < n_products; done += N_CHAINS * sizeof(bytes))
        FOR_UNROLLED (int i = 0; i < N_CHAINS; i++)
            chains[i] = dot_step(chains[i], (words)chains[i], inputs, 0, NARROW);
    FOR_UNROLLED (int i = 0; i < N_CHAINS; i++)
        all ^= chains[i];
    return (uint32_t)all[0];
}

const kernel_set KERNEL_SET = {.normalize = normalize,
                               .add_scaled = add_scaled,
                               .quantize = quantize,
                               .decode = decode,
                               .multiply = multiply,
                               .activate = activate,
                               .run_linear_head = run_linear_head,
                               .set_terms = set_terms,
                               .score = score,
                               .mix = mix,
                               .add_heads = add_heads,
                               .read_memory = read_memory,
                               .repeat_products = repeat_products};
