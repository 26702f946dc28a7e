/* The seam between the model and the back ends: a forward pass is a flat list of these operations.
 *
 * Every pointer is an address in the back end's memory. Activations are F32, row-major and dense
 * unless a stride is given, and start on a 16-byte boundary; tokens, positions, tables, counts and
 * routes may start at any entry. An operation's inputs and outputs do not overlap, except where it
 * says so. Each one's scalar reference is its exact definition.
 *
 * In a decode pass, a row's result has the same bits whatever the other rows are, and whatever
 * `max_length` is. A prefill pass repeats exactly for the same rows.
 */
#ifndef GLOAM_OPS_OPS_H
#define GLOAM_OPS_OPS_H

#include "quant/quant.h"
#include "text/sampling.h"

enum {
    PAGE_ROWS = 64,      /* The positions in a page of the cache. */
    MAX_PROJECTIONS = 4, /* The most matrices that can share an input. */
    MAX_EXPERTS = 1024,
    MAX_EXPERTS_USED = 16,
    NO_EXPERT = -1,
    POOL_SIZE = 4, /* The positions that share a key in a pooled indexer. */
    CONV_TAPS = 4, /* The positions that linear attention's convolution sees. */
    N_STREAMS = 4, /* The residual streams under hyper-connections. */
    N_MIXING = N_STREAMS * (N_STREAMS + 2)
};

typedef enum {
    PASS_DECODE, /* Rows of any sequences. Those of one sequence are adjacent and in order. */
    PASS_PREFILL /* With `places`, the rows are consecutive positions of one sequence. */
} pass_kind;

/* `n_planes` matrices (experts, or heads) with y[r] = dot(row r, x). In host memory the rows are
 * GGUF blocks and planes lie `plane_bytes` apart; after backend.upload the layout is the back
 * end's own. An absent matrix has no data. */
typedef struct {
    const void *data;
    tensor_type type;
    int32_t n_in, n_out, n_planes;
    size_t plane_bytes;
    bool is_table; /* Its rows are looked up exactly, and never multiplied. */
} matrix;

/* x / sqrt(mean(x^2) + eps) * weight. Without a weight, the input is used as it is. */
typedef struct {
    const float *weight;
    float eps;
} rms_norm;

/* Pair i, which is dimensions 2i and 2i + 1, is rotated by the F32 product position *
 * frequencies[i]. */
typedef struct rope {
    const float *frequencies; /* [n_dims / 2] */
    int32_t n_dims;
} rope;

/* Locates a pass's rows in the cache. Position p of row r is cache row pages[tables[r] + p /
 * PAGE_ROWS] * PAGE_ROWS + p % PAGE_ROWS. */
typedef struct {
    const int32_t *positions; /* [n_rows] */
    const int32_t *tables;    /* [n_rows] */
    const int32_t *pages;
    int32_t max_length; /* It exceeds every position. In prefill it is the last position + 1. */
} row_places;

/* One layer's rows of a paged cache, `width` values each, encoded as GGUF blocks. Rows that were
 * never stored may hold anything, NaN included. */
typedef struct {
    void *data;
    tensor_type type;
    int32_t width;
    size_t row_bytes;
    /* Each 32 values are turned by H32 / sqrt(32) before encoding, and back after decoding, which
     * spreads their outliers. Only with Q4_0: for `grouped`, and for `attend` if R is a multiple
     * of 32. */
    bool rotated;
    bool pooled; /* POOL_SIZE positions share a row, so a page has fewer rows. */
} cache_rows;

/* One layer's states: a row of `width` floats for each sequence. Row r of a pass has the state
 * places.tables[r] / table_length. A state that starts at position 0 may hold anything.
 *
 * A segment is a run of rows with one table and consecutive positions. It starts where its state's
 * last segment ended or, if that was decode, at one of the last undo_rows positions of it. */
typedef struct {
    float *data;
    int32_t width, table_length, undo_rows;
} state_rows;

/* The positions that each row attends to, in ascending order. */
typedef struct {
    int32_t *positions; /* [n_rows, top_k] */
    int32_t *counts;    /* [n_rows], each from 1 to top_k */
    int32_t top_k;
} selection;

/* Each row's experts, best first. A slot that is switched off holds NO_EXPERT and weight 0. */
typedef struct {
    int32_t *experts; /* [n_rows, n_slots] */
    float *weights;   /* [n_rows, n_slots] */
    int32_t n_slots;
} routing;

/* down (silu(gate x) * (up x)). The three may differ in type. */
typedef struct {
    matrix gate, up, down;
    float limit; /* Unless it is 0, gate x is clamped to at most this, and up x to +-limit. */
} ffn;

/* out[r] = scale * row tokens[r] of the table. A negative token reads row 0. */
typedef struct {
    matrix table;          /* It has is_table set. */
    const int32_t *tokens; /* [n_rows] */
    float *out;            /* [n_rows, table.n_in] */
    float scale;
} embed_op;

/* out[r] = norm(in[sources ? sources[r] : r]): with no weight, a gather. */
typedef struct {
    const float *in;
    const int32_t *sources; /* [n_rows], or NULL */
    rms_norm norm;
    int32_t width;
    float *out;
    int32_t out_stride;
} normalize_op;

/* outs[i] = matrices[i] norm(in), or += with `accumulate`. */
typedef struct {
    const float *in; /* [n_rows, n_in] */
    rms_norm norm;
    int32_t n_matrices;
    matrix matrices[MAX_PROJECTIONS];
    float *outs[MAX_PROJECTIONS]; /* [n_rows, n_out] */
    bool accumulate;
} project_op;

/* The lightning indexer. First every row's key is stored: rope(layernorm(key)), the rope turning
 * the first dimensions. Then each row at position p scores the keys 0..p,
 *     score[t] = sum over heads of head_weight * max(0, rope(query) . key[t]),
 * and selects the min(top_k, p + 1) best, the lower position among equals. Only the order of the
 * scores matters, so the model's positive constant factor is left out.
 *
 * With cache.pooled there is no rope. A row that completes a pool stores one key for it: in each
 * channel, the mean of its positions' layernorm(key), weighted by the softmax of gate + gate_bias.
 * A row selects the positions of the best top_k / POOL_SIZE - 1 complete pools, and then those of
 * its unfinished one. The state is a ring of the last positions' [key ; gate]. */
typedef struct {
    row_places places;
    struct rope rope;
    cache_rows cache;                   /* Its `width` is the size of a head. */
    const float *keys;                  /* [n_rows, width] */
    const float *key_weight, *key_bias; /* [width] */
    float key_eps;
    int32_t n_heads;
    const float *queries;      /* [n_rows, n_heads, width], or NULL to store the keys only. */
    const float *head_weights; /* [n_rows, n_heads] */
    selection selected;
    const float *gates;     /* [n_rows, width]. This and the next two need cache.pooled. */
    const float *gate_bias; /* [POOL_SIZE, width] */
    state_rows state;
} index_op;

/* Latent attention. With R = key_up.n_out, dn = key_up.n_in and dr = rope.n_dims or 0, every row's
 * [norm(latent[0:R]) ; rope(latent[R:R+dr])] is stored first. Then, for each head,
 *     q   = [key_up query[0:dn] ; rope(query[dn:dn+dr])]
 *     out = value_up (sum over t of softmax(scale * q . cache[t]) * cache[t][0:R])
 * where t runs over the row's selection or, without one, over 0..p. */
typedef struct {
    row_places places;
    struct rope rope;
    cache_rows cache;     /* Its `width` is R + dr. */
    const float *latents; /* [n_rows, R + dr], or NULL to store nothing. */
    rms_norm latent_norm;
    const float *queries;    /* [n_rows, n_heads, dn + dr], or NULL to store only. */
    matrix key_up, value_up; /* Each has a plane for each head. */
    float scale;
    selection selected; /* Without positions attention is dense, though top_k may be set. */
    float *out;         /* [n_rows, n_heads, value_up.n_out] */
    /* This hint changes no result. In prefill, so many first positions precede the rows and lie on
     * the same pages in this operation and in the one before it. It may always be 0. */
    int32_t n_shared;
} attend_op;

/* Queries, keys or values: each head is norm(its part of in + bias). */
typedef struct {
    const float *in;   /* [n_rows, heads, head_dims] */
    const float *bias; /* [heads, head_dims], or NULL */
    rms_norm norm;     /* [head_dims] */
} head_inputs;

/* Grouped-query attention. The heads form n_groups equal runs, and each run shares one head of keys
 * and values. Every row's [rope(key) ; value] is stored first, group after group. Then, for each
 * head, with the keys and values of its group and t over 0..p,
 *     out = sum over t of softmax(scale * rope(query) . key[t]) * value[t]
 * The rope turns a head's first dimensions.
 *
 * Without keys.in nothing is stored, and the rows of a prefill may then all have the last position,
 * if they are no more than the positions. That gives attention without a mask. */
typedef struct {
    row_places places;
    struct rope rope;
    bool rope_halves; /* If set, pair i is dimensions i and i + n_dims / 2. */
    cache_rows cache; /* Its `width` is n_groups * 2 * head_dims. A head is whole blocks. */
    int32_t n_heads, n_groups, head_dims;
    head_inputs queries; /* Without `in`, the operation only stores. */
    head_inputs keys, values;
    float scale;
    float *out; /* [n_rows, n_heads, head_dims] */
} grouped_op;

enum { LINEAR_QUERIES, LINEAR_KEYS, LINEAR_VALUES, N_LINEAR_INPUTS };

/* Linear attention by the gated delta rule (Kimi Delta Attention). Each channel of the queries,
 * keys and values is silu(taps . its last CONV_TAPS inputs), with zeros before position 0. In each
 * head, q and k are divided by sqrt(sum of squares + 1e-6), and q by sqrt(head_dims) too. Then
 *     M   = diag(exp(decay_bound * sigmoid(rate * (decay + decay_bias)))) M      M is [key][value]
 *     u   = sigmoid(beta) * (v - M^T k)
 *     M   = M + k u^T
 *     out = norm(M^T q) * sigmoid(gate)
 * ops/states.h says how a state holds M, and what it keeps in order to go back. */
typedef struct {
    row_places places; /* Its `pages` are not used. */
    state_rows state;
    int32_t n_heads, head_dims;
    const float *inputs[N_LINEAR_INPUTS]; /* [n_rows, n_heads, head_dims] */
    const float *taps[N_LINEAR_INPUTS];   /* [n_heads, head_dims, CONV_TAPS], the oldest first */
    const float *decays, *gates;          /* [n_rows, n_heads, head_dims] */
    const float *betas;                   /* [n_rows, n_heads]; may start at any entry */
    const float *decay_bias;              /* [n_heads, head_dims] */
    const float *rates;                   /* [n_heads] */
    float decay_bound;
    rms_norm norm; /* [head_dims] */
    float *out;    /* [n_rows, n_heads, head_dims] */
} linear_op;

enum { MIXING_PRE = 0, MIXING_POST = N_STREAMS, MIXING_C = 2 * N_STREAMS };

typedef enum {
    STREAMS_START, /* Each stream becomes a copy of x. */
    STREAMS_KEEP,
    /* The sublayer has added y to x, so with the coefficients in `mixing`, y = x - pre . streams.
     * Stream j becomes post[j] * y + the sum over i of C[i][j] * stream i. */
    STREAMS_UPDATE
} streams_step;

/* Hyper-connections, between two sublayers that each add to x. After the step, x becomes the input
 * of the next sublayer, pre . streams, or without `weights` the streams' mean. With
 * m = weights rms(all streams), each part of `mixing` comes from its part of scale * m + bias:
 *     pre = sigmoid + eps;   post = 2 sigmoid;   row i of C = softmax + eps
 * C's columns, and then n_iterations - 1 times its rows and its columns, are divided by their sums
 * plus eps. */
typedef struct {
    streams_step step;
    int32_t width;
    float *streams;       /* [n_rows, N_STREAMS, width] */
    float *x;             /* [n_rows, width] */
    float *mixing;        /* [n_rows, N_MIXING]: pre, post and C */
    const float *weights; /* [N_MIXING, N_STREAMS * width], or NULL */
    const float *bias;    /* [N_MIXING] */
    const float *scales;  /* [3], one for each part */
    float rms_eps, eps;
    int32_t n_iterations;
} streams_op;

/* s = sigmoid(router norm(in)), or the softmax of those products, all in F32. The n_slots experts
 * with the highest s + bias are chosen, the lower index among equals. share = s / (sum of the
 * chosen s + 1e-20), and a slot's weight is scale * (normalize ? share : s). A slot whose share is
 * below min_share is switched off; the other weights stay as they are. */
typedef struct {
    const float *in; /* [n_rows, width] */
    rms_norm norm;
    int32_t width, n_experts;
    const float *router; /* [n_experts, width] */
    const float *bias;   /* [n_experts], or NULL */
    bool normalize;
    float scale, min_share;
    routing routes;
    bool softmax; /* If set, there is no bias. */
} route_op;

/* With n = norm(x): x += (sum over slots, in order, of weight * routed[expert](n)) + shared(n).
 * A dense layer has no slots and only `shared`; `shared` may also be absent. The weights of experts
 * that no slot names are not read. */
typedef struct {
    float *x; /* [n_rows, width], updated in place */
    rms_norm norm;
    int32_t width;
    routing routes;
    ffn routed; /* It has a plane for each expert. */
    ffn shared;
} experts_op;

/* tokens[r] = sampling_choose(logits[r], n_candidates, &how[r], positions[r]), and
 * probabilities[r] = softmax(logits[r])[tokens[r]], or 0 for TOKEN_NOT_FINITE. */
typedef struct {
    const float *logits; /* [n_rows, stride] */
    int32_t stride, n_candidates;
    const sampling *how;      /* [n_rows] */
    const int32_t *positions; /* [n_rows]: where the chosen token will stand */
    int32_t *tokens;          /* [n_rows] */
    float *probabilities;     /* [n_rows], or NULL */
} sample_op;

/* What follows a product in a vision encoder. Each head of x goes, in place, through those of these
 * steps that are present:
 *     x += bias
 *     x  = norm(x), or with norm_bias the LayerNorm norm(x - mean(x)) + norm_bias
 *     pair i, dimensions (i, i + head_dims / 2), turns by the row's rotation i
 *     x  = gelu(x), by the error function
 *     x  = silu(gate + gate_bias) * x, clamped as in ffn */
typedef struct {
    float *x;                   /* [n_rows, n_heads, head_dims] */
    int32_t n_heads, head_dims; /* head_dims is even. */
    const float *bias;          /* [n_heads, head_dims] */
    rms_norm norm;              /* [head_dims] */
    const float *norm_bias;     /* [head_dims] */
    const float *rotations;     /* [n_rows, head_dims / 2, 2]: each angle's cosine and sine */
    bool gelu;
    const float *gates, *gate_bias; /* These are laid out like x and bias. */
    float limit;
} epilogue_op;

/* Each operation's kind and name. Its arguments are NAME_op, and ops/NAME.c defines it. */
#define FOR_EACH_OP(X)                                                                             \
    X(OP_EMBED, embed)                                                                             \
    X(OP_NORMALIZE, normalize)                                                                     \
    X(OP_PROJECT, project)                                                                         \
    X(OP_INDEX, index)                                                                             \
    X(OP_ATTEND, attend)                                                                           \
    X(OP_GROUPED, grouped)                                                                         \
    X(OP_LINEAR, linear)                                                                           \
    X(OP_STREAMS, streams)                                                                         \
    X(OP_ROUTE, route)                                                                             \
    X(OP_EXPERTS, experts)                                                                         \
    X(OP_SAMPLE, sample)                                                                           \
    X(OP_EPILOGUE, epilogue)

#define LIST_KIND(KIND, name) KIND,
typedef enum { FOR_EACH_OP(LIST_KIND) OP_KIND_COUNT } op_kind;

#define LIST_ARGUMENTS(KIND, name) name##_op name;
typedef struct {
    op_kind kind;
    pass_kind pass;
    int32_t n_rows;
    int32_t layer;     /* This is only for reports. It is -1 outside the layers. */
    const char *label; /* This too is for reports, such as "attention output". */
    const struct variant *variant;
    union {
        FOR_EACH_OP(LIST_ARGUMENTS)
    };
} op;

#endif
