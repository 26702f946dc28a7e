/* The tables that say what becomes of each field, content part, input item and tool type of an API.
 * Only what a table honours is read any further. The manual lists them. */
#ifndef GLOAM_SERVER_FIELDS_H
#define GLOAM_SERVER_FIELDS_H

#include "text/json.h"

typedef enum {
    HONOURED,
    REFUSED,  /* It would change the answer, so it gets a 400 that names it. */
    LEFT_OUT, /* The request is served without it, and the log and a header say so. */
    IGNORED   /* It cannot change the answer. */
} handling;

typedef enum {
    VALUE_ANY,
    VALUE_BOOLEAN,
    VALUE_NUMBER,
    VALUE_INTEGER,
    VALUE_STRING,
    VALUE_WORD,
    VALUE_LIST,
    VALUE_OBJECT
} value_type;

/* A table of these ends with a row that has no names. */
typedef struct {
    handling handling;
    const char *names; /* Separated by spaces. "a.b" is the member b of the object a. */

    /* For an honoured field: what its value must be, and the key under which it is copied if that
     * is not its own name. Of two fields with one key, the first in the tables wins. */
    value_type type;
    double least, most;
    const char *words;
    const char *key;

    const char *neutral; /* JSON values, separated by commas, that mean the same as null. */
    const char *hint;    /* What to do instead of sending a refused field. */
} field_rule;

typedef struct translation translation;

/* A table of these ends with a row that has no names, and a type that no row has is refused. */
typedef struct {
    handling handling;
    const char *names; /* Separated by spaces. One that ends in * stands for any ending. */
    gloam_status (*read)(translation *, json_t *value, gloam_error *); /* If it is honoured. */
} type_rule;

enum { MAX_FIELD_TABLES = 4 };

typedef struct {
    /* A name's first row counts, so an API's own table comes before those that it shares. */
    const field_rule *fields[MAX_FIELD_TABLES];
    const type_rule *items, *tools; /* What its input may hold beside content parts, or NULL. */
    /* Makes "messages" and "tools" from the honoured fields. May be NULL. */
    gloam_status (*translate)(translation *, gloam_error *);
} request_rules;

/* The fields of every API that generates text, and those of the ones that take a conversation. The
 * foreign ones are refused by an API that has no row of its own for them. */
extern const field_rule sampling_fields[], conversation_fields[], foreign_fields[];

extern const request_rules chat_rules, completion_rules, messages_rules, responses_rules,
    tokenize_rules, detokenize_rules;

/* Checks the body's fields, and copies the honoured ones to `request`. Fields that no table knows
 * are added to `left_out`. */
gloam_status fields_read(json_t *request, buffer *left_out, const request_rules *, json_t *body,
                         gloam_error *);

/* The row for a type, or NULL. */
const type_rule *type_rule_find(const type_rule *table, text_view type);

/* Takes the first of some names that are separated by spaces. False if none is left. */
bool names_next(text_view *name, const char **names);

/* Adds a name to a list for the log and a header, once. The list is kept short and printable. */
void left_out_add(buffer *left_out, const char *prefix, text_view name);

/* Of a message's members that hold something and are not among the `known` names, refuses those
 * that carry content in some other API, and adds the rest to `left_out`. */
gloam_status fields_check_message(buffer *left_out, json_t *message, const char *known,
                                  gloam_error *);

#endif
