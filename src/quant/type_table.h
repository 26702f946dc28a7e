/* One row for each quantised type. It declares the type's decoder, and makes its quant_format and
 * its random blocks. */
#ifndef GLOAM_QUANT_TYPE_TABLE_H
#define GLOAM_QUANT_TYPE_TABLE_H

#include <stddef.h>

#include "quant/blocks.h"

/* The columns are:
 *   - the type, and the name that follows block_ and decode_;
 *   - block_weights, encode and row_scale_bytes, as in quant_format;
 *   - the root mean square of a random block's weights when its scale is 1;
 *   - in a random block, the F16 after the scale as a multiple of it, or 0 if there is none;
 *   - the offset of the scale in the block, unless rows have one. */
// clang-format off
#define FOR_EACH_QUANTIZED_TYPE(X) \
    X(Q8_0,    q8_0,    SMALL_BLOCK, encode_q8_0,   0, 73.9F, 0,      0) \
    X(Q4_0,    q4_0,    SMALL_BLOCK, encode_q4_0,   0, 4.64F, 0,      0) \
    X(Q4_1,    q4_1,    SMALL_BLOCK, encode_q4_1,   0, 4.61F, -7.5F,  0) \
    X(Q5_0,    q5_0,    SMALL_BLOCK, encode_q5_0,   0, 9.25F, 0,      0) \
    X(Q5_1,    q5_1,    SMALL_BLOCK, encode_q5_1,   0, 9.23F, -15.5F, 0) \
    X(IQ4_NL,  iq4_nl,  SMALL_BLOCK, encode_iq4_nl, 0, 67.4F, 0,      0) \
    X(MXFP4,   mxfp4,   SMALL_BLOCK, NULL,          0, 5.85F, 0,      0) \
    X(Q2_K,    q2_k,    SUPER_BLOCK, NULL,          0, 13.9F, 1.5F,   offsetof(block_q2_k, d)) \
    X(Q3_K,    q3_k,    SUPER_BLOCK, NULL,          0, 43.3F, 0,      offsetof(block_q3_k, d)) \
    X(Q4_K,    q4_k,    SUPER_BLOCK, NULL,          0, 258,   7.5F,   0) \
    X(Q5_K,    q5_k,    SUPER_BLOCK, NULL,          0, 527,   15.5F,  0) \
    X(Q6_K,    q6_k,    SUPER_BLOCK, NULL,          0, 1366,  0,      offsetof(block_q6_k, d)) \
    X(IQ4_XS,  iq4_xs,  SUPER_BLOCK, NULL,          0, 1246,  0,      0) \
    X(IQ2_XXS, iq2_xxs, SUPER_BLOCK, NULL,          0, 53.4F, 0,      0) \
    X(IQ2_XS,  iq2_xs,  SUPER_BLOCK, NULL,          0, 55.9F, 0,      0) \
    X(IQ2_S,   iq2_s,   SUPER_BLOCK, NULL,          0, 56.4F, 0,      0) \
    X(IQ3_XXS, iq3_xxs, SUPER_BLOCK, NULL,          0, 142,   0,      0) \
    X(IQ3_S,   iq3_s,   SUPER_BLOCK, NULL,          0, 140,   0,      0) \
    X(IQ1_S,   iq1_s,   SUPER_BLOCK, NULL,          0, 7.2F,  0,      0) \
    X(IQ1_M,   iq1_m,   SUPER_BLOCK, NULL,          0, 7.2F,  0,      offsetof(block_iq1_m, sc)) \
    X(NVFP4,   nvfp4,   NVFP4_BLOCK, NULL,          4, 305,   0,      0) \
    X(Q6_0,    q6_0,    SMALL_BLOCK, NULL,          0, 18.5F, 0,      0) \
    X(IQ2_K,   iq2_k,   SUPER_BLOCK, NULL,          0, 85,    0,      0) \
    X(IQ3_K,   iq3_k,   SUPER_BLOCK, NULL,          0, 628,   0,      0) \
    X(IQ4_K,   iq4_k,   SUPER_BLOCK, NULL,          0, 1241,  0,      0) \
    X(IQ5_K,   iq5_k,   SUPER_BLOCK, NULL,          0, 1230,  0,      0) \
    X(IQ6_K,   iq6_k,   SUPER_BLOCK, NULL,          0, 4785,  0,      0) \
    X(IQ2_KS,  iq2_ks,  SUPER_BLOCK, NULL,          2, 171,   0,      0) \
    X(IQ3_KS,  iq3_ks,  SUPER_BLOCK, NULL,          2, 319,   0,      0) \
    X(IQ4_KS,  iq4_ks,  SUPER_BLOCK, NULL,          4, 5000,  0,      0) \
    X(IQ5_KS,  iq5_ks,  SUPER_BLOCK, NULL,          4, 4970,  0,      0) \
    X(IQ4_KSS, iq4_kss, SUPER_BLOCK, NULL,          4, 5000,  0,      0) \
    X(IQ2_KL,  iq2_kl,  SUPER_BLOCK, NULL,          2, 543,   0,      0) \
    X(IQ1_KT,  iq1_kt,  SUPER_BLOCK, NULL,          4, 2500,  0,      0) \
    X(IQ2_KT,  iq2_kt,  SUPER_BLOCK, NULL,          4, 2600,  0,      0) \
    X(IQ3_KT,  iq3_kt,  SUPER_BLOCK, NULL,          4, 324,   0,      0) \
    X(IQ4_KT,  iq4_kt,  SUPER_BLOCK, NULL,          4, 1373,  0,      0)
// clang-format on

#endif
