/* The dispatches of each operation. */
#ifndef GLOAM_BACKEND_SHADERS_OPERATIONS_H
#define GLOAM_BACKEND_SHADERS_OPERATIONS_H

#include "backend/shaders/launch.h"

/* A prefill of so few rows splits its keys as a decode pass does. */
enum { FEW_ROWS = 16 };

void encode_embed(encoding *);
void encode_normalize(encoding *);
void encode_project(encoding *);
void encode_index(encoding *);
void encode_attend(encoding *);
void encode_grouped(encoding *);
void encode_linear(encoding *);
void encode_streams(encoding *);
void encode_route(encoding *);
void encode_sample(encoding *);

/* The down kernel counts the slots as it runs, or is compiled for their number. */
void encode_experts(encoding *);
void encode_experts_unrolled(encoding *);
/* Gate, up and SiLU are three dispatches. */
void encode_experts_unfused(encoding *);

/* ---- What they share ---- */

/* out = weights in, plane by plane. Strides count floats, and 0 is that of dense rows. */
typedef struct {
    const matrix *weights;
    const float *in;
    float *out;
    int32_t n_rows;
    int32_t in_stride, in_plane_stride, out_stride, out_plane_stride;
    rms_norm norm; /* only in decode */
    bool accumulates;
} matmul;

void encode_matmul(encoding *, matmul);

/* The operation's rows after their norm: in scratch memory, or `in` if there is none. */
const float *encode_norm(encoding *, const float *in, int32_t width, rms_norm);

weights_layout layout_of(const matrix *);

/* How many lanes share a dot product of this length. */
int32_t lanes_per_row(int32_t n_in);

#endif
