#include "format/safetensors.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "quant/half.h"

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000 }; /* This is the format's own limit. */

static bool size_at(size_t *size, const json_t *array, size_t index) {
    const json_t *number = json_array_get(array, index);
    *size = (size_t)json_integer_value(number);
    return json_is_integer(number) && json_integer_value(number) >= 0;
}

static bool read_extent(size_t *start, size_t *end, const json_t *entry) {
    const json_t *offsets = json_object_get(entry, "data_offsets");
    return size_at(start, offsets, 0) && size_at(end, offsets, 1) && *start <= *end;
}

static gloam_status parse(safetensors *self, gloam_error *error) {
    const mapped_file *file = &self->file;
    static const char pointer[] = "version https://git-lfs";
    if (file->size >= strlen(pointer) && memcmp(file->bytes, pointer, strlen(pointer)) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "this is a Git LFS pointer; run `git lfs pull`");
    uint64_t header_bytes = UINT64_MAX;
    if (file->size >= sizeof header_bytes)
        memcpy(&header_bytes, file->bytes, sizeof header_bytes);
    if (header_bytes > MAX_HEADER_BYTES || header_bytes + sizeof header_bytes > file->size)
        return FAIL(error, GLOAM_ERROR_INPUT, "not a safetensors file, or cut off in its header");

    json_error_t fault;
    const char *text = (const char *)file->bytes + sizeof header_bytes;
    self->header = json_loadb(text, header_bytes, JSON_REJECT_DUPLICATES, &fault);
    if (!json_is_object(self->header))
        return FAIL(error, GLOAM_ERROR_INPUT, "its header is not a JSON object: %s", fault.text);
    json_object_del(self->header, "__metadata__");
    self->data = (const uint8_t *)text + header_bytes;

    const size_t data_bytes = file->size - sizeof header_bytes - header_bytes;
    const char *name;
    json_t *entry;
    json_object_foreach(self->header, name, entry) {
        size_t start, end;
        if (!read_extent(&start, &end, entry))
            return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s has bad data_offsets", name);
        if (end > data_bytes)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "the file is cut off: tensor %s ends %zu bytes past its end", name,
                        end - data_bytes);
    }
    return GLOAM_OK;
}

gloam_status safetensors_open(safetensors *self, const char *path, gloam_error *error) {
    *self = (safetensors){0};
    TRY(os_map_file(&self->file, path, error));
    const gloam_status status = parse(self, error);
    TRY(os_check_mapping(&self->file, error));
    if (status != GLOAM_OK)
        error_prefix(error, "%s", path);
    return status;
}

void safetensors_close(safetensors *self) {
    json_decref(self->header);
    os_unmap_file(&self->file);
}

static size_t value_bytes(const stored_matrix *m, size_t n) {
    return m->is_fp8 ? n : quant_row_bytes(m->type, n);
}

gloam_status safetensors_get(stored_matrix *m, const safetensors *self, const char *name,
                             gloam_error *error) {
    const json_t *entry = json_object_get(self->header, name);
    const json_t *shape = json_object_get(entry, "shape");
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    *m = (stored_matrix){.is_fp8 = dtype && strcmp(dtype, "F8_E4M3") == 0};
    if (!m->is_fp8 && !(dtype && quant_type_named(&m->type, dtype) &&
                        quant_format_of(m->type)->block_weights == 1))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %s has the type %s; gloam reads F32, F16, BF16 and F8_E4M3", name,
                    dtype ? dtype : "(none)");
    size_t sides[3] = {1, 1, 1};
    const size_t n_stated = json_array_size(shape);
    const bool is_kernel = n_stated > COUNT_OF(sides);
    m->n_dims = is_kernel ? 2 : n_stated;
    bool is_sound = json_is_array(shape);
    for (size_t i = 0, side; is_sound && i < n_stated; i++) {
        size_t *own = &sides[is_kernel ? i == 0 : n_stated - 1 - i];
        is_sound = size_at(&side, shape, i) && size_multiply(own, *own, side);
    }
    if (!is_sound)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "tensor %s has a bad shape", name);
    m->n_columns = sides[0];
    m->n_planes = sides[2];
    size_t start = 0, end = 0, bytes;
    if (!read_extent(&start, &end, entry) || !size_multiply(&m->n_rows, sides[1], sides[2]) ||
        !size_multiply(&bytes, m->n_rows, m->n_columns) ||
        !size_multiply(&bytes, bytes, value_bytes(m, 1)) || bytes != end - start)
        return FAIL(error, GLOAM_ERROR_INPUT, "the %zu bytes of tensor %s do not fit its shape",
                    end - start, name);
    m->data = self->data + start;
    return GLOAM_OK;
}

stored_matrix stored_matrix_plane(const stored_matrix *whole, size_t plane) {
    stored_matrix m = *whole;
    m.n_rows /= whole->n_planes;
    m.n_planes = 1;
    m.data += value_bytes(&m, plane * m.n_rows * m.n_columns);
    return m;
}

/* E4M3 is F16 with a shorter exponent, biased by 8 less, and with only its last code for NaN. */
static float fp8_to_f32(uint8_t bits) {
    const float value = 0x1p8F * f16_to_f32((bits & 0x80) << 8 | (bits & 0x7F) << 7);
    return (bits & 0x7F) == 0x7F ? NAN : value;
}

void stored_matrix_read(float *values, const stored_matrix *m, size_t row, size_t column,
                        size_t n) {
    const uint8_t *bytes = m->data + value_bytes(m, row * m->n_columns + column);
    if (!m->is_fp8) {
        quant_format_of(m->type)->decode(values, bytes, n);
        return;
    }
    for (size_t i = 0; i < n; i++)
        values[i] = fp8_to_f32(bytes[i]);
}

void scaled_matrix_read(float *values, const scaled_matrix *m, size_t row, size_t column,
                        size_t n) {
    stored_matrix_read(values, &m->values, row, column, n);
    for (size_t i = 0; m->scales.data && i < n;) {
        const size_t block = (column + i) / m->block_columns;
        float scale;
        stored_matrix_read(&scale, &m->scales, row / m->block_rows, block, 1);
        for (; i < MIN(n, (block + 1) * m->block_columns - column); i++)
            values[i] *= scale;
    }
}
