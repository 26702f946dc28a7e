#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "backend/selector.h"
#include "check/check.h"

void report_line(check_report *report, const char *format, ...) {
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    report->print(report->context, line);
}

void report_result(check_report *report, const variant *v, const char *name, const char *fault) {
    report->n_passed += !fault[0];
    report->n_failed += !!fault[0];
    if (fault[0])
        report_line(report, "FAIL [%s] %s\n     %s", v->name, name, fault);
}

bool filter_passes_case(const check_filter *filter, op_kind kind, const char *name) {
    if (filter->op && strcmp(filter->op, op_kind_name(kind)) != 0)
        return false;
    for (const char *word = filter->words; word && *word; word += strspn(word, " ")) {
        const size_t length = strcspn(word, " ");
        if (!memmem(name, strlen(name), word, length))
            return false;
        word += length;
    }
    return true;
}

bool filter_passes_variant(const check_filter *filter, const variant *v, const op *o) {
    return v->kind == o->kind && v->serves >> o->pass & 1 &&
           (!filter->variant || strcmp(filter->variant, v->name) == 0);
}
