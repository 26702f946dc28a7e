/* On each real card, every operation of the real models finds a kernel, and its launches fit. */
#include "backend/cuda/device.cuh"

extern "C" {
#include "backend/open.h"
#include "backend/selector.h"
#include "check/cases.h"
#include "ops/table.h"
#include "support/test.h"
}

namespace {

struct Card {
    const char *name;
    int major, minor, n_multiprocessors, shared_kib; /* of a block, as the CUDA guide lists it */
};

const Card CARDS[] = {
    {"RTX 2060", 7, 5, 30, 64},    {"RTX 3060", 8, 6, 28, 99},  {"RTX 3090", 8, 6, 82, 99},
    {"RTX 4060 Ti", 8, 9, 34, 99}, {"RTX 4090", 8, 9, 128, 99}, {"RTX 5090", 12, 0, 170, 99},
    {"A100", 8, 0, 108, 163},      {"H100", 9, 0, 132, 227},    {"DGX Spark", 12, 1, 48, 99}};

backend *open_card(const Card &card) {
    emulator::machine = {};
    cudaDeviceProp &found = emulator::machine.card;
    found.major = card.major, found.minor = card.minor;
    found.multiProcessorCount = card.n_multiprocessors;
    found.sharedMemPerBlockOptin = (size_t)card.shared_kib << 10;
    backend *opened;
    gloam_error error;
    const backend_options options = {1, 0, false};
    assert_ok(backend_open(&opened, nullptr, "cuda", &options, &error), &error);
    device_of(opened).overlaps = card.major >= 9, device_of(opened).has_wgmma = card.major == 9;
    emulator::machine.runs_kernels = false;
    return opened;
}

void launch(backend *device, const check_case &recipe) {
    op o = recipe.shape;
    if (row_places *places = op_places(&o))
        places->max_length = recipe.depth + o.n_rows;
    const selector choice = {device};
    gloam_error error;
    assert_ok(selector_choose(&o, &choice, &error), &error);
    o.variant->run(device, &o);
    if (o.pass == PASS_DECODE && o.n_rows <= 4) { /* Recorded, it may become a megakernel. */
        program recorded = {&o, 1, 1, true};
        device->run(device, &recorded, nullptr);
        device->forget(device, &recorded);
    }
    if (device->finish(device, &error) != GLOAM_OK) {
        char name[OP_TEXT_BYTES];
        case_describe(name, &recipe);
        fail_msg("%s does not fit", name);
    }
}

struct Model {
    int width, hidden, dense_hidden, n_experts, n_slots;
    attention_shape attention;
};

void launch_layer(backend *device, const Model &m, case_rows rows, tensor_type type) {
    const int attended = m.attention.n_heads * m.attention.n_values;
    for (const matrix &weights :
         {shape_matrix(type, m.width, 768, 1), shape_matrix(type, 768, attended, 1),
          shape_matrix(type, attended, m.width, 1), shape_matrix(type, m.width, 154880, 1)})
        launch(device, shape_project(rows, 1, &weights));
    const auto network = [&](int hidden, int n_planes) {
        return shape_ffn(type, type, type, m.width, hidden, n_planes);
    };
    launch(device, shape_route(rows, m.width, m.n_experts, m.n_slots));
    launch(device,
           shape_experts(rows, network(m.hidden, m.n_experts), m.n_slots, network(m.hidden, 1)));
    launch(device, shape_experts(rows, NO_FFN, 0, network(m.dense_hidden, 1)));
    for (const tensor_type cache : {TYPE_F16, TYPE_Q8_0}) {
        check_case attend =
            shape_attend(rows, m.attention, cache, type == TYPE_F16 ? type : TYPE_Q8_0);
        launch(device, attend);
        attend.shape.attend.selected = shape_selection(GLM52_INDEXER.top_k);
        launch(device, attend);
        launch(device, shape_index(rows, GLM52_INDEXER, cache));
        launch(device, shape_grouped(rows, {96, 8, 128, 64, true}, cache));
    }
}

void every_launch_fits(void **) {
    const Model models[] = {{2048, 1536, 10240, 64, 4, FLASH_ATTENTION},
                            {6144, 2048, 12288, 256, 8, GLM52_ATTENTION}};
    for (const Card &card : CARDS) {
        print_message("%s\n", card.name);
        backend *device = open_card(card);
        for (const Model &m : models)
            for (const tensor_type type : {TYPE_IQ2_XXS, TYPE_Q4_K, TYPE_Q6_K, TYPE_Q8_0, TYPE_F16})
                for (const int depth : {0, 200000}) {
                    for (const int n : {1, 2, 4, 8, 9, 16, 24, 32, 33, 128, MOST_DECODE_ROWS})
                        launch_layer(device, m, {PASS_DECODE, n, n, depth}, type);
                    for (const int n : {1, 8, 32, 100, 512, 4096})
                        launch_layer(device, m, {PASS_PREFILL, n, 1, depth}, type);
                }
        device->close(device);
    }
}

} // namespace

int main() {
    const CMUnitTest tests[] = {cmocka_unit_test(every_launch_fits)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
