/* One matrix, or with GATED two, times INPUTS rows after their norm. The second axis of the grid is
 * that of the outputs. If one chunk holds the inputs, there may be fewer workgroups than that needs,
 * and each goes on to further outputs without a barrier. */
#include "matvec.glsl"

/* One plane of a matrix. */
struct Plane {
    uint64_t address;
    weights_layout shape;
};

/* The shader defines it. It gets both matrices' products with one of the INPUTS rows. */
void write_output(int input_index, int output_index, vec2 products);

/* A lane's parts of the sums, with a component for each input row. */
struct Sums {
    vec4 products, second_products, squares;
};

void add_chunk(inout Sums sums, Row row, Row second_row, uint first_run) {
    FOR_OWN_RUNS (run, first_run, row)
        FOR_UNROLLED (s, RUN) {
            const uint place = staged_place(run, s);
            const Subblock weights = load_from_run(TYPE, row, first_run + run, s);
#ifdef GATED
            const Subblock second_weights = load_from_run(SECOND_TYPE, second_row, first_run + run, s);
#endif
            FOR_UNROLLED (r, INPUTS) {
                const Inputs x = staged_inputs(r, place);
                sums.products[r] = plus_product(sums.products[r], TYPE, weights, x);
#ifdef GATED
                sums.second_products[r] = plus_product(sums.second_products[r], SECOND_TYPE, second_weights, x);
#endif
                if (HAS_NORM) {
                    precise const float squares = sums.squares[r] + staged_squares[r][place];
                    sums.squares[r] = squares;
                }
            }
        }
}

/* The products were taken before the norm's division, which this makes up for. */
void finish_sums(Sums sums, int output_index, weights_layout shape, float eps) {
    precise const vec4 mean = fma(lanes_sum(sums.squares, LANES), vec4(1.0 / float(shape.n_in)), vec4(eps));
    const vec4 factors = HAS_NORM ? inversesqrt(mean) : vec4(1.0);
    precise const vec4 products = factors * lanes_sum(sums.products, LANES);
    precise const vec4 second_products = factors * lanes_sum(sums.second_products, LANES);
    if (LANE == 0 && output_index < shape.n_out)
        FOR_UNROLLED (r, INPUTS)
            write_output(r, output_index, vec2(products[r], second_products[r]));
}

Prefetch prefetched, second_prefetched;

Prefetch prefetch_row(Plane plane, int index) {
    return start_prefetch(weight_row(plane.address, plane.shape, index).address, plane.shape.row_bytes, LANE, LANES);
}

void prefetch_output(Plane plane, Plane second, int index) {
    prefetched = prefetch_row(plane, index);
#ifdef GATED
    second_prefetched = prefetch_row(second, index);
#endif
}

void multiply_rows(Plane plane, Plane second, ConstVec4s norm, float eps) {
    const weights_layout shape = plane.shape;
    const int start = GROUP.y * GROUP_OUTPUTS, stride = int(gl_NumWorkGroups.y) * GROUP_OUTPUTS;
    prefetch_output(plane, second, start + int(THREAD / LANES));
    int first = start;
    [[dont_unroll]] do {
        const int own = first + int(THREAD / LANES);
        const Row row = weight_row(plane.address, shape, own);
        const Row second_row = weight_row(second.address, second.shape, own);
        Sums sums = Sums(vec4(0.0), vec4(0.0), vec4(0.0));
        uint first_run = 0;
        [[dont_unroll]] do {
            if (first == start) {
                if (first_run > 0)
                    barrier();
                stage_chunk(first_run, norm);
                barrier();
            }
            sums.products.x += finish_prefetch(prefetched, shape);
#ifdef GATED
            sums.products.x += finish_prefetch(second_prefetched, shape);
#endif
            if (first + stride < shape.n_out)
                prefetch_output(plane, second, own + stride);
            add_chunk(sums, row, second_row, first_run);
            first_run += CHUNK_RUNS;
        } while (first_run < n_runs_of(shape.n_in));
        finish_sums(sums, own, shape, eps);
        first += stride;
    } while (first < shape.n_out);
}
