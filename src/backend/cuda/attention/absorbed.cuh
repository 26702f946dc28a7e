/* What the two prefill kernels of the absorbed form share. A block takes a tile of queries through
 * all of their keys, so a row's bits do not depend on its chunk. */
#pragma once

#include "backend/cuda/attention/attention.cuh"

constexpr int MMA_QUERIES = 32, WGMMA_QUERIES = 64; /* The queries in a tile. */

struct AbsorbedAttention : Attention {
    AbsorbedAttention(Scratch &scratch, const op &o)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes,
                    o.attend.cache.width - o.attend.rope.n_dims) {
        queries = scratch.take<Half>((size_t)n_rows * n_heads * cache.width);
    }

    DEVICE Half *query_at(int row, int head, int column) const {
        return queries + ((size_t)row * n_heads + head) * cache.width + column;
    }

    /* Without a selection all rows see the same keys, so a tile of queries may span rows. */
    HOST_DEVICE bool is_causal() const {
        return !selected.positions;
    }
    HOST_DEVICE int n_tiles(int tile_queries) const {
        return is_causal() ? CEIL_DIV(n_rows * n_heads, tile_queries)
                           : n_rows * CEIL_DIV(n_heads, tile_queries);
    }
};

struct QueryRange {
    int first_query, n_queries;

    DEVICE QueryRange(const AbsorbedAttention &a, int tile_queries, int tile) {
        if (a.is_causal()) {
            first_query = tile * tile_queries;
            n_queries = min(tile_queries, a.n_rows * a.n_heads - first_query);
        } else {
            const int per_row = CEIL_DIV(a.n_heads, tile_queries);
            const int first_head = tile % per_row * tile_queries;
            first_query = tile / per_row * a.n_heads + first_head;
            n_queries = min(tile_queries, a.n_heads - first_head);
        }
    }

    DEVICE int last_row(const AbsorbedAttention &a) const {
        return (first_query + n_queries - 1) / a.n_heads;
    }
};

/* A tile of queries, and their keys. Later tiles have more of those. */
struct AttentionTile : QueryRange, KeyRange {
    DEVICE AttentionTile(const AbsorbedAttention &attention, int tile_queries, int tile)
        : QueryRange(attention, tile_queries, tile),
          KeyRange(attention, last_row(attention), 0, INT32_MAX) {}

    /* One past the last key that this query of the tile may see. */
    DEVICE int limit(int query) const {
        const int row = (first_query + min(query, n_queries - 1)) / a.n_heads;
        return positions ? end_key : min(end_key, a.places.positions[row] + 1);
    }

    /* Eight threads start bringing a cache row into a tile, as F16, with zeros for what is not. */
    template <int ROWS>
    DEVICE void load(SharedTile<ROWS> tile, int row, const uint8_t *from, int width) const {
        const int index = threadIdx.x % 8;
        if (a.cache.type == TYPE_F16) {
#pragma unroll
            for (int slab = 0; slab < MOST_SLABS; slab++) {
                const int column = slab * SLAB_COLUMNS + index * 8;
                const bool valid = from && column < width;
                copy_async(tile.piece(slab, row, index),
                           valid ? from + column * sizeof(Half) : a.cache.data, valid);
            }
            return;
        }
        decode_cache_row(a.cache, from, width, [&](int slab, uint4 values) {
            *(uint4 *)tile.piece(slab, row, index) = values;
        });
    }

    /* The block starts bringing its queries into a tile, with zeros for what is not. */
    template <int ROWS>
    DEVICE void load_queries(SharedTile<ROWS> tile, int width) const {
        for (int query = threadIdx.x / 8; query < ROWS; query += 32) {
            const Half *from =
                a.queries + (size_t)(first_query + min(query, n_queries - 1)) * width;
#pragma unroll
            for (int slab = 0; slab < MOST_SLABS; slab++) {
                const int column = slab * SLAB_COLUMNS + threadIdx.x % 8 * 8;
                copy_async(tile.piece(slab, query, threadIdx.x % 8),
                           from + (column < width ? column : 0),
                           query < n_queries && column < width);
            }
        }
    }

    DEVICE Half *mix_of(int query) const {
        return a.mixes + (size_t)(first_query + query) * a.rank;
    }
};

void launch_absorbed_mma(Device &, const AbsorbedAttention &);
/* It needs latents of MOST_RANK values. */
void launch_absorbed_wgmma(Device &, const AbsorbedAttention &);
