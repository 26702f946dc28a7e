#include "ops/layout.h"

#include <assert.h>
#include <string.h>

static char *pointer_at(const void *field) {
    char *address;
    memcpy(&address, field, sizeof address);
    return address;
}

op_buffer *layout_bytes(op_layout *l, const char *name, const void *field, unsigned properties,
                        size_t row_bytes) {
    assert(l->n_buffers < MAX_BUFFERS);
    op_buffer *added = &l->buffers[l->n_buffers];
    *added = (op_buffer){.name = name,
                         .field = (size_t)((const char *)field - (const char *)l->op),
                         .properties = properties,
                         .n_rows = properties & BUFFER_PER_ROW ? (size_t)l->op->n_rows : 1,
                         .row_bytes = row_bytes,
                         .stride_bytes = row_bytes};
    l->n_buffers += pointer_at(field) != NULL;
    return added;
}

op_buffer *layout_floats(op_layout *l, const char *name, const void *field, unsigned properties,
                         size_t n_columns) {
    return layout_bytes(l, name, field, properties | BUFFER_FLOATS, n_columns * sizeof(float));
}

void layout_integers(op_layout *l, const char *name, const void *field, unsigned properties,
                     size_t n_columns) {
    layout_bytes(l, name, field, properties, n_columns * sizeof(int32_t));
}

void layout_indices(op_layout *l, const char *name, const int32_t *const *field, int32_t lowest,
                    int32_t bound) {
    layout_integers(l, name, field, ROWS_IN, 1);
    l->indices = *field;
    l->lowest_index = lowest;
    l->index_bound = bound;
}

void layout_matrix(op_layout *l, const matrix *weights, bool is_routed) {
    assert(l->n_matrices < MAX_MATRICES);
    l->matrices[l->n_matrices].weights = (matrix *)weights;
    l->matrices[l->n_matrices++].is_routed = is_routed;
}

static void layout_places(op_layout *l, const row_places *places) {
    layout_integers(l, "positions", &places->positions, ROWS_IN, 1);
    layout_integers(l, "tables", &places->tables, ROWS_IN, 1);
    l->places = (row_places *)places;
}

void layout_state(op_layout *l, const row_places *places, const state_rows *state) {
    if (!l->places)
        layout_places(l, places);
    layout_bytes(l, "state", &state->data, BUFFER_READ | BUFFER_WRITTEN | BUFFER_STATE,
                 state->width * sizeof(float))
        ->n_rows = l->extent.n_states;
    l->state = (state_rows *)state;
}

void layout_cache(op_layout *l, const row_places *places, const rope *rotary,
                  const cache_rows *cache, bool stores_rows) {
    layout_places(l, places);
    layout_integers(l, "pages", &places->pages, BUFFER_READ, l->extent.n_page_entries);
    layout_floats(l, "frequencies", &rotary->frequencies, BUFFER_READ, rotary->n_dims / 2);
    layout_bytes(l, "cache", &cache->data, BUFFER_READ | BUFFER_WRITTEN, cache->row_bytes)->n_rows =
        l->extent.n_cache_rows;
    l->rope = rotary;
    l->cache = cache;
    l->stores_rows = stores_rows;
}

void layout_selection(op_layout *l, const selection *selected, unsigned properties) {
    layout_integers(l, "selected positions", &selected->positions, properties, selected->top_k);
    layout_integers(l, "selected counts", &selected->counts, properties, 1);
    l->selected = selected;
    l->chooses = properties & BUFFER_WRITTEN;
}

void layout_routes(op_layout *l, const routing *routes, unsigned properties) {
    layout_integers(l, "experts", &routes->experts, properties, routes->n_slots);
    layout_floats(l, "expert weights", &routes->weights, properties, routes->n_slots);
    l->routes = routes;
    l->chooses = properties & BUFFER_WRITTEN;
}

size_t buffer_bytes(const op_buffer *b) {
    return (b->n_rows - 1) * b->stride_bytes + b->row_bytes;
}

void *buffer_row(const op *o, const op_buffer *b, size_t row) {
    return pointer_at((const char *)o + b->field) + row * b->stride_bytes;
}

void buffer_point(op *o, const op_buffer *b, void *address) {
    memcpy((char *)o + b->field, &address, sizeof address);
}
