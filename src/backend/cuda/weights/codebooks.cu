#include "backend/cuda/weights/codebooks.cuh"

#include <stdlib.h>
#include <string.h>

extern "C" {
#include "quant/subblocks.h"
}

namespace {

const int8_t LINEAR_LEVELS[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

struct Source {
    tensor_type type;
    const int8_t *levels;
    int n_levels;
    const uint16_t *grid;
    int n_entries;
    float unit, shift; /* A grid's weight is unit * level, plus or minus the shift. */
};

const Source SOURCES[] = {
    {TYPE_Q4_1, LINEAR_LEVELS, 16},
    {TYPE_Q5_1, LINEAR_LEVELS, 16},
    {TYPE_IQ4_NL, iq4_levels, 16},
    {TYPE_IQ4_XS, iq4_levels, 16},
    {TYPE_MXFP4, mxfp4_levels, 16},
    {TYPE_IQ1_S, iq1_levels, 3, iq1_grid, COUNT_OF(iq1_grid), 1, 0.125F},
    {TYPE_IQ1_M, iq1_levels, 3, iq1_grid, COUNT_OF(iq1_grid), 1, 0.125F},
    {TYPE_IQ2_XXS, iq2_levels, 3, iq2_xxs_grid, COUNT_OF(iq2_xxs_grid), 0.125F},
    {TYPE_IQ2_XS, iq2_levels, 3, iq2_xs_grid, COUNT_OF(iq2_xs_grid), 0.125F},
    {TYPE_IQ2_S, iq2_levels, 3, iq2_s_grid, COUNT_OF(iq2_s_grid), 0.125F},
    {TYPE_IQ3_XXS, iq3_xxs_levels, 8, iq3_xxs_grid, COUNT_OF(iq3_xxs_grid), 0.25F},
    {TYPE_IQ3_S, iq3_s_levels, 8, iq3_s_grid, COUNT_OF(iq3_s_grid), 1},
    /* These have no levels here, and take theirs from quant/subblocks.h. */
    {TYPE_NVFP4},
    {TYPE_Q6_0},
    {TYPE_IQ2_K},
    {TYPE_IQ3_K},
    {TYPE_IQ4_K},
    {TYPE_IQ5_K},
    {TYPE_IQ6_K},
    {TYPE_IQ2_KS},
    {TYPE_IQ3_KS},
    {TYPE_IQ4_KS},
    {TYPE_IQ5_KS},
    {TYPE_IQ4_KSS},
    {TYPE_IQ2_KL},
    {TYPE_IQ1_KT},
    {TYPE_IQ2_KT},
    {TYPE_IQ3_KT},
    {TYPE_IQ4_KT},
};

/* The same constants for every back end that a process opens. */
__device__ Codebook on_card[COUNT_OF(SOURCES)];

void fill_magnitudes(Codebook &book, const Source &source) {
    for (int i = 0; i < source.n_levels; i++)
        ((uint8_t *)book.levels)[i] = (uint8_t)abs(source.levels[i]);
}

/* In a grid with few levels, places 4 and up hold the levels minus the shift, which a second copy
 * of the grid names. A type without a shift has its negative levels there. */
void fill_grid(Codebook &book, const Source &source) {
    const bool few_levels = source.n_levels <= 4, shifted = source.shift != 0;
    const auto set_level = [&](int i, float value) {
        const uint16_t half = f32_to_f16(value);
        uint8_t *bytes = (uint8_t *)book.levels;
        bytes[i] = half & 255, bytes[8 + i] = half >> 8;
    };
    for (int i = 0; i < source.n_levels; i++) {
        const float level = source.unit * source.levels[i];
        set_level(i, level + source.shift);
        if (few_levels)
            set_level(4 + i, shifted ? level - source.shift : -level);
    }
    const int n_bits = few_levels ? 2 : 3, n_weights = few_levels ? 8 : 4;
    for (int copy = 0; copy <= shifted; copy++)
        for (int i = 0; i < source.n_entries; i++)
            for (int k = 0; k < n_weights; k++)
                book.entries[copy * source.n_entries + i] |=
                    (4U * copy + (source.grid[i] >> k * n_bits & ((1 << n_bits) - 1))) << 4 * k;
}

void fill_table(Codebook &book, tensor_type type) {
    memcpy(book.iq2_kl_pairs, iq2_kl_pairs, sizeof iq2_kl_pairs);
    const int n_levels = 1 << table_format_of(type).code_bits;
    for (int i = 0; i < 64; i++) {
        const int level =
            is_trellis_type(type) ? iq4_levels[i % 16] : table_level(type, i % n_levels);
        book.plain_levels[i] = (int8_t)level;
        book.entries[i % 16] |= (uint32_t)(level + 128) << i / 16 * 8;
        if (i < 16)
            ((uint8_t *)book.levels)[i] = n_levels < 16 ? FEW_LEVELS_MIDDLE - level : abs(level);
    }
}

} // namespace

void upload_codebooks(Device &device) {
    for (const Source &source : SOURCES) {
        Codebook book = {};
        std::copy_n(source.levels, source.n_levels, book.plain_levels);
        if (source.levels)
            source.grid ? fill_grid(book, source) : fill_magnitudes(book, source);
        else
            fill_table(book, source.type);
        book.levels[1] = book.levels[0];
        device.note(cudaMemcpyAsync((void *)codebook_of(source.type), &book, sizeof book,
                                    cudaMemcpyHostToDevice, device.stream));
        device.note(cudaStreamSynchronize(device.stream));
    }
}

const Codebook *codebook_of(tensor_type type) {
    Codebook *books;
    for (const Source &source : SOURCES)
        if (source.type == type && cudaGetSymbolAddress((void **)&books, on_card) == cudaSuccess)
            return books + (&source - SOURCES);
    return nullptr;
}
