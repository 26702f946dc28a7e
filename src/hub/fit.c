/* Of two quantisations of one model, the larger counts as the better. */
#include "hub/fit.h"

#include <ctype.h>
#include <strings.h>

#include "base/sizes.h"
#include "base/units.h"

/* Below this many bits a model loses much, and above them it gains little. */
enum { GOOD_BITS = 4, MOST_BITS = 8 };

typedef struct {
    hub_name name;
    size_t bytes; /* Zero while there is no candidate. */
} candidate;

/* The digit in Q4_K_M or UD-IQ2_M. It is 0 for floats, which are no better than Q8_0. */
static int bits_of(const char *quant) {
    quant += strncasecmp(quant, "UD-", 3) == 0 ? 3 : 0;
    quant += toupper((unsigned char)quant[0]) == 'I';
    return toupper((unsigned char)quant[0]) == 'Q' && isdigit((unsigned char)quant[1])
               ? quant[1] - '0'
               : 0;
}

/* The weights, and an allowance for the buffers and about 32,000 tokens of context. */
static size_t needed_bytes(size_t weight_bytes) {
    return weight_bytes + MIN(weight_bytes / 6, (size_t)12 << 30);
}

static candidate candidate_at(const snapshot *model, size_t index) {
    snapshot trial = {.name = model->name, .tree = model->tree};
    const bool is_model =
        snapshot_name_model(&trial, index) && snapshot_choose_files(&trial, NULL) == GLOAM_OK;
    candidate found = {trial.name, 0};
    for (size_t i = 0; is_model && i < snapshot_n_files(&trial); i++)
        found.bytes += snapshot_files(&trial)[i].size;
    buffer_free(&trial.files);
    return found;
}

typedef struct {
    candidate on_gpu, anywhere, smallest;
} shortlist;

static void keep_larger(candidate *best, const candidate *other) {
    if (other->bytes > best->bytes)
        *best = *other;
}

/* Experts that the GPU lacks are slow, so a model that outgrows it gets no more than GOOD_BITS. */
static void consider(shortlist *list, const candidate *next, free_memory memory) {
    const int bits = bits_of(next->name.quant);
    const size_t needed = needed_bytes(next->bytes);
    if (next->bytes == 0 || bits == 0)
        return;
    if (list->smallest.bytes == 0 || next->bytes < list->smallest.bytes)
        list->smallest = *next;
    if (needed <= memory.gpu_bytes && (bits >= GOOD_BITS || memory.host_bytes == 0))
        keep_larger(&list->on_gpu, next);
    if (needed <= memory.gpu_bytes + memory.host_bytes &&
        bits <= (memory.gpu_bytes > 0 ? GOOD_BITS : MOST_BITS))
        keep_larger(&list->anywhere, next);
}

static void explain(buffer *reason, const shortlist *list, const candidate *best,
                    free_memory memory) {
    const size_text gpu = size_in_words(memory.gpu_bytes), host = size_in_words(memory.host_bytes);
    buffer_format(reason, "choosing %s, which needs about %s with its context: ", best->name.quant,
                  size_in_words(needed_bytes(best->bytes)).text);
    if (best == &list->on_gpu)
        buffer_format(reason, "it is the largest that fits the GPU's free %s", gpu.text);
    else if (best == &list->smallest)
        buffer_format(reason,
                      "it is the smallest, but only %s of memory are free, so it will be slow",
                      size_in_words(memory.gpu_bytes + memory.host_bytes).text);
    else if (memory.gpu_bytes == 0)
        buffer_format(reason, "it is the largest that fits the free %s of memory", host.text);
    else
        buffer_format(reason,
                      "none of %d bits or more fits the GPU's free %s, and it is the largest of up "
                      "to %d bits that fits with the host's %s",
                      GOOD_BITS, gpu.text, GOOD_BITS, host.text);
    buffer_append_text(reason, ". To choose another, add :QUANT to the name");
}

void fit_choose_quant(snapshot *model, buffer *reason, free_memory memory) {
    shortlist list = {0};
    for (size_t i = 0; i < json_array_size(model->tree); i++) {
        const candidate next = candidate_at(model, i);
        consider(&list, &next, memory);
    }
    const candidate *best = list.on_gpu.bytes     ? &list.on_gpu
                            : list.anywhere.bytes ? &list.anywhere
                                                  : &list.smallest;
    if (best->bytes == 0)
        return;
    model->name = best->name;
    explain(reason, &list, best, memory);
}
