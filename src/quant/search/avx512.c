#include "quant/search/tile.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS search_avx512
#define lanes_min _mm512_min_ps
#define lanes_max _mm512_max_ps
#define lanes_sqrt _mm512_sqrt_ps
enum { LANES = 16 };
typedef __m512 lanes;

#include "quant/search/lanes.h"
#endif
