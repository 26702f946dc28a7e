/* The decoders behind quant_format.decode. */
#ifndef GLOAM_QUANT_DECODE_H
#define GLOAM_QUANT_DECODE_H

#include "quant/type_table.h"

typedef void quant_decoder(float *values, const void *blocks, size_t n);

quant_decoder decode_f32, decode_f16, decode_bf16;

#define DECLARE_DECODER(TYPE, name, ...) quant_decoder decode_##name;
FOR_EACH_QUANTIZED_TYPE(DECLARE_DECODER)

#endif
