#version 460
/* Keeps a row's key and gate in the ring, unless a later row takes its place. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t state;
    ConstFloats keys, gates;
    ConstInts positions, tables;
    pool_arguments a;
};

#include "pools.glsl"

void main() {
    const int row = GROUP.x, later = row + a.ring_rows;
    if (later < a.n_rows && tables.at[later] == tables.at[row])
        return;
    Floats kept = Floats(state + 4 * ring_offset(a, tables.at[row], positions.at[row]));
    FOR_SHARED_OUT (i, a.width) {
        kept.at[i] = keys.at[row * a.width + i];
        kept.at[a.width + i] = gates.at[row * a.width + i];
    }
}
