#include "ops/matrices.h"

#include "base/sizes.h"

size_t op_matrices(matrix *found[MAX_MATRICES], op *o) {
    const op_layout layout = op_layout_of(o, (op_extent){0});
    for (size_t i = 0; i < layout.n_matrices; i++)
        found[i] = layout.matrices[i].weights;
    return layout.n_matrices;
}

matrix matrix_plane(const matrix *whole, int32_t plane) {
    matrix part = *whole;
    part.data = (const uint8_t *)whole->data + plane * whole->plane_bytes;
    part.n_planes = 1;
    return part;
}

size_t matrix_bytes(const matrix *m) {
    return quant_row_bytes(m->type, m->n_in) * m->n_out * m->n_planes;
}

static void page_in_plane(pager *pages, const matrix *whole, int32_t plane) {
    const matrix part = matrix_plane(whole, plane);
    pager_need(pages, part.data, matrix_bytes(&part));
}

void page_in_matrix(pager *pages, const matrix *m) {
    for (int32_t plane = 0; pages && plane < m->n_planes; plane++)
        page_in_plane(pages, m, plane);
}

void page_in_expert(pager *pages, const ffn *routed, int32_t expert) {
    page_in_plane(pages, &routed->gate, expert);
    page_in_plane(pages, &routed->up, expert);
    page_in_plane(pages, &routed->down, expert);
}

static void page_in_rows(pager *pages, const matrix *table, const int32_t *rows, int32_t n_rows) {
    const size_t row_bytes = quant_row_bytes(table->type, table->n_in);
    for (int32_t r = 0; r < n_rows; r++)
        pager_need(pages, (const uint8_t *)table->data + MAX(rows[r], 0) * row_bytes, row_bytes);
}

/* Goes expert by expert, which is the order in which they are read. */
static void page_in_routed(pager *pages, const op_layout *layout) {
    bool used[MAX_EXPERTS] = {0};
    for (int32_t i = 0; i < layout->op->n_rows * layout->routes->n_slots; i++)
        if (layout->routes->experts[i] != NO_EXPERT)
            used[layout->routes->experts[i]] = true;
    for (int32_t e = 0; e < MAX_EXPERTS; e++)
        for (size_t i = 0; used[e] && i < layout->n_matrices; i++)
            if (layout->matrices[i].is_routed)
                page_in_plane(pages, layout->matrices[i].weights, e);
}

void page_in_op(pager *pages, const op *o) {
    if (!pages)
        return;
    const op_layout layout = op_layout_of(o, (op_extent){0});
    if (layout.routes && !layout.chooses)
        page_in_routed(pages, &layout);
    for (size_t i = 0; i < layout.n_matrices; i++) {
        const matrix *weights = layout.matrices[i].weights;
        if (weights->is_table)
            page_in_rows(pages, weights, layout.indices, o->n_rows);
        else if (!layout.matrices[i].is_routed)
            page_in_matrix(pages, weights);
    }
}
