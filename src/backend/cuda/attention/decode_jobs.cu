/* Finds the keys that neighbouring decode rows share, and lists the jobs. */
#include "backend/cuda/attention/decode_jobs.cuh"

namespace {

constexpr int THREADS = 1024;
static_assert(MOST_DECODE_ROWS * MOST_DECODE_SPLITS < 1 << 16, "two counts share a word");

struct Row {
    int table, n_keys, split_keys;
    int n_shared; /* These first splits are whole, and the same as those of the row before. */

    DEVICE bool is_short() const {
        return n_keys <= MOST_SHORT_KEYS;
    }
};

/* A warp counts the keys with which two rows both begin. */
DEVICE int count_common_keys(const int32_t *pages, const Row &one, const Row &other) {
    constexpr int AT_ONCE = 8;
    const int n_pages = min(one.n_keys, other.n_keys) / PAGE_ROWS;
    int n_common = n_pages;
    for (int first = 0; first < n_common && one.table != other.table; first += AT_ONCE * 32) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int page = min(first + i * 32 + lane_index(), n_pages - 1);
            if (pages[one.table + page] != pages[other.table + page])
                n_common = min(n_common, page);
        }
        n_common = n_pages - (int)warp_max(n_pages - n_common);
    }
    return n_common * PAGE_ROWS;
}

/* Calls use(first row, number of rows) for each job of a split. */
template <class Use>
DEVICE void for_each_job(const DecodeAttention &a, const Row *rows, int split, Use use) {
    for (int first = 0, end = 1; first < a.n_rows; first = end++) {
        while (end < a.n_rows && (end + 1 - first) * a.n_heads <= PAGE_QUERIES &&
               split < rows[end].n_shared)
            end++;
        if (!rows[first].is_short() && split * rows[first].split_keys < rows[first].n_keys)
            use(first, end - first);
    }
}

/* One block does it all. It never lets the next kernel start early. */
__global__ void __launch_bounds__(THREADS)
    list_jobs(const __grid_constant__ DecodeAttention a, DecodeJobs *jobs) {
    __shared__ Row rows[MOST_DECODE_ROWS];
    if (const int row = threadIdx.x; row < a.n_rows)
        rows[row] = {a.places.tables[row], a.n_keys(row), a.split_keys(a.n_keys(row)), 0};
    __syncthreads();
    for (int row = 1 + warp_index(); row < a.n_rows; row += warp_count())
        if (!rows[row].is_short() && !rows[row - 1].is_short() &&
            rows[row].split_keys == rows[row - 1].split_keys)
            rows[row].n_shared =
                count_common_keys(a.places.pages, rows[row - 1], rows[row]) / rows[row].split_keys;

    /* Early splits are shared, and need the tensor cores; late ones need the memory. So they
     * alternate. The jobs of one split stay together, and find its keys in the L2 cache. */
    const int own = threadIdx.x, n_own_splits = own < a.n_rows ? a.splits_of(own) : 0;
    const int n_splits = block_reduce(n_own_splits, Larger());
    const int split = own % 2 ? n_splits - 1 - own / 2 : own / 2;
    int n_jobs = 0;
    if (own < n_splits)
        for_each_job(a, rows, split, [&](int, int) { n_jobs++; });
    const int n_short = own < a.n_rows && rows[own].is_short() ? n_own_splits : 0;
    const uint32_t before = block_sum_below((uint32_t)n_short << 16 | n_jobs);
    int next = (int)(before & 0xFFFF), next_short = (int)(before >> 16);
    if (own < n_splits)
        for_each_job(a, rows, split, [&](int first, int n_rows) {
            const Row &row = rows[first];
            const int first_key = split * row.split_keys, n_left = row.n_keys - first_key;
            jobs->at[next++] = {row.table + first_key / PAGE_ROWS,
                                min(n_left, row.split_keys),
                                (uint16_t)(first * a.n_heads),
                                (uint16_t)(n_rows * a.n_heads),
                                (uint16_t)split,
                                n_left - row.split_keys >= a.n_rows};
        });
    for (int i = 0; i < n_short; i++)
        jobs->short_at[next_short + i] = {(uint16_t)own, (uint16_t)i};

    /* The last threads have nothing of their own to list, so they hold the totals. */
    if (own >= THREADS - MOST_DECODE_BLOCKS)
        jobs->at[next + THREADS - 1 - own] = {}, jobs->n_short = next_short;
    __threadfence();
    await_earlier_kernels();
}

} // namespace

bool has_decode_jobs(const Device &device, const op &o) {
    const op *owner = device.jobs_owner;
    return owner && owner->n_rows == o.n_rows &&
           owner->attend.key_up.n_planes == o.attend.key_up.n_planes &&
           owner->attend.places.positions == o.attend.places.positions &&
           owner->attend.places.tables == o.attend.places.tables;
}

void list_decode_jobs(Device &device, const op &o, const DecodeAttention &a) {
    if (has_decode_jobs(device, o))
        return;
    device.launch(list_jobs, 1, THREADS, 0, a, device.decode_jobs);
    device.jobs_owner = &o;
}
