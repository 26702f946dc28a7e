#include "backend/cpu/grids.h"

#include "base/os/processor.h"
#include "base/os/thread.h"
#include "base/sizes.h"
#include "quant/codebooks.h"

grid_tables cpu_grids;

static unsigned iq1_entry(unsigned e) {
    return e;
}

static unsigned iq2_entry(unsigned e) {
    return (e >> 4 & 0x0303) | (e << 2 & 0x0C0C) | (e >> 2 & 0x3030) | (e << 4 & 0xC0C0);
}

static unsigned iq3_entry(unsigned e) {
    return (e & 0x7) | (e << 1 & 0x70) | (e << 2 & 0x700) | (e << 3 & 0x7000);
}

static void add_grid(grid g, const uint16_t *entries, unsigned (*arrange)(unsigned)) {
    for (int i = 0; i < g.n_entries; i++) {
        const unsigned entry = arrange(entries[i]);
        cpu_grids.entries[g.first + i] = (uint16_t)entry;
        cpu_grids.planes[0][g.first + i] = (uint8_t)entry;
        cpu_grids.planes[1][g.first + i] = (uint8_t)(entry >> 8);
        cpu_grids.spaced[g.first + i][3] = (uint16_t)entry;
    }
}

static void add_iq3_grid(grid g, const uint16_t *entries, const int8_t *levels) {
    add_grid(g, entries, iq3_entry);
    for (int i = 0; i < g.n_entries; i++)
        for (int k = 0; k < 4; k++)
            cpu_grids.iq3_levels[g.first + i][3 - k] = levels[entries[i] >> 3 * k & 7];
}

static void add_iq1_steps(void) {
    const uint8_t *highs = cpu_grids.planes[1] + IQ1_GRID.first;
    for (size_t group = 0; group < COUNT_OF(iq1_grid) / 32; group++) {
        size_t start = 32 * group, next = start;
        for (size_t step = 0; step < COUNT_OF(cpu_grids.iq1_steps); step++) {
            cpu_grids.iq1_steps[step].highs[group] = highs[start];
            cpu_grids.iq1_steps[step].starts[group] = (uint8_t)start;
            while (next / 32 == group && highs[next] == highs[start])
                next++;
            if (next / 32 == group)
                start = next;
        }
    }
}

static uint8_t biased(int8_t level, bool negative) {
    return (uint8_t)(negative ? GRID_BIAS - level : GRID_BIAS + level);
}

static void add_weights(void) {
    for (size_t i = 0; i < WIDEST_VECTOR; i++) {
        const size_t nibble = i % 16;
        for (size_t k = 0; k < 4; k++) {
            const size_t number = k < 2 ? nibble >> 2 : nibble & 3;
            if (number < COUNT_OF(iq2_levels))
                cpu_grids.iq2_weights[k][i] = biased(iq2_levels[number], nibble >> k & 1);
        }
        cpu_grids.iq3_xxs_weights[i] =
            biased(iq3_xxs_levels[nibble < 8 ? 7 - nibble : nibble - 8], nibble < 8);
    }
}

static void fill_tables(void) {
    add_grid(IQ1_GRID, iq1_grid, iq1_entry);
    add_grid(IQ2_XXS_GRID, iq2_xxs_grid, iq2_entry);
    add_grid(IQ2_XS_GRID, iq2_xs_grid, iq2_entry);
    add_grid(IQ2_S_GRID, iq2_s_grid, iq2_entry);
    add_iq3_grid(IQ3_XXS_GRID, iq3_xxs_grid, iq3_xxs_levels);
    add_iq3_grid(IQ3_S_GRID, iq3_s_grid, iq3_s_levels);
    add_iq1_steps();
    add_weights();
    cpu_grids.gathers = processor_has(HAS_FAST_GATHERS);
    cpu_grids.permutes_bytes = processor_has(HAS_AVX512_VBMI);
}

void cpu_prepare_grids(void) {
    static os_once_flag once;
    os_once(&once, fill_tables);
}
