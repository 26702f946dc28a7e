/* The bytes of each block format; decode.c says what they mean. Also compiles as C++.
 *
 * `d` is the block's scale, `m` an offset that is added and `dmin` the scale of offsets that are
 * subtracted, all F16. `qs` holds the weights' low bits and `qh` their high ones; `sc` holds the
 * scales of sub-blocks. In a model's matrices, blocks are aligned as these structs are.
 */
#ifndef GLOAM_QUANT_BLOCKS_H
#define GLOAM_QUANT_BLOCKS_H

#include <stdint.h>

enum { SMALL_BLOCK = 32, NVFP4_BLOCK = 64, SUPER_BLOCK = 256 }; /* These count weights. */

typedef uint16_t block_f16, block_bf16; /* Each is one weight. */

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
    uint8_t e; /* The scale is 2^(e - 128). */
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
    uint16_t sh; /* It holds the scales' high bits. */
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
    uint16_t sc[4]; /* Their top four bits together are `d`. */
} block_iq1_m;

/* The table types, which subblocks.h decodes. A bit of `extra` raises a sub-block's levels. Types
 * without `d` have a scale for each row. */

typedef struct {
    uint8_t sc[4], qs[32];
} block_nvfp4;

typedef struct {
    uint8_t d[2], qh[8], qs[16];
} block_q6_0;

typedef struct {
    uint8_t d[2], extra[2], sl[8], qs[64];
} block_iq2_k;

typedef struct {
    uint8_t d[2], extra[2], sh[2], sl[8], qs[64], qh[32];
} block_iq3_k;

typedef struct {
    uint8_t d[2], extra[2], sh[4], sl[8], qs[128];
} block_iq4_k;

typedef struct {
    uint8_t d[2], extra[2], sh[4], sl[8], qs[128], qh[32];
} block_iq5_k;

typedef struct {
    uint8_t d[2], extra[2];
    int8_t sc[16];
    uint8_t qs[128], qh[64];
} block_iq6_k;

typedef struct {
    uint8_t extra, sh, sl[4], qs[64];
} block_iq2_ks;

typedef struct {
    uint8_t sh, extra, sl[4], qs[64], qh[32];
} block_iq3_ks;

typedef struct {
    uint8_t sc[8], qs[128]; /* The lowest bit of a scale is its `extra`. */
} block_iq4_ks;

typedef struct {
    uint8_t sc[8], qs[128], qh[32];
} block_iq5_ks;

typedef struct {
    uint8_t qs[128]; /* Each 16 bits hold four codes in 15, and one bit of a scale. */
} block_iq4_kss;

typedef struct {
    uint8_t sh[2], sl[4], qs[64], qh[16]; /* A code of 5 bits names a pair of weights. */
} block_iq2_kl;

/* The trellis types: each 8 weights, or 4 in IQ4_KT, are generated from a seed. Rows have a scale.
 */

/* A state starts as a seed plus TRELLIS_OFFSET, and is multiplied once before each weight. The
 * weight's level is the sum of the state's bytes, masked, less TRELLIS_MEAN. */
#define TRELLIS_MULTIPLIER 0xCBAC1FEDU
enum { TRELLIS_OFFSET = 4096, TRELLIS_MASK = 0x3F3F3F3F, TRELLIS_MEAN = 126 };

/* ik_llama.cpp's products enlarge two types' weights so, though its row decoders do not. */
#define IQ2_KT_GAIN 1.05F
#define IQ3_KT_GAIN 1.01F

typedef struct {
    uint8_t sc[8], ql[32], qh[16]; /* The high half of a scale has four seeds' thirteenth bits. */
} block_iq1_kt;

typedef struct {
    uint8_t sc[4], seeds[64];
} block_iq2_kt;

typedef struct {
    uint8_t sc[4], seeds[64], sg[32];
} block_iq3_kt;

typedef struct {
    uint8_t u[8][4]; /* From the lowest: the seeds' top bit, a scale, and 3 bits for each seed. */
    uint8_t ql[64], qh[32];
} block_iq4_kt;

#endif
