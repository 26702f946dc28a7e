#include "backend/split/residency.h"

#include <math.h>

/* A use counts half after 256 more rows. */
static const float FADE = 0.997296F;

/* Two fading counts of equally likely experts differ with a variance of at most half their sum.
 * With a bar of three standard deviations, even routing moves a layer's expert once in 130 rows. */
static const float LEAST_SQUARED_GAP = 3.0F * 3.0F / 2;

void residency_start(residency *self, int32_t n_experts, int32_t n_resident) {
    *self = (residency){.n_experts = n_experts};
    for (int32_t e = 0; e < MAX_EXPERTS; e++)
        self->planes.of[e] = (int16_t)(e < n_resident ? e : NO_EXPERT);
}

int32_t residency_note(residency *self, const routing *routes, int32_t n_rows) {
    const float kept = powf(FADE, (float)n_rows);
    const float mean_weight = (1 - kept) / ((1 - FADE) * (float)n_rows);
    int32_t n_absent = 0;
    for (int32_t e = 0; e < self->n_experts; e++) /* The floor keeps denormal numbers away. */
        self->uses[e] = fmaxf(self->uses[e] * kept, 1e-6F);
    for (int32_t i = 0; i < n_rows * routes->n_slots; i++) {
        if (routes->experts[i] != NO_EXPERT)
            self->uses[routes->experts[i]] += mean_weight;
        n_absent += residency_lacks(self, routes->experts[i]);
    }
    return n_absent;
}

/* Takes the most used absent expert, or the least used resident one, of those not yet taken. */
static int32_t take_extreme(bool *taken, const residency *self, bool absent) {
    const float sign = absent ? 1 : -1;
    int32_t best = NO_EXPERT;
    for (int32_t e = 0; e < self->n_experts; e++)
        if (!taken[e] && residency_lacks(self, e) == absent &&
            (best == NO_EXPERT || sign * self->uses[e] > sign * self->uses[best]))
            best = e;
    if (best != NO_EXPERT)
        taken[best] = true;
    return best;
}

int32_t residency_likeliest_absent(int32_t *experts, int32_t most, const residency *self) {
    bool taken[MAX_EXPERTS] = {0};
    int32_t count = 0;
    while (count < most && (experts[count] = take_extreme(taken, self, true)) != NO_EXPERT)
        count++;
    return count;
}

static bool pays(const residency *self, expert_swap change) {
    if (change.in == NO_EXPERT || change.out == NO_EXPERT)
        return false;
    const float in = self->uses[change.in], out = self->uses[change.out];
    return in > out && (in - out) * (in - out) > LEAST_SQUARED_GAP * (in + out);
}

int32_t residency_propose(expert_swap *list, int32_t most, const residency *self) {
    bool taken[MAX_EXPERTS] = {0};
    int32_t count = 0;
    for (; count < most; count++) {
        list[count] =
            (expert_swap){take_extreme(taken, self, true), take_extreme(taken, self, false)};
        if (!pays(self, list[count]))
            break;
    }
    return count;
}

void residency_swap(residency *self, expert_swap change) {
    self->planes.of[change.in] = self->planes.of[change.out];
    self->planes.of[change.out] = NO_EXPERT;
}
