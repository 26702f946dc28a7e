#include "cli/arguments/suggest.h"

#include "base/sizes.h"

enum { LONGEST_NAME = 32 };

/* Counts insertions, deletions, substitutions and swaps of neighbours. */
static size_t edit_distance(text_view a, text_view b) {
    size_t d[LONGEST_NAME + 1][LONGEST_NAME + 1];
    for (size_t i = 0; i <= a.length; i++)
        for (size_t j = 0; j <= b.length; j++) {
            if (i == 0 || j == 0) {
                d[i][j] = i + j;
                continue;
            }
            d[i][j] = MIN(d[i - 1][j], d[i][j - 1]) + 1;
            d[i][j] = MIN(d[i][j], d[i - 1][j - 1] + (a.bytes[i - 1] != b.bytes[j - 1]));
            if (i > 1 && j > 1 && a.bytes[i - 1] == b.bytes[j - 2] &&
                a.bytes[i - 2] == b.bytes[j - 1])
                d[i][j] = MIN(d[i][j], d[i - 2][j - 2] + 1);
        }
    return d[a.length][b.length];
}

static void consider(suggestion *s, text_view known) {
    if (s->typed.length < 3 || MAX(s->typed.length, known.length) > LONGEST_NAME)
        return;
    const bool one_starts_other =
        view_starts_with(known, s->typed) || view_starts_with(s->typed, known);
    const size_t distance = one_starts_other ? 1 : edit_distance(s->typed, known);
    if (distance <= MIN(2, known.length / 3) && (!s->nearest.length || distance < s->distance))
        *s = (suggestion){s->typed, known, distance};
}

void suggestion_consider(suggestion *s, const char *names) {
    do {
        const text_view name = {names, strcspn(names, "|")};
        consider(s, name);
        names += name.length;
    } while (*names++);
}

gloam_status suggestion_fail(const suggestion *s, const char *what, gloam_error *error) {
    const int length = (int)MIN(s->typed.length, 100);
    if (!s->nearest.length)
        return FAIL(error, GLOAM_ERROR_INPUT, "unknown %s '%.*s'", what, length, s->typed.bytes);
    return FAIL(error, GLOAM_ERROR_INPUT, "unknown %s '%.*s'; did you mean '%.*s'?", what, length,
                s->typed.bytes, (int)s->nearest.length, s->nearest.bytes);
}
