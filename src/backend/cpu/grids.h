/* The grids of codebooks.h in the forms that the kernels look up fastest. */
#ifndef GLOAM_BACKEND_CPU_GRIDS_H
#define GLOAM_BACKEND_CPU_GRIDS_H

#include "backend/cpu/kernels.h"

#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

/* The grids lie one after another. An entry has 16 bits: for IQ3 a level's number in each nibble,
 * and otherwise eight numbers of 2 bits, which IQ2 has in the order 2, 0, 3, 1 in each byte. */
typedef struct {
    int first, n_entries;
} grid;

static const grid IQ3_XXS_GRID = {0, 256}, IQ3_S_GRID = {256, 512};
static const grid IQ2_XXS_GRID = {768, 256}, IQ2_XS_GRID = {1024, 512}, IQ2_S_GRID = {1536, 1024};
static const grid IQ1_GRID = {2560, 2048};
enum { IQ3_ENTRIES = 768, ALL_ENTRIES = 4608 };

enum { GRID_BIAS = 64, WIDEST_VECTOR = MAX_LANES * sizeof(float) };

typedef struct {
    alignas(WIDEST_VECTOR) uint16_t entries[ALL_ENTRIES];
    /* The entries' low bytes, and their high bytes. */
    uint8_t planes[2][ALL_ENTRIES];
    /* IQ1's entries are sorted, and each group of 32 has at most three high bytes. Here is each of
     * them, and the low byte of the index at which it starts. */
    struct {
        uint8_t highs[64], starts[64];
    } iq1_steps[3];
    /* Each entry after three zeros, so that a load that starts early finds it shifted. */
    uint16_t spaced[ALL_ENTRIES + 1][4];

    /* From a nibble to a weight plus GRID_BIAS, repeated to fill a vector. For weight k of four,
     * an IQ2 nibble has its number in one half, and two of the four signs in the other. */
    alignas(WIDEST_VECTOR) uint8_t iq2_weights[4][WIDEST_VECTOR];
    uint8_t iq3_xxs_weights[WIDEST_VECTOR]; /* In rising order. */

    /* IQ3's entries as their four levels, the last one first, for iq3_gathers.h. */
    uint8_t iq3_levels[IQ3_ENTRIES][4];

    bool gathers, permutes_bytes; /* These choose how to look up, which changes no result. */
} grid_tables;

extern grid_tables cpu_grids;

/* Fills cpu_grids, the first time that any thread calls it. */
void cpu_prepare_grids(void);

#endif
