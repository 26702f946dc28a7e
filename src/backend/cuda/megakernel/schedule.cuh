/* Cuts the megakernel's steps into jobs, and deals those out to the blocks. None of it affects the
 * results. */
#pragma once

#include <vector>

#include "backend/cuda/megakernel/megakernel.cuh"
#include "backend/cuda/megakernel/steps.cuh"

/* A product, and its number of groups. */
struct GroupedProduct {
    Step step;
    int n_groups;
};

class Schedule {
    const Device &device;
    std::vector<Step> steps = {Step{}};
    std::vector<std::vector<Job>> lists;
    size_t n_dealt = 0;
    int shared_bytes = 0;

    bool place_in_shared(ProductStep &) const;
    int cut(std::vector<GroupedProduct> &, int tiles_per_job) const;

  public:
    explicit Schedule(const Device &);

    /* The dynamic shared memory that a job may use. */
    int room() const {
        return older_shared_limit(device) - MEGA_STATIC_BYTES;
    }
    bool fits(const matrix &, int n_matrices, int n_rows) const;

    /* Steps that are added later may wait for it. */
    void add(const Step &, int n_groups, int n_parts, int its_shared_bytes = 0);
    void add_job(int group, int part);

    /* Adds products that can run at once, on all blocks but a few. Returns their number of jobs. */
    int add_products(std::vector<GroupedProduct>, int n_spared_blocks = 0);

    /* Gives each block a job that increments the counter once the block's earlier jobs are done. */
    Counter add_barrier(uint32_t *word);

    std::vector<Step> &all_steps() {
        return steps;
    }

    /* Puts the tables on the card. */
    Megakernel upload(Device &) const;
};
