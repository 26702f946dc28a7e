/* The bytes of each block format; decode.c says what they mean. Also compiles as C++.
 *
 * `d` is the block's scale, `m` an offset that is added and `dmin` the scale of offsets that are
 * subtracted, all F16. `qs` holds the weights' low bits and `qh` their high ones; `sc` holds the
 * scales of sub-blocks. In a model's matrices, blocks are aligned as these structs are.
 */
#ifndef GLOAM_QUANT_BLOCKS_H
#define GLOAM_QUANT_BLOCKS_H

#include <stdint.h>

enum { SMALL_BLOCK = 32, SUPER_BLOCK = 256 }; /* weights */

typedef uint16_t block_f16, block_bf16; /* one weight */

/* SMALL_BLOCK weights. A byte of 4-bit weights holds numbers i and i + 16. */

typedef struct {
    uint16_t d;
    int8_t qs[32];
} block_q8_0;

typedef struct {
    uint16_t d;
    uint8_t qs[16];
} block_q4_0;

typedef struct {
    uint16_t d, m;
    uint8_t qs[16];
} block_q4_1;

typedef struct {
    uint16_t d;
    uint8_t qh[4], qs[16];
} block_q5_0;

typedef struct {
    uint16_t d, m;
    uint8_t qh[4], qs[16];
} block_q5_1;

typedef struct {
    uint16_t d;
    uint8_t qs[16];
} block_iq4_nl;

typedef struct {
    uint8_t e; /* the scale is 2^(e - 128) */
    uint8_t qs[16];
} block_mxfp4;

/* SUPER_BLOCK weights. */

typedef struct {
    uint8_t sc[16], qs[64];
    uint16_t d, dmin;
} block_q2_k;

typedef struct {
    uint8_t qh[32], qs[64], sc[12];
    uint16_t d;
} block_q3_k;

typedef struct {
    uint16_t d, dmin;
    uint8_t sc[12], qs[128];
} block_q4_k;

typedef struct {
    uint16_t d, dmin;
    uint8_t sc[12], qh[32], qs[128];
} block_q5_k;

typedef struct {
    uint8_t ql[128], qh[64];
    int8_t sc[16];
    uint16_t d;
} block_q6_k;

typedef struct {
    uint16_t d;
    uint16_t sh; /* the scales' high bits */
    uint8_t sl[4], qs[128];
} block_iq4_xs;

/* SUPER_BLOCK weights, as indices into the grids of codebooks.h. `sg` holds a sign per weight; `u`
 * holds, for each 32 weights, a 32-bit word of four 7-bit signs and a 4-bit scale. */

typedef struct {
    uint16_t d;
    struct {
        uint8_t qs[4], u[4];
    } sub[8];
} block_iq2_xxs;

typedef struct {
    uint16_t d;
    uint16_t qs[32];
    uint8_t sc[8];
} block_iq2_xs;

typedef struct {
    uint16_t d;
    uint8_t qs[32], sg[32], qh[8], sc[8];
} block_iq2_s;

typedef struct {
    uint16_t d;
    uint8_t qs[64], u[8][4];
} block_iq3_xxs;

typedef struct {
    uint16_t d;
    uint8_t qs[64], qh[8], sg[32], sc[4];
} block_iq3_s;

typedef struct {
    uint16_t d;
    uint8_t qs[32];
    uint16_t qh[8];
} block_iq1_s;

typedef struct {
    uint8_t qs[32], qh[16];
    uint16_t sc[4]; /* their top four bits together are `d` */
} block_iq1_m;

#endif
