#ifndef GLOAM_QUANT_TENSOR_TYPE_H
#define GLOAM_QUANT_TENSOR_TYPE_H

/* The values are GGUF's type ids. */
typedef enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40, /* In memory, each row starts with the scale that a file has per tensor. */
    /* The rest are ik_llama.cpp's. */
    TYPE_Q6_0 = 133,
    TYPE_IQ2_K = 137,
    TYPE_IQ3_K = 138,
    TYPE_IQ4_K = 139,
    TYPE_IQ5_K = 140,
    TYPE_IQ6_K = 141,
    TYPE_IQ4_KS = 144,
    TYPE_IQ2_KS = 145,
    TYPE_IQ4_KSS = 146,
    TYPE_IQ5_KS = 152,
    TYPE_IQ2_KT = 153,
    TYPE_IQ3_KT = 154,
    TYPE_IQ4_KT = 155,
    TYPE_IQ3_KS = 156,
    TYPE_IQ2_KL = 157,
    TYPE_IQ1_KT = 158,
    TYPE_ID_LIMIT
} tensor_type;

#endif
