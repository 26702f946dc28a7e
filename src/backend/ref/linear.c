/* Matrix products, and the operations that are little more. */
#include "backend/formulas.h"
#include "backend/ref/kernels.h"
#include "base/sizes.h"

enum { N_SUMS = 8 };

typedef float four_floats __attribute__((vector_size(16), aligned(4)));

/* Several running sums round less than one, and do not wait for each other. */
float ref_dot(const float *a, const float *b, int32_t n) {
    four_floats low = {0}, high = {0};
    float total = 0;
    int32_t i = 0;
    for (; i + N_SUMS <= n; i += N_SUMS) {
        const four_floats *x = (const four_floats *)(a + i), *y = (const four_floats *)(b + i);
        low += x[0] * y[0];
        high += x[1] * y[1];
    }
    for (; i < n; i++)
        total += a[i] * b[i];
    return total + low[0] + low[1] + low[2] + low[3] + high[0] + high[1] + high[2] + high[3];
}

static void decode_row(float *values, const matrix *weights, int32_t plane, int32_t row) {
    const char *blocks = (const char *)weights->data + plane * weights->plane_bytes +
                         row * quant_row_bytes(weights->type, weights->n_in);
    quant_format_of(weights->type)->decode(values, blocks, weights->n_in);
}

void ref_multiply(float *out, size_t out_stride, const matrix *weights, int32_t plane,
                  const float *in, size_t in_stride, int32_t n_rows, float *decoded) {
    for (int32_t o = 0; o < weights->n_out; o++) {
        decode_row(decoded, weights, plane, o);
        for (int32_t r = 0; r < n_rows; r++)
            out[r * out_stride + o] = ref_dot(decoded, in + r * in_stride, weights->n_in);
    }
}

void ref_embed(backend *device, const op *operation) {
    (void)device;
    const embed_op *embed = &operation->embed;
    const size_t width = embed->table.n_in;
    for (int32_t r = 0; r < operation->n_rows; r++)
        decode_row(embed->out + r * width, &embed->table, 0, MAX(embed->tokens[r], 0));
    for (size_t i = 0; i < operation->n_rows * width; i++)
        embed->out[i] *= embed->scale;
}

void ref_normalize(backend *device, const op *operation) {
    (void)device;
    const normalize_op *normalize = &operation->normalize;
    for (int32_t r = 0; r < operation->n_rows; r++) {
        const size_t source = normalize->sources ? normalize->sources[r] : r;
        rms_apply(normalize->out + (size_t)r * normalize->out_stride,
                  normalize->in + source * normalize->width, normalize->width, normalize->norm);
    }
}

size_t ref_project_scratch(const backend *device, const op *operation) {
    (void)device;
    return ((size_t)operation->n_rows + 1) * operation->project.matrices[0].n_in * sizeof(float);
}

void ref_project(backend *device, const op *operation) {
    const project_op *project = &operation->project;
    const int32_t n_in = project->matrices[0].n_in;
    float *scratch = ref_scratch(device);
    float *decoded = ref_take(&scratch, n_in);
    float *normed = scratch;
    for (size_t r = 0; r < (size_t)operation->n_rows; r++)
        rms_apply(normed + r * n_in, project->in + r * n_in, n_in, project->norm);

    for (int32_t m = 0; m < project->n_matrices; m++) {
        const matrix *weights = &project->matrices[m];
        for (int32_t o = 0; o < weights->n_out; o++) {
            decode_row(decoded, weights, 0, o);
            for (size_t r = 0; r < (size_t)operation->n_rows; r++) {
                float *out = &project->outs[m][r * weights->n_out + o];
                const float product = ref_dot(decoded, normed + r * n_in, n_in);
                *out = project->accumulate ? *out + product : product;
            }
        }
    }
}

void ref_sample(backend *device, const op *operation) {
    (void)device;
    for (int32_t r = 0; r < operation->n_rows; r++)
        sample_choose(&operation->sample, r);
}
