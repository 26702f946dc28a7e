#include "quant/search/tile.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS search_avx512
#define lesser _mm512_min_ps
#define greater _mm512_max_ps
#define root _mm512_sqrt_ps
enum { LANES = 16 };
typedef __m512 lanes;

#include "quant/search/lanes.h"
#endif
