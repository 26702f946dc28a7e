/* Finding a tile's keys in the cache. The shader's push constants have all that this names. */

layout(constant_id = TILE_CONSTANT_SELECTS) const bool IS_SELECTING = false;

/* A key past the last is the last, since other rows of the cache may hold NaN. */
Row cache_row(QueryTile tile, int table, int key) {
    key = min(key, tile.n_keys - 1);
    const uint position = IS_SELECTING ? selected.at[row_of(tile.first) * a.top_k + key] : key;
    return Row(cache + uint(GROUP.z) * a.group_bytes + cache_offset(pages, table, position, PAGE_ROWS, a.row_bytes), a.dims);
}
