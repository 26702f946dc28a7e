/* A build with two kinds of GPU, both of which are stand-ins here. */
#include "support/test.h"

#include "backend/open.h"

static gloam_status cuda_status, metal_status;
static backend cuda = {.name = "cuda"}, metal = {.name = "metal"};

gloam_status cuda_open(backend **opened, const backend_options *options, gloam_error *error) {
    (void)options;
    *opened = &cuda;
    return cuda_status == GLOAM_OK ? GLOAM_OK : FAIL(error, cuda_status, "no CUDA");
}

gloam_status metal_open(backend **opened, const backend_options *options, gloam_error *error) {
    (void)options;
    *opened = &metal;
    return metal_status == GLOAM_OK ? GLOAM_OK : FAIL(error, metal_status, "no Metal");
}

static void assert_opens(const char *asked, const char *name, const char *reason) {
    backend *opened;
    gloam_error error, passed_over = {0};
    assert_ok(
        backend_open(&opened, &passed_over, asked, &(backend_options){.n_threads = 1}, &error),
        &error);
    assert_string_equal(opened->name, name);
    assert_string_equal(passed_over.message, reason);
    if (opened->close)
        opened->close(opened);
}

static void the_first_gpu_that_is_present_is_taken(void **state) {
    (void)state;
    cuda_status = metal_status = GLOAM_OK;
    assert_opens("auto", "cuda", "");
    assert_opens("metal", "metal", "");
    cuda_status = GLOAM_ERROR_UNSUPPORTED;
    assert_opens(NULL, "metal", "");
    metal_status = GLOAM_ERROR_UNSUPPORTED;
    assert_opens("auto", "cpu", "no CUDA; no Metal");
}

static void a_gpu_that_fails_is_not_passed_over(void **state) {
    (void)state;
    cuda_status = GLOAM_ERROR_DEVICE;
    metal_status = GLOAM_OK;
    backend *opened;
    gloam_error error;
    assert_fails_with(backend_open(&opened, NULL, "auto", &(backend_options){0}, &error), &error,
                      "no CUDA. To run without it, use --backend cpu");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_first_gpu_that_is_present_is_taken),
                                       cmocka_unit_test(a_gpu_that_fails_is_not_passed_over)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
