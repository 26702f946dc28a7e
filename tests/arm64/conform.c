/* The conformance suite on the CPU back end, with no library but libc, for an emulated arm64.
 * Usage: conform VARIANT MFLOPS [WORDS]
 * It fails unless the back end would choose VARIANT, and that passes the small cases with WORDS.
 * QEMU calls a function for each operation on floats, so cases above MFLOPS are left out. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/cases.h"
#include "check/check.h"
#include "ops/table.h"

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

static double flops_of(check_case c) {
    if (op_places(&c.shape))
        op_places(&c.shape)->max_length = c.depth + c.shape.n_rows;
    return cost_of_op(&c.shape, c.depth + 1).flops;
}

static gloam_status check_up_to(check_report *report, backend *cpu, const check_filter *filter,
                                double max_flops, gloam_error *error) {
    case_list cases = {0};
    gloam_status status = case_catalogue(&cases, error);
    for (size_t i = 0; i < cases.count; i++)
        if (flops_of(cases.at[i]) > max_flops)
            cases.at[i].traits |= TRAIT_LARGE;
    if (status == GLOAM_OK)
        status = check_cases(report, cpu, filter, &cases, error);
    free(cases.at);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    const check_filter filter = {.variant = argv[1], .words = argv[3], .small = true};
    check_report report = {.print = print_line};
    gloam_error error;
    backend *cpu;
    if (cpu_open(&cpu, &(backend_options){.n_threads = 1}, &error) != GLOAM_OK) {
        puts(error.message);
        return 1;
    }
    const char *chosen = best_variant(cpu);
    printf("chose %s: %s\n", chosen, cpu->device);
    const gloam_status status =
        check_up_to(&report, cpu, &filter, 1e6 * strtod(argv[2], NULL), &error);
    cpu->close(cpu);
    if (status != GLOAM_OK)
        puts(error.message);
    return status != GLOAM_OK || strcmp(chosen, argv[1]) != 0 || report.n_failed ||
           !report.n_passed;
}
