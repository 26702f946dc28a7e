/* Decoders that a kernel never runs still cost it registers and time. So it is compiled for a few
 * sets of tensor types, and a launch takes the narrowest that serves. The bits are the same. */
#pragma once

#include <type_traits>

#include "backend/cuda/warp.cuh"

/* Each type's id is its bit, and the high ids share the last. */
using TypeSet = uint32_t;
constexpr TypeSet ANY_TYPE = ~0U;

HOST_DEVICE constexpr TypeSet only(tensor_type type) {
    return 1U << MIN((int)type, 31);
}

/* pick(set) returns the instance of a kernel for set.value. This returns the one for the first of
 * these sets that has all the needed types, or else the one for any type. */
template <TypeSet FIRST = ANY_TYPE, TypeSet... OTHERS, class Pick>
auto instance_for(TypeSet needed, Pick pick) {
    if constexpr (FIRST != ANY_TYPE)
        if (needed & ~FIRST)
            return instance_for<OTHERS...>(needed, pick);
    return pick(std::integral_constant<TypeSet, FIRST>());
}
