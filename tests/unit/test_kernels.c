/* The conformance suite on every back end that opens.
 * By hand: test_kernels [BACKEND [OP|all [WORDS [full]]]] */
#include "support/test.h"

#include <stdio.h>
#include <string.h>

#include "backend/open.h"
#include "check/check.h"

typedef struct {
    const char *backend;
    check_filter filter;
} request;

static void print_line(void *context, const char *line) {
    (void)context;
    puts(line);
    fflush(stdout);
}

static void every_variant_matches_the_reference(void **state) {
    const request *asked = *state;
    backend *device;
    gloam_error error;
    if (backend_open(&device, NULL, asked->backend,
                     &(backend_options){.needs_gpu = needs_real_gpu()}, &error) != GLOAM_OK) {
        puts(error.message);
        assert_true(is_gpu(asked->backend));
        skip();
    }
    check_report report = {.print = print_line};
    const gloam_status status = check_kernels(&report, device, &asked->filter, &error);
    device->close(device);
    assert_ok(status, &error);
    assert_int_equal(report.n_failed, 0);
    assert_true(report.n_passed > 0);
}

int main(int argc, char **argv) {
    const check_filter filter = {.op = argc > 2 && strcmp(argv[2], "all") != 0 ? argv[2] : NULL,
                                 .words = argc > 3 ? argv[3] : NULL,
                                 .small = argc <= 4};
    request ref = {"ref", filter}, cpu = {"cpu", filter}, cuda = {"cuda", filter},
            metal = {"metal", filter}, vulkan = {"vulkan", filter};
    const struct CMUnitTest tests[] = {
        {"ref", every_variant_matches_the_reference, NULL, NULL, &ref},
        {"cpu", every_variant_matches_the_reference, NULL, NULL, &cpu},
        {"cuda", every_variant_matches_the_reference, NULL, NULL, &cuda},
        {"metal", every_variant_matches_the_reference, NULL, NULL, &metal},
        {"vulkan", every_variant_matches_the_reference, NULL, NULL, &vulkan}};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
