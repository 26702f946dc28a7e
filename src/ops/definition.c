#include "ops/definition.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char op_present = 0;

void describe_format(char *text, const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, OP_TEXT_BYTES - used, format, arguments);
    va_end(arguments);
}

void describe_flag(char *text, bool is_set, const char *word) {
    if (is_set)
        describe_format(text, " %s", word);
}

void describe_matrix(char *text, const char *role, const matrix *m) {
    describe_format(text, " %s=%s:%d>%d", role, quant_format_of(m->type)->name, m->n_in, m->n_out);
}

void describe_cache(char *text, const cache_rows *cache, const rope *rotary) {
    describe_format(text, " cache=%s:%d rope=%d", quant_format_of(cache->type)->name, cache->width,
                    rotary->n_dims);
    describe_flag(text, cache->rotated, "rotated");
    describe_flag(text, cache->pooled, "pooled");
}
