/* For tests of the checks themselves. */
#ifndef GLOAM_TEST_FINDINGS_H
#define GLOAM_TEST_FINDINGS_H

#include "check/check.h"

/* A report, and the start of what it printed. */
typedef struct {
    check_report report;
    char text[16384];
} findings;

void findings_begin(findings *);
void assert_findings_say(const findings *, const char *words);

/* A variant's `run` that gives the reference's results, for faulty ones to build on. */
void run_reference(backend *, const op *);

#endif
