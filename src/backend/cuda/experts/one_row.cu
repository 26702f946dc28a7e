/* `experts` for one row, in one launch.
 *
 * A block stays on each multiprocessor. It multiplies a few strips of the gate and up matrices,
 * posts their hidden values, and then takes a few strips of the output through every expert's down
 * matrix. Its tiles of both halves are one list, so the memory never stops between them, and no
 * launch is needed to add the experts up. The arithmetic is that of products/strip.cuh.
 *
 * The shared expert has the slot after the routed ones. */
#include "backend/cuda/experts/one_row.cuh"

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/products/strip.cuh"

namespace {

constexpr int WORKERS = 16;      /* These warps take tiles, and one more chooses the experts. */
constexpr int CHOOSER = 1 << 20; /* That warp's number is past the end of all work. */
/* With more tiles for each multiprocessor, the separate launches are faster on an H100. */
constexpr int MOST_TILES = 160;
constexpr int LEAST_DEPTH = 2, MOST_DEPTH = 3;
enum { GATE, UP, DOWN, N_MATRICES };
constexpr int INPUT_BYTES = TILE_COLUMNS * sizeof(Half);
constexpr int TILE_SUMS = STRIP_ROWS + 1; /* The extra one spreads the banks. */

struct alignas(16) ListedTile {
    const uint8_t *source; /* It is in the matrix's first plane. */
    int input; /* The tiles of x come first, and then those of each slot's hidden row. */
    uint16_t matrix, slot;
};

struct HiddenStrip {
    int slot, strip;
};

/* It lies at the start of shared memory. */
struct alignas(16) Slots {
    int experts[MAX_EXPERTS_USED + 1];
    float weights[MAX_EXPERTS_USED];
};

struct Plan {
    int depth, slot_bytes; /* Each worker has a queue of `depth` tiles. */
    int list_at, inputs_at, scales_at, residuals_at, sums_at, arrivals_at, queues_at, shared_bytes;
    int n_routed, n_slots, width, n_hidden;
    Divisor n_blocks, x_tiles, hidden_tiles, hidden_strips, output_tiles;
    float *x;
    rms_norm norm;
    float limits[2];
    RouterResults router; /* Its mailboxes are the hidden rows. */
    uint32_t *guesses;
    route_op route;
    routing routes;
    CopyMode copies;
    Weights matrices[2 * N_MATRICES]; /* The shared expert's come second. */

    Plan(const Device &device, const experts_op &o) : Plan() {
        const bool has_shared = o.shared.gate.data;
        n_routed = o.routes.n_slots, n_slots = n_routed + has_shared;
        x = o.x, norm = o.norm, width = o.width, n_hidden = o.routed.gate.n_out;
        routes = o.routes, copies = {device.overlaps, READ_ONCE};
        limits[0] = o.routed.limit, limits[1] = o.shared.limit;
        int n_matrices = 0;
        for (const ffn *f : {&o.routed, has_shared ? &o.shared : &o.routed})
            for (const matrix *m : {&f->gate, &f->up, &f->down}) {
                matrices[n_matrices++] = Weights(*m);
                slot_bytes = MAX(slot_bytes, tile_bytes(m->type));
            }
        n_blocks = MIN(device.n_multiprocessors, MOST_COOPERATING_BLOCKS);
        x_tiles = matrices[GATE].n_tiles, hidden_strips = matrices[GATE].n_strips;
        hidden_tiles = matrices[DOWN].n_tiles, output_tiles = n_slots * hidden_tiles.value;
        place_in_shared(device.shared_limit);
    }

    /* A block's strips are every n_blocks-th, and the first block has the most. */
    HOST_DEVICE int own_strips(int n_strips, int block) const {
        return n_blocks.quotient(n_strips - block + n_blocks.value - 1);
    }
    HOST_DEVICE int n_hidden_strips(int block) const {
        return own_strips(n_slots * hidden_strips.value, block);
    }
    HOST_DEVICE int n_output_strips(int block) const {
        return own_strips(matrices[DOWN].n_strips, block);
    }

  private:
    Plan() = default;

    /* With more than half of the room, no two blocks land on one multiprocessor. */
    void place_in_shared(int room) {
        const int n_inputs = x_tiles.value + output_tiles.value;
        const int n_listed =
            n_hidden_strips(0) * 2 * x_tiles.value + n_output_strips(0) * output_tiles.value;
        list_at = sizeof(Slots);
        inputs_at = list_at + n_listed * sizeof(ListedTile);
        scales_at = inputs_at + n_inputs * INPUT_BYTES;
        arrivals_at = scales_at + n_inputs * sizeof(TileScale);
        residuals_at = arrivals_at + WORKERS * MOST_DEPTH * sizeof(Arrival<32>);
        sums_at = residuals_at + n_output_strips(0) * STRIP_ROWS * sizeof(float);
        queues_at = ROUND_UP(sums_at + n_listed * TILE_SUMS * sizeof(float), 128);
        depth = MIN((room - queues_at) / (WORKERS * slot_bytes), MOST_DEPTH);
        shared_bytes = MAX(queues_at + WORKERS * depth * slot_bytes, room / 2 + 1024);
    }
};

class Block {
    const Plan &p;
    uint8_t *const shared = held_shared_memory();
    const int lane = lane_index();
    const int warp = uniform_warp_index() < WORKERS ? uniform_warp_index() : CHOOSER;
    const int n_hidden_strips = p.n_hidden_strips(blockIdx.x);
    const int n_output_strips = p.n_output_strips(blockIdx.x);
    const int first_down = n_hidden_strips * 2 * p.x_tiles.value;
    const int n_listed = first_down + n_output_strips * p.output_tiles.value;
    int next = warp, stage = 0; /* The warp's place in the list, and in its queue. */
    int n_filled = 0;           /* The stages that have had their first request. */
    uint32_t phases = 0;        /* Each stage has a bit. */

    template <class T>
    DEVICE T *at(int offset) const {
        return (T *)(shared + offset);
    }
    DEVICE Slots &slots() const {
        return *at<Slots>(0);
    }
    DEVICE Arrival<32> &arrival(int index) const {
        return at<Arrival<32>>(p.arrivals_at)[warp * p.depth + index];
    }
    DEVICE uint8_t *queued(int index) const {
        return shared + p.queues_at + (warp * p.depth + index) * p.slot_bytes;
    }
    /* A slot that is off has no tiles, and its sums hold anything. With keys, none is. */
    DEVICE bool is_on(int slot) const {
        return p.router.keys || __shfl_sync(ALL_LANES, slots().experts[slot], 0) != NO_EXPERT;
    }
    DEVICE int strip_number(int own) const {
        return own * p.n_blocks.value + blockIdx.x;
    }

    /* The shared expert's come first, as they can be fetched before the router has ended. */
    DEVICE HiddenStrip hidden_strip(int own) const {
        const int rank = p.hidden_strips.quotient(strip_number(own));
        return {p.n_slots - 1 - rank, strip_number(own) - rank * p.hidden_strips.value};
    }

    DEVICE ListedTile describe(int index) const {
        int matrix, slot, strip, column, input;
        if (index < first_down) {
            const int run = p.x_tiles.quotient(index);
            const HiddenStrip place = hidden_strip(run / 2);
            matrix = run % 2 ? UP : GATE, slot = place.slot, strip = place.strip;
            input = column = index - run * p.x_tiles.value;
        } else {
            const int own = p.output_tiles.quotient(index - first_down);
            const int within = index - first_down - own * p.output_tiles.value;
            matrix = DOWN, slot = p.hidden_tiles.quotient(within), strip = strip_number(own);
            column = within - slot * p.hidden_tiles.value, input = p.x_tiles.value + within;
        }
        matrix += slot == p.n_routed ? N_MATRICES : 0;
        const Weights &w = p.matrices[matrix];
        return {w.strip(0, strip) + column * w.bytes_per_tile, input, (uint16_t)matrix,
                (uint16_t)slot};
    }

    DEVICE void request(const ListedTile &tile, int to) const {
        const Weights &w = p.matrices[tile.matrix];
        if (const int expert = slots().experts[tile.slot]; expert != NO_EXPERT)
            arrival(to).copy(queued(to), tile.source + expert * w.plane_bytes, w.bytes_per_tile,
                             p.copies);
    }

    template <TypeSet TYPES>
    DEVICE void multiply_next(const ListedTile listed) {
        const uint8_t *inputs = shared + p.inputs_at + listed.input * INPUT_BYTES + lane / 8 * 16;
        float *sums = at<float>(p.sums_at) + next * TILE_SUMS + lane / 4;
        const Weights &w = p.matrices[__shfl_sync(ALL_LANES, (int)listed.matrix, 0)];
        with_scaled_tile<TYPES>(w, [&](auto tile) {
            arrival(stage).await(phases >> stage & 1);
            phases ^= 1 << stage;
            tile.load(queued(stage), 0);
            const float4 c = multiply_tile(tile, inputs);
            if (lane % 4 == 0)
                sums[0] = c.x, sums[8] = c.z;
        });
    }

    DEVICE void keep_input(int input, const InputTile &tile, const rms_norm &norm) const {
        at<TileScale>(p.scales_at)[input] =
            tile.round(norm, at<Half>(p.inputs_at + input * INPUT_BYTES), TILE_COLUMNS);
    }

    /* Adds one output's sums from `count` tiles of the list, which had consecutive inputs. */
    DEVICE float add_tiles(int first, int output, int first_input, int count,
                           const rms_norm &norm) const {
        const float *sums = at<float>(p.sums_at) + first * TILE_SUMS + output;
        const TileScale *scales = at<TileScale>(p.scales_at) + first_input;
        float total = 0, squares = 0;
#pragma unroll 1
        for (; count > 0; count -= 8, sums += 8 * TILE_SUMS, scales += 8)
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (i < count) {
                    const TileScale scale = scales[i];
                    total = fmaf(sums[i * TILE_SUMS], scale.back, total), squares += scale.squares;
                }
        return __fmul_rn(total, norm_factor(norm, squares, p.width));
    }

  public:
    DEVICE explicit Block(const Plan &plan) : p(plan) {}

    DEVICE bool is_chooser() const {
        return warp == CHOOSER;
    }

    DEVICE void list_tiles() const {
        if (is_chooser())
            slots().experts[p.n_routed] = 0;
        else if (lane < p.depth)
            arrival(lane).prepare(1, p.copies);
#pragma unroll 1
        for (int i = threadIdx.x; i < n_listed; i += blockDim.x)
            at<ListedTile>(p.list_at)[i] = describe(i);
    }

    /* Requests the warp's first tiles. Before the choice, it stops at a routed expert's. */
    DEVICE void fill_queue(bool has_chosen) {
#pragma unroll 1
        for (; n_filled < p.depth && warp + n_filled * WORKERS < n_listed; n_filled++) {
            const ListedTile tile = at<ListedTile>(p.list_at)[warp + n_filled * WORKERS];
            if (!has_chosen && tile.slot < p.n_routed)
                return;
            request(tile, n_filled);
        }
    }

    DEVICE void choose_experts() const {
        const int expert =
            p.router.expert_of(p.route, p.routes, 0, p.n_routed, await_earlier_kernels);
        if (lane < p.n_routed)
            slots().experts[lane] = expert;
    }

    DEVICE void weigh_experts() const {
        const Slot slot = p.router.slot_of(p.route, p.routes, 0);
        if (lane < p.n_routed)
            slots().weights[lane] = slot.weight;
        if (blockIdx.x == 0 && p.router.keys)
            slot.store(p.routes, 0);
    }

    /* Keeps the block's own values of x, which spares the last step a load. */
    DEVICE void keep_residuals() const {
#pragma unroll 1
        for (int i = lane; i < n_output_strips * STRIP_ROWS; i += 32) {
            const int output = strip_number(i / STRIP_ROWS) * STRIP_ROWS + i % STRIP_ROWS;
            at<float>(p.residuals_at)[i] = __ldcg(p.x + min(output, p.width - 1));
        }
    }

    DEVICE void store_guesses() const {
        if (blockIdx.x < gridDim.x - 1 || !p.router.guessed)
            return;
        const int guess = p.router.expert_of(p.route, p.routes, 1, p.n_routed, [] {});
        if (lane < p.n_routed)
            p.guesses[lane] = guess;
    }

    DEVICE void stage_x() const {
        await_earlier_kernels();
#pragma unroll 1
        for (int tile = warp; tile < p.x_tiles.value; tile += WORKERS)
            keep_input(tile,
                       InputTile(tile, p.width, p.norm,
                                 [&](int column) { return load_inputs(p.x + column); }),
                       p.norm);
    }

    /* Takes the warp through its tiles of the gate and up matrices, or of the down matrices. */
    template <TypeSet TYPES>
    DEVICE void multiply(bool is_down) {
        const ListedTile *list = at<ListedTile>(p.list_at);
#pragma unroll 1
        for (const int end = is_down ? n_listed : first_down; next < end; next += WORKERS) {
            if (is_on(list[next].slot))
                multiply_next<TYPES>(list[next]);
            __syncwarp();
            if (const int later = next + p.depth * WORKERS; later < n_listed)
                request(list[later], stage);
            stage = stage + 1 == p.depth ? 0 : stage + 1;
        }
    }

    /* Half of a warp adds up a strip of the gate, and the other half the same one of `up`. */
    DEVICE void post_hidden() const {
#pragma unroll 1
        for (int own = warp; own < n_hidden_strips; own += WORKERS) {
            const HiddenStrip place = hidden_strip(own);
            const int output = place.strip * STRIP_ROWS + lane, count = p.x_tiles.value;
            const float value = add_tiles((own * 2 + lane / STRIP_ROWS) * count, lane % STRIP_ROWS,
                                          0, count, p.norm);
            const float up = __shfl_xor_sync(ALL_LANES, value, STRIP_ROWS);
            if (lane < STRIP_ROWS && output < p.n_hidden)
                post((float *)p.router.mailboxes + place.slot * p.n_hidden + output,
                     swiglu(value, up, p.limits[place.slot == p.n_routed]));
        }
    }

    /* A warp stages the inputs of its own tiles in the block's first strip, two at a time. */
    DEVICE void receive_hidden() const {
        const int n_tiles = n_output_strips > 0 ? p.output_tiles.value : 0;
#pragma unroll 1
        for (int first = next - first_down; first < n_tiles; first += 2 * WORKERS) {
            const float4 *from[2];
            int n_left[2];
#pragma unroll
            for (int i = 0, tile = first; i < 2; i++, tile += WORKERS) {
                const int slot = p.hidden_tiles.quotient(tile);
                const int column = (tile - slot * p.hidden_tiles.value) * TILE_COLUMNS + lane * 4;
                from[i] = (const float4 *)(p.router.mailboxes + slot * p.n_hidden + column);
                n_left[i] = tile < n_tiles ? p.n_hidden - column : 0;
            }
            float4 values[2][2];
            receive_all([&](Peek &peek) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    values[i / 2][i % 2] =
                        n_left[i / 2] > i % 2 * 128 ? peek(from[i / 2] + i % 2 * 32) : float4{};
            });
#pragma unroll
            for (int i = 0, tile = first; i < 2 && tile < n_tiles; i++, tile += WORKERS) {
                InputTile input(0, TILE_COLUMNS, {}, [](int) { return float4{}; });
                input.refill(values[i]);
                keep_input(p.x_tiles.value + tile, input, {});
            }
        }
        n_output_strips > 1 ? __syncthreads() : __syncwarp();
    }

    /* A warp has one output at a time, and its lane i adds up slot i. */
    DEVICE void add_outputs() const {
        const int slot = min(lane, p.n_slots - 1), count = p.hidden_tiles.value;
#pragma unroll 1
        for (int job = warp; job < n_output_strips * STRIP_ROWS; job += WORKERS) {
            const int own = job / STRIP_ROWS, within = job % STRIP_ROWS;
            const int output = strip_number(own) * STRIP_ROWS + within;
            const float sum = add_tiles(first_down + (own * p.n_slots + slot) * count, within,
                                        p.x_tiles.value + slot * count, count, {});
            const float value = slots().experts[slot] != NO_EXPERT ? sum : 0;
            float total = 0;
#pragma unroll 4
            for (int i = 0; i < p.n_routed; i++)
                total = fmaf(__shfl_sync(ALL_LANES, value, i), slots().weights[i], total);
            const float last = __shfl_sync(ALL_LANES, value, p.n_routed);
            if (lane == 0 && output < p.width)
                p.x[output] =
                    at<float>(p.residuals_at)[job] + (total + (p.n_slots > p.n_routed ? last : 0));
        }
    }
};

/* A block writes x only once it has all hidden values, whose blocks have read x by then. The bound
 * is above the block's size, to leave registers for the next kernel. The loop lets one copy of the
 * decoders serve both halves. */
template <TypeSet TYPES>
__global__ void __launch_bounds__(1024, 1) experts(const __grid_constant__ Plan p) {
    Block block(p);
    block.list_tiles();
    __syncthreads();
    block.fill_queue(false);
    block.is_chooser() ? block.choose_experts() : block.stage_x();
    __syncthreads();
    block.fill_queue(true);
    if (block.is_chooser())
        block.weigh_experts(), block.keep_residuals(), block.store_guesses();
#pragma unroll 1
    for (bool is_down = false;; is_down = true) {
        block.multiply<TYPES>(is_down);
        __syncthreads();
        if (is_down)
            break;
        let_next_kernel_start(); /* Any sooner, its weights would delay these. */
        block.post_hidden();
        __syncthreads();
        block.receive_hidden();
    }
    block.add_outputs();
}

__global__ void clear_mailboxes(uint32_t *mailboxes, int count) {
    follow_previous_kernel();
    if (const int i = blockIdx.x * blockDim.x + threadIdx.x; i < count)
        mailboxes[i] = NOT_POSTED;
}

} // namespace

bool suits_one_row(const Device &device, const op &o) {
    const experts_op &what = o.experts;
    if (o.n_rows > 1 || !what.routes.n_slots || !device.cooperates ||
        (what.shared.gate.data && what.shared.gate.n_out != what.routed.gate.n_out))
        return false;
    const Plan p(device, what);
    const int n_tiles = p.n_slots * N_MATRICES * p.hidden_strips.value * p.x_tiles.value;
    return p.depth >= LEAST_DEPTH && n_tiles <= MOST_TILES * device.n_multiprocessors;
}

void launch_one_row(Device &device, const op &o, const route_op &route,
                    const RouterResults &router) {
    Plan p(device, o.experts);
    p.route = route, p.router = router;
    p.guesses = device.guesses, device.guessed_route = router.guessed;
    if (!router.keys) {
        const int count = one_row_mailboxes(o.experts);
        p.router.mailboxes = Scratch(device).take<uint32_t>(count);
        device.launch(clear_mailboxes, CEIL_DIV(count, 256), 256, 0, p.router.mailboxes, count);
    }
    TypeSet types = 0;
    for (const Weights &w : p.matrices)
        types |= only(w.type);
    const auto kernel = instance_for<only(TYPE_Q4_K) | only(TYPE_Q6_K), ANY_CODED>(
        types, [](auto set) { return &experts<set.value>; });
    device.launch_together(kernel, p.n_blocks.value, (WORKERS + 1) * 32, p.shared_bytes, p);
}
