/* The product of two F16 operands, summed in F32: a tile of TILE_ROWS by TILE_COLUMNS for each
 * workgroup. With COOPERATIVE it runs on cooperative matrices, and otherwise on plain arithmetic.
 *
 * The operands pass through shared memory, STEP_DEPTH at a time. A shader defines fetch_step, which
 * loads a step's sub-blocks into registers, and stage_step, which stores them with stage_left and
 * stage_right. So one step's loads are under way while the step before is multiplied.
 *
 * Both operands have their depth along their rows, unless the shader defines RIGHT_BY_DEPTH: then
 * the right one has a row for each depth. The results come out SLICE_ROWS rows at a time. */
#ifdef COOPERATIVE
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif
#include "decoders.glsl"

layout(constant_id = TILE_CONSTANT_ROWS) const int TILE_ROWS = 32;
layout(constant_id = TILE_CONSTANT_COLUMNS) const int TILE_COLUMNS = 32;
layout(constant_id = TILE_CONSTANT_DEPTH) const int STEP_DEPTH = 32;
layout(constant_id = TILE_CONSTANT_SLICE_ROWS) const int SLICE_ROWS = 16;

const int N_SLICES = TILE_ROWS / SLICE_ROWS;
const int STEP_SUBBLOCKS = STEP_DEPTH / SUBBLOCK_WEIGHTS;

/* Strides count uvec4s. One more than a row needs spreads a column over the memory's banks. */
const int LEFT_STRIDE = STEP_DEPTH / 8 + 1, RIGHT_START = TILE_ROWS * LEFT_STRIDE;
#ifdef RIGHT_BY_DEPTH
const int RIGHT_ROWS = STEP_DEPTH, RIGHT_SUBBLOCKS = TILE_COLUMNS / SUBBLOCK_WEIGHTS;
#else
const int RIGHT_ROWS = TILE_COLUMNS, RIGHT_SUBBLOCKS = STEP_SUBBLOCKS;
#endif
const int RIGHT_STRIDE = 2 * RIGHT_SUBBLOCKS + 1, RESULT_STRIDE = TILE_COLUMNS / 4 + 1;
const int OPERAND_SIZE = RIGHT_START + RIGHT_ROWS * RIGHT_STRIDE;
const int RESULT_SIZE = SLICE_ROWS * RESULT_STRIDE;

shared uvec4 staged[OPERAND_SIZE > RESULT_SIZE ? OPERAND_SIZE : RESULT_SIZE];

/* ---- Staging ---- */

/* A thread has this many sub-blocks of each operand in a step, which are called its items. */
const int LEFT_ITEMS = (TILE_ROWS * STEP_SUBBLOCKS + THREADS - 1) / THREADS;
const int RIGHT_ITEMS = (RIGHT_ROWS * RIGHT_SUBBLOCKS + THREADS - 1) / THREADS;

#define LEFT_ROW(item) int((uint(item) * THREADS + THREAD) / STEP_SUBBLOCKS)
#define LEFT_SUBBLOCK (THREAD % STEP_SUBBLOCKS)
#define RIGHT_ROW(item) int((uint(item) * THREADS + THREAD) / RIGHT_SUBBLOCKS)
#define RIGHT_SUBBLOCK (THREAD % RIGHT_SUBBLOCKS)

/* A sub-block as F16. */
struct Halves {
    uvec4 first, second;
};

const Halves ZEROS = Halves(uvec4(0), uvec4(0));

Halves halves_of(int type, Subblock s) {
    if (type == TYPE_F16)
        return Halves(s.words[0], s.words[1]);
    uvec2 fours[4];
    FOR_UNROLLED (i, 4)
        fours[i] = pack_f16(four_values(type, s, i));
    return Halves(uvec4(fours[0], fours[1]), uvec4(fours[2], fours[3]));
}

/* Zeros what lies past the end of a row, for sub-block `index` of it. */
Halves within_row(Halves h, uint index, uint n_values) {
    return Halves(SUBBLOCK_WEIGHTS * index < n_values ? h.first : uvec4(0),
                  SUBBLOCK_WEIGHTS * index + 8 < n_values ? h.second : uvec4(0));
}

void stage_left(int item, Halves h) {
    if (TILE_ROWS * STEP_SUBBLOCKS % THREADS != 0 && LEFT_ROW(item) >= TILE_ROWS)
        return;
    const uint at = LEFT_ROW(item) * LEFT_STRIDE + 2 * LEFT_SUBBLOCK;
    staged[at] = h.first;
    staged[at + 1] = h.second;
}

void stage_right(int item, Halves h) {
    if (RIGHT_ROWS * RIGHT_SUBBLOCKS % THREADS != 0 && RIGHT_ROW(item) >= RIGHT_ROWS)
        return;
    const uint at = RIGHT_START + RIGHT_ROW(item) * RIGHT_STRIDE + 2 * RIGHT_SUBBLOCK;
    staged[at] = h.first;
    staged[at + 1] = h.second;
}

void fetch_step(int step);
void stage_step(int step);

/* ---- Multiplying ---- */

#ifdef COOPERATIVE

layout(constant_id = CONSTANT_MATRIX_ROWS) const int MATRIX_ROWS = 16;
layout(constant_id = CONSTANT_MATRIX_COLUMNS) const int MATRIX_COLUMNS = 16;
layout(constant_id = CONSTANT_MATRIX_DEPTH) const int MATRIX_DEPTH = 16;

#define LeftMatrix coopmat<float16_t, gl_ScopeSubgroup, MATRIX_ROWS, MATRIX_DEPTH, gl_MatrixUseA>
#define RightMatrix coopmat<float16_t, gl_ScopeSubgroup, MATRIX_DEPTH, MATRIX_COLUMNS, gl_MatrixUseB>
#define SumMatrix coopmat<float, gl_ScopeSubgroup, MATRIX_ROWS, MATRIX_COLUMNS, gl_MatrixUseAccumulator>

/* The subgroups form a grid over each slice, and each has OWN_MATRICES side by side. */
const int GRID_ROWS = SLICE_ROWS / MATRIX_ROWS, GRID_COLUMNS = N_SUBGROUPS / GRID_ROWS;
const int OWN_MATRICES = TILE_COLUMNS / (GRID_COLUMNS * MATRIX_COLUMNS);

#define OWN_ROW (gl_SubgroupID % GRID_ROWS * MATRIX_ROWS)
#define OWN_COLUMN(i) ((gl_SubgroupID / GRID_ROWS * OWN_MATRICES + (i)) * MATRIX_COLUMNS)

SumMatrix sums[N_SLICES * OWN_MATRICES];

void clear_sums() {
    FOR_UNROLLED (i, N_SLICES * OWN_MATRICES)
        sums[i] = SumMatrix(0.0);
}

void multiply_step() {
    FOR_UNROLLED (part, STEP_DEPTH / MATRIX_DEPTH) {
        const int depth = part * MATRIX_DEPTH;
        RightMatrix right[OWN_MATRICES];
        FOR_UNROLLED (i, OWN_MATRICES) {
#ifdef RIGHT_BY_DEPTH
            coopMatLoad(right[i], staged, RIGHT_START + depth * RIGHT_STRIDE + OWN_COLUMN(i) / 8,
                        RIGHT_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
#else
            coopMatLoad(right[i], staged, RIGHT_START + OWN_COLUMN(i) * RIGHT_STRIDE + depth / 8,
                        RIGHT_STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
#endif
        }
        FOR_UNROLLED (slice, N_SLICES) {
            LeftMatrix left;
            coopMatLoad(left, staged, (slice * SLICE_ROWS + OWN_ROW) * LEFT_STRIDE + depth / 8,
                        LEFT_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
            FOR_UNROLLED (i, OWN_MATRICES)
                sums[slice * OWN_MATRICES + i] = coopMatMulAdd(left, right[i], sums[slice * OWN_MATRICES + i]);
        }
    }
}

void store_next_slice() {
    FOR_UNROLLED (i, OWN_MATRICES)
        coopMatStore(sums[i], staged, OWN_ROW * RESULT_STRIDE + OWN_COLUMN(i) / 4, RESULT_STRIDE,
                     gl_CooperativeMatrixLayoutRowMajor);
    FOR_UNROLLED (i, (N_SLICES - 1) * OWN_MATRICES)
        sums[i] = sums[i + OWN_MATRICES];
}

#else

/* A thread has eight columns side by side, in one row of each slice. */
#define OWN_ROW (THREAD % SLICE_ROWS)
#define OWN_EIGHT (THREAD / SLICE_ROWS)

vec4 sums[N_SLICES][2];

void clear_sums() {
    FOR_UNROLLED (slice, N_SLICES)
        sums[slice][0] = sums[slice][1] = vec4(0.0);
}

void multiply_step() {
    [[dont_unroll]] for (uint eight = 0; eight < STEP_DEPTH / 8; eight++) {
        vec4 left[N_SLICES][2];
        FOR_UNROLLED (slice, N_SLICES) {
            const uvec4 bits = staged[(slice * SLICE_ROWS + OWN_ROW) * LEFT_STRIDE + eight];
            left[slice] = vec4[](unpack_f16(bits.xy), unpack_f16(bits.zw));
        }
        FOR_UNROLLED (i, 8) {
#ifdef RIGHT_BY_DEPTH
            const uvec4 bits = staged[RIGHT_START + (8 * eight + i) * RIGHT_STRIDE + OWN_EIGHT];
#else
            const uvec4 bits = staged[RIGHT_START + (8 * OWN_EIGHT + i) * RIGHT_STRIDE + eight];
#endif
            const vec4 right[2] = vec4[](unpack_f16(bits.xy), unpack_f16(bits.zw));
            FOR_UNROLLED (slice, N_SLICES)
                FOR_UNROLLED (k, 8) {
#ifdef RIGHT_BY_DEPTH
                    sums[slice][k / 4][k % 4] += left[slice][i / 4][i % 4] * right[k / 4][k % 4];
#else
                    sums[slice][i / 4][i % 4] += left[slice][k / 4][k % 4] * right[k / 4][k % 4];
#endif
                }
        }
    }
}

void store_next_slice() {
    FOR_UNROLLED (i, 2)
        staged[OWN_ROW * RESULT_STRIDE + 2 * OWN_EIGHT + i] = floatBitsToUint(sums[0][i]);
    FOR_UNROLLED (slice, N_SLICES - 1)
        sums[slice] = sums[slice + 1];
}

#endif

/* The last step is fetched twice, since a branch would keep loads from passing the products. */
void multiply_tile(int n_steps) {
    clear_sums();
    fetch_step(0);
    [[dont_unroll]] for (int step = 0; step < n_steps; step++) {
        stage_step(step);
        barrier();
        fetch_step(min(step + 1, n_steps - 1));
        multiply_step();
        barrier();
    }
}

/* ---- Results ---- */

/* ROW_LANES neighbours share a row of a slice, and each gets OWN_FOURS runs of four columns. */
const int ROW_LANES = THREADS / SLICE_ROWS, OWN_FOURS = TILE_COLUMNS / 4 / ROW_LANES;

#define RESULT_ROW(slice) ((slice) * SLICE_ROWS + int(THREAD / ROW_LANES))
#define RESULT_COLUMN(i) (4 * ((i) * ROW_LANES + int(THREAD % ROW_LANES)))

/* The later slices move up. With an index instead, a compiler that does not unroll the caller's
 * loop would keep all the sums in memory, which is eight times as slow. */
void take_next_slice(out vec4 results[OWN_FOURS]) {
    store_next_slice();
    barrier();
    FOR_UNROLLED (i, OWN_FOURS)
        results[i] = uintBitsToFloat(staged[RESULT_ROW(0) * RESULT_STRIDE + RESULT_COLUMN(i) / 4]);
    barrier();
}
