/* Where a position's key and gate lie in its sequence's ring, in floats. */
uint64_t ring_offset(pool_arguments a, int table, int position) {
    return uint64_t(table / a.table_length) * uint(a.state_width) + uint(position % a.ring_rows * 2 * a.width);
}
