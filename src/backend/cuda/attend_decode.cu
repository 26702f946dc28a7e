/* `attend` in decode, in three launches: absorb the queries and store the latent; attend, split
 * over the keys; merge the splits and apply value_up. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/strip.cuh"

namespace {

constexpr int WARPS = 8;

/* The grid is (groups of rows, blocks of strips, heads). Planes past the heads prepare rows. */
__global__ void __launch_bounds__(WARPS * 32, 4)
    absorb(const __grid_constant__ attend_op o, const __grid_constant__ Attention a,
           const __grid_constant__ Weights key_up, const __grid_constant__ Sharing sharing,
           int n_heads) {
    let_next_kernel_start();
    const int first_row = blockIdx.x * GROUP_ROWS, n_rows = min(GROUP_ROWS, a.n_rows - first_row);
    const int head = blockIdx.z;
    if (head >= n_heads) {
        await_earlier_kernels();
        if (head - n_heads < n_rows)
            prepare_row(o, a, first_row + head - n_heads, blockIdx.y, gridDim.y);
        return;
    }
    const StripBlock block(key_up, sharing, head, blockIdx.y);
    block.own_tiles().prefetch();
    await_earlier_kernels();
    const int head_width = key_up.n_in + o.rope.n_dims, first_query = first_row * n_heads + head;
    block.multiply(o.queries + first_query * head_width, n_heads * head_width, n_rows, {},
                   [&](int row, int output, float value) {
                       a.queries[(first_query + row * n_heads) * a.cache.width + output] =
                           half_from(value * o.scale * (float)M_LOG2E);
                   });
}

/* Warps share a row's merge as halves of the columns by quarters of the splits. */
constexpr int MERGE_PARTS = WARPS / 2;
struct MergeSpace {
    float parts[MERGE_PARTS][MOST_RANK];
    float rows[GROUP_ROWS][MOST_RANK]; /* only as many as there are */
};

DEVICE void merge_row(MergeSpace &space, const Attention &a, int row, int local_row) {
    const int column = threadIdx.x % 64 * 8, part = warp_index() / 2;
    const Merged sum =
        merge_splits(a, row * a.n_heads + blockIdx.z, a.splits_of(row), column, part, MERGE_PARTS);
    *(Merged *)&space.parts[part][column] = sum;
    __syncthreads();
    for (int i = threadIdx.x; i < MOST_RANK; i += blockDim.x)
        space.rows[local_row][i] =
            space.parts[0][i] + space.parts[1][i] + space.parts[2][i] + space.parts[3][i];
    __syncthreads();
}

__global__ void __launch_bounds__(WARPS * 32, 4)
    expand(const __grid_constant__ Attention a, const __grid_constant__ Weights value_up,
           const __grid_constant__ Sharing sharing, int group_rows, float *out) {
    let_next_kernel_start();
    const int first_row = blockIdx.x * group_rows, n_rows = min(group_rows, a.n_rows - first_row);
    const StripBlock block(value_up, sharing, blockIdx.z, blockIdx.y);
    block.own_tiles().prefetch();
    await_earlier_kernels();
    auto &space = *(MergeSpace *)sharing.space(WARPS);
    for (int row = 0; row < n_rows; row++)
        merge_row(space, a, first_row + row, row);
    block.multiply(space.rows[0], MOST_RANK, n_rows, {}, [&](int row, int output, float value) {
        out[((first_row + row) * a.n_heads + blockIdx.z) * value_up.n_out + output] = value;
    });
}

/* The most splits of any row with up to this many keys. */
int most_splits(const attend_op &o) {
    const int n_keys =
        o.selected.positions ? MIN(o.selected.top_k, o.places.max_length) : o.places.max_length;
    int most = 1;
    for (const int n : {MIN(n_keys, 256), MIN(n_keys, 1024), MIN(n_keys, 128 * MOST_DECODE_SPLITS)})
        most = MAX(most, CEIL_DIV(n, decode_split_keys(n)));
    return most;
}

struct Plan : Attention {
    Plan(Scratch &scratch, const op &o)
        : Attention(scratch, o,
                    (size_t)o.n_rows * o.attend.key_up.n_planes * most_splits(o.attend)) {
        n_splits = most_splits(o.attend);
    }
};

/* Two warps to a strip if it has several tiles, and one otherwise. */
int blocks_of(const Weights &weights, const Sharing &sharing) {
    return CEIL_DIV(weights.n_strips, WARPS / sharing.n_parts);
}

} // namespace

size_t attend_decode_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_attend_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    const attend_op &what = o->attend;
    Scratch scratch(device);
    const Attention a = Plan(scratch, *o);
    const int n_groups = CEIL_DIV(a.n_rows, GROUP_ROWS), n_prepared = MIN(a.n_rows, GROUP_ROWS);
    if (!what.queries) {
        device.launch(absorb, dim3(n_groups, 1, n_prepared), WARPS * 32, 0, what, a, Weights{},
                      Sharing{}, 0);
        return;
    }
    const Weights key_up(what.key_up), value_up(what.value_up);
    const Sharing keys(key_up.n_tiles, 2, a.n_rows);
    device.launch(absorb, dim3(n_groups, blocks_of(key_up, keys), a.n_heads + n_prepared),
                  WARPS * 32, WARPS * keys.warp_bytes, what, a, key_up, keys, a.n_heads);

    launch_attention_mma(device, a);

    /* A block merges its rows one after another, so few rows are better spread over blocks. */
    const int group_rows = MIN(CEIL_DIV(a.n_rows, knob("MERGE_GROUPS", 4)), GROUP_ROWS);
    const Sharing values(value_up.n_tiles, 2, group_rows);
    device.launch(
        expand, dim3(CEIL_DIV(a.n_rows, group_rows), blocks_of(value_up, values), a.n_heads),
        WARPS * 32,
        WARPS * values.warp_bytes + (MERGE_PARTS + group_rows) * MOST_RANK * sizeof(float), a,
        value_up, values, group_rows, what.out);
}
