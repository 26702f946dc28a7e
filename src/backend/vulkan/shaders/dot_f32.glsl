/* One thread's dot product of a cache row of TYPE with the floats from index `first` on. */
float dot_with_row(ConstVec4s floats, uint first, Row row) {
    const uint n_fours = row.n_values / 4;
    vec4 sums = vec4(0.0);
    [[dont_unroll]] for (uint four = 0; four < n_fours; four += 4) {
        const Subblock values = load_subblock(TYPE, row, four / 4);
        FOR_UNROLLED (i, 4)
            if (four + i < n_fours)
                sums += floats.at[first + four + i] * four_values(TYPE, values, i);
    }
    return sum_of(sums);
}
