/* The encoders behind quant_format.encode. None searches for its scale, so a device that follows
 * the same steps writes the same bytes. A NaN among a block's values makes its scale NaN. */
#ifndef GLOAM_QUANT_ENCODE_H
#define GLOAM_QUANT_ENCODE_H

#include <stddef.h>

typedef void quant_encoder(void *blocks, const float *values, size_t n);

quant_encoder encode_f32, encode_f16, encode_bf16;
quant_encoder encode_q8_0, encode_q4_0, encode_q4_1, encode_q5_0, encode_q5_1, encode_iq4_nl;

#endif
