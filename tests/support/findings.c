#include "support/findings.h"

#include <stdio.h>
#include <string.h>

#include "ops/table.h"
#include "support/test.h"

static void keep_line(void *context, const char *line) {
    findings *found = context;
    const size_t used = strlen(found->text);
    snprintf(found->text + used, sizeof found->text - used, "%s\n", line);
}

void findings_begin(findings *found) {
    *found = (findings){.report = {.print = keep_line, .context = found}};
}

void assert_findings_say(const findings *found, const char *words) {
    if (!strstr(found->text, words))
        fail_msg("expected \"%s\" in:\n%s", words, found->text);
}

void run_reference(backend *device, const op *o) {
    (void)device;
    gloam_error error;
    assert_ok(op_run_reference(o, &(simulation){0}, &error), &error);
}
