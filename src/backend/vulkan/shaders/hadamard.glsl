/* H32 / sqrt(32) over the values of each eight neighbouring lanes. */
vec4 hadamard(vec4 v) {
    v = vec4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = vec4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);
    FOR_UNROLLED (i, 3) {
        const vec4 other = subgroupShuffleXor(v, 1 << i);
        v = (THREAD & 1 << i) != 0 ? other - v : v + other;
    }
    return v * 0.17677669529663687;
}
