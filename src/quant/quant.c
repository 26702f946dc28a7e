#include "quant/quant.h"

#include <assert.h>
#include <strings.h>

#include "quant/blocks.h"
#include "quant/decode.h"
#include "quant/encode.h"

static const quant_format formats[TYPE_ID_LIMIT] = {
    [TYPE_F32] = {"F32", 1, sizeof(float), decode_f32, encode_f32, 0},
    [TYPE_F16] = {"F16", 1, sizeof(block_f16), decode_f16, encode_f16, 0},
    [TYPE_BF16] = {"BF16", 1, sizeof(block_bf16), decode_bf16, encode_bf16, 0},
    [TYPE_Q8_0] = {"Q8_0", SMALL_BLOCK, sizeof(block_q8_0), decode_q8_0, encode_q8_0, 0},
    [TYPE_Q4_0] = {"Q4_0", SMALL_BLOCK, sizeof(block_q4_0), decode_q4_0, encode_q4_0, 0},
    [TYPE_Q4_1] = {"Q4_1", SMALL_BLOCK, sizeof(block_q4_1), decode_q4_1, encode_q4_1, 0},
    [TYPE_Q5_0] = {"Q5_0", SMALL_BLOCK, sizeof(block_q5_0), decode_q5_0, encode_q5_0, 0},
    [TYPE_Q5_1] = {"Q5_1", SMALL_BLOCK, sizeof(block_q5_1), decode_q5_1, encode_q5_1, 0},
    [TYPE_IQ4_NL] = {"IQ4_NL", SMALL_BLOCK, sizeof(block_iq4_nl), decode_iq4_nl, encode_iq4_nl, 0},
    [TYPE_MXFP4] = {"MXFP4", SMALL_BLOCK, sizeof(block_mxfp4), decode_mxfp4, NULL, 0},
    [TYPE_Q2_K] = {"Q2_K", SUPER_BLOCK, sizeof(block_q2_k), decode_q2_k, NULL, 0},
    [TYPE_Q3_K] = {"Q3_K", SUPER_BLOCK, sizeof(block_q3_k), decode_q3_k, NULL, 0},
    [TYPE_Q4_K] = {"Q4_K", SUPER_BLOCK, sizeof(block_q4_k), decode_q4_k, NULL, 0},
    [TYPE_Q5_K] = {"Q5_K", SUPER_BLOCK, sizeof(block_q5_k), decode_q5_k, NULL, 0},
    [TYPE_Q6_K] = {"Q6_K", SUPER_BLOCK, sizeof(block_q6_k), decode_q6_k, NULL, 0},
    [TYPE_IQ4_XS] = {"IQ4_XS", SUPER_BLOCK, sizeof(block_iq4_xs), decode_iq4_xs, NULL, 0},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", SUPER_BLOCK, sizeof(block_iq2_xxs), decode_iq2_xxs, NULL, 0},
    [TYPE_IQ2_XS] = {"IQ2_XS", SUPER_BLOCK, sizeof(block_iq2_xs), decode_iq2_xs, NULL, 0},
    [TYPE_IQ2_S] = {"IQ2_S", SUPER_BLOCK, sizeof(block_iq2_s), decode_iq2_s, NULL, 0},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", SUPER_BLOCK, sizeof(block_iq3_xxs), decode_iq3_xxs, NULL, 0},
    [TYPE_IQ3_S] = {"IQ3_S", SUPER_BLOCK, sizeof(block_iq3_s), decode_iq3_s, NULL, 0},
    [TYPE_IQ1_S] = {"IQ1_S", SUPER_BLOCK, sizeof(block_iq1_s), decode_iq1_s, NULL, 0},
    [TYPE_IQ1_M] = {"IQ1_M", SUPER_BLOCK, sizeof(block_iq1_m), decode_iq1_m, NULL, 0},
    [TYPE_NVFP4] = {"NVFP4", NVFP4_BLOCK, sizeof(block_nvfp4), decode_nvfp4, NULL, 4},
    [TYPE_Q6_0] = {"Q6_0", SMALL_BLOCK, sizeof(block_q6_0), decode_q6_0, NULL, 0},
    [TYPE_IQ2_K] = {"IQ2_K", SUPER_BLOCK, sizeof(block_iq2_k), decode_iq2_k, NULL, 0},
    [TYPE_IQ3_K] = {"IQ3_K", SUPER_BLOCK, sizeof(block_iq3_k), decode_iq3_k, NULL, 0},
    [TYPE_IQ4_K] = {"IQ4_K", SUPER_BLOCK, sizeof(block_iq4_k), decode_iq4_k, NULL, 0},
    [TYPE_IQ5_K] = {"IQ5_K", SUPER_BLOCK, sizeof(block_iq5_k), decode_iq5_k, NULL, 0},
    [TYPE_IQ6_K] = {"IQ6_K", SUPER_BLOCK, sizeof(block_iq6_k), decode_iq6_k, NULL, 0},
    [TYPE_IQ2_KS] = {"IQ2_KS", SUPER_BLOCK, sizeof(block_iq2_ks), decode_iq2_ks, NULL, 2},
    [TYPE_IQ3_KS] = {"IQ3_KS", SUPER_BLOCK, sizeof(block_iq3_ks), decode_iq3_ks, NULL, 2},
    [TYPE_IQ4_KS] = {"IQ4_KS", SUPER_BLOCK, sizeof(block_iq4_ks), decode_iq4_ks, NULL, 4},
    [TYPE_IQ5_KS] = {"IQ5_KS", SUPER_BLOCK, sizeof(block_iq5_ks), decode_iq5_ks, NULL, 4},
    [TYPE_IQ4_KSS] = {"IQ4_KSS", SUPER_BLOCK, sizeof(block_iq4_kss), decode_iq4_kss, NULL, 4},
    [TYPE_IQ2_KL] = {"IQ2_KL", SUPER_BLOCK, sizeof(block_iq2_kl), decode_iq2_kl, NULL, 2},
    [TYPE_IQ1_KT] = {"IQ1_KT", SUPER_BLOCK, sizeof(block_iq1_kt), decode_iq1_kt, NULL, 4},
    [TYPE_IQ2_KT] = {"IQ2_KT", SUPER_BLOCK, sizeof(block_iq2_kt), decode_iq2_kt, NULL, 4},
    [TYPE_IQ3_KT] = {"IQ3_KT", SUPER_BLOCK, sizeof(block_iq3_kt), decode_iq3_kt, NULL, 4},
    [TYPE_IQ4_KT] = {"IQ4_KT", SUPER_BLOCK, sizeof(block_iq4_kt), decode_iq4_kt, NULL, 4},
};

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
