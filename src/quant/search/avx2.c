#include "quant/search/tile.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS search_avx2
#define lanes_min _mm256_min_ps
#define lanes_max _mm256_max_ps
#define lanes_sqrt _mm256_sqrt_ps
enum { LANES = 8 };
typedef __m256 lanes;

#include "quant/search/lanes.h"
#endif
