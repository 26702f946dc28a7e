#version 460
/* Linear attention, a position at a time, with M in registers.
 *
 * A workgroup takes one head of one segment, and has COLUMN_LANES threads for each dimension. Each
 * thread prepares one channel of the queries, the keys, the values or the decays, and then works on
 * every fourth row of one column of M. Threads beyond those repeat the last ones, and write nothing.
 * Grid: heads, and in decode the rows, of which those that start a segment work. */
#include "common.glsl"

ARGUMENT_BLOCK {
    uint64_t state;
    ConstFloats inputs[N_LINEAR_INPUTS + 1]; /* The decays come last. */
    ConstVec4s taps[N_LINEAR_INPUTS];
    ConstFloats decay_bias, rates, betas, gates, norm;
    Floats results;
    ConstInts positions, tables;
    linear_arguments a;
};

PUSH_CONSTANTS {
    Codebooks codebooks;
    ArgumentBlock p;
};

layout(constant_id = CONSTANT_UNROLLED) const int OWN_ROWS = 1;

const int DIMS = OWN_ROWS * COLUMN_LANES, N_WORKING = DIMS * COLUMN_LANES;
const int LINEAR_DECAYS = N_LINEAR_INPUTS;

shared float vectors[N_WORKING];

linear_arguments a;
Floats state;
float memory[OWN_ROWS];
int thread, column, own;

#define ROW_OF_M(r) ((r) * COLUMN_LANES + own)

int log_offset(int position) {
    return a.at.log + position % a.undo_rows * N_LOG_PARTS * DIMS;
}

int recent_offset(int position) {
    return a.at.recent + position % a.at.n_recent * N_LINEAR_INPUTS * DIMS;
}

/* Loads M, and replays the log up to `first`, as ops/states.h describes. */
void load_memory(int first) {
    FOR_UNROLLED (r, OWN_ROWS)
        memory[r] = first > 0 ? state.at[ROW_OF_M(r) * DIMS + column] : 0.0;
    const float mark = state.at[a.at.mark];
    const int stored = mark >= 0.0 && mark <= float(a.undo_rows) ? int(mark) : 0;
    const int n_steps = min((first + a.undo_rows + 1 - stored) % (a.undo_rows + 1), first);
    for (int position = first - n_steps; position < first; position++) {
        const int entry = log_offset(position);
        FOR_UNROLLED (r, OWN_ROWS) {
            precise const float next = fma(state.at[entry + LOG_KEY * DIMS + ROW_OF_M(r)],
                            state.at[entry + LOG_UPDATE * DIMS + column],
                            memory[r] * state.at[entry + LOG_DECAY * DIMS + ROW_OF_M(r)]);
            memory[r] = next;
        }
    }
}

float vector_at(int part, int dim) {
    return vectors[part * DIMS + dim];
}

/* Takes M past one position, and returns this column's output before its norm. The step is logged
 * at `entry` unless that is negative. */
float update_memory(float beta, int entry) {
    float query_squares = 0.0, key_squares = 0.0, recalled = 0.0, result = 0.0;
    FOR_UNROLLED (r, OWN_ROWS) {
        const float query = vector_at(LINEAR_QUERIES, ROW_OF_M(r)), key = vector_at(LINEAR_KEYS, ROW_OF_M(r));
        precise const float decayed = memory[r] * vector_at(LINEAR_DECAYS, ROW_OF_M(r));
        memory[r] = decayed;
        query_squares = fma(query, query, query_squares);
        key_squares = fma(key, key, key_squares);
        recalled = fma(key, decayed, recalled);
    }
    const float key_scale = inversesqrt(lanes_sum(key_squares, COLUMN_LANES) + LINEAR_NORM_EPS);
    const float update = sigmoid(beta) * (vector_at(LINEAR_VALUES, column) - key_scale * lanes_sum(recalled, COLUMN_LANES));
    FOR_UNROLLED (r, OWN_ROWS) {
        precise const float next = fma(vector_at(LINEAR_KEYS, ROW_OF_M(r)) * key_scale, update, memory[r]);
        memory[r] = next;
        result = fma(vector_at(LINEAR_QUERIES, ROW_OF_M(r)), next, result);
    }
    if (entry >= 0) {
        state.at[entry + LOG_DECAY * DIMS + column] = vector_at(LINEAR_DECAYS, column);
        state.at[entry + LOG_KEY * DIMS + column] = vector_at(LINEAR_KEYS, column) * key_scale;
        state.at[entry + LOG_UPDATE * DIMS + column] = update;
    }
    return lanes_sum(result, COLUMN_LANES) * inversesqrt((lanes_sum(query_squares, COLUMN_LANES) + LINEAR_NORM_EPS) * float(DIMS));
}

void main() {
    const int head = GROUP.x, first_row = GROUP.y;
    if (!starts_segment(p.positions, p.tables, first_row))
        return;
    a = p.a;
    int n_rows = a.is_prefill != 0 ? a.n_rows : 1;
    while (first_row + n_rows < a.n_rows && !starts_segment(p.positions, p.tables, first_row + n_rows))
        n_rows++;
    const int first = p.positions.at[first_row], end = first + n_rows;
    const int settled = a.is_prefill != 0 ? end : max(first, end - a.undo_rows);
    state = Floats(p.state + 4 * (uint64_t(p.tables.at[first_row] / a.table_length) * uint(a.state_width) + uint(head * a.at.size)));
    thread = min(int(THREAD), N_WORKING - 1);
    column = thread / COLUMN_LANES;
    own = thread % COLUMN_LANES;
    const bool works = THREAD < N_WORKING, leads = works && own == 0;
    load_memory(first);

    const int part = thread / DIMS, channel = head * DIMS + thread % DIMS;
    const bool is_decay = part == LINEAR_DECAYS;
    ConstFloats inputs = p.inputs[part];
    const vec4 taps = p.taps[is_decay ? 0 : part].at[channel];
    const float rate = p.rates.at[head], decay_bias = p.decay_bias.at[channel], norm = p.norm.at[column];
    vec4 recent = vec4(0.0);
    for (int position = max(first - CONV_TAPS + 1, 0); !is_decay && position < first; position++)
        recent = vec4(recent.yzw, state.at[recent_offset(position) + thread]);
    /* All have read the state before any writes it. */
    memoryBarrierBuffer();
    barrier();

    for (int position = first;; position++) {
        if (position == settled && works)
            FOR_UNROLLED (r, OWN_ROWS)
                state.at[ROW_OF_M(r) * DIMS + column] = memory[r];
        if (position == end)
            break;
        const int row = (first_row + position - first) * a.n_heads, place = (row + head) * DIMS + column;
        const float x = inputs.at[row * DIMS + channel], beta = p.betas.at[row + head], gate = p.gates.at[place];
        recent = vec4(recent.yzw, x);
        const float mixed = sum_of(taps * recent);
        if (works && !is_decay && position >= end - a.at.n_recent)
            state.at[recent_offset(position) + thread] = x;
        if (works)
            vectors[thread] = is_decay ? exp(a.decay_bound * sigmoid(rate * (x + decay_bias))) : mixed * sigmoid(mixed);
        barrier();
        const float result = update_memory(beta, leads && position >= settled ? log_offset(position) : -1);
        const float squares = group_sum(leads ? result * result : 0.0);
        if (leads)
            p.results.at[place] = result * inversesqrt(squares / float(DIMS) + a.eps) * norm * sigmoid(gate);
        barrier();
    }
    if (THREAD == 0)
        state.at[a.at.mark] = float(settled % (a.undo_rows + 1));
}
