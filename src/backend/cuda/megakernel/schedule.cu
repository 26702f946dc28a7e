/* The constants were measured on an H100. */
#include "backend/cuda/megakernel/schedule.cuh"

#include <string.h>

#include "backend/cuda/products/half_rows.cuh"

namespace {

constexpr int FEWEST_JOB_TILES = MEGA_WARPS;
constexpr int MOST_SUM_BYTES = 32 << 10;
constexpr int ALIGNMENT = 128; /* The queues need it. */

int tiles_per_strip(const ProductStep &s) {
    return s.n_columns.value * s.n_matrices;
}

/* Each warp holds its first tile in registers. */
int n_queued(const ProductStep &s) {
    return MAX(s.strips_per_job * tiles_per_strip(s) - MEGA_WARPS, 0);
}

int n_parts(const ProductStep &s) {
    return CEIL_DIV(s.weights->n_strips, s.strips_per_job);
}

} // namespace

Schedule::Schedule(const Device &card)
    : device(card), lists(MIN(card.n_multiprocessors, MOST_COOPERATING_BLOCKS)) {}

/* Returns whether it fits. */
bool Schedule::place_in_shared(ProductStep &s) const {
    const int n_rows = s.n_rows.value, n_columns = s.n_columns.value;
    s.job_tiles = s.strips_per_job * n_columns, s.plane_tiles = s.weights->n_strips * n_columns;
    s.row_bytes = n_columns * TILE_COLUMNS * sizeof(Half) + 16; /* Rows start in different banks. */
    s.scales_at = n_rows * s.row_bytes;
    s.sums_at = s.scales_at + n_rows * n_columns * sizeof(TileScale);
    s.queues_at = ROUND_UP(
        s.sums_at + s.job_tiles * s.n_matrices * n_rows * STRIP_ROWS * sizeof(float), ALIGNMENT);
    s.slot_bytes = MAX(s.weights[0].bytes_per_tile, s.weights[1].bytes_per_tile);
    const int n_slots = (room() - s.queues_at) / s.slot_bytes;
    s.depth = MIN(n_slots >= n_queued(s) ? CEIL_DIV(n_queued(s), MEGA_WARPS) : n_slots / MEGA_WARPS,
                  MOST_QUEUED_TILES);
    return s.queues_at <= room() && (s.depth > 0 || n_queued(s) == 0);
}

bool Schedule::fits(const matrix &m, int n_matrices, int n_rows) const {
    ProductStep s = {};
    s.weights[0] = s.weights[1] = Weights(m);
    s.n_matrices = n_matrices, s.n_rows = n_rows, s.n_columns = s.weights->n_tiles;
    s.strips_per_job = 1;
    return s.weights->n_strips <= Job::MOST_PARTS && place_in_shared(s);
}

void Schedule::add(const Step &step, int n_groups, int n_parts, int its_shared_bytes) {
    steps.push_back(step);
    shared_bytes = MAX(shared_bytes, its_shared_bytes);
    for (int part = 0; part < n_parts; part++)
        for (int group = 0; group < n_groups; group++)
            add_job(group, part);
}

/* The blocks take turns, so that consecutive small steps have different ones, and the later can get
 * ready while the earlier runs. */
void Schedule::add_job(int group, int part) {
    lists[n_dealt++ % lists.size()].push_back(
        {(uint32_t)steps.size() - 1, (uint32_t)group, (uint32_t)part});
}

/* Returns the number of jobs. */
int Schedule::cut(std::vector<GroupedProduct> &products, int tiles_per_job) const {
    int n_jobs = 0;
    for (auto &[step, n_groups] : products) {
        ProductStep &s = step.product;
        const int n_outputs = s.n_rows.value * STRIP_ROWS;
        const int most = std::min({tiles_per_job / tiles_per_strip(s), MEGA_THREADS / n_outputs,
                                   MIN(MOST_SUM_BYTES, room() / 6) /
                                       (tiles_per_strip(s) * n_outputs * (int)sizeof(float))});
        s.strips_per_job =
            CEIL_DIV(s.weights->n_strips, CEIL_DIV(s.weights->n_strips, MAX(most, 1)));
        while (!place_in_shared(s) && s.strips_per_job > 1)
            s.strips_per_job--;
        n_jobs += n_groups * n_parts(s);
    }
    return n_jobs;
}

int Schedule::add_products(std::vector<GroupedProduct> products, int n_spared_blocks) {
    const int n_blocks =
        MAX(device.n_multiprocessors - n_spared_blocks, device.n_multiprocessors / 2 + 1);
    const int most_jobs = ROUND_UP(cut(products, INT32_MAX), n_blocks);
    int tiles_per_job = FEWEST_JOB_TILES;
    while (cut(products, tiles_per_job) > most_jobs)
        tiles_per_job += 1 + tiles_per_job / 32;

    int n_jobs = 0;
    for (auto &[step, n_groups] : products) {
        ProductStep &s = step.product;
        s.most_prefetch_bytes = device.l2_bytes / 3 / device.n_multiprocessors / 16 * 16;
        s.down_job_bytes = ROUND_UP(CEIL_DIV(s.down_plane_bytes, n_parts(s)), 16);
        add(step, n_groups, n_parts(s),
            s.queues_at + MIN(n_queued(s), MEGA_WARPS * s.depth) * s.slot_bytes);
        n_jobs += n_groups * n_parts(s);
    }
    return n_jobs;
}

Counter Schedule::add_barrier(uint32_t *word) {
    add({Step::IMPORT, {}, word}, 1, (int)lists.size());
    return {word, (uint32_t)lists.size()};
}

Megakernel Schedule::upload(Device &card) const {
    size_t length = 0;
    for (const std::vector<Job> &list : lists)
        length = MAX(length, list.size() + STEPS_AHEAD + 2);
    const size_t step_bytes = steps.size() * sizeof(Step);
    std::vector<uint8_t> tables(step_bytes + lists.size() * length * sizeof(Job));
    memcpy(tables.data(), steps.data(), step_bytes);
    for (size_t block = 0; block < lists.size(); block++)
        std::copy(lists[block].begin(), lists[block].end(),
                  (Job *)&tables[step_bytes] + block * length);

    Megakernel m = {};
    card.note(cudaMalloc((void **)&m.tables, tables.size()));
    if (!m.tables)
        return m;
    card.note(
        cudaMemcpyAsync(m.tables, tables.data(), tables.size(), cudaMemcpyDefault, card.stream));
    m.steps = (const Step *)m.tables, m.jobs = (const Job *)(m.tables + step_bytes);
    m.n_blocks = (int)lists.size(), m.list_length = (int)length;
    m.shared_bytes = shared_bytes;
    return m;
}
