#include "backend/shaders/variants.h"

#include "backend/shaders/operations.h"
#include "base/sizes.h"
#include "ops/table.h"

/* A workgroup holds a whole head of keys in shared memory, and one of values in registers. */
enum { MAX_HEAD_VALUES = 4096, MAX_VALUE_DIMS = 512 };

/* Shaders read 8 values at a time. Several widths may be joined by `|`, since the result is a
 * multiple of 8 only if all of them are. */
static const char *odd_width(int32_t widths) {
    return widths % WIDTH_MULTIPLE ? "widths must be multiples of 8" : NULL;
}

const char *shaders_inputs_unsupported(const backend *base, const op *o) {
    (void)base;
    const op_layout layout = op_layout_of(o, (op_extent){0});
    int32_t widths = 0;
    for (size_t i = 0; i < layout.n_matrices; i++)
        widths |= layout.matrices[i].weights->n_in;
    for (size_t i = 0; i < layout.n_buffers; i++)
        if (layout.buffers[i].properties & BUFFER_MAIN)
            widths |= (int32_t)(layout.buffers[i].row_bytes / sizeof(float));
    return odd_width(widths);
}

static const char *odd_heads(int32_t key_dims, int32_t value_dims, int32_t other_widths) {
    if (key_dims > MAX_HEAD_VALUES || value_dims > MAX_VALUE_DIMS)
        return "keys may have at most 4096 values, and values 512";
    return odd_width(key_dims | value_dims | other_widths);
}

const char *shaders_normalize_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_width(o->normalize.width | o->normalize.out_stride);
}

const char *shaders_index_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_heads(o->index.cache.width, 0, 0);
}

const char *shaders_attend_unsupported(const backend *base, const op *o) {
    (void)base;
    const attend_op *a = &o->attend;
    return odd_heads(a->cache.width, a->cache.width - a->rope.n_dims, a->key_up.n_in);
}

const char *shaders_grouped_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_heads(o->grouped.head_dims, o->grouped.head_dims, 0);
}

const char *shaders_linear_unsupported(const backend *base, const op *o) {
    (void)base;
    return o->linear.head_dims > MAX_LINEAR_DIMS ? "a head may have at most 128 dimensions"
                                                 : odd_width(o->linear.head_dims);
}

/* A few rows split their keys, and so may need more than many. */
size_t shaders_scratch_bytes(const backend *base, const op *o, encoder *encode) {
    op few = *o;
    few.n_rows = MIN(o->n_rows, FEW_ROWS);
    shader_backend *device = (shader_backend *)base;
    encoding of_all = {device, o, device->products, .is_dry = true}, of_few = of_all;
    of_few.op = &few;
    encode(&of_all);
    encode(&of_few);
    return MAX(of_all.peak_scratch_bytes, of_few.peak_scratch_bytes);
}

void shaders_run(backend *base, const op *o, encoder *encode) {
    shader_backend *device = (shader_backend *)base;
    encode(&(encoding){device, o, .products = device->products});
}
