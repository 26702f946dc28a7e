/* The keys and tensors of a GGUF file, and how to find and read them. They are valid until the file
 * is closed. */
#ifndef GLOAM_FORMAT_GGUF_CONTENTS_H
#define GLOAM_FORMAT_GGUF_CONTENTS_H

#include "base/error.h"
#include "base/os/mapping.h"
#include "quant/stored.h"

enum {
    GGUF_MAX_DIMS = 4,
    GGUF_DEFAULT_ALIGNMENT = 32,
    GGUF_MAX_ENTRIES = 1 << 20 /* The limit on keys, and that on tensors. */
};

#define GGUF_ALIGNMENT_KEY "general.alignment"
#define GGUF_SPLIT_ID_KEY                                                                          \
    "split.id" /* gloam's own key: a hash of all parts, which comes last in each. */
#define GGUF_PART_SUFFIX "-%05d-of-%05d.gguf" /* Parts are counted from 1. */

/* These have the values that files store. */
typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPE_COUNT
} gguf_type;

/* Any bytes, with no terminator. */
typedef struct {
    const char *data;
    size_t length;
} gguf_string;

/* printf("%.*s", GGUF_PRINTED(name)) */
#define GGUF_PRINTED(string) (int)((string).length < 100 ? (string).length : 100), (string).data

typedef struct {
    gguf_string key;
    gguf_type type; /* For an array, its elements' type. It is never GGUF_ARRAY. */
    bool is_array;
    size_t count;     /* It is 1, unless this is an array. */
    const void *data; /* The elements as the file stores them, unaligned, or a string's text. */
    size_t bytes;
} gguf_value;

typedef struct {
    gguf_string name;
    tensor_type type;
    int n_dims;
    int64_t ne[GGUF_MAX_DIMS]; /* The contiguous dimension is first. Those past n_dims are 1. */
    const void *data;
    size_t bytes;
    /* Unless this is NULL, `data` is not yet rows of `type`, and must be rearranged. */
    const stored_format *stored;
} gguf_tensor;

typedef struct gguf {
    gguf_value *values; /* The keys of the first part, in its order. */
    size_t n_values;
    gguf_tensor *tensors; /* The tensors of every part, in their order. */
    size_t n_tensors;
    size_t bytes; /* The size of all parts. */

    size_t header_bytes; /* The size of the first part's header. */

    mapped_file *parts; /* There are none if the file is in memory. */
    size_t n_parts;
    const gguf_string **sorted_keys, **sorted_names;
} gguf;

/* These make gguf_find and gguf_find_tensor work, and fail if a name appears twice. */
gloam_status gguf_index_values(gguf *file, gloam_error *error);
gloam_status gguf_index_tensors(gguf *file, gloam_error *error);

/* These return NULL for what is absent. */
const gguf_value *gguf_find(const gguf *file, const char *key);
const gguf_tensor *gguf_find_tensor(const gguf *file, const char *name);

/* These leave the output as it is if the key is absent, and fail, naming the key, if it holds
 * something else. An integer or a flag may have any integer type, and a real any numeric one. */
gloam_status gguf_get_integer(int64_t *integer, const gguf *file, const char *key, int64_t min,
                              int64_t max, gloam_error *error);
gloam_status gguf_get_real(float *real, const gguf *file, const char *key, float min, float max,
                           gloam_error *error);
gloam_status gguf_get_string(gguf_string *string, const gguf *file, const char *key,
                             gloam_error *error);

/* Element `index`, below value->count. False unless it is a flag or an integer that fits. */
bool gguf_integer_at(int64_t *integer, const gguf_value *value, size_t index);

/* Walks an array of strings: start `cursor` at the value's data, and call this `count` times. */
gguf_string gguf_next_string(const void **cursor);

size_t gguf_type_bytes(gguf_type type); /* It is 0 for a string. */

/* The alignment of a file whose general.alignment is `stated`, or NULL. */
gloam_status gguf_alignment(size_t *alignment, const gguf_value *stated, gloam_error *error);

gguf_string gguf_string_of(const char *text);
bool gguf_string_is(gguf_string string, const char *text);

#endif
