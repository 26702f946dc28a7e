#include "backend/cuda/split/exact_experts.cuh"

#include "backend/cuda/split/exact_matmul.cuh"
#include "backend/cuda/split/exact_matvec.cuh"

namespace {

/* Each thread is one lane of the CPU's vectors, for FLOAT_ROWS rows and FLOAT_PAIRS pairs. */
constexpr int FLOAT_ROWS = 4, FLOAT_PAIRS = 8, FLOAT_BLOCK_ROWS = 2 * PANEL_ROWS;

__global__ void multiply_floats(const __grid_constant__ ExactProduct p, int n_lanes) {
    follow_previous_kernel();
    const PairItem item = p.items[blockIdx.y];
    const RowMatrix &m = p.matrices[0];
    const int first_row = blockIdx.x * FLOAT_BLOCK_ROWS + threadIdx.x / n_lanes * FLOAT_ROWS;
    const int lane = threadIdx.x % n_lanes, end = item.first + item.count;
    for (int first = item.first; first < end; first += FLOAT_PAIRS) {
        const float *inputs[FLOAT_PAIRS];
#pragma unroll
        for (int j = 0; j < FLOAT_PAIRS; j++)
            inputs[j] = p.in.values + p.input_row(min(first + j, end - 1)) * p.in.width;
        float sums[FLOAT_ROWS * FLOAT_PAIRS] = {};
#pragma unroll 2
        for (int column = lane; column < m.n_in; column += n_lanes)
#pragma unroll
            for (int r = 0; r < FLOAT_ROWS; r++) {
                const float weight = plain_value(m.row(item.plane, first_row + r), m.type, column);
#pragma unroll
                for (int j = 0; j < FLOAT_PAIRS; j++)
                    sums[r * FLOAT_PAIRS + j] =
                        fmaf(weight, inputs[j][column], sums[r * FLOAT_PAIRS + j]);
            }
#pragma unroll
        for (int i = 0; i < FLOAT_ROWS * FLOAT_PAIRS; i++) {
            if (first + i % FLOAT_PAIRS >= end)
                continue;
            for (const int distance : {1, 2, 8, 4})
                if (distance < n_lanes)
                    sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
            if (const int row = first_row + i / FLOAT_PAIRS; lane == 0 && row < m.n_out)
                p.output_row(first + i % FLOAT_PAIRS)[row] = sums[i];
        }
    }
}

constexpr int ACTIVATE_THREADS = 64;

/* The grid is (places from `first` on, stretches of columns). The gates are in hidden.values. */
__global__ void activate(ExactInputs hidden, const float *ups, int first, float limit) {
    follow_previous_kernel();
    const int column = (blockIdx.y * ACTIVATE_THREADS + threadIdx.x) * 4;
    const size_t place = first + blockIdx.x, at = place * hidden.width + column;
    const auto load = [&](const float *from) {
        return column < hidden.width ? load_4(from + at) : float4{};
    };
    hidden.store(place, column, exact_swiglu(load(hidden.values), load(ups), limit));
}

/* Whether one launch can multiply gate and up, and apply the activation. */
bool can_fuse(const ffn &experts) {
    const RowMatrix gate(experts.gate), up(experts.up);
    return !gate.is_float() && !up.is_float() && gate.equals(up);
}

bool needs_hidden_values(const ffn &experts) {
    return !can_fuse(experts) || RowMatrix(experts.down).is_float();
}

void launch_product(Device &device, const ExactProduct &p, const PairRange &range, int n_lanes) {
    const dim3 grid(p.n_panel_pairs(), range.n_items);
    const int matvec_bytes = exact_matvec::shared_bytes(p.in.width);
    if (p.matrices->is_float())
        device.launch(multiply_floats, grid, FLOAT_BLOCK_ROWS / FLOAT_ROWS * n_lanes, 0, p,
                      n_lanes);
    else if (range.has_single_pairs && matvec_bytes <= device.shared_limit)
        device.launch(exact_matvec::multiply, grid, exact_matvec::THREADS, matvec_bytes, p);
    else
        exact_matmul::launch(device, p, range.n_items);
}

} // namespace

PairBuffers::PairBuffers(const expert_split &split, Scratch &own, Scratch spare) {
    const size_t n_rows = MAX(split.chunk_rows, split.decode_rows),
                 n_pairs = n_rows * split.n_slots;
    size_t n_hidden = 0, n_values = 0;
    for (const split_layer *layer = split.layers; layer < split.layers + split.n_layers; layer++) {
        n_hidden = MAX(n_hidden, (size_t)layer->host.gate.n_out);
        if (layer->host.gate.data && needs_hidden_values(layer->host))
            n_values = MAX(n_values, (size_t)layer->host.gate.n_out);
    }
    const auto later = [&](size_t bytes) {
        return (spare.used + bytes <= split.spare_bytes ? spare : own).take<uint8_t>(bytes);
    };
    normed = {own.take<float>(n_rows * split.width), own.take<int8_t>(n_rows * split.width),
              own.take<float4>(n_rows * split.width / 32), split.width};
    order = own.take<int32_t>(n_pairs);
    items = own.take<PairItem>(n_pairs);
    cpu_rows = own.take<int32_t>(n_pairs);
    outputs = (float *)later(n_pairs * split.width * sizeof(float));
    ups = (float *)later(n_pairs * n_values * sizeof(float));
    hidden = {(float *)later(n_pairs * n_values * sizeof(float)),
              (int8_t *)later(n_pairs * n_hidden),
              (float4 *)later(n_pairs * n_hidden / 32 * sizeof(float4)), 0};
}

void launch_exact_experts(Device &device, const expert_split &split, const PairBuffers &buffers,
                          const ffn &experts, int n_slots, PairRange range) {
    if (range.n_items == 0)
        return;
    ExactInputs hidden = buffers.hidden;
    hidden.width = experts.gate.n_out;
    if (!needs_hidden_values(experts))
        hidden.values = nullptr;
    const auto multiply = [&](const matrix &first, const matrix &second, float *outputs) {
        const bool is_down = &first == &experts.down;
        launch_product(device,
                       {{RowMatrix(first), RowMatrix(second)},
                        is_down ? hidden : buffers.normed,
                        buffers.items + range.first_item,
                        buffers.order,
                        is_down ? 0 : n_slots,
                        outputs,
                        hidden,
                        experts.limit},
                       range, split.float_lanes);
    };
    if (can_fuse(experts)) {
        multiply(experts.gate, experts.up, nullptr);
    } else {
        multiply(experts.gate, experts.gate, hidden.values);
        multiply(experts.up, experts.up, buffers.ups);
        device.launch(activate, dim3(range.count, CEIL_DIV(hidden.width, ACTIVATE_THREADS * 4)),
                      ACTIVATE_THREADS, 0, hidden, (const float *)buffers.ups, range.first,
                      experts.limit);
    }
    multiply(experts.down, experts.down, buffers.outputs);
}
