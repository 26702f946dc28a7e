/* One GGUF file's header, read as untrusted input. */
#include "format/gguf_parse.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

enum {
    MAX_ALIGNMENT = 1 << 30,
    /* The fewest bytes that an entry can take in the file. */
    MIN_STRING_BYTES = 8,
    MIN_VALUE_BYTES = 13,
    MIN_TENSOR_BYTES = 24
};

typedef struct {
    const uint8_t *bytes;
    size_t size, at;
    gloam_error *error;
} reader;

/* Fails unless the rest of the file can hold `count` items. */
static gloam_status expect(const reader *in, uint64_t count, size_t item_bytes) {
    if (count > (in->size - in->at) / item_bytes)
        return FAIL(in->error, GLOAM_ERROR_INPUT,
                    "the file is cut off or corrupt: at byte %zu of %zu, its header needs more "
                    "than is left",
                    in->at, in->size);
    return GLOAM_OK;
}

static gloam_status read_bytes(reader *in, void *field, size_t size) {
    TRY(expect(in, 1, size));
    memcpy(field, in->bytes + in->at, size);
    in->at += size;
    return GLOAM_OK;
}

#define READ(in, field) read_bytes(in, &(field), sizeof(field))

static gloam_status read_string(reader *in, gguf_string *string) {
    uint64_t length;
    TRY(READ(in, length));
    TRY(expect(in, length, 1));
    *string = (gguf_string){(const char *)in->bytes + in->at, length};
    in->at += length;
    return GLOAM_OK;
}

/* What failed downloads and other formats leave where a model should be. */
static gloam_status explain_wrong_magic(const reader *in) {
    static const struct {
        const char *mark, *explanation;
    } other_formats[] = {
        {"version https://git-lfs",
         "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"},
        {"<html", "it is an HTML page; download the file itself, not the page about it"},
        {"<!doctype", "it is an HTML page; download the file itself, not the page about it"},
        {"<?xml", "it is an XML document, probably a server's error message; download it again"},
        {"\"dtype\"", "it is a safetensors checkpoint, which must be converted"},
    };
    char start[256] = {0};
    for (size_t i = 0; i < MIN(in->size, sizeof start - 1); i++)
        start[i] = in->bytes[i] ? (char)in->bytes[i] : ' ';
    const char *explanation = in->size ? "it does not begin with \"GGUF\"" : "it is empty";
    for (size_t i = 0; i < COUNT_OF(other_formats); i++)
        if (strcasestr(start, other_formats[i].mark))
            explanation = other_formats[i].explanation;
    return FAIL(in->error, GLOAM_ERROR_INPUT, "not a GGUF file: %s", explanation);
}

static gloam_status read_version(reader *in) {
    char magic[4];
    if (READ(in, magic) != GLOAM_OK || memcmp(magic, "GGUF", sizeof magic) != 0)
        return explain_wrong_magic(in);
    uint32_t version;
    TRY(READ(in, version));
    if (version != 0 && (version & 0xFFFF) == 0)
        return FAIL(in->error, GLOAM_ERROR_UNSUPPORTED,
                    "the file is big-endian; gloam reads little-endian GGUF");
    if (version != 2 && version != 3)
        return FAIL(in->error, GLOAM_ERROR_UNSUPPORTED,
                    "GGUF version %u is not supported; gloam reads 2 and 3", version);
    return GLOAM_OK;
}

static gloam_status read_count(reader *in, size_t *count, size_t min_item_bytes,
                               const char *items) {
    uint64_t stated;
    TRY(READ(in, stated));
    if (stated > GGUF_MAX_ENTRIES)
        return FAIL(in->error, GLOAM_ERROR_INPUT,
                    "the file is corrupt: it claims %" PRIu64 " %s, and the limit is %d", stated,
                    items, GGUF_MAX_ENTRIES);
    *count = stated;
    return expect(in, stated, min_item_bytes);
}

static gloam_status read_value_type(reader *in, gguf_value *value) {
    uint32_t type;
    TRY(READ(in, type));
    value->is_array = type == GGUF_ARRAY;
    if (value->is_array)
        TRY(READ(in, type));
    if (type == GGUF_ARRAY)
        return FAIL(in->error, GLOAM_ERROR_UNSUPPORTED, "arrays of arrays are not supported");
    if (type >= GGUF_TYPE_COUNT)
        return FAIL(in->error, GLOAM_ERROR_INPUT, "unknown value type %u; the file is corrupt",
                    type);
    value->type = (gguf_type)type;
    return GLOAM_OK;
}

static gloam_status read_value(reader *in, gguf_value *value) {
    TRY(read_value_type(in, value));
    uint64_t count = 1;
    if (value->is_array)
        TRY(READ(in, count));
    const bool is_text = value->type == GGUF_STRING;
    TRY(expect(in, count, is_text ? MIN_STRING_BYTES : gguf_type_bytes(value->type)));
    const size_t start = in->at + (is_text && !value->is_array ? MIN_STRING_BYTES : 0);
    for (size_t i = 0; is_text && i < count; i++)
        TRY(read_string(in, &(gguf_string){0}));
    in->at += count * gguf_type_bytes(value->type);
    value->count = count;
    value->data = in->bytes + start;
    value->bytes = in->at - start;
    return GLOAM_OK;
}

/* Names the entry at fault, if `status` is a failure. */
static gloam_status about(gloam_status status, const char *kind, gguf_string name,
                          gloam_error *error) {
    if (status != GLOAM_OK)
        error_prefix(error, "%s %.*s", kind, GGUF_PRINTED(name));
    return status;
}

static gloam_status refuse_tensor_type(uint32_t type, gloam_error *error) {
    static const char *const names[] = {
        [9] = "Q8_1",       [15] = "Q8_K",     [24] = "I8",        [25] = "I16",
        [26] = "I32",       [27] = "I64",      [28] = "F64",       [34] = "TQ1_0",
        [35] = "TQ2_0",     [41] = "Q1_0",     [42] = "Q2_0",      [134] = "IQ1_BN",
        [135] = "IQ2_BN",   [151] = "Q8_KV",   [229] = "IQ1_M_R4", [335] = "IQ2_BN_R4",
        [397] = "Q8_K_R16", [398] = "Q8_KV_R8"};
    const char *name = type < COUNT_OF(names) && names[type] ? names[type] : "unknown";
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "type %u (%s) is not supported", type, name);
}

/* Gives a tensor its type, and the size that follows from that and its shape. */
static gloam_status set_type(gguf_tensor *tensor, uint32_t id, gloam_error *error) {
    const stored_format *stored = tensor->stored = stored_format_of(id);
    const quant_format *plain = quant_format_of(id);
    if (!stored && !plain)
        return refuse_tensor_type(id, error);
    const char *name = stored ? stored->name : plain->name;
    const int block_weights = stored ? stored->block_weights : plain->block_weights;
    if (tensor->ne[0] % block_weights != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "rows of %" PRId64 " are not whole %s blocks of %d",
                    tensor->ne[0], name, block_weights);
    if (stored && tensor->ne[1] % stored->n_rows != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "it has %" PRId64 " rows, but %s interleaves %d",
                    tensor->ne[1], name, stored->n_rows);
    tensor->type = stored ? stored->type : (tensor_type)id;
    tensor->bytes = stored ? stored_row_bytes(stored, tensor->ne[0])
                           : quant_row_bytes(tensor->type, tensor->ne[0]);
    for (int i = 1; i < GGUF_MAX_DIMS; i++)
        if (!size_multiply(&tensor->bytes, tensor->bytes, tensor->ne[i]))
            return FAIL(error, GLOAM_ERROR_INPUT, "its size overflows; the file is corrupt");
    return GLOAM_OK;
}

static gloam_status read_tensor(reader *in, gguf_tensor *tensor, uint64_t *offset) {
    uint32_t n_dims, type;
    TRY(READ(in, n_dims));
    if (n_dims > GGUF_MAX_DIMS + 1)
        return FAIL(in->error, GLOAM_ERROR_INPUT, "it has %u dimensions, and the limit is %d",
                    n_dims, GGUF_MAX_DIMS + 1);
    tensor->n_dims = n_dims < GGUF_MAX_DIMS ? (int)n_dims : GGUF_MAX_DIMS;
    int64_t n_weights = 1;
    /* ds4 writes a video kernel with a fifth dimension, which becomes part of the fourth. */
    for (uint32_t i = 0; i <= GGUF_MAX_DIMS; i++) {
        int64_t side = 1, *own = &tensor->ne[i < GGUF_MAX_DIMS ? i : GGUF_MAX_DIMS - 1];
        if (i < n_dims)
            TRY(READ(in, side));
        if (side < 0 || __builtin_mul_overflow(n_weights, side, &n_weights) ||
            n_weights > INT64_MAX / 4 ||
            __builtin_mul_overflow(i < GGUF_MAX_DIMS ? 1 : *own, side, own))
            return FAIL(in->error, GLOAM_ERROR_INPUT, "its size overflows; the file is corrupt");
    }
    TRY(READ(in, type));
    TRY(set_type(tensor, type, in->error));
    return READ(in, *offset);
}

/* A tensor's place in the data section. */
typedef struct {
    uint64_t offset;
    gguf_tensor *tensor;
} extent;

static int compare_extents(const void *a, const void *b) {
    const extent *first = a, *second = b;
    if (first->offset != second->offset)
        return first->offset < second->offset ? -1 : 1;
    return (first->tensor->bytes > second->tensor->bytes) -
           (first->tensor->bytes < second->tensor->bytes);
}

/* `taken` is where the tensor before it ends. */
static gloam_status place_tensor(const reader *in, const extent *place, size_t alignment,
                                 size_t taken) {
    size_t start, end;
    if (place->offset % alignment != 0)
        return FAIL(in->error, GLOAM_ERROR_INPUT,
                    "its offset is not aligned to %zu; the file is corrupt", alignment);
    if (place->offset < taken)
        return FAIL(in->error, GLOAM_ERROR_INPUT,
                    "it overlaps the tensor before it; the file is corrupt");
    if (!size_add(&start, ROUND_UP(in->at, alignment), place->offset) ||
        !size_add(&end, start, place->tensor->bytes))
        return FAIL(in->error, GLOAM_ERROR_INPUT, "its offset overflows; the file is corrupt");
    if (end > in->size)
        return FAIL(
            in->error, GLOAM_ERROR_INPUT,
            "it ends at byte %zu, but the file is cut off at %zu; is the download unfinished?", end,
            in->size);
    place->tensor->data = in->bytes + start;
    return GLOAM_OK;
}

static gloam_status read_tensors(reader *in, gguf *file, extent *places) {
    size_t alignment, taken = 0;
    TRY(gguf_alignment(&alignment, gguf_find(file, GGUF_ALIGNMENT_KEY), in->error));
    for (size_t i = 0; i < file->n_tensors; i++) {
        gguf_tensor *tensor = places[i].tensor = &file->tensors[i];
        TRY(read_string(in, &tensor->name));
        TRY(about(read_tensor(in, tensor, &places[i].offset), "tensor", tensor->name, in->error));
    }
    qsort(places, file->n_tensors, sizeof *places, compare_extents);
    for (const extent *place = places; place < places + file->n_tensors; place++) {
        TRY(about(place_tensor(in, place, alignment, taken), "tensor", place->tensor->name,
                  in->error));
        taken = place->offset + place->tensor->bytes;
    }
    return gguf_index_tensors(file, in->error);
}

gloam_status gguf_alignment(size_t *alignment, const gguf_value *stated, gloam_error *error) {
    int64_t bytes = GGUF_DEFAULT_ALIGNMENT;
    if (stated && (stated->is_array || !gguf_integer_at(&bytes, stated, 0)))
        bytes = 0;
    if (bytes < 1 || bytes > MAX_ALIGNMENT || (bytes & (bytes - 1)) != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "general.alignment must be a power of two, up to %d",
                    MAX_ALIGNMENT);
    *alignment = (size_t)bytes;
    return GLOAM_OK;
}

gloam_status gguf_parse(gguf *file, const uint8_t *bytes, size_t size, gloam_error *error) {
    reader in = {bytes, size, 0, error};
    file->bytes = size;
    TRY(read_version(&in));
    TRY(read_count(&in, &file->n_tensors, MIN_TENSOR_BYTES, "tensors"));
    TRY(read_count(&in, &file->n_values, MIN_VALUE_BYTES, "keys"));
    file->values = calloc(file->n_values + 1, sizeof *file->values);
    file->tensors = calloc(file->n_tensors + 1, sizeof *file->tensors);
    if (!file->values || !file->tensors)
        return FAIL_MEMORY(error);

    for (gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        TRY(read_string(&in, &value->key));
        TRY(about(read_value(&in, value), "key", value->key, error));
    }
    TRY(gguf_index_values(file, error));

    extent *places = calloc(file->n_tensors + 1, sizeof *places);
    const gloam_status status = places ? read_tensors(&in, file, places) : FAIL_MEMORY(error);
    free(places);
    file->header_bytes = in.at;
    return status;
}
