/* Choosing a row's experts from the router's products, by a whole workgroup. The shader's push
 * constants have all that this names. */

/* A thread touches only the keys that it wrote. */
shared uint sort_keys[SHARED_WORDS];

int row;
float highest, total;

float product_of(uint expert) {
    return products.at[row * choice.n_experts + expert];
}

float score_of(uint expert) {
    return choice.is_softmax != 0 ? exp(product_of(expert) - highest) / total : sigmoid(product_of(expert));
}

/* Removes the best expert that is left, the lower one among equals. */
uint take_best() {
    uint best_key = 0, best = 0;
    FOR_SHARED_OUT (expert, choice.n_experts)
        if (sort_keys[expert] > best_key) {
            best_key = sort_keys[expert];
            best = expert;
        }
    const uint top_key = group_max(best_key);
    best = group_min(best_key == top_key ? best : MAX_EXPERTS);
    if (best % THREADS == THREAD)
        sort_keys[best] = 0;
    return best;
}

/* Thread i ends with slot i. */
void choose_experts(int chosen_row) {
    row = chosen_row;
    highest = -INFINITY;
    total = 0.0;
    if (choice.is_softmax != 0) {
        FOR_SHARED_OUT (expert, choice.n_experts)
            highest = max(highest, product_of(expert));
        highest = group_max(highest);
        FOR_SHARED_OUT (expert, choice.n_experts)
            total += exp(product_of(expert) - highest);
        total = group_sum(total);
    }
    FOR_SHARED_OUT (expert, choice.n_experts)
        sort_keys[expert] = sort_key(score_of(expert) + (choice.has_bias != 0 ? biases.at[expert] : 0.0));
    uint chosen = 0;
    for (int slot = 0; slot < choice.n_slots; slot++) {
        const uint best = take_best();
        chosen = slot == THREAD ? best : chosen;
    }
    const float score = THREAD < choice.n_slots ? score_of(chosen) : 0.0;
    const float share = score / (group_sum(score) + 1e-20);
    if (THREAD >= choice.n_slots)
        return;
    const bool is_off = share < choice.min_share;
    experts.at[row * choice.n_slots + THREAD] = is_off ? NO_EXPERT : int(chosen);
    weights.at[row * choice.n_slots + THREAD] = is_off ? 0.0 : choice.scale * (choice.normalizes != 0 ? share : score);
}
