/* The conformance suite on the CPU back end, with no library but libc, for an emulated arm64.
 * Usage: conform VARIANT [WORDS]
 * It fails unless the back end would choose VARIANT, and that passes the cases with WORDS. */
#include <stdio.h>
#include <string.h>

#include "check/check.h"

static void print_line(void *context, const char *line) {
    (void)context;
    puts(line);
}

static const char *best_variant(const backend *cpu) {
    const variant *v = cpu->variants;
    while (v->unsupported && v->unsupported(cpu, NULL))
        v++;
    return v->name;
}

int main(int argc, char **argv) {
    if (argc < 2)
        return 2;
    const check_filter filter = {.variant = argv[1], .words = argv[2], .small = true};
    check_report report = {.print = print_line};
    gloam_error error;
    backend *cpu;
    if (cpu_open(&cpu, &(backend_options){.n_threads = 1}, &error) != GLOAM_OK) {
        puts(error.message);
        return 1;
    }
    const char *chosen = best_variant(cpu);
    printf("chose %s: %s\n", chosen, cpu->device);
    const gloam_status status = check_kernels(&report, cpu, &filter, &error);
    cpu->close(cpu);
    if (status != GLOAM_OK)
        puts(error.message);
    return status != GLOAM_OK || strcmp(chosen, argv[1]) != 0 || report.n_failed ||
           !report.n_passed;
}
