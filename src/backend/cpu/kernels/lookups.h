/* Finds the entries of a grid for the indices in a pair of vectors: by permutes of the whole table,
 * by gathers or by plain loads, whichever the processor does best. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_LOOKUPS_H
#define GLOAM_BACKEND_CPU_KERNELS_LOOKUPS_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/runs.h"

#ifndef HAS_ZIPS
INLINE void zip_bytes(words v[2]) {
    const words first = v[0], second = v[1];
    v[0] = merge_bits(0x00FF00FF, first, second << 8);
    v[1] = merge_bits(0x00FF00FF, first >> 8, second);
}

INLINE void unzip_bytes(words v[2]) {
    zip_bytes(v);
}
#endif

#ifdef HAS_PERMUTES
#include "backend/cpu/kernels/permutes.h"
#else
INLINE bool uses_planes(grid g) {
    (void)g;
    return false;
}

INLINE void permute_planes(words v[2], grid g) {
    (void)v, (void)g;
}
#endif

/* Where a load finds the grid's first entry as its 16-bit part number `part`, among zeros. */
INLINE const uint8_t *shifted_entries(grid g, size_t part) {
    return (const uint8_t *)cpu_grids.spaced + (4 * (size_t)g.first + 3 - part) * sizeof(uint16_t);
}

INLINE uint64_t load_entry(grid g, size_t part, size_t index) {
    uint64_t entry;
    memcpy(&entry, shifted_entries(g, part) + index * sizeof entry, sizeof entry);
    return entry;
}

/* Without `volatile`, the compiler would extract the indices from vectors and insert the entries,
 * which takes longer. */
INLINE void load_entries(words *indices, grid g) {
    typedef volatile uint64_t __attribute__((may_alias)) four_shorts;
    FOR_UNROLLED (size_t i = 0; i < LANES / 2; i++) {
        four_shorts *place = (four_shorts *)indices + i;
        const uint64_t four = *place;
        const uint32_t low = (uint32_t)four, high = (uint32_t)(four >> 32);
        *place = load_entry(g, 0, low & 0xFFFF) | load_entry(g, 1, low >> 16) |
                 load_entry(g, 2, high & 0xFFFF) | load_entry(g, 3, high >> 16);
    }
}

/* Replaces the index in each half of each word by its entry. */
INLINE void look_up_shorts(words v[2], grid g) {
    if (uses_planes(g)) {
        words planes[2] = {v[0], v[1]};
        unzip_bytes(planes);
        permute_planes(planes, g);
        zip_bytes(planes);
        v[0] = planes[0], v[1] = planes[1];
        return;
    }
#ifdef HAS_PERMUTES
    if (g.n_entries <= MOST_PERMUTED_SHORTS) {
        FOR_UNROLLED (int i = 0; i < 2; i++)
            v[i] = permute_shorts(v[i], g);
        return;
    }
#endif
#ifdef HAS_GATHERS
    if (cpu_grids.gathers) {
        FOR_UNROLLED (int i = 0; i < 2; i++)
            v[i] = gather_words(shifted_entries(g, 0), v[i] & 0xFFFF) |
                   gather_words(shifted_entries(g, 1), v[i] >> 16);
        return;
    }
#endif
    FOR_UNROLLED (int i = 0; i < 2; i++)
        load_entries(&v[i], g);
}

/* Makes sure that run j's `n_pairs` of a block's indices have become entries. The look-ups stay two
 * runs ahead: any closer and they make one chain with the arithmetic, while all at once they
 * overlap with none of it. */
INLINE void look_ahead(words (*pairs)[2], ptrdiff_t n_pairs, ptrdiff_t j, grid g) {
    enum { LEAD = 2 };
    if (j == 0)
        FOR_ROLLED (ptrdiff_t i = 0; i < LEAD * n_pairs; i++)
            look_up_shorts(pairs[i], g);
    if (j + LEAD < BLOCK_RUNS)
        FOR_UNROLLED (ptrdiff_t i = 0; i < n_pairs; i++)
            look_up_shorts(pairs[(j + LEAD) * n_pairs + i], g);
}

#endif
