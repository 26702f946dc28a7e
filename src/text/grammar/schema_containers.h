/* The arrays and objects that schemas allow, and the compiler's state that they share with
 * schema.c. */
#ifndef GLOAM_TEXT_GRAMMAR_SCHEMA_CONTAINERS_H
#define GLOAM_TEXT_GRAMMAR_SCHEMA_CONTAINERS_H

#include "text/grammar/characters.h"
#include "text/grammar/schema_types.h"

enum { MAX_CONJOINED = 24, MAX_EXCLUSIONS = 8 };

/* Arguments that stand between tags, with strings that are neither quoted nor escaped. */
typedef struct {
    term before_key, before_value, after_value;
    term unreadable; /* Texts that a string may not be. The term has no rules. */
} argument_tags;

typedef enum {
    STYLE_JSON,
    STYLE_CANONICAL, /* A scalar that has only one spelling. */
    STYLE_ARGUMENTS, /* An object that is a call's arguments. */
    STYLE_RAW        /* The value of an argument between tags. */
} value_style;

/* Schemas that a value may not satisfy: one, or all of a list but the one that was chosen. */
typedef struct {
    const json_t *schemas, *chosen;
    const char *keyword;
} exclusion;

/* All that one value has to satisfy. */
typedef struct {
    unsigned types;
    value_style style;
    bool is_probe; /* The compiler's, as part of the key. */
    int n_schemas, n_exclusions;
    int n_resolved; /* The first schemas, whose references and alternatives have been dealt with. */
    const json_t *schemas[MAX_CONJOINED];
    uint32_t ancestors[MAX_CONJOINED]; /* For each schema, a bit for those that led to it. */
    exclusion exclusions[MAX_EXCLUSIONS];
} conjunction;

/* After a failure every term is TERM_NEVER, so the status is checked once, at the end. */
typedef struct compiler {
    grammar *grammar;
    const json_t *root;
    const argument_tags *tags; /* NULL if arguments are JSON. */
    term (*compile)(struct compiler *,
                    const conjunction *); /* How containers reach their values. */
    json_t *known; /* By conjunction: its term, which is MAX_TERMS or a rule while it is open. */
    json_t *made;  /* Schemas that the compiler wrote itself. */
    int depth;
    bool is_probe; /* The term is only to show whether schemas overlap, so tuples may be short. */
    bool has_cycle;
    term space, comma, colon, quote;
    gloam_status status;
    gloam_error *error;
} compiler;

static inline term compiler_refuse(compiler *c, const char *what, const char *why) {
    if (c->status == GLOAM_OK)
        c->status = FAIL(c->error, GLOAM_ERROR_INPUT, "%s %s", what, why);
    return TERM_NEVER;
}

/* Adds a schema, unless it is NULL or there already. */
static inline void conjoin(compiler *c, conjunction *all, const json_t *schema) {
    for (int i = 0; i < all->n_schemas; i++)
        schema = all->schemas[i] == schema ? NULL : schema;
    if (schema && all->n_schemas == MAX_CONJOINED)
        compiler_refuse(c, "allOf and $ref", "apply too many schemas to one value");
    else if (schema)
        all->schemas[all->n_schemas++] = schema;
}

/* The tightest bounds that a pair of keywords, such as minItems and maxItems, sets. */
count_range conjunction_counts(const conjunction *, const char *least, const char *most);

/* These look only at each schema's own keywords. */
term compile_array(compiler *, const conjunction *);
term compile_object(compiler *, const conjunction *);

#endif
