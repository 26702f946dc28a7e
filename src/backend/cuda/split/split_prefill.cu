/* A split `experts` in prefill. The host reads the routes, and divides the absent experts between
 * the link and the CPU. The card multiplies its own experts while the others travel, and then
 * theirs as they land. The link goes on to the next layer's experts while that layer attends. */
#include "backend/cuda/experts/experts.cuh"
#include "backend/cuda/split/split.cuh"

extern "C" {
#include "base/os/clock.h"
}

namespace {

__global__ void look_up_planes(int32_t *planes, const int32_t *experts, int n_pairs,
                               const __grid_constant__ plane_table table) {
    await_earlier_kernels();
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair < n_pairs)
        planes[pair] = experts[pair] != NO_EXPERT ? table.of[experts[pair]] : (int)NO_EXPERT;
}

/* Row i of cpu_x is row sources[i] of x. */
__global__ void copy_rows(float *x, float *cpu_x, const int32_t *sources, int width, bool to_cpu) {
    await_earlier_kernels();
    float4 *here = (float4 *)(x + (size_t)__ldcv(sources + blockIdx.x) * width);
    float4 *there = (float4 *)(cpu_x + (size_t)blockIdx.x * width);
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x)
        to_cpu ? there[i] = here[i] : here[i] = __ldcv(there + i);
}

plane_table empty_table() {
    plane_table table;
    std::fill_n(table.of, MAX_EXPERTS, NO_EXPERT);
    return table;
}

class SplitPrefill {
    Device &device;
    Split &split;
    TransferQueue &transfers;
    const op &o;
    split_layer &layer;
    GroupedExperts &steps;
    const int n_experts, n_pairs;

    int32_t rows[MAX_EXPERTS] = {};      /* that chose each expert */
    division absent;                     /* but for those that were sent ahead */
    plane_table on_card = empty_table(); /* any plane for the experts that the card multiplies */
    int n_cpu_rows = 0;
    int n_ahead = 0; /* of the next layer's experts */

    void read_routes() {
        const routing &from = o.experts.routes, &to = split.host_routes;
        device.copy(&device, to.experts, from.experts, n_pairs * sizeof *to.experts);
        device.copy(&device, to.weights, from.weights, n_pairs * sizeof *to.weights);
        device.note(cudaStreamSynchronize(device.stream));
        if (device.fault != cudaSuccess)
            std::fill_n(to.experts, n_pairs, NO_EXPERT);
        split_note(&split.shared, &layer, &to, o.n_rows);
        for (int pair = 0; pair < n_pairs; pair++)
            if (to.experts[pair] != NO_EXPERT)
                rows[to.experts[pair]]++;
    }

    void divide() {
        const int most_rows = o.n_rows <= MOST_CPU_ROWS ? n_pairs : (int)MOST_CPU_ROWS;
        int32_t unplaced[MAX_EXPERTS];
        for (int e = 0; e < n_experts; e++)
            unplaced[e] = residency_lacks(&layer.residents, e) ? rows[e] : 0;
        division_make(&absent, unplaced, n_experts, 0, most_rows, split.shared.pace);
        plan_ahead();

        int n_on_the_way = 0;
        for (int i = 0; i < transfers.count(); i++) {
            n_on_the_way += transfers.has_arrived(i) ? 0 : transfers[i].n_experts;
            for (int j = 0; j < transfers[i].n_experts; j++)
                unplaced[transfers[i].experts[j]] = 0;
        }
        division_make(&absent, unplaced, n_experts, n_on_the_way, most_rows, split.shared.pace);
        std::sort(absent.experts + absent.n_computed, absent.experts + absent.n_experts);
        std::fill_n(on_card.of, n_experts, 0);
        for (int i = 0; i < absent.n_computed; i++)
            on_card.of[absent.experts[i]] = NO_EXPERT;
    }

    /* Takes the next layer to be like this one, and leaves twice the CPU's share to be divided by
     * its real routes. A guess pays only if most experts find rows, and never if it costs a read
     * of the disk. */
    void plan_ahead() {
        int n_unused = 0;
        for (int e = 0; e < n_experts; e++)
            n_unused += residency_lacks(&layer.residents, e) && rows[e] == 0;
        if (!split.shared.fixed && !split.shared.pager)
            n_ahead = absent.n_experts - 2 * absent.n_computed - n_unused;
    }

    /* Leaves in the host's routes only the CPU's rows and experts. */
    void list_cpu_rows() {
        const routing &routes = split.host_routes;
        const auto is_cpus = [&](int expert) {
            return expert != NO_EXPERT && on_card.of[expert] == NO_EXPERT;
        };
        for (int row = 0; row < o.n_rows; row++) {
            const int32_t *experts = routes.experts + row * routes.n_slots;
            if (std::none_of(experts, experts + routes.n_slots, is_cpus))
                continue;
            for (int slot = 0, to = n_cpu_rows * routes.n_slots; slot < routes.n_slots;
                 slot++, to++) {
                routes.weights[to] =
                    is_cpus(experts[slot]) ? routes.weights[row * routes.n_slots + slot] : 0;
                routes.experts[to] = is_cpus(experts[slot]) ? experts[slot] : (int)NO_EXPERT;
            }
            split.cpu_sources[n_cpu_rows++] = row;
        }
    }

    void copy_cpu_rows(bool to_cpu) {
        device.launch(copy_rows, n_cpu_rows, 256, 0, o.experts.x, split.cpu_x, split.cpu_sources,
                      o.experts.width, to_cpu);
    }

    void compute_on_cpu() {
        if (cudaEventSynchronize(split.rows_sent) != cudaSuccess)
            return;
        const double start = clock_seconds();
        split_compute(&split.shared, &layer, PASS_PREFILL, split.cpu_x, split.host_routes,
                      n_cpu_rows);
        const double work =
            division_work(absent.n_computed, absent.n_computed_rows) * split_expert_bytes(&layer);
        if (!split.shared.fixed)
            pace_follow(&split.shared.pace.computing_a_row, (clock_seconds() - start) / work);
    }

    const int32_t *planes_by(const plane_table &table) {
        device.launch(look_up_planes, CEIL_DIV(n_pairs, 256), 256, 0, split.routes.experts,
                      o.experts.routes.experts, n_pairs, table);
        return split.routes.experts;
    }

    void multiply(const ffn &planes, const plane_table &table) {
        int n_used = 0, n_used_pairs = 0;
        for (int e = 0; e < n_experts; e++)
            if (table.of[e] != NO_EXPERT)
                n_used += rows[e] > 0, n_used_pairs += rows[e];
        if (n_used > 0)
            steps.multiply_routed(planes, planes_by(table), n_used, n_used_pairs);
    }

    /* Sends as many as the ring takes, and returns their number. In order, they travel faster. */
    int send(split_layer *whose, const int32_t *experts, int count) {
        int n_sent = 0;
        while (n_sent < count && transfers.count() < N_TRANSFERS) {
            Transfer transfer = {whose, MIN(count - n_sent, transfers.sizes.transfer_experts)};
            std::copy_n(experts + n_sent, transfer.n_experts, transfer.experts);
            transfers.send(transfer);
            n_sent += transfer.n_experts;
        }
        return n_sent;
    }

    split_layer *next_layer() const {
        for (const op *later = &o + 1; later < device.end; later++)
            if (split_layer *found = split_layer_of(device, later))
                return found;
        return nullptr;
    }

    void multiply_on_card() {
        multiply(o.experts.routed, layer.residents.planes);
        for (int next = absent.n_computed;;) {
            next += send(&layer, absent.experts + next, absent.n_experts - next);
            if (transfers.count() == 0)
                break;
            plane_table temporary = empty_table();
            for (int i = 0; i < transfers[0].n_experts; i++)
                temporary.of[transfers[0].experts[i]] = i;
            multiply(transfers.unload_temporary(), temporary);
        }
        if (split_layer *next = n_ahead > 0 ? next_layer() : nullptr) {
            int32_t likely[N_TRANSFERS * MOST_TRANSFER_EXPERTS];
            const int most = MIN(n_ahead, N_TRANSFERS * transfers.sizes.transfer_experts);
            const int count = residency_likeliest_absent(likely, most, &next->residents);
            std::sort(likely, likely + count);
            send(next, likely, count);
        }
    }

  public:
    SplitPrefill(Device &card, const op &operation, GroupedExperts &its_steps)
        : device(card), split(*card.split), transfers(split.transfers), o(operation),
          layer(*split_layer_of(card, &o)), steps(its_steps), n_experts(layer.residents.n_experts),
          n_pairs(o.n_rows * o.experts.routes.n_slots) {}

    void run() {
        if (transfers.count() > 0 && transfers[0].stays)
            settle_transfer(device);
        read_routes();
        divide();
        list_cpu_rows();
        if (n_cpu_rows > 0) {
            copy_cpu_rows(true);
            device.note(cudaEventRecord(split.rows_sent, device.stream));
            split.side_by_side([&] { compute_on_cpu(); }, [&] { multiply_on_card(); });
            copy_cpu_rows(false); /* the card has added nothing to x so far */
        } else {
            multiply_on_card();
        }
        steps.add_outputs(planes_by(on_card));
    }
};

} // namespace

void run_split_prefill(Device &device, const op &o, GroupedExperts &steps) {
    SplitPrefill(device, o, steps).run();
}
