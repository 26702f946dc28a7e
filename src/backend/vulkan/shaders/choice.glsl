/* Choosing a row's experts from the router's products, by a workgroup's first subgroup. The shader's
 * push constants have all that this names. */

#define FOR_OWN_EXPERTS(expert)                                                                    \
    for (uint expert = THREAD; expert < choice.n_experts; expert += SUBGROUP_SIZE)

/* A lane touches only the entries that it wrote. */
shared uint sort_keys[SHARED_WORDS];
shared float scores[SHARED_WORDS];

void score_experts(int row) {
    float highest = -INFINITY, total = 0.0;
    FOR_OWN_EXPERTS (expert) {
        scores[expert] = products.at[row * choice.n_experts + expert];
        sort_keys[expert] = choice.has_bias != 0 ? floatBitsToUint(biases.at[expert]) : 0;
        highest = max(highest, scores[expert]);
    }
    if (choice.is_softmax != 0) {
        highest = subgroupMax(highest);
        FOR_OWN_EXPERTS (expert)
            total += exp(scores[expert] - highest);
        total = subgroupAdd(total);
    }
    FOR_OWN_EXPERTS (expert) {
        const float product = scores[expert];
        scores[expert] = choice.is_softmax != 0 ? exp(product - highest) / total : sigmoid(product);
        sort_keys[expert] = sort_key(scores[expert] + uintBitsToFloat(sort_keys[expert]));
    }
}

/* Removes the best expert that is left, the lower one among equals. */
uint take_best(out float score) {
    uint best_key = 0, best = 0;
    FOR_OWN_EXPERTS (expert)
        if (sort_keys[expert] > best_key) {
            best_key = sort_keys[expert];
            best = expert;
        }
    best = subgroupMin(best_key == subgroupMax(best_key) ? best : MAX_EXPERTS);
    score = 0.0;
    if (best % SUBGROUP_SIZE == THREAD) {
        sort_keys[best] = 0;
        score = scores[best];
    }
    score = subgroupShuffle(score, best % SUBGROUP_SIZE);
    return best;
}

void choose_experts(int row) {
    const int OWN_SLOTS = (MAX_EXPERTS_USED + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
    uint own_experts[OWN_SLOTS];
    float own_scores[OWN_SLOTS], total = 0.0;
    score_experts(row);
    for (int slot = 0; slot < choice.n_slots; slot++) {
        float score;
        const uint best = take_best(score);
        total += score;
        FOR_UNROLLED (i, OWN_SLOTS)
            if (slot == i * SUBGROUP_SIZE + THREAD) {
                own_experts[i] = best;
                own_scores[i] = score;
            }
    }
    FOR_UNROLLED (i, OWN_SLOTS) {
        const uint slot = i * SUBGROUP_SIZE + THREAD, place = row * choice.n_slots + slot;
        if (slot >= choice.n_slots)
            continue;
        const float share = own_scores[i] / (total + 1e-20);
        const float weight = choice.scale * (choice.normalizes != 0 ? share : own_scores[i]);
        experts.at[place] = share < choice.min_share ? NO_EXPERT : int(own_experts[i]);
        weights.at[place] = share < choice.min_share ? 0.0 : weight;
    }
}
