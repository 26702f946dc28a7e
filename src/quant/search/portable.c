#include <math.h>

#define KERNELS search_portable
#define lanes_min(a, b) choose((a) < (b), a, b)
#define lanes_max(a, b) choose((a) > (b), a, b)
enum { LANES = 4 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), may_alias));

static lanes lanes_sqrt(lanes x) {
    return (lanes){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

#include "quant/search/lanes.h"
