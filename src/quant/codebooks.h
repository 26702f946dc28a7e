/* The fixed tables that some block formats index. */
#ifndef GLOAM_QUANT_CODEBOOKS_H
#define GLOAM_QUANT_CODEBOOKS_H

#include <stdint.h>

extern const int8_t iq4_levels[16];
extern const int8_t mxfp4_levels[16]; /* E2M1, doubled */
extern const int8_t iq2_k_levels[4], iq3_k_levels[8], iq5_k_levels[32], iq6_k_levels[64];
/* Each is two indices into iq3_k_levels, the first in the low nibble. */
extern const uint8_t iq2_kl_pairs[32];

/* An entry of a grid packs its weights as indices into the grid's levels, the first weight lowest:
 * eight of 2 bits for IQ1 and IQ2, four of 3 bits for IQ3. */
extern const uint16_t iq1_grid[2048], iq2_xxs_grid[256], iq2_xs_grid[512], iq2_s_grid[1024];
extern const uint16_t iq3_xxs_grid[256], iq3_s_grid[512];
extern const int8_t iq1_levels[3], iq2_levels[3], iq3_xxs_levels[8], iq3_s_levels[8];

#endif
