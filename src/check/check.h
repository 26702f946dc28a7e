/* Checks of a back end against the reference. */
#ifndef GLOAM_CHECK_CHECK_H
#define GLOAM_CHECK_CHECK_H

#include "backend/backend.h"

/* Receives a check's findings, a line at a time, and counts them. */
typedef struct {
    void (*print)(void *context, const char *line);
    void *context;
    bool verbose; /* Each run is named before it starts. */
    size_t n_passed, n_failed, n_skipped;
} check_report;

void report_line(check_report *, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Counts one check, which passed if `fault` is empty. A failure is printed. */
void report_result(check_report *, const variant *, const char *name, const char *fault);

/* Selects cases and variants. {0} selects all. */
typedef struct {
    const char *op;      /* Such as "attend". */
    const char *variant; /* A variant's whole name. */
    const char *words;   /* Each must be somewhere in the case's name, as in "prefill Q4_K". */
    bool small;          /* Skips real sizes and most reruns, for emulators and sanitizers. */
} check_filter;

bool filter_passes_case(const check_filter *, op_kind, const char *name);
/* It also returns false for a variant of another kind or pass than the operation's. */
bool filter_passes_variant(const check_filter *, const variant *, const op *);

/* Runs each variant of the back end on each case. Wrong results are counted and reported, and are
 * not an error; a filter that matches nothing, or a device that has stopped working, is. */
gloam_status check_kernels(check_report *, backend *, const check_filter *, gloam_error *);

/* Does the same on the caller's cases. */
struct case_list;
gloam_status check_cases(check_report *, backend *, const check_filter *, const struct case_list *,
                         gloam_error *);

/* Times each variant at the real models' shapes, against the roofline. */
gloam_status check_time(check_report *, backend *, const check_filter *, gloam_error *);

#endif
