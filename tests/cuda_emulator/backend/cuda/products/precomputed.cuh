/* Stands in for the header of the same name. */
#pragma once

template <class T>
T precomputed(T value) {
    return value;
}

#define precomputed_shared precomputed
