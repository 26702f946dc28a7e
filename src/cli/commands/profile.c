#include "cli/commands/profile.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const char *label, *kernel;
    double calls, seconds, least_seconds, bytes, flops;
} entry;

static entry *entries_of(const profile *p) {
    return (entry *)(void *)p->entries.data;
}

static size_t n_entries(const profile *p) {
    return p->entries.length / sizeof(entry);
}

static void accumulate(entry *sum, const entry *part, double weight) {
    sum->calls += part->calls * weight;
    sum->seconds += part->seconds * weight;
    sum->least_seconds += part->least_seconds * weight;
    sum->bytes += part->bytes * weight;
    sum->flops += part->flops * weight;
}

static void record(void *user, const op *o, double seconds, op_cost cost) {
    profile *p = user;
    const entry timed = {.label = o->label,
                         .kernel = o->variant->name,
                         .calls = 1,
                         .seconds = seconds,
                         .least_seconds = cost_seconds(cost, &p->peak),
                         .bytes = cost.bytes,
                         .flops = cost.flops};
    for (size_t i = 0; i < n_entries(p); i++) {
        entry *known = &entries_of(p)[i];
        if (strcmp(known->label, timed.label) == 0 && strcmp(known->kernel, timed.kernel) == 0) {
            accumulate(known, &timed, 1);
            return;
        }
    }
    buffer_append(&p->entries, &timed, sizeof timed);
}

observer profile_observer(profile *p) {
    return (observer){.timed = record, .user = p};
}

static entry per_step(const entry *whole, int32_t n_steps) {
    entry step = {.label = whole->label, .kernel = whole->kernel};
    accumulate(&step, whole, 1.0 / n_steps);
    return step;
}

static double roofline_share(const entry *e) {
    return e->seconds > 0 ? e->least_seconds / e->seconds : 0;
}

static void print_entry(entry e, double all_seconds) {
    printf("  %-26s %-16s %6.0f %11.1f %5.1f%% %9.2f %9.3f %7.1f%%\n", e.label, e.kernel, e.calls,
           e.seconds * 1e6, 100 * e.seconds / all_seconds, e.bytes / 1e6, e.flops / 1e9,
           100 * roofline_share(&e));
}

void profile_print(const profile *p, int32_t n_steps) {
    entry all = {.label = "all", .kernel = ""};
    for (size_t i = 0; i < n_entries(p); i++)
        accumulate(&all, &entries_of(p)[i], 1.0 / n_steps);
    printf("  %-26s %-16s %6s %11s %6s %9s %9s %8s\n", "operation, per step", "kernel", "calls",
           "us", "time", "MB", "GFLOP", "roofline");
    for (size_t i = 0; i < n_entries(p); i++)
        print_entry(per_step(&entries_of(p)[i], n_steps), all.seconds);
    print_entry(all, all.seconds);
    putchar('\n');
}

json_t *profile_json(const profile *p, int32_t n_steps) {
    json_t *list = json_array();
    for (size_t i = 0; i < n_entries(p); i++) {
        const entry e = per_step(&entries_of(p)[i], n_steps);
        json_array_append_new(list, json_pack("{ss ss sf sf sf sf sf}", "operation", e.label,
                                              "kernel", e.kernel, "calls", e.calls, "seconds",
                                              e.seconds, "bytes", e.bytes, "flops", e.flops,
                                              "roofline_share", roofline_share(&e)));
    }
    return list;
}

void profile_free(profile *p) {
    buffer_free(&p->entries);
}
