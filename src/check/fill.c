/* Fills a case with seeded random contents. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "ops/formulas.h"
#include "quant/synthetic.h"

enum {
    NAN_BYTE = 0xFF,     /* It is a NaN as F32, F16 and BF16, and so as any block's scale. */
    UNSET_BYTE = 0xEE,   /* No integer result consists of this byte. */
    LONGER_BY = 2500,    /* max_length can be raised this much, which is past the real top_k. */
    N_SOURCE_ROWS = 5,   /* A gather chooses among this many rows. */
    N_DISTINCT_TIED = 3, /* Tied keys and router rows take this many different values. */
    OUTLIER_SPACING = 128,
    OUTLIER_SIZE = 40,
    UNUSED_PAGE = 0 /* No sequence owns it. Entries past a sequence's end point to it. */
};

typedef struct {
    const check_case *spec;
    op *op;
    op_layout layout;
    uint64_t rng;
} filler;

static bool has(const filler *f, case_trait trait) {
    return f->spec->traits & trait;
}

static int32_t below(filler *f, int32_t bound) {
    return (int32_t)(random_next(&f->rng) % (uint64_t)bound);
}

static void set_all(const float *values, size_t n, float value) {
    for (size_t i = 0; i < n; i++)
        ((float *)values)[i] = value;
}

static void scale_all(const float *values, size_t n, float factor) {
    for (size_t i = 0; i < n; i++)
        ((float *)values)[i] *= factor;
}

/* Inputs have variance 1. */
static void fill_buffer(filler *f, const op_buffer *buffer) {
    const bool floats = buffer->properties & (BUFFER_FLOATS | BUFFER_STATE);
    memset(buffer_row(f->op, buffer, 0), floats ? NAN_BYTE : UNSET_BYTE, buffer_bytes(buffer));
    for (size_t r = 0; floats && buffer->properties & BUFFER_READ && r < buffer->n_rows; r++) {
        float *row = buffer_row(f->op, buffer, r);
        for (size_t i = 0; i < buffer->row_bytes / sizeof *row; i++)
            row[i] = sqrtf(3) * random_signed(&f->rng);
    }
}

static bool is_outlier(const filler *f, size_t column) {
    return has(f, TRAIT_OUTLIERS) && column % OUTLIER_SPACING == 5;
}

static void shape_main_input(filler *f, const op_buffer *input) {
    const size_t width = input->row_bytes / sizeof(float);
    const float size = has(f, TRAIT_HUGE) ? 4e5F : has(f, TRAIT_HUGE_PRODUCTS) ? 2e3F : 1;
    for (size_t r = 0; r < input->n_rows; r++) {
        float *row = buffer_row(f->op, input, r);
        /* Rows differ in size, so that using one row's norm or scale for another is caught. */
        scale_all(row, width, size * (0.5F + 0.4F * (float)(r % 5)));
        for (size_t i = 0; i < width; i++)
            row[i] *= is_outlier(f, i) ? OUTLIER_SIZE : 1;
        if (has(f, TRAIT_SUM_131072))
            set_all(row, width, 32);
        if (has(f, TRAIT_NAN) && r == input->n_rows - 1)
            row[width / 3] = NAN;
    }
}

static int32_t first_row(const check_case *c, int32_t sequence) {
    return sequence * c->shape.n_rows / c->n_sequences;
}

/* Unless they share a prefix, the second sequence is new, and the others end anywhere in a page. */
static int32_t first_position(const check_case *c, int32_t sequence) {
    if (c->traits & TRAIT_SHARED_PREFIX)
        return c->depth - sequence * c->depth / (4 * c->n_sequences);
    if (sequence < 2)
        return sequence ? 0 : c->depth;
    return (int32_t)(random_at((uint64_t)c->depth, (uint64_t)sequence) % (c->depth + 1U));
}

static int32_t end_position(const check_case *c, int32_t sequence) {
    return first_position(c, sequence) + first_row(c, sequence + 1) - first_row(c, sequence);
}

static int32_t table_entries(const check_case *c) {
    return CEIL_DIV(c->depth + c->shape.n_rows + LONGER_BY, PAGE_ROWS);
}

static op_extent extent_of(const check_case *c) {
    size_t n_pages = 1;
    for (int32_t s = 0; s < c->n_sequences; s++)
        n_pages += CEIL_DIV(end_position(c, s), PAGE_ROWS);
    const cache_rows *cache = op_cache(&c->shape);
    return (op_extent){.n_page_entries = (size_t)c->n_sequences * table_entries(c),
                       .n_cache_rows =
                           n_pages * PAGE_ROWS / (cache && cache->pooled ? POOL_SIZE : 1),
                       .n_states = c->n_sequences,
                       .n_source_rows = N_SOURCE_ROWS};
}

static void shuffle_pages(filler *f, int32_t *pages, int32_t n_entries) {
    for (int32_t i = 0; i < n_entries; i++) {
        if (pages[i] == UNUSED_PAGE)
            continue;
        int32_t other = below(f, n_entries);
        while (pages[other] == UNUSED_PAGE)
            other = below(f, n_entries);
        const int32_t page = pages[i];
        pages[i] = pages[other];
        pages[other] = page;
    }
}

static void fill_places(filler *f, row_places *places) {
    const check_case *c = f->spec;
    for (int32_t s = 0; s < c->n_sequences; s++) {
        const int32_t table = s * table_entries(c), end = end_position(c, s);
        for (int32_t r = first_row(c, s), p = first_position(c, s); p < end; r++, p++) {
            ((int32_t *)places->positions)[r] = has(f, TRAIT_UNMASKED) ? end - 1 : p;
            ((int32_t *)places->tables)[r] = table;
        }
        places->max_length = MAX(places->max_length, end);
    }
}

/* A new sequence's state holds NaN. */
static void fill_states(filler *f, state_rows *state) {
    state->table_length = table_entries(f->spec);
    for (int32_t s = 0; s < f->spec->n_sequences; s++)
        if (first_position(f->spec, s) == 0)
            set_all(state->data + (size_t)s * state->width, state->width, NAN);
}

/* Of every four sequences, one has no page in common with the one before it, one has some, and two
 * have all of their whole pages. */
static void share_pages(int32_t *pages, const check_case *c) {
    for (int32_t s = 1; s < c->n_sequences; s++) {
        const int32_t n_shared = first_position(c, s) / PAGE_ROWS * MIN(s % 4, 2) / 2;
        int32_t *own = pages + (size_t)s * table_entries(c);
        memcpy(own, own - table_entries(c), n_shared * sizeof *own);
    }
}

static void fill_pages(filler *f, const row_places *places, const rope *turn) {
    const check_case *c = f->spec;
    int32_t *pages = (int32_t *)places->pages, next_page = UNUSED_PAGE + 1;
    for (int32_t s = 0; s < c->n_sequences; s++)
        for (int32_t i = 0; i < table_entries(c); i++)
            pages[s * table_entries(c) + i] =
                i * PAGE_ROWS < end_position(c, s) ? next_page++ : UNUSED_PAGE;
    shuffle_pages(f, pages, c->n_sequences * table_entries(c));
    if (has(f, TRAIT_SHARED_PREFIX))
        share_pages(pages, c);
    for (int32_t i = 0; i < turn->n_dims / 2; i++)
        ((float *)turn->frequencies)[i] = powf(1e6F, -2.0F * (float)i / (float)turn->n_dims);
}

static void fill_cache_row(filler *f, int32_t row, int32_t position) {
    const cache_rows *cache = f->layout.cache;
    unsigned char *blocks = cache_row(cache, f->layout.places, row, position);
    uint64_t tied = (uint64_t)below(f, N_DISTINCT_TIED);
    if (blocks[0] == NAN_BYTE) /* Otherwise another row's selection has filled it already. */
        quant_fill_random(blocks, cache->type, cache->width, 1,
                          has(f, TRAIT_TIES) ? &tied : &f->rng);
}

/* Only rows that the operation may read, and does not store itself, get values. */
static void fill_history(filler *f, bool stores, const selection *selected) {
    const check_case *c = f->spec;
    for (int32_t s = 0; s < c->n_sequences; s++) {
        const int32_t end = stores ? first_position(c, s) : end_position(c, s);
        for (int32_t p = 0; !selected && p < end; p++)
            if (cache_stores_at(f->layout.cache, p))
                fill_cache_row(f, first_row(c, s), p);
        for (int32_t r = first_row(c, s); selected && r < first_row(c, s + 1); r++) {
            const int32_t *positions = selected->positions + (size_t)r * selected->top_k;
            for (int32_t i = 0; i < selected->counts[r] && positions[i] < end; i++)
                fill_cache_row(f, r, positions[i]);
        }
    }
}

static void fill_selection(filler *f, const selection *selected, const int32_t *positions) {
    for (int32_t r = 0; r < f->op->n_rows; r++) {
        const int32_t n_keys = positions[r] + 1, most = MIN(selected->top_k, n_keys);
        const int32_t count = has(f, TRAIT_FEW_SELECTED) ? 1 + below(f, most) : most;
        int32_t *chosen = selected->positions + (size_t)r * selected->top_k;
        for (int32_t p = 0, n = 0; n < count; p++)
            if (below(f, n_keys - p) < count - n)
                chosen[n++] = p;
        selected->counts[r] = count;
    }
}

static void fill_route(filler *f, const route_op *o) {
    const size_t width = o->width;
    float *router = (float *)o->router, *bias = (float *)o->bias;
    scale_all(router, o->n_experts * width, 1 / sqrtf((float)width));
    for (int32_t e = 0; e < o->n_experts; e++) {
        if (has(f, TRAIT_TIES) && e >= N_DISTINCT_TIED)
            memcpy(router + e * width, router + e % N_DISTINCT_TIED * width, width * sizeof(float));
        if (has(f, TRAIT_CLOSE_BIASES))
            set_all(router + e * width, width, 0);
        if (has(f, TRAIT_FALLING_LOGITS))
            set_all(router + e * width, width, (float)(2 - e) / (float)width);
        if (bias)
            bias[e] = 7 + (has(f, TRAIT_CLOSE_BIASES) ? 0.0005F * (float)e : 0.05F * bias[e]);
    }
    if (has(f, TRAIT_FALLING_LOGITS))
        set_all(o->in, f->op->n_rows * width, 1);
}

static bool names(const int32_t *experts, size_t n, int32_t expert) {
    for (size_t i = 0; i < n; i++)
        if (experts[i] == expert)
            return true;
    return false;
}

static void fill_routes(filler *f, const routing *routes, int32_t n_experts) {
    const bool skewed = has(f, TRAIT_SKEWED);
    for (size_t r = 0; routes->n_slots && r < (size_t)f->op->n_rows; r++) {
        int32_t *experts = routes->experts + r * routes->n_slots;
        float *weights = routes->weights + r * routes->n_slots;
        for (int32_t slot = 0; slot < routes->n_slots; slot++) {
            /* When skewed, expert 0 has no row, and expert 1 has all. */
            int32_t expert = skewed ? 1 : below(f, n_experts);
            while (names(experts, slot, expert) || (skewed && expert == 0))
                expert = below(f, n_experts);
            const bool off = has(f, TRAIT_SLOTS_OFF) && (r == 1 || below(f, 3) == 0);
            experts[slot] = off ? NO_EXPERT : expert;
            weights[slot] = off ? 0 : 0.7F + 0.25F * weights[slot];
        }
    }
}

static void fill_sample(filler *f, const sample_op *o) {
    static const float tiny[] = {1e-38F, 1e-45F, 2e-38F, 1e-30F, 1e-12F};
    static const sampling ways[] = {
        {0, 1, 0.95F, 0, 0}, {0, 0, 1, 0, 0},          {0, 1, 1, 0, 0},      {0, 0.7F, 1, 0, 40},
        {0, 1, 1, 0.05F, 0}, {0, 2, 0.5F, 0.01F, 500}, {0, 5, 1, 0, 3},      {0, 3, 0.02F, 0, 0},
        {0, 4, 1, 0.9F, 0},  {0, 1, 1, 0, 1},          {0, 1, 1, 0, 1 << 20}};
    for (int32_t r = 0; r < f->op->n_rows; r++) {
        float *logits = (float *)o->logits + (size_t)r * o->stride;
        for (int32_t i = 0; i < o->n_candidates; i++) {
            const float logit = logits[i] * logits[i] * logits[i];
            logits[i] = has(f, TRAIT_TIES) ? roundf(logit) : i % 7 == 5 ? -INFINITY : logit;
        }
        /* Of every four rows, one has a NaN, one an infinity, one no finite logit, and one is
         * normal. */
        if (has(f, TRAIT_NAN) && r % 4 < 2)
            logits[below(f, o->n_candidates)] = r % 4 ? INFINITY : NAN;
        if (has(f, TRAIT_NAN) && r % 4 == 2)
            set_all(logits, o->n_candidates, -INFINITY);
        sampling *how = (sampling *)&o->how[r];
        *how = ways[has(f, TRAIT_GREEDY) ? 1 : r % COUNT_OF(ways)];
        if (has(f, TRAIT_TINY_TEMPERATURES))
            how->temperature = tiny[r % COUNT_OF(tiny)];
        how->seed = random_next(&f->rng);
        ((int32_t *)o->positions)[r] = below(f, 1 << 20);
    }
}

static void fill_indices(filler *f, const int32_t *indices, int32_t lowest, int32_t bound) {
    for (int32_t r = 0; indices && r < f->op->n_rows; r++)
        ((int32_t *)indices)[r] = r == 0 ? bound - 1 : r == 1 ? lowest : below(f, bound);
}

/* Gives valid contents to the inputs that have a structure, such as page tables and routes. */
static void fill_structures(filler *f, bool has_main_input) {
    const op_layout *l = &f->layout;
    fill_indices(f, l->indices, l->lowest_index, l->index_bound);
    if (l->routes && !l->chooses)
        fill_routes(f, l->routes, f->op->experts.routed.gate.n_planes);
    if (l->places)
        fill_places(f, l->places);
    if (l->state)
        fill_states(f, l->state);
    if (!l->cache)
        return;
    assert(l->places);
    memset(l->cache->data, NAN_BYTE, l->extent.n_cache_rows * l->cache->row_bytes);
    fill_pages(f, l->places, l->rope);
    const selection *given = l->chooses ? NULL : l->selected;
    if (given)
        fill_selection(f, given, l->places->positions);
    if (has_main_input)
        fill_history(f, l->stores_rows, given);
}

/* Gives the operations that choose something their hard cases. */
static void fill_scores(filler *f, const op *o) {
    if (o->kind == OP_ROUTE)
        fill_route(f, &o->route);
    if (o->kind == OP_STREAMS && o->streams.weights) {
        const size_t n_in = (size_t)N_STREAMS * o->streams.width;
        scale_all(o->streams.weights, N_MIXING * n_in, 1 / sqrtf((float)n_in));
    }
    if (o->kind == OP_SAMPLE)
        fill_sample(f, &o->sample);
    /* With these weights, all of the last row's scores are 0. */
    if (o->kind == OP_INDEX && has(f, TRAIT_TIES) && o->n_rows > 1)
        set_all(o->index.head_weights + (size_t)(o->n_rows - 1) * o->index.n_heads,
                o->index.n_heads, 0);
}

/* A trained matrix nearly ignores the outliers in its input, so the result stays small while they
 * coarsen the rounding of their neighbours. The type must have blocks of at most 32. */
static void ignore_outliers(const filler *f, char *plane, const matrix *m) {
    const quant_format *format = quant_format_of(m->type);
    float values[32];
    for (size_t i = 0; i < (size_t)m->n_in * m->n_out; i += COUNT_OF(values)) {
        format->decode(values, plane + quant_row_bytes(m->type, i), COUNT_OF(values));
        for (size_t j = 0; j < COUNT_OF(values); j++)
            values[j] = is_outlier(f, (i + j) % m->n_in) ? 0 : values[j];
        format->encode(plane + quant_row_bytes(m->type, i), values, COUNT_OF(values));
    }
}

static void fill_plane(filler *f, char *plane, const matrix *m) {
    const size_t n = (size_t)m->n_in * m->n_out;
    if (!has(f, TRAIT_SUM_131072)) {
        quant_fill_random_rows(plane, m->type, m->n_in, m->n_out, 1 / sqrtf((float)m->n_in),
                               &f->rng);
        if (has(f, TRAIT_OUTLIERS))
            ignore_outliers(f, plane, m);
        return;
    }
    float sixteens[256];
    set_all(sixteens, COUNT_OF(sixteens), 16);
    for (size_t i = 0; i < n; i += COUNT_OF(sixteens))
        quant_format_of(m->type)->encode(plane + quant_row_bytes(m->type, i), sixteens,
                                         COUNT_OF(sixteens));
}

static gloam_status fill_weights(case_data *data, filler *f, gloam_error *error) {
    const routing *routes = f->layout.routes;
    for (size_t i = 0; i < f->layout.n_matrices; i++) {
        matrix *m = f->layout.matrices[i].weights;
        char *planes = malloc(m->plane_bytes * m->n_planes);
        if (!planes)
            return FAIL_MEMORY(error);
        m->data = data->weights[i] = planes;
        const bool routed = f->layout.matrices[i].is_routed;
        for (int32_t p = 0; p < m->n_planes; p++) {
            if (!routed || names(routes->experts, (size_t)f->op->n_rows * routes->n_slots, p))
                fill_plane(f, planes + p * m->plane_bytes, m);
            else
                memset(planes + p * m->plane_bytes, NAN_BYTE, m->plane_bytes);
        }
    }
    return GLOAM_OK;
}

gloam_status case_fill(case_data *data, const check_case *c, uint64_t seed, gloam_error *error) {
    *data = (case_data){.longest = table_entries(c) * PAGE_ROWS};
    const op_data shape = {.op = c->shape, .extent = extent_of(c)};
    TRY(op_data_open(&data->start, NULL, &shape, BUFFER_ANY, error));
    filler f = {c, &data->start.op, op_layout_of(&data->start.op, shape.extent), seed};
    for (size_t i = 0; i < f.layout.n_buffers; i++)
        fill_buffer(&f, &f.layout.buffers[i]);
    const buffer_list main_inputs = op_data_buffers(&data->start, BUFFER_MAIN);
    for (size_t i = 0; i < main_inputs.count; i++)
        shape_main_input(&f, &main_inputs.at[i]);
    fill_structures(&f, main_inputs.count > 0);
    fill_scores(&f, f.op);
    return fill_weights(data, &f, error);
}

void case_free(case_data *data) {
    op_data_close(&data->start);
    for (size_t i = 0; i < MAX_MATRICES; i++)
        free(data->weights[i]);
}
