#include "check/op_data.h"

#include <stdlib.h>
#include <string.h>

#include "backend/program.h"
#include "base/sizes.h"

buffer_list op_data_buffers(const op_data *m, unsigned filter) {
    const op_layout layout = op_layout_of(&m->op, m->extent);
    buffer_list kept = {0};
    for (size_t i = 0; i < layout.n_buffers; i++)
        if ((layout.buffers[i].properties & filter) == filter)
            kept.at[kept.count++] = layout.buffers[i];
    return kept;
}

/* Reads `n` integers from a back end, and gives one more than the largest. */
static gloam_status read_bound(size_t *bound, backend *home, const int32_t *address, size_t n,
                               gloam_error *error) {
    int32_t *values = malloc(n * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error);
    const gloam_status status = home->read(home, values, address, n * sizeof *values, error);
    int32_t largest = 0;
    for (size_t i = 0; status == GLOAM_OK && i < n; i++)
        largest = MAX(largest, values[i]);
    *bound = (size_t)largest + 1;
    free(values);
    return status;
}

static gloam_status extend_to_row(op_data *view, const op_layout *layout, int32_t row,
                                  gloam_error *error) {
    const row_places *places = layout->places;
    backend *home = view->home;
    int32_t position, table;
    TRY(home->read(home, &position, places->positions + row, sizeof position, error));
    TRY(home->read(home, &table, places->tables + row, sizeof table, error));
    if (layout->state)
        view->extent.n_states =
            MAX(view->extent.n_states, (size_t)(table / layout->state->table_length) + 1);
    if (!layout->cache)
        return GLOAM_OK;
    const size_t page_rows = layout->cache->pooled ? PAGE_ROWS / POOL_SIZE : PAGE_ROWS;
    const size_t n_entries = (size_t)position / PAGE_ROWS + 1;
    size_t n_pages;
    TRY(read_bound(&n_pages, home, places->pages + table, n_entries, error));
    view->extent.n_page_entries = MAX(view->extent.n_page_entries, table + n_entries);
    view->extent.n_cache_rows = MAX(view->extent.n_cache_rows, n_pages * page_rows);
    return GLOAM_OK;
}

gloam_status op_data_view(op_data *view, backend *home, const op *o, gloam_error *error) {
    *view = (op_data){.op = *o, .home = home};
    const op_layout layout = op_layout_of(o, view->extent);
    if (layout.indices)
        TRY(read_bound(&view->extent.n_source_rows, home, layout.indices, o->n_rows, error));
    const row_places *places = layout.places;
    /* The last row of a prefill reaches every page that the others do. */
    for (int32_t r = o->pass == PASS_PREFILL ? o->n_rows - 1 : 0; places && r < o->n_rows; r++)
        TRY(extend_to_row(view, &layout, r, error));
    return GLOAM_OK;
}

op_data op_data_row(const op_data *whole, int32_t row) {
    op_data view = {.op = whole->op, .extent = whole->extent};
    const buffer_list buffers = op_data_buffers(whole, BUFFER_PER_ROW);
    for (size_t i = 0; i < buffers.count; i++)
        buffer_point(&view.op, &buffers.at[i], buffer_row(&whole->op, &buffers.at[i], row));
    view.op.n_rows = 1;
    row_places *places = op_places(&view.op);
    if (places)
        places->max_length = places->positions[0] + 1;
    return view;
}

gloam_status op_data_open(op_data *m, backend *home, const op_data *like, unsigned filter,
                          gloam_error *error) {
    *m = (op_data){.op = like->op, .extent = like->extent, .home = home};
    const buffer_list buffers = op_data_buffers(like, filter);
    for (size_t i = 0; i < buffers.count; i++) {
        const size_t bytes = buffer_bytes(&buffers.at[i]);
        if (home)
            TRY(home->allocate(home, &m->blocks[i], bytes, error));
        else if (!(m->blocks[i] = malloc(bytes)))
            return FAIL_MEMORY(error);
        buffer_point(&m->op, &buffers.at[i], m->blocks[i]);
    }
    return GLOAM_OK;
}

void op_data_close(op_data *m) {
    for (size_t i = 0; i < MAX_BUFFERS && m->blocks[i]; i++) {
        if (m->home)
            m->home->release(m->home, m->blocks[i]);
        else
            free(m->blocks[i]);
    }
    for (size_t i = 0; i < MAX_MATRICES && m->home && m->uploads[i].data; i++)
        m->home->discard(m->home, &m->uploads[i]);
    *m = (op_data){0};
}

gloam_status op_data_copy(op_data *to, const op_data *from, unsigned filter, gloam_error *error) {
    const buffer_list buffers = op_data_buffers(from, filter);
    for (const op_buffer *b = buffers.at; b < buffers.at + buffers.count; b++) {
        void *target = buffer_row(&to->op, b, 0);
        const void *source = buffer_row(&from->op, b, 0);
        if (to->home)
            to->home->write(to->home, target, source, buffer_bytes(b));
        else if (from->home)
            TRY(from->home->read(from->home, target, source, buffer_bytes(b), error));
        else
            memcpy(target, source, buffer_bytes(b));
    }
    return GLOAM_OK;
}

gloam_status op_data_clone(op_data *m, backend *home, const op_data *from, unsigned filter,
                           gloam_error *error) {
    TRY(op_data_open(m, home, from, filter, error));
    return op_data_copy(m, from, filter, error);
}

gloam_status op_data_upload(op_data *m, gloam_error *error) {
    matrix *matrices[MAX_MATRICES];
    const size_t count = op_matrices(matrices, &m->op);
    for (size_t i = 0; i < count; i++) {
        matrix uploaded;
        TRY(m->home->upload(m->home, &uploaded, matrices[i], error));
        *matrices[i] = m->uploads[i] = uploaded;
    }
    return GLOAM_OK;
}

gloam_status op_data_run(const op_data *m, const variant *chosen, bool replayed,
                         gloam_error *error) {
    backend *device = m->home;
    op operation = m->op;
    operation.variant = chosen;
    program one = {.ops = &operation, .n_ops = 1, .capacity = 1, .replayed = replayed};
    TRY(device->reserve(device, program_scratch_bytes(&one, device), error));
    device->run(device, &one, NULL);
    const gloam_status status = device->finish(device, error);
    program_clear(&one, device);
    return status;
}
