#include "convert/mix.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <strings.h>

#include "base/sizes.h"
#include "quant/search.h"

/* Which blocks a rule covers. */
typedef enum {
    NEVER,
    ALWAYS,
    SENSITIVE, /* The first and last eighths, and every third block between. */
    FIRST_TWO,
    FIRST_FOUR,
    FIRST_SIXTEENTH,
    FIRST_EIGHTH,
    FIRST_EIGHTH_GUIDED,
    FIRST_EIGHTH_UNGUIDED,
    WIDE_GROUPS /* All blocks, if four or more query heads share their keys. */
} coverage;

typedef struct {
    tensor_role role;
    coverage blocks;
    tensor_type type;
} mix_rule;

struct type_mix {
    const char *name;
    uint32_t file_type;
    tensor_type base, output;
    mix_rule rules[5]; /* The first that applies is used. */
};

#define DOWN ROLE_DOWN
#define VALUES ROLE_VALUES
#define MERGE ROLE_ATTENTION_OUTPUT

// clang-format off
static const type_mix mixes[] = {
    {"F32", 0, TYPE_F32, TYPE_F32, {{0}}},
    {"F16", 1, TYPE_F16, TYPE_F16, {{0}}},
    {"BF16", 32, TYPE_BF16, TYPE_BF16, {{0}}},
    {"Q8_0", 7, TYPE_Q8_0, TYPE_Q8_0, {{0}}},
    {"Q6_K", 18, TYPE_Q6_K, TYPE_Q6_K, {{0}}},
    {"Q5_K_M", 17, TYPE_Q5_K, TYPE_Q6_K, {{DOWN, SENSITIVE, TYPE_Q6_K}, {VALUES, SENSITIVE, TYPE_Q6_K}}},
    {"Q5_K_S", 16, TYPE_Q5_K, TYPE_Q6_K, {{0}}},
    {"Q5_1", 9, TYPE_Q5_1, TYPE_Q6_K, {{0}}},
    {"Q5_0", 8, TYPE_Q5_0, TYPE_Q6_K, {{DOWN, FIRST_EIGHTH_GUIDED, TYPE_Q5_1}}},
    {"Q4_K_M", 15, TYPE_Q4_K, TYPE_Q6_K, {{DOWN, SENSITIVE, TYPE_Q6_K}, {VALUES, SENSITIVE, TYPE_Q6_K}}},
    {"Q4_K_S", 14, TYPE_Q4_K, TYPE_Q6_K, {{DOWN, FIRST_EIGHTH, TYPE_Q5_K}, {VALUES, FIRST_FOUR, TYPE_Q5_K}}},
    {"Q4_1", 3, TYPE_Q4_1, TYPE_Q6_K, {{0}}},
    {"Q4_0", 2, TYPE_Q4_0, TYPE_Q6_K, {{DOWN, FIRST_EIGHTH_GUIDED, TYPE_Q4_1}}},
    {"IQ4_NL", 25, TYPE_IQ4_NL, TYPE_Q6_K, {{DOWN, FIRST_EIGHTH_UNGUIDED, TYPE_Q5_K}, {VALUES, WIDE_GROUPS, TYPE_Q5_K}}},
    {"IQ4_XS", 30, TYPE_IQ4_XS, TYPE_Q6_K, {{DOWN, FIRST_EIGHTH_UNGUIDED, TYPE_Q5_K}, {VALUES, WIDE_GROUPS, TYPE_Q5_K}}},
    {"Q3_K_L", 13, TYPE_Q3_K, TYPE_Q6_K, {{DOWN, ALWAYS, TYPE_Q5_K}, {VALUES, ALWAYS, TYPE_Q5_K}, {MERGE, ALWAYS, TYPE_Q5_K}}},
    {"Q3_K_M", 12, TYPE_Q3_K, TYPE_Q6_K, {{DOWN, FIRST_SIXTEENTH, TYPE_Q5_K}, {DOWN, ALWAYS, TYPE_Q4_K},
                                          {VALUES, FIRST_TWO, TYPE_Q5_K}, {VALUES, ALWAYS, TYPE_Q4_K},
                                          {MERGE, ALWAYS, TYPE_Q4_K}}},
    {"Q3_K_S", 11, TYPE_Q3_K, TYPE_Q6_K, {{0}}},
    {"Q2_K", 10, TYPE_Q2_K, TYPE_Q6_K, {{DOWN, ALWAYS, TYPE_Q3_K}, {VALUES, WIDE_GROUPS, TYPE_Q4_K},
                                        {VALUES, ALWAYS, TYPE_Q3_K}, {MERGE, ALWAYS, TYPE_Q3_K}}},
};
// clang-format on

gloam_status mix_named(const type_mix **mix, const char *name, gloam_error *error) {
    char names[COUNT_OF(mixes) * 10], *end = names;
    for (size_t i = 0; i < COUNT_OF(mixes); i++) {
        *mix = &mixes[i];
        if (strcasecmp(name, mixes[i].name) == 0)
            return GLOAM_OK;
        end = stpcpy(stpcpy(end, " "), mixes[i].name);
    }
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "gloam cannot write the mix '%.40s'; it writes%s",
                name, names);
}

static bool covers(coverage blocks, long block, const model_source *source, bool is_guided) {
    const long n = source->n_blocks;
    switch (blocks) {
    case NEVER: break;
    case ALWAYS: return true;
    case SENSITIVE: return block < n / 8 || block >= 7 * n / 8 || (block - n / 8) % 3 == 2;
    case FIRST_TWO: return block < 2;
    case FIRST_FOUR: return block < 4;
    case FIRST_SIXTEENTH: return block < n / 16;
    case FIRST_EIGHTH: return block < n / 8;
    case FIRST_EIGHTH_GUIDED: return block < n / 8 && is_guided;
    case FIRST_EIGHTH_UNGUIDED: return block < n / 8 && !is_guided;
    case WIDE_GROUPS: return source->heads_per_group >= 4;
    }
    return false;
}

static tensor_type block_type(const type_mix *mix, const model_source *source,
                              const source_tensor *tensor, bool is_guided) {
    if (tensor->role == ROLE_GATE && quant_format_of(mix->base)->block_weights > 1)
        return TYPE_Q8_0;
    text_view rest;
    const int32_t block = tensor_layer_of(&rest, view_of(tensor->name));
    for (size_t i = 0; i < COUNT_OF(mix->rules); i++) {
        const mix_rule *rule = &mix->rules[i];
        if (rule->role == tensor->role && covers(rule->blocks, block, source, is_guided))
            return rule->type;
    }
    return mix->base;
}

/* For rows that are not whole blocks: a type of smaller blocks and no fewer bits. */
static tensor_type fitted(tensor_type type, size_t n_columns) {
    if (n_columns % quant_format_of(type)->block_weights == 0)
        return type;
    switch (type) {
    case TYPE_Q2_K:
    case TYPE_Q3_K: return fitted(TYPE_Q4_0, n_columns);
    case TYPE_Q4_K: return fitted(TYPE_Q5_0, n_columns);
    case TYPE_Q5_K: return fitted(TYPE_Q5_1, n_columns);
    case TYPE_Q6_K: return fitted(TYPE_Q8_0, n_columns);
    case TYPE_IQ4_XS: return fitted(TYPE_IQ4_NL, n_columns);
    default: return TYPE_F16;
    }
}

static bool stays_exact(const source_tensor *tensor) {
    return tensor->n_rows * tensor->n_planes == 1 || tensor->role == ROLE_FLOATS ||
           tensor->role == ROLE_EXACT;
}

/* The output matrix, or the embedding where the two are tied, or NULL. */
static const source_tensor *find_head(const model_source *source) {
    const source_tensor *tensors = source_tensors(source), *head = NULL;
    for (size_t i = 0; i < source_count(source); i++)
        if (tensors[i].role == ROLE_HEAD || (!head && tensors[i].role == ROLE_EMBEDDING))
            head = &tensors[i];
    return head;
}

uint32_t mix_apply(model_source *source, const type_mix *mix, bool is_guided) {
    const source_tensor *head = find_head(source);
    for (size_t i = 0; i < source_count(source); i++) {
        source_tensor *tensor = &source_tensors(source)[i];
        if (stays_exact(tensor))
            tensor->type = TYPE_F32;
        else if (mix)
            tensor->type =
                fitted(tensor == head ? mix->output : block_type(mix, source, tensor, is_guided),
                       tensor->n_columns);
    }
    for (size_t i = 0; !mix && head && i < COUNT_OF(mixes); i++)
        if (mixes[i].base == head->type)
            mix = &mixes[i];
    return mix ? mix->file_type : 0;
}

static gloam_status parse_override(pcre2_code **expression, tensor_type *type, const char *override,
                                   gloam_error *error) {
    const char *equals = strrchr(override, '=');
    if (!equals || !quant_type_named(type, equals + 1))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the override '%s' must be REGEX=TYPE, as in ffn_down=Q6_K", override);
    if (!search_covers(*type) && quant_format_of(*type)->block_weights > 1)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "gloam reads %s, but cannot write it",
                    quant_format_of(*type)->name);
    int fault;
    PCRE2_SIZE where;
    *expression = pcre2_compile((PCRE2_SPTR) override, equals - override, 0, &fault, &where, NULL);
    if (*expression)
        return GLOAM_OK;
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(fault, reason, sizeof reason);
    return FAIL(error, GLOAM_ERROR_INPUT, "the override '%s' is malformed: %s", override,
                (char *)reason);
}

gloam_status mix_override(model_source *source, const char *const *overrides, size_t n_overrides,
                          gloam_error *error) {
    for (size_t last = n_overrides; last-- > 0;) {
        pcre2_code *expression;
        tensor_type type;
        TRY(parse_override(&expression, &type, overrides[last], error));
        pcre2_match_data *match = pcre2_match_data_create(1, NULL);
        bool is_used = false;
        for (size_t i = 0; match && i < source_count(source); i++) {
            source_tensor *tensor = &source_tensors(source)[i];
            if (!stays_exact(tensor) &&
                pcre2_match(expression, (PCRE2_SPTR)tensor->name, PCRE2_ZERO_TERMINATED, 0, 0,
                            match, NULL) >= 0) {
                tensor->type = fitted(type, tensor->n_columns);
                is_used = true;
            }
        }
        pcre2_code_free(expression);
        if (!match)
            return FAIL_MEMORY(error);
        pcre2_match_data_free(match);
        if (!is_used)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "the override '%s' names no matrix that can be quantised", overrides[last]);
    }
    return GLOAM_OK;
}
