#version 460
/* Each row selects its best keys by radix selection, and lists their positions. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstUints sort_keys;
    ConstInts positions;
    Ints selected, counts;
    index_arguments a;
};

shared uint digit_counts[RADIX];
shared uvec2 found_digit; /* It holds the digit, and how many keys with that digit are wanted. */
shared uvec2 subgroup_counts[N_SUBGROUPS];

uint key_at(int index) {
    return sort_keys.at[GROUP.x * a.score_stride + index];
}

/* One subgroup finds the digit at which the counts, from the highest down, reach `n_wanted`. It
 * clears the counts. */
void find_digit(uint n_wanted) {
    const uint n_own = RADIX / SUBGROUP_SIZE, top = RADIX - 1 - THREAD * n_own;
    uint own = 0;
    for (uint i = 0; i < n_own; i++)
        own += digit_counts[top - i];
    uint above = subgroupExclusiveAdd(own);
    for (uint i = 0; i < n_own; i++) {
        const uint count = digit_counts[top - i];
        if (above < n_wanted && n_wanted <= above + count)
            found_digit = uvec2(top - i, n_wanted - above);
        above += count;
        digit_counts[top - i] = 0;
    }
}

/* Finds the lowest sort key that is taken, and how many with that key are. */
void find_cut(out uint lowest, out uint n_lowest, int n_keys) {
    FOR_SHARED_OUT (i, RADIX)
        digit_counts[i] = 0;
    barrier();
    lowest = 0;
    n_lowest = a.max_keys;
    uint known = 0;
    [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
        FOR_SHARED_OUT (i, n_keys)
            if ((key_at(i) & known) == lowest)
                atomicAdd(digit_counts[key_at(i) >> shift & 255U], 1);
        barrier();
        if (gl_SubgroupID == 0)
            find_digit(n_lowest);
        barrier();
        lowest |= found_digit.x << shift;
        n_lowest = found_digit.y;
        known |= 255U << shift;
    }
}

/* The sum over the threads before this one. */
uvec2 sum_before(uvec2 own) {
    uvec2 sum = subgroupExclusiveAdd(own);
    if (gl_SubgroupInvocationID == SUBGROUP_SIZE - 1)
        subgroup_counts[gl_SubgroupID] = sum + own;
    barrier();
    for (uint earlier = 0; earlier < gl_SubgroupID; earlier++)
        sum += subgroup_counts[earlier];
    return sum;
}

void main() {
    const int n_positions = positions.at[GROUP.x] + 1, n_keys = n_positions / a.span;
    const int first = GROUP.x * a.top_k, n_unpooled = n_positions % a.span;
    if (THREAD == 0)
        counts.at[GROUP.x] = min(n_keys, a.max_keys) * a.span + n_unpooled;
    if (n_keys <= a.max_keys) {
        FOR_SHARED_OUT (i, n_positions)
            selected.at[first + i] = i;
        return;
    }
    FOR_SHARED_OUT (i, n_unpooled)
        selected.at[first + a.max_keys * a.span + i] = n_keys * a.span + i;
    uint lowest, n_lowest;
    find_cut(lowest, n_lowest, n_keys);

    /* Each thread lists the chosen keys of its own stretch. */
    const int stretch = ceil_div(n_keys, THREADS), begin = int(THREAD) * stretch;
    const int end = min(begin + stretch, n_keys);
    uvec2 above_and_equal = uvec2(0);
    for (int i = begin; i < end; i++)
        above_and_equal += uvec2(key_at(i) > lowest, key_at(i) == lowest);
    const uvec2 before = sum_before(above_and_equal);
    uint next = first + (before.x + min(before.y, n_lowest)) * a.span, n_equal = before.y;
    for (int i = begin; i < end; i++)
        if (key_at(i) > lowest || (key_at(i) == lowest && n_equal++ < n_lowest))
            for (int t = 0; t < a.span; t++)
                selected.at[next++] = i * a.span + t;
}
