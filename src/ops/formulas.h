/* The small formulas of ops.h on one row in host memory, in scalar F32. */
#ifndef GLOAM_OPS_FORMULAS_H
#define GLOAM_OPS_FORMULAS_H

#include "ops/ops.h"

enum { HADAMARD_SIZE = 32 };

/* Applies an RMS norm, or copies if the norm has no weight. `out` may be `in`. */
void rms_apply(float *out, const float *in, int32_t n, rms_norm);

/* Rotates the first n_dims values in place. */
void rope_apply(float *values, rope, int32_t position);

/* Computes the cosine and sine of each pair's angle, [n_dims], for the heads of a row to share. */
void rope_turns(float *turns, rope, int32_t position);

/* Works in place, on a multiple of HADAMARD_SIZE values. It is its own inverse, and keeps dot
 * products. */
void hadamard_apply(float *values, int32_t n);

static inline float silu(float z) {
    return z / (1 + expf(-z));
}

static inline float sigmoid(float z) {
    return 1 / (1 + expf(-z));
}

/* Returns silu(gate) * up, with the clamps of ffn.limit. A NaN stays a NaN. */
static inline float clamped_swiglu(float gate, float up, float limit) {
    if (limit == 0)
        return silu(gate) * up;
    return silu(gate > limit ? limit : gate) * (up > limit ? limit : up < -limit ? -limit : up);
}

/* Works in place. */
void softmax_apply(float *scores, size_t n);

/* Writes the indices of the min(k, n) highest scores in ascending order, and returns how many. A
 * tie goes to the lower index, and NaN counts as the lowest score. It takes linear time. */
int32_t select_top(int32_t *indices, const float *scores, int32_t n, int32_t k);

/* Fills the slots of `row` from its router products, [n_experts]. */
void route_choose(const route_op *, int32_t row, const float *products);

/* Chooses the token of `row`. */
void sample_choose(const sample_op *, int32_t row);

/* Turns the products of a row's streams with the weights, [N_MIXING], into its coefficients.
 * `squares` is the sum of the streams' squares. */
void streams_coefficients(float *mixing, const streams_op *, float squares);

/* Computes the key that is stored for `row`, [cache.width], before it is encoded. */
void index_key(float *key, const index_op *, int32_t row);
void attend_latent(float *latent, const attend_op *, int32_t row);

/* Computes the key of the pool that `row` completes, at the start of `keys`, which has room for
 * [POOL_SIZE, cache.width]. All keys must be made before the state is updated. */
void index_pool_key(float *keys, const index_op *, int32_t row);
void index_update_state(const index_op *, int32_t n_rows);

/* These return how many positions share one of the indexer's keys, and the most keys that a row
 * selects. */
static inline int32_t index_key_span(const index_op *index) {
    return index->cache.pooled ? POOL_SIZE : 1;
}

static inline int32_t index_most_keys(const index_op *index) {
    return index->selected.top_k / index_key_span(index) - index->cache.pooled;
}

/* Fills the selection of `row` from its keys' scores, which are not read if all keys fit. */
void index_select(const index_op *, int32_t row, const float *scores);

/* Computes one head's query, [cache.width], ready for its products with the keys. */
void index_query(float *query, const index_op *, int32_t row, int32_t head);

/* These are for grouped attention, and take the row's rope_turns. The first computes what is
 * stored, [cache.width], and the second all queries, [n_heads, head_dims]. */
void grouped_entry(float *entry, const grouped_op *, int32_t row, const float *turns);
void grouped_queries(float *queries, const grouped_op *, int32_t row, const float *turns);

/* Applies all steps to the heads of `row`. */
void epilogue_apply(const epilogue_op *, int32_t row);

/* Returns the address of `position` in the cache of the sequence of `row`. */
static inline void *cache_row(const cache_rows *cache, const row_places *places, int32_t row,
                              int32_t position) {
    const size_t page = (size_t)places->pages[places->tables[row] + position / PAGE_ROWS];
    const size_t index = page * PAGE_ROWS + position % PAGE_ROWS;
    return (char *)cache->data + (cache->pooled ? index / POOL_SIZE : index) * cache->row_bytes;
}

/* Returns whether this position has a cache row. In a pooled cache, only a pool's last has. */
static inline bool cache_stores_at(const cache_rows *cache, int32_t position) {
    return !cache->pooled || position % POOL_SIZE == POOL_SIZE - 1;
}

/* Encodes `values` at the position of `row`, and may overwrite them. */
void cache_store(const cache_rows *, const row_places *, int32_t row, float *values);

/* Decodes `position` of the sequence of `row`. */
void cache_load(float *values, const cache_rows *, const row_places *, int32_t row,
                int32_t position);

#endif
