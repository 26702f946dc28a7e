#include "ops/formulas.h"

#include <string.h>

#include "ops/states.h"

void rms_apply(float *out, const float *in, int32_t n, rms_norm norm) {
    if (!norm.weight) {
        memmove(out, in, n * sizeof *out);
        return;
    }
    float squares = 0;
    for (int32_t i = 0; i < n; i++)
        squares += in[i] * in[i];
    const float scale = 1 / sqrtf(squares / (float)n + norm.eps);
    for (int32_t i = 0; i < n; i++)
        out[i] = in[i] * scale * norm.weight[i];
}

void rope_apply(float *values, rope rotary, int32_t position) {
    for (int32_t i = 0; i < rotary.n_dims; i += 2) {
        const float angle = (float)position * rotary.frequencies[i / 2];
        const float cosine = cosf(angle), sine = sinf(angle);
        const float u = values[i], v = values[i + 1];
        values[i] = u * cosine - v * sine;
        values[i + 1] = u * sine + v * cosine;
    }
}

void rope_turns(float *turns, rope rotary, int32_t position) {
    for (int32_t i = 0; i < rotary.n_dims; i++)
        turns[i] = i % 2 == 0;
    rope_apply(turns, rotary, position);
}

void softmax_apply(float *scores, size_t n) {
    float highest = -INFINITY, total = 0;
    for (size_t i = 0; i < n; i++)
        highest = fmaxf(highest, scores[i]);
    for (size_t i = 0; i < n; i++) {
        scores[i] = expf(scores[i] - highest);
        total += scores[i];
    }
    for (size_t i = 0; i < n; i++)
        scores[i] /= total;
}

void hadamard_apply(float *values, int32_t n) {
    for (int32_t stride = 1; stride < HADAMARD_SIZE; stride *= 2)
        for (int32_t first = 0; first < n; first += 2 * stride)
            for (int32_t i = first; i < first + stride; i++) {
                const float u = values[i], v = values[i + stride];
                values[i] = u + v;
                values[i + stride] = u - v;
            }
    for (int32_t i = 0; i < n; i++)
        values[i] *= 1 / sqrtf(HADAMARD_SIZE);
}

/* Returns an integer that sorts as the score does. */
static uint32_t rank_of(float score) {
    if (isnan(score))
        return 0;
    score += 0.0F; /* This turns -0 into +0. */
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

int32_t select_top(int32_t *indices, const float *scores, int32_t n, int32_t k) {
    /* Finds the lowest rank that is taken, a byte at a time, and how many of that rank. */
    uint32_t lowest = 0, known = 0;
    int32_t n_lowest = k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t counts[256] = {0};
        for (int32_t i = 0; i < n; i++) {
            const uint32_t rank = rank_of(scores[i]);
            if ((rank & known) == lowest)
                counts[rank >> shift & 255]++;
        }
        uint32_t digit = 255;
        while (digit > 0 && counts[digit] < n_lowest)
            n_lowest -= counts[digit--];
        lowest |= digit << shift;
        known |= 255U << shift;
    }
    int32_t count = 0;
    for (int32_t i = 0; i < n; i++) {
        const uint32_t rank = rank_of(scores[i]);
        if (rank > lowest || (rank == lowest && n_lowest-- > 0))
            indices[count++] = i;
    }
    return count;
}

static void route_scores(float *scores, const route_op *route, const float *products) {
    for (int32_t e = 0; e < route->n_experts; e++)
        scores[e] = route->softmax ? products[e] : sigmoid(products[e]);
    if (route->softmax)
        softmax_apply(scores, route->n_experts);
}

void route_choose(const route_op *route, int32_t row, const float *products) {
    const int32_t n_slots = route->routes.n_slots;
    int32_t *experts = route->routes.experts + (size_t)row * n_slots;
    float *weights = route->routes.weights + (size_t)row * n_slots;
    float scores[MAX_EXPERTS] = {0};
    route_scores(scores, route, products);
    int64_t ranks[MAX_EXPERTS] = {0}; /* A rank becomes -1 once it is taken. */
    for (int32_t e = 0; e < route->n_experts; e++)
        ranks[e] = rank_of(scores[e] + (route->bias ? route->bias[e] : 0));

    float total = 0;
    for (int32_t slot = 0; slot < n_slots; slot++) {
        int32_t best = 0;
        for (int32_t e = 1; e < route->n_experts; e++)
            if (ranks[e] > ranks[best])
                best = e;
        ranks[best] = -1;
        experts[slot] = best;
        weights[slot] = scores[best];
        total += weights[slot];
    }
    for (int32_t slot = 0; slot < n_slots; slot++) {
        const float share = weights[slot] / (total + 1e-20F);
        weights[slot] = route->scale * (route->normalize ? share : weights[slot]);
        if (share < route->min_share) {
            experts[slot] = NO_EXPERT;
            weights[slot] = 0;
        }
    }
}

static float probability_of(int32_t token, const float *logits, int32_t n) {
    float highest = -INFINITY;
    for (int32_t i = 0; i < n; i++)
        highest = logits[i] > highest ? logits[i] : highest;
    double total = 0;
    for (int32_t i = 0; i < n; i++)
        total += expf(logits[i] - highest);
    return expf(logits[token] - highest) / (float)total;
}

void sample_choose(const sample_op *sample, int32_t row) {
    const float *logits = sample->logits + (size_t)row * sample->stride;
    const int32_t n = sample->n_candidates;
    const int32_t token = sampling_choose(logits, n, &sample->how[row], sample->positions[row]);
    sample->tokens[row] = token;
    if (sample->probabilities)
        sample->probabilities[row] =
            token == TOKEN_NOT_FINITE ? 0 : probability_of(token, logits, n);
}

/* Divides each line of C by its sum. A line's values lie `along` apart, and the lines `across`. */
static void balance(float *c, size_t along, size_t across, float eps) {
    for (float *line = c; line < c + N_STREAMS * across; line += across) {
        float total = 0;
        for (size_t i = 0; i < N_STREAMS; i++)
            total += line[i * along];
        for (size_t i = 0; i < N_STREAMS; i++)
            line[i * along] /= total + eps;
    }
}

void streams_coefficients(float *mixing, const streams_op *o, float squares) {
    const float factor = 1 / sqrtf(squares / (float)(N_STREAMS * o->width) + o->rms_eps);
    for (size_t i = 0; i < N_MIXING; i++)
        mixing[i] = mixing[i] * factor * o->scales[i < MIXING_C ? i / N_STREAMS : 2] + o->bias[i];
    float *c = mixing + MIXING_C;
    for (size_t i = 0; i < N_STREAMS; i++) {
        mixing[MIXING_PRE + i] = sigmoid(mixing[MIXING_PRE + i]) + o->eps;
        mixing[MIXING_POST + i] = 2 * sigmoid(mixing[MIXING_POST + i]);
        softmax_apply(c + i * N_STREAMS, N_STREAMS);
    }
    for (size_t i = MIXING_C; i < N_MIXING; i++)
        mixing[i] += o->eps;
    for (int32_t i = 0; i < o->n_iterations; i++) {
        if (i > 0)
            balance(c, 1, N_STREAMS, o->eps);
        balance(c, N_STREAMS, 1, o->eps);
    }
}

static void normalize_key(float *key, const float *in, const index_op *index) {
    const int32_t width = index->cache.width;
    float total = 0;
    for (int32_t i = 0; i < width; i++)
        total += in[i];
    for (int32_t i = 0; i < width; i++)
        key[i] = in[i] - total / (float)width;
    rms_apply(key, key, width, (rms_norm){index->key_weight, index->key_eps});
    for (int32_t i = 0; i < width; i++)
        key[i] += index->key_bias[i];
}

void index_key(float *key, const index_op *index, int32_t row) {
    normalize_key(key, index->keys + (size_t)row * index->cache.width, index);
    rope_apply(key, index->rope, index->places.positions[row]);
}

static float *ring_row(const index_op *index, int32_t row, int32_t position) {
    return state_of_row(&index->state, &index->places, row) +
           (size_t)(position % pool_ring_rows(index->state.undo_rows)) * 2 * index->cache.width;
}

void index_pool_key(float *keys, const index_op *index, int32_t row) {
    const size_t width = index->cache.width;
    const float *gates[POOL_SIZE];
    bool is_in_pass = true;
    for (int32_t back = 0; back < POOL_SIZE; back++) {
        const float *kept = ring_row(index, row, index->places.positions[row] - back);
        const size_t t = POOL_SIZE - 1 - back;
        normalize_key(keys + t * width, is_in_pass ? index->keys + (row - back) * width : kept,
                      index);
        gates[t] = is_in_pass ? index->gates + (row - back) * width : kept + width;
        is_in_pass = is_in_pass && !starts_segment(&index->places, row - back);
    }
    for (size_t i = 0; i < width; i++) {
        float shares[POOL_SIZE], sum = 0;
        for (size_t t = 0; t < POOL_SIZE; t++)
            shares[t] = gates[t][i] + index->gate_bias[t * width + i];
        softmax_apply(shares, POOL_SIZE);
        for (size_t t = 0; t < POOL_SIZE; t++)
            sum += shares[t] * keys[t * width + i];
        keys[i] = sum;
    }
}

void index_update_state(const index_op *index, int32_t n_rows) {
    const size_t width = index->cache.width;
    for (int32_t r = 0; r < n_rows; r++) {
        float *kept = ring_row(index, r, index->places.positions[r]);
        memcpy(kept, index->keys + r * width, width * sizeof *kept);
        memcpy(kept + width, index->gates + r * width, width * sizeof *kept);
    }
}

void index_select(const index_op *index, int32_t row, const float *scores) {
    int32_t *positions = index->selected.positions + (size_t)row * index->selected.top_k;
    const int32_t length = index->places.positions[row] + 1, span = index_key_span(index);
    const int32_t n_keys = length / span, n_most = index_most_keys(index);
    int32_t count = 0, next = 0;
    if (n_keys > n_most) {
        count = span * select_top(positions, scores, n_keys, n_most);
        for (int32_t i = count - 1; span > 1 && i >= 0; i--)
            positions[i] = positions[i / span] * span + i % span;
        next = n_keys * span;
    }
    while (next < length)
        positions[count++] = next++;
    index->selected.counts[row] = count;
}

void index_query(float *query, const index_op *index, int32_t row, int32_t head) {
    const size_t width = index->cache.width;
    memcpy(query, index->queries + ((size_t)row * index->n_heads + head) * width,
           width * sizeof *query);
    rope_apply(query, index->rope, index->places.positions[row]);
}

void attend_latent(float *latent, const attend_op *attend, int32_t row) {
    const size_t width = attend->cache.width;
    const int32_t rank = attend->cache.width - attend->rope.n_dims;
    memcpy(latent, attend->latents + row * width, width * sizeof *latent);
    rms_apply(latent, latent, rank, attend->latent_norm);
    rope_apply(latent + rank, attend->rope, attend->places.positions[row]);
}

/* Computes head `head` of the `n_heads` in a row, and rotates it unless `turns` is NULL. */
static void grouped_head(float *out, const grouped_op *grouped, const head_inputs *from,
                         size_t n_heads, size_t row, size_t head, const float *turns) {
    const size_t n = grouped->head_dims, n_pairs = turns ? grouped->rope.n_dims / 2 : 0;
    const float *in = from->in + (row * n_heads + head) * n;
    for (size_t i = 0; i < n; i++)
        out[i] = in[i] + (from->bias ? from->bias[head * n + i] : 0);
    rms_apply(out, out, grouped->head_dims, from->norm);
    const size_t step = grouped->rope_halves ? 1 : 2, apart = grouped->rope_halves ? n_pairs : 1;
    for (size_t i = 0; i < n_pairs; i++) {
        const float u = out[i * step], v = out[i * step + apart];
        out[i * step] = u * turns[2 * i] - v * turns[2 * i + 1];
        out[i * step + apart] = u * turns[2 * i + 1] + v * turns[2 * i];
    }
}

void grouped_entry(float *entry, const grouped_op *grouped, int32_t row, const float *turns) {
    const size_t n_groups = grouped->n_groups, n = grouped->head_dims;
    for (size_t g = 0; g < n_groups; g++) {
        grouped_head(entry + 2 * g * n, grouped, &grouped->keys, n_groups, row, g, turns);
        grouped_head(entry + (2 * g + 1) * n, grouped, &grouped->values, n_groups, row, g, NULL);
    }
}

void grouped_queries(float *queries, const grouped_op *grouped, int32_t row, const float *turns) {
    const size_t n_heads = grouped->n_heads, n = grouped->head_dims;
    for (size_t h = 0; h < n_heads; h++)
        grouped_head(queries + h * n, grouped, &grouped->queries, n_heads, row, h, turns);
}

static void epilogue_norm(float *head, const epilogue_op *o) {
    const int32_t n = o->head_dims;
    float total = 0;
    for (int32_t i = 0; o->norm_bias && i < n; i++)
        total += head[i];
    for (int32_t i = 0; o->norm_bias && i < n; i++)
        head[i] -= total / (float)n;
    rms_apply(head, head, n, o->norm);
    for (int32_t i = 0; o->norm_bias && i < n; i++)
        head[i] += o->norm_bias[i];
}

void epilogue_apply(const epilogue_op *o, int32_t row) {
    const size_t n = o->head_dims, width = o->n_heads * n;
    float *x = o->x + row * width;
    for (size_t i = 0; o->bias && i < width; i++)
        x[i] += o->bias[i];
    for (float *head = x; head < x + width; head += n) {
        if (o->norm.weight)
            epilogue_norm(head, o);
        for (size_t i = 0; o->rotations && i < n / 2; i++) {
            const float cosine = o->rotations[row * n + 2 * i];
            const float sine = o->rotations[row * n + 2 * i + 1];
            const float u = head[i], v = head[i + n / 2];
            head[i] = u * cosine - v * sine;
            head[i + n / 2] = u * sine + v * cosine;
        }
    }
    for (size_t i = 0; o->gelu && i < width; i++)
        x[i] *= 0.5F * (1 + erff(x[i] * sqrtf(0.5F)));
    for (size_t i = 0; o->gates && i < width; i++) {
        const float gate = o->gates[row * width + i] + (o->gate_bias ? o->gate_bias[i] : 0);
        x[i] = clamped_swiglu(gate, x[i], o->limit);
    }
}

void cache_store(const cache_rows *cache, const row_places *places, int32_t row, float *values) {
    if (cache->rotated)
        hadamard_apply(values, cache->width);
    void *stored = cache_row(cache, places, row, places->positions[row]);
    quant_format_of(cache->type)->encode(stored, values, cache->width);
}

void cache_load(float *values, const cache_rows *cache, const row_places *places, int32_t row,
                int32_t position) {
    const void *stored = cache_row(cache, places, row, position);
    quant_format_of(cache->type)->decode(values, stored, cache->width);
    if (cache->rotated)
        hadamard_apply(values, cache->width);
}
