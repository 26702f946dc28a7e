/* Opening the back end on machines whose card is missing, broken or unusual. */
#include <cuda_runtime.h>

#include <thread>

extern "C" {
#include "backend/open.h"
#include "support/test.h"
}

namespace {

using emulator::machine;

int reset_machine(void **) {
    machine = {};
    return 0;
}

backend *open_default(gloam_error *passed_over = nullptr, int gpu = 0) {
    backend *opened;
    gloam_error error;
    const backend_options options = {1, gpu, false};
    assert_ok(backend_open(&opened, passed_over, "auto", &options, &error), &error);
    return opened;
}

void expect_the_cpu(const char *reason) {
    gloam_error passed_over = {};
    backend *opened = open_default(&passed_over);
    assert_string_equal(opened->name, "cpu");
    assert_string_equal(passed_over.message, reason);
    opened->close(opened);
}

void expect_an_error(const char *cause) {
    backend *opened;
    gloam_error error;
    const backend_options options = {1, 0, false};
    assert_int_not_equal(backend_open(&opened, nullptr, "auto", &options, &error), GLOAM_OK);
    assert_non_null(strstr(error.message, cause));
    assert_non_null(strstr(error.message, "--backend cpu"));
    machine = {};
}

void without_a_card_the_cpu_is_used_and_says_so(void **) {
    machine.on_counting = cudaErrorNoDevice;
    expect_the_cpu("no NVIDIA card is visible");
    machine.on_counting = cudaErrorInsufficientDriver, machine.driver = 0;
    expect_the_cpu("no NVIDIA driver is installed");
}

void a_card_that_fails_is_an_error(void **) {
    machine.on_counting = cudaErrorInsufficientDriver, machine.driver = 12020;
    expect_an_error("supports CUDA 12.2, and this gloam needs one for CUDA 13");
    machine.on_counting = cudaErrorSystemDriverMismatch;
    expect_an_error("the NVIDIA driver does not start");
    machine.on_selecting = cudaErrorMemoryAllocation;
    expect_an_error("other programs have filled");
    machine.on_launch = cudaErrorNoKernelImageForDevice, machine.card.major = 12;
    expect_an_error("sm_120");
    machine.card.major = 6;
    expect_an_error("older than Turing");
}

void every_thread_reaches_the_chosen_card(void **) {
    machine.n_cards = 2;
    backend *opened = open_default(nullptr, 1);
    int card = -1;
    std::thread([&] {
        opened->finish(opened, nullptr);
        card = emulator::current_card;
    }).join();
    assert_int_equal(card, 1);
    opened->close(opened);
}

void memory_shared_with_the_host_is_one_pool(void **) {
    machine.card.integrated = 1;
    backend *opened = open_default();
    assert_int_equal(opened->most_allocation_bytes, machine.card.totalGlobalMem);
    assert_null(opened->start_split);
    opened->close(opened);
}

void a_new_driver_has_its_kernels_checked_again(void **) {
    backend *before = open_default();
    machine.driver += 10;
    backend *after = open_default();
    assert_int_not_equal(before->self_test_key, 0);
    assert_int_not_equal(before->self_test_key, after->self_test_key);
    before->close(before);
    after->close(after);
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test_setup(without_a_card_the_cpu_is_used_and_says_so, reset_machine),
        cmocka_unit_test_setup(a_card_that_fails_is_an_error, reset_machine),
        cmocka_unit_test_setup(every_thread_reaches_the_chosen_card, reset_machine),
        cmocka_unit_test_setup(memory_shared_with_the_host_is_one_pool, reset_machine),
        cmocka_unit_test_setup(a_new_driver_has_its_kernels_checked_again, reset_machine)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
