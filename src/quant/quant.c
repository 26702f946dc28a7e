#include "quant/quant.h"

#include <assert.h>
#include <strings.h>

#include "quant/decode.h"
#include "quant/encode.h"

#define FORMAT(TYPE, name, block_weights, encode, row_scale_bytes, ...)                            \
    [TYPE_##TYPE] = {#TYPE,         block_weights, sizeof(block_##name),                           \
                     decode_##name, encode,        row_scale_bytes},

static const quant_format formats[TYPE_ID_LIMIT] = {
    [TYPE_F32] = {"F32", 1, sizeof(float), decode_f32, encode_f32, 0},
    [TYPE_F16] = {"F16", 1, sizeof(block_f16), decode_f16, encode_f16, 0},
    [TYPE_BF16] = {"BF16", 1, sizeof(block_bf16), decode_bf16, encode_bf16, 0},
    FOR_EACH_QUANTIZED_TYPE(FORMAT)};

const quant_format *quant_format_of(uint32_t type) {
    return type < TYPE_ID_LIMIT && formats[type].name ? &formats[type] : NULL;
}

bool quant_type_named(tensor_type *type, const char *name) {
    for (int id = 0; id < TYPE_ID_LIMIT; id++) {
        if (formats[id].name && strcasecmp(formats[id].name, name) == 0) {
            *type = (tensor_type)id;
            return true;
        }
    }
    return false;
}

size_t quant_row_bytes(tensor_type type, size_t n) {
    const quant_format *format = quant_format_of(type);
    assert(format);
    return format->row_scale_bytes + n / format->block_weights * format->block_bytes;
}
