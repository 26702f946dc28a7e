/* The decoders behind quant_format.decode. */
#ifndef GLOAM_QUANT_DECODE_H
#define GLOAM_QUANT_DECODE_H

#include <stddef.h>

typedef void quant_decoder(float *values, const void *blocks, size_t n);

quant_decoder decode_f32, decode_f16, decode_bf16;
quant_decoder decode_q8_0, decode_q4_0, decode_q4_1, decode_q5_0, decode_q5_1;
quant_decoder decode_iq4_nl, decode_mxfp4;
quant_decoder decode_q2_k, decode_q3_k, decode_q4_k, decode_q5_k, decode_q6_k, decode_iq4_xs;
quant_decoder decode_iq2_xxs, decode_iq2_xs, decode_iq2_s, decode_iq3_xxs, decode_iq3_s;
quant_decoder decode_iq1_s, decode_iq1_m;
quant_decoder decode_nvfp4, decode_q6_0;
quant_decoder decode_iq2_k, decode_iq3_k, decode_iq4_k, decode_iq5_k, decode_iq6_k;
quant_decoder decode_iq2_ks, decode_iq3_ks, decode_iq4_ks, decode_iq5_ks, decode_iq4_kss;
quant_decoder decode_iq2_kl, decode_iq1_kt, decode_iq2_kt, decode_iq3_kt, decode_iq4_kt;

#endif
