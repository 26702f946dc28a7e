/* How the states of `linear` and of a pooled `index` are laid out. Stored checkpoints have the same
 * layout on every back end. */
#ifndef GLOAM_OPS_STATES_H
#define GLOAM_OPS_STATES_H

#include "ops/ops.h"

#define LINEAR_NORM_EPS 1e-6F /* It is for the norms of queries and keys. */

/* What one position did to M: M = diag(decay) M + key update^T. */
enum { LOG_DECAY, LOG_KEY, LOG_UPDATE, N_LOG_PARTS };

/* One head's part of a state, as offsets in floats. M comes first.
 *
 * A step cannot be undone, so M stays behind. A segment first replays the log up to its own start.
 * It stores M as it is before those of its rows that may be taken back, and logs their steps. */
typedef struct {
    /* M's position modulo undo_rows + 1, as a float. Three floats of padding follow it. */
    int32_t mark;
    /* [n_recent, N_LINEAR_INPUTS, head_dims]: the inputs at position p are in row p % n_recent. */
    int32_t recent, n_recent;
    int32_t log; /* [undo_rows, N_LOG_PARTS, head_dims], also a ring. */
    int32_t size;
} head_state;

static inline head_state head_state_of(int32_t head_dims, int32_t undo_rows) {
    head_state at;
    at.mark = head_dims * head_dims;
    at.recent = at.mark + 4;
    at.n_recent = CONV_TAPS - 1 + undo_rows;
    at.log = at.recent + at.n_recent * N_LINEAR_INPUTS * head_dims;
    at.size = at.log + undo_rows * N_LOG_PARTS * head_dims;
    return at;
}

/* Returns how many logged steps lie between M and `position`. Even a garbage mark gives a number
 * that the log can hold. */
static inline int32_t steps_to_replay(float mark, int32_t position, int32_t undo_rows) {
    const int32_t stored = mark >= 0 && mark <= (float)undo_rows ? (int32_t)mark : 0;
    const int32_t n_steps = (position + undo_rows + 1 - stored) % (undo_rows + 1);
    return n_steps < position ? n_steps : position;
}

/* Returns how many of a segment's last rows can be undone. */
static inline int32_t undoable_rows(pass_kind pass, int32_t n_rows, int32_t undo_rows) {
    return pass == PASS_PREFILL ? 0 : n_rows < undo_rows ? n_rows : undo_rows;
}

/* A pooled indexer's state is a ring of this many rows, each the [key ; gate] of one position. */
static inline int32_t pool_ring_rows(int32_t undo_rows) {
    return POOL_SIZE - 1 + undo_rows;
}

static inline float *state_of_row(const state_rows *state, const row_places *places, int32_t row) {
    return state->data + (size_t)(places->tables[row] / state->table_length) * state->width;
}

static inline bool starts_segment(const row_places *places, int32_t row) {
    return row == 0 || places->tables[row] != places->tables[row - 1] ||
           places->positions[row] != places->positions[row - 1] + 1;
}

/* Returns the length of the segment that starts at row `first`, in an operation of n_rows. */
static inline int32_t segment_length(const row_places *places, int32_t first, int32_t n_rows) {
    int32_t end = first + 1;
    while (end < n_rows && !starts_segment(places, end))
        end++;
    return end - first;
}

#endif
