#include "support/findings.h"

#include <stdio.h>
#include <string.h>

#include "check/trial.h"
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
    mirror view = {.op = *o};
    gloam_error error;
    assert_ok(ref_open(&view.home, &(backend_options){0}, &error), &error);
    const variant *scalar = &view.home->variants[o->kind];
    assert_int_equal(scalar->kind, o->kind);
    assert_ok(trial_run(&view, scalar, false, &error), &error);
    view.home->close(view.home);
}
