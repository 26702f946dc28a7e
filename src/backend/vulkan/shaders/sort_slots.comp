#version 460
/* One workgroup sorts the slots by expert, and cuts each expert's into tiles. Their order within an
 * expert varies, and no result depends on it. */
#include "common.glsl"

ARRAY_TYPES(Tiles, slot_tile, 4)

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstInts experts;
    Tiles tiles;
    Ints sorted_slots;
    sorting_arguments a;
};

shared int counts[MAX_EXPERTS];

/* One subgroup does this. Each expert's count becomes the place of its first slot. */
void list_tiles() {
    int n_slots = 0, n_tiles = 0;
    for (int base = 0; base < a.n_experts; base += SUBGROUP_SIZE) {
        const int expert = base + int(THREAD), count = expert < a.n_experts ? counts[expert] : 0;
        const int n_own = ceil_div(count, a.tile_rows);
        const int first = n_slots + subgroupExclusiveAdd(count);
        const int first_tile = n_tiles + subgroupExclusiveAdd(n_own);
        n_slots += subgroupAdd(count);
        n_tiles += subgroupAdd(n_own);
        if (expert < a.n_experts)
            counts[expert] = first;
        for (int i = 0; i < n_own; i++)
            tiles.at[first_tile + i] =
                slot_tile(expert, first + i * a.tile_rows, min(count - i * a.tile_rows, a.tile_rows));
    }
    for (int i = n_tiles + int(THREAD); i < a.n_tiles; i += SUBGROUP_SIZE)
        tiles.at[i] = slot_tile(0, 0, 0);
}

void main() {
    FOR_SHARED_OUT (expert, a.n_experts)
        counts[expert] = 0;
    barrier();
    FOR_SHARED_OUT (slot, a.n_slots)
        if (experts.at[slot] != NO_EXPERT)
            atomicAdd(counts[experts.at[slot]], 1);
    barrier();
    if (gl_SubgroupID == 0)
        list_tiles();
    barrier();
    FOR_SHARED_OUT (slot, a.n_slots)
        if (experts.at[slot] != NO_EXPERT)
            sorted_slots.at[atomicAdd(counts[experts.at[slot]], 1)] = slot;
}
