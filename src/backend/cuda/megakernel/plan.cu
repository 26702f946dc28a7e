/* Finds the runs of a program's operations that the megakernel takes, and turns them into steps.
 *
 * Steps read and write mailboxes alone. A buffer is imported when it is first read, and its last
 * value is exported once all other jobs have ended, so no job overwrites what another still needs.
 */
#include <string.h>

#include <map>

#include "backend/cuda/attention/merge.cuh"
#include "backend/cuda/megakernel/schedule.cuh"
#include "backend/cuda/split/split.cuh"

extern "C" {
#include "ops/table.h"
}

namespace {

constexpr size_t MAILBOX_BYTES = 64 << 20;
/* A shorter run does not repay the importing and exporting. A program of one operation is taken all
 * the same: only the checks record those, and so they compare its bits with the separate kernels'.
 */
constexpr size_t FEWEST_OPS = 8;

/* Rows of activations in the program's memory. */
struct Buffer {
    const float *address;
    size_t count;
};

/* The activations of an operation that have all of these properties. */
std::vector<Buffer> buffers_of(const op &o, unsigned properties) {
    const op_layout layout = op_layout_of(&o, {});
    const unsigned wanted = properties | BUFFER_PER_ROW | BUFFER_FLOATS;
    std::vector<Buffer> found;
    for (const op_buffer *b = layout.buffers; b < layout.buffers + layout.n_buffers; b++)
        if ((b->properties & wanted) == wanted)
            found.push_back({(const float *)buffer_row(&o, b, 0), buffer_bytes(b) / sizeof(float)});
    return found;
}

Buffer buffer_at(const op &o, const float *address) {
    const std::vector<Buffer> all = buffers_of(o, BUFFER_ANY);
    return *std::find_if(all.begin(), all.end(), [&](Buffer b) { return b.address == address; });
}

class Planner {
    struct Mailbox {
        float *values;
        size_t count;
        bool is_newer; /* The buffer does not have these values yet. */
    };

    Device &device;
    Schedule schedule;
    Scratch memory;
    std::map<const float *, Mailbox> latest; /* Each buffer's latest values. */
    const op *previous = nullptr;
    DecodeAttention splits = {}; /* The last attention, whose mailboxes the next one reuses. */
    Counter cleared = {};        /* It counts the jobs that reset those. */

    void copy(Step::Kind kind, const float *from, float *to, size_t count, Counter after = {}) {
        Step step = {kind, after};
        step.copy = {from, to, (int)count};
        schedule.add(step, 1, (int)CEIL_DIV(count, MEGA_THREADS));
    }

    const float *read(Buffer b) {
        if (!latest.count(b.address)) {
            latest[b.address] = {memory.take<float>(b.count), b.count, false};
            copy(Step::IMPORT, b.address, latest[b.address].values, b.count);
        }
        return latest[b.address].values;
    }
    float *write(Buffer b) {
        latest[b.address] = {memory.take<float>(b.count), b.count, true};
        return latest[b.address].values;
    }

    /* A product of all rows, which lie one after another, with one matrix. */
    static GroupedProduct product(const matrix &m, int n_rows, const float *in, float *out,
                                  const rms_norm &norm = {}) {
        GroupedProduct p;
        memset(&p, 0, sizeof p);
        p.step.kind = Step::PRODUCT, p.n_groups = 1;
        ProductStep &s = p.step.product;
        s.weights[0] = s.weights[1] = Weights(m);
        s.n_matrices = 1, s.n_rows = n_rows, s.groups_per_input = 1,
        s.n_columns = s.weights->n_tiles;
        s.in = in, s.in_stride = m.n_in, s.out = out, s.out_stride = m.n_out, s.norm = norm;
        return p;
    }

    void add_project(const op &o) {
        const project_op &what = o.project;
        const float *in = read(buffer_at(o, what.in));
        std::vector<GroupedProduct> products;
        for (int i = 0; i < what.n_matrices; i++) {
            const Buffer out = buffer_at(o, what.outs[i]);
            const float *residual = what.accumulate ? read(out) : nullptr;
            products.push_back(product(what.matrices[i], o.n_rows, in, write(out), what.norm));
            products.back().step.product.residual = residual;
        }
        schedule.add_products(products);
    }

    split_attention::KeyStages stages_of(const DecodeAttention &a) const {
        return {a, schedule.room(), split_attention::MOST_STAGES, false};
    }

    Counter new_counter() {
        return {memory.take<uint32_t>(1), 0};
    }

    /* Only the queries need new memory, if the last attention had as many splits. */
    DecodeAttention place_attention(const op &o) {
        Scratch trial = memory;
        DecodeAttention a(trial, o);
        if (a.n_splits == splits.n_splits && a.n_heads == splits.n_heads) {
            a.mixes = splits.mixes, a.log_masses = splits.log_masses;
            a.queries = memory.take<Half>((size_t)o.n_rows * ROUND_UP(a.n_heads, 8) * MOST_WIDTH);
        } else {
            memory = trial;
        }
        return splits = a;
    }

    void add_attend(const op &o) {
        const attend_op &what = o.attend;
        const DecodeAttention a = place_attention(o);
        const int n_head_tiles = CEIL_DIV(a.n_heads, split_attention::HEADS),
                  n_queries = o.n_rows * a.n_heads;
        Step step = {};
        step.attend = {what, a, stages_of(a), memory.take<float>(n_queries * MOST_RANK)};
        step.attend.what.queries = read(buffer_at(o, what.queries));
        step.attend.what.latents = what.latents ? read(buffer_at(o, what.latents)) : nullptr;
        const auto add = [&](Step::Kind kind, int n_groups, int n_parts, int shared_bytes,
                             Counter *ends = nullptr) {
            step.kind = kind, step.ends = ends ? ends->word : nullptr;
            schedule.add(step, n_groups, n_parts, shared_bytes);
            if (ends)
                ends->n_jobs += n_groups * n_parts;
        };

        Counter ready = cleared.word ? cleared : new_counter();
        add(Step::STORE_LATENT, o.n_rows, 1, 0, &ready);
        add(Step::ROTATE, o.n_rows, 1, 0);
        GroupedProduct absorb =
            product(what.key_up, o.n_rows, step.attend.what.queries, (float *)a.queries);
        ProductStep &queries = absorb.step.product;
        absorb.n_groups = a.n_heads;
        queries.in_group_stride = what.key_up.n_in + what.rope.n_dims;
        queries.in_stride = a.n_heads * queries.in_group_stride;
        queries.out_stride = ROUND_UP(a.n_heads, 8) * MOST_WIDTH / 2;
        queries.query_scale = what.scale * (float)M_LOG2E;
        schedule.add_products({absorb}, 2 * o.n_rows);

        step.after = ready;
        add(Step::ATTEND, 0, 0, step.attend.stages.shared_bytes());
        for (int split = 0; split < a.n_splits; split++)
            for (int i = 0; i < o.n_rows * n_head_tiles; i++)
                schedule.add_job(i / o.n_rows * MOST_MEGA_ROWS + i % o.n_rows, split);
        const int n_stretches = n_queries * MIX_STRETCHES;
        cleared = new_counter();
        add(Step::MERGE, 1,
            a.n_splits > FEW_SPLITS ? n_stretches : CEIL_DIV(n_stretches, MEGA_WARPS),
            MEGA_THREADS * sizeof(Mix), &cleared);

        GroupedProduct expand =
            product(what.value_up, o.n_rows, step.attend.means, write(buffer_at(o, what.out)));
        ProductStep &values = expand.step.product;
        expand.n_groups = a.n_heads;
        values.in_group_stride = MOST_RANK, values.in_stride = a.n_heads * MOST_RANK;
        values.out_group_stride = what.value_up.n_out, values.out_stride *= a.n_heads;
        schedule.add_products({expand});
    }

    /* A network's two products, for all rows or, with slots, for each slot of each row. */
    struct Network {
        GroupedProduct gate_up, down;
    };

    Network network(const op &o, const ffn &f, const float *x, const PostedSlot *slots) {
        const int n_slots = slots ? o.experts.routes.n_slots : 1;
        const size_t n_pairs = (size_t)o.n_rows * n_slots;
        float *hidden = memory.take<float>(n_pairs * f.down.n_in);
        Network n = {product(f.gate, o.n_rows, x, hidden, o.experts.norm),
                     product(f.down, o.n_rows, hidden, memory.take<float>(n_pairs * f.down.n_out))};
        ProductStep &first = n.gate_up.step.product, &second = n.down.step.product;
        first.weights[1] = Weights(f.up), first.n_matrices = 2, first.limit = f.limit;
        if (!slots)
            return n;
        for (GroupedProduct *p : {&n.gate_up, &n.down}) {
            ProductStep &s = p->step.product;
            p->n_groups = (int)n_pairs, s.n_rows = 1, s.slots = slots,
            s.plane = ProductStep::CHOSEN;
            s.in_group_stride = s.in_stride, s.out_group_stride = s.out_stride;
        }
        first.groups_per_input = n_slots;
        first.down = second.weights->data;
        first.down_plane_bytes = second.weights->plane_bytes;
        return n;
    }

    /* Of the routes that go to one buffer, only the last are stored there. */
    RouteStep add_route(const route_op &route, int n_rows, const float *x) {
        for (Step &earlier : schedule.all_steps())
            if (earlier.kind == Step::CHOOSE &&
                earlier.route.route.routes.experts == route.routes.experts)
                earlier.route.route.routes.experts = nullptr;
        Step step = {Step::SCORE};
        step.route = {route, memory.take<float>(n_rows * route.n_experts),
                      memory.take<uint32_t>(n_rows * route.n_experts),
                      memory.take<PostedSlot>(n_rows * route.routes.n_slots)};
        step.route.route.in = x;
        schedule.add(step, n_rows, CEIL_DIV(route.n_experts, SCORE_JOB_EXPERTS),
                     MEGA_WARPS * sizeof(float4));
        step.kind = Step::CHOOSE;
        schedule.add(step, n_rows, 1);
        return step.route;
    }

    PostedSlot *import_routes(const routing &routes, int n_rows) {
        Step step = {Step::IMPORT_ROUTES};
        step.routes = {routes, memory.take<PostedSlot>(n_rows * routes.n_slots),
                       n_rows * routes.n_slots};
        schedule.add(step, 1, 1);
        return step.routes.to;
    }

    void add_experts(const op &o, const route_op *route) {
        const experts_op &what = o.experts;
        const Buffer x = buffer_at(o, what.x);
        Step sum = {Step::ADD};
        sum.add = {read(x), nullptr, nullptr, nullptr, nullptr, what.width, what.routes.n_slots};
        std::vector<GroupedProduct> gate_ups, downs;
        if (what.routes.n_slots) {
            const RouteStep router = route ? add_route(*route, o.n_rows, sum.add.x) : RouteStep{};
            sum.add.slots = route ? router.slots : import_routes(what.routes, o.n_rows);
            Network routed = network(o, what.routed, sum.add.x, sum.add.slots);
            /* To choose again is quicker than to wait for the slots, but ignores min_share. */
            if (ProductStep &s = routed.gate_up.step.product; route && route->min_share <= 0)
                s.plane = ProductStep::TO_CHOOSE, s.keys = router.keys,
                s.n_experts = route->n_experts;
            gate_ups.push_back(routed.gate_up), downs.push_back(routed.down);
            sum.add.routed = routed.down.step.product.out;
        }
        if (what.shared.gate.data) {
            const Network shared = network(o, what.shared, sum.add.x, nullptr);
            gate_ups.push_back(shared.gate_up), downs.push_back(shared.down);
            sum.add.shared = shared.down.step.product.out;
        }
        schedule.add_products(gate_ups);
        schedule.add_products(downs);
        sum.add.out = write(x);
        schedule.add(sum, o.n_rows, CEIL_DIV(what.width, MEGA_THREADS));
    }

    static DecodeAttention attention_of(const op &o) {
        Scratch nowhere(nullptr);
        return DecodeAttention(nowhere, o);
    }

    bool fits(const ffn &f, int n_rows) const {
        return !f.gate.data || (schedule.fits(f.gate, 2, n_rows) &&
                                schedule.fits(f.up, 2, n_rows) && schedule.fits(f.down, 1, n_rows));
    }

    /* Kernels that start while the one before runs are faster than the megakernel. */
    bool overlaps(const op &o) const {
        const auto is = [&](const char *name) { return strcmp(o.variant->name, name) == 0; };
        return (device.overlaps && !is("mma")) ||
               (o.kind == OP_ATTEND && is("wgmma") && suits_pages(o.attend));
    }

    bool can_run(const op &o, const route_op *route) const {
        if (o.pass != PASS_DECODE || o.n_rows > MOST_MEGA_ROWS || (route && o.kind != OP_EXPERTS))
            return false;
        if (o.kind == OP_PROJECT)
            return std::all_of(o.project.matrices, o.project.matrices + o.project.n_matrices,
                               [&](const matrix &m) { return schedule.fits(m, 1, o.n_rows); });
        if (o.kind == OP_ATTEND)
            return o.attend.queries && !o.attend.selected.top_k &&
                   stages_of(attention_of(o)).count > 0 &&
                   o.n_rows * o.attend.key_up.n_planes * MIX_STRETCHES <= Job::MOST_PARTS &&
                   o.attend.scale != 0 && schedule.fits(o.attend.key_up, 1, o.n_rows) &&
                   schedule.fits(o.attend.value_up, 1, o.n_rows);
        if (o.kind != OP_EXPERTS || split_layer_of(device, &o))
            return false;
        const experts_op &e = o.experts;
        const bool has_routes = route ? route->n_experts <= MOST_MEGA_EXPERTS && route->in == e.x &&
                                            route->width == e.width &&
                                            route->routes.experts == e.routes.experts &&
                                            route->routes.n_slots == e.routes.n_slots
                                : e.routes.n_slots ? !previous
                                                   : e.shared.gate.data != nullptr;
        return has_routes && fits(e.routed, 1) && fits(e.shared, o.n_rows);
    }

    /* Each operation must read a result of the one before, and attention that of a projection. That
     * keeps a job from storing a row in a cache that an earlier job still reads. */
    bool follows_on(const op &o) const {
        if (!previous)
            return true;
        const std::vector<Buffer> results = buffers_of(*previous, BUFFER_WRITTEN);
        const float *input = buffers_of(o, BUFFER_MAIN)[0].address;
        return o.n_rows == previous->n_rows &&
               (o.kind != OP_ATTEND || previous->kind == OP_PROJECT) &&
               std::any_of(results.begin(), results.end(),
                           [&](Buffer b) { return b.address == input; });
    }

    /* A buffer that has a mailbox must be used whole or not at all. */
    bool is_whole(const std::vector<Buffer> &buffers) const {
        for (const Buffer &b : buffers)
            for (const auto &[address, mailbox] : latest)
                if (b.address < address + mailbox.count && address < b.address + b.count &&
                    (b.address != address || b.count != mailbox.count))
                    return false;
        return true;
    }

  public:
    Planner(Device &card, uint8_t *mailboxes) : device(card), schedule(card), memory(mailboxes) {}

    /* Whether finish() would find room: it adds a counter, a barrier and a step for each buffer. */
    bool is_within_limits() {
        return memory.used < MAILBOX_BYTES &&
               schedule.all_steps().size() + latest.size() < Job::MOST_STEPS;
    }

    /* Takes the next operation, or a `route` and its `experts`. Returns how many it took. */
    size_t take(const op *next, const op *end) {
        const route_op *route =
            next->kind == OP_ROUTE && next + 1 < end && next[1].n_rows == next->n_rows
                ? &next->route
                : nullptr;
        const op &o = route ? next[1] : *next;
        if (overlaps(o) || !can_run(o, route) || !follows_on(o) ||
            !is_whole(buffers_of(o, BUFFER_ANY)))
            return 0;
        o.kind == OP_PROJECT  ? add_project(o)
        : o.kind == OP_ATTEND ? add_attend(o)
                              : add_experts(o, route);
        previous = &o;
        return route ? 2 : 1;
    }

    Megakernel finish(size_t first_op, size_t n_ops) {
        const Counter all_ended = schedule.add_barrier(new_counter().word);
        for (const auto &[address, mailbox] : latest)
            if (mailbox.is_newer)
                copy(Step::EXPORT, mailbox.values, (float *)address, mailbox.count, all_ended);
        Megakernel m = schedule.upload(device);
        m.first_op = first_op, m.n_ops = n_ops, m.mailbox_bytes = memory.used;
        return m;
    }
};

/* Returns the end of the run that starts at `first`. It plans the run without memory, to see. */
size_t end_of_run(Device &device, const program &p, size_t first) {
    Planner trial(device, nullptr);
    for (size_t end = first, n_taken;; end += n_taken) {
        n_taken = end < p.n_ops ? trial.take(p.ops + end, p.ops + p.n_ops) : 0;
        if (n_taken == 0 || !trial.is_within_limits())
            return end;
    }
}

} // namespace

std::vector<Megakernel> plan_megakernels(Device &device, const program &p) {
    std::vector<Megakernel> all;
    for (size_t first = 0, end; device.cooperates && first < p.n_ops; first = MAX(end, first + 1)) {
        end = end_of_run(device, p, first);
        if (end - first < (p.n_ops == 1 ? 1 : FEWEST_OPS))
            continue;
        if (!device.mailboxes)
            device.note(cudaMalloc((void **)&device.mailboxes, MAILBOX_BYTES));
        if (device.fault != cudaSuccess)
            break;
        Planner planner(device, device.mailboxes);
        for (size_t i = first; i < end;)
            i += planner.take(p.ops + i, p.ops + end);
        if (const Megakernel m = planner.finish(first, end - first); m.tables)
            all.push_back(m);
    }
    return all;
}
