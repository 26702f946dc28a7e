/* Packs the tiles of packed_tables.cuh. A block makes one tile: each thread reads a sub-block into
 * shared memory, and then the threads share out the tile's words. */
#include <type_traits>

#include "backend/cuda/weights/packed_tables.cuh"
#include "backend/cuda/weights/repack.cuh"

namespace {

constexpr int THREADS = STRIP_ROWS * TILE_STEPS;

struct Job {
    uint8_t *strips;
    const uint8_t *rows;
    size_t row_bytes;
    int n_in;
    tensor_type type;
    SubblockLayout layout;
    const Codebook *codebook;
};

template <class Subblock>
using Subblocks = Subblock[STRIP_ROWS][TILE_STEPS];

/* Weight i of the eight that a lane has in a step. */
DEVICE int row_of(int lane, int i) {
    return lane / 4 + i / 2 % 2 * 8;
}
DEVICE int column_of(int lane, int i) {
    return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

/* NVFP4 has its negative levels last. */
DEVICE table_subblock with_negatives_first(tensor_type type, table_subblock sub) {
    for (uint8_t &code : sub.codes)
        code ^= type == TYPE_NVFP4 ? 8 : 0;
    return sub;
}

/* Word `at` of the planes. */
DEVICE uint32_t plane_word(const Subblocks<table_subblock> &subs, int n_planes, int at) {
    const int lane = at / 4 % 32, index = at / 128 * 4 + at % 4;
    uint32_t word = 0;
    /* Adds `n_bits` of a step's codes, from bit `first` of each. */
    const auto add = [&](int step, int first, int n_bits, int to) {
        for (int i = 0; i < 8; i++) {
            const uint32_t code = subs[row_of(lane, i)][step].codes[column_of(lane, i)];
            const int place =
                first < 4 ? 4 * i : TableTile<true>::high_place(step, i / 2) + i % 2 * 8;
            word |= (code >> first & ((1U << n_bits) - 1)) << (place + to);
        }
    };
    if (n_planes < 4 && index < 8)
        for (int i = 0; i < 2; i++)
            add(index + 8 * i, 0, 2, 2 * i);
    else if (n_planes < 4)
        for (int i = 0; i < 4; i++)
            add(index - 8 + 4 * i, 2, 1, i);
    else if (index < 16)
        add(index, 0, 4, 0);
    else
        for (int i = 0; i < (n_planes == 5 ? 4 : 2); i++)
            add(2 * (index - 16) + i % 2 + i / 2 * 8, 4, n_planes - 4, i / 2);
    return word;
}

DEVICE uint32_t plane_word(const Subblocks<trellis_subblock> &subs, int n_planes, int at) {
    if (n_planes == 3 && at >= 256) {
        const int lane = at / 4 % 32;
        uint32_t word = 0;
        for (int i = 0; i < 32; i++) {
            const uint32_t signs = subs[row_of(lane, i % 8)][at % 4 * 4 + i / 8].signs;
            word |= (signs >> column_of(lane, i % 8) & 1) << (i % 2 * 16 + i / 2);
        }
        return word;
    }
    const int sharing = n_planes == 4 ? 2 : 4, step = at / 2 * sharing / 32;
    const int lane = at / 2 * sharing % 32, seed = column_of(lane, at % 2 * 4) / (2 * sharing);
    return subs[lane / 4][step].seeds[seed] | (uint32_t)subs[lane / 4 + 8][step].seeds[seed] << 16;
}

DEVICE uint32_t scale_field(float scale, ScaleForm form) {
    return form == ScaleForm::F16_PER_32    ? half_from(scale)
           : form == ScaleForm::E4M3_PER_16 ? half_from(scale / 128) >> 7
                                            : (int)scale + 128;
}

template <class Subblock>
DEVICE uint32_t scale_word(const Subblocks<Subblock> &subs, ScaleForm form, int at) {
    const bool has_two_words = form != ScaleForm::BYTE_PER_32;
    const int lane = at >> has_two_words, n_fields = form == ScaleForm::F16_PER_32 ? 2 : 4;
    uint32_t word = 0;
    for (int i = 0; i < n_fields; i++) {
        const int step = lane % 4 * 4 + (has_two_words ? at % 2 * 2 + i / 2 : i / 2 * 2);
        word |= scale_field(subs[lane / 4 + i % 2 * 8][step].scale, form) << 32 / n_fields * i;
    }
    return word;
}

template <class Subblock>
__global__ void __launch_bounds__(THREADS) repack_subblocks(Job job) {
    constexpr bool IS_TABLE = std::is_same_v<Subblock, table_subblock>;
    __shared__ Subblocks<Subblock> subs;
    await_earlier_kernels();
    const SubblockLayout layout = job.layout;
    const int thread = threadIdx.x, index = blockIdx.y * TILE_STEPS + thread % TILE_STEPS;
    const uint8_t *row =
        job.rows + ((size_t)blockIdx.x * STRIP_ROWS + thread / TILE_STEPS) * job.row_bytes;
    Subblock &own = subs[thread / TILE_STEPS][thread % TILE_STEPS];
    if (index * SUBBLOCK >= job.n_in)
        own = {};
    else if constexpr (IS_TABLE)
        own = with_negatives_first(
            job.type, table_subblock_at(job.type, row, index, job.codebook->iq2_kl_pairs));
    else
        own = trellis_subblock_at(job.type, row, index, job.codebook->plain_levels);
    __syncthreads();

    uint32_t *words =
        (uint32_t *)(job.strips + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * layout.bytes());
    for (int at = thread; at < layout.scales_at() / 4; at += THREADS)
        words[at] = plane_word(subs, layout.n_planes, at);
    if (thread < (layout.d_at() - layout.scales_at()) / 4)
        words[layout.scales_at() / 4 + thread] = scale_word(subs, layout.scales, thread);
    if (thread < STRIP_ROWS)
        words[layout.d_at() / 4 + thread] =
            __float_as_uint(subs[thread / 2 + thread % 2 * 8][0].d *
                            (layout.scales == ScaleForm::E4M3_PER_16 ? 128 : 1));
    if constexpr (IS_TABLE)
        if (layout.shift && thread < STRIP_ROWS / 2) {
            uint32_t shifts = 0;
            for (int i = 0; i < 32; i++)
                shifts |= (uint32_t)subs[thread + i / 16 * 8][i % 16].is_shifted << i;
            words[layout.shifts_at() / 4 + thread] = shifts;
        }
}

} // namespace

void launch_repack_subblocks(Device &device, dim3 grid, uint8_t *strips, const uint8_t *rows,
                             tensor_type type, int n_in) {
    const Job job = {
        strips,           rows, quant_row_bytes(type, n_in), n_in, type, subblock_layout(type),
        codebook_of(type)};
    device.launch(job.layout.is_trellis ? repack_subblocks<trellis_subblock>
                                        : repack_subblocks<table_subblock>,
                  grid, THREADS, 0, job);
}
