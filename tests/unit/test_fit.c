/* The quant that a short name gets on machines of several sizes. */
#include "hub/fit.h"
#include "support/test.h"

static const size_t GB = 1000000000;

static void assert_choice(size_t gpu_gigabytes, size_t host_gigabytes, const char *quant) {
    static const struct {
        const char *path;
        size_t gigabytes;
    } files[] = {{"m-UD-TQ1_0.gguf", 7},
                 {"m-UD-IQ2_M.gguf", 10},
                 {"m-Q3_K_M.gguf", 13},
                 {"m-Q4_K_M.gguf", 18},
                 {"m-Q5_K_M.gguf", 22},
                 {"Q8_0/m-Q8_0-00001-of-00002.gguf", 16},
                 {"Q8_0/m-Q8_0-00002-of-00002.gguf", 16},
                 {"m-BF16.gguf", 60},
                 {"mmproj-Q4_0.gguf", 1}};
    snapshot model = {.name = {"owner/repo", "Q4_K_M", true}, .tree = json_array()};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        json_array_append_new(model.tree,
                              json_pack("{ss ss sI}", "type", "file", "path", files[i].path, "size",
                                        (json_int_t)files[i].gigabytes * (json_int_t)GB));
    buffer reason = {0};
    fit_choose_quant(&model, &reason, (free_memory){gpu_gigabytes * GB, host_gigabytes * GB});
    assert_string_equal(model.name.quant, quant);
    assert_non_null(strstr(buffer_text(&reason), quant));
    buffer_free(&reason);
    snapshot_free(&model);
}

static void a_gpu_gets_the_largest_that_it_holds(void **state) {
    (void)state;
    assert_choice(80, 8, "Q8_0");
    assert_choice(32, 128, "Q5_K_M");
    assert_choice(24, 128, "Q4_K_M");
    assert_choice(16, 0, "Q3_K_M");
}

static void a_small_gpu_shares_at_most_four_bits_with_the_host(void **state) {
    (void)state;
    assert_choice(16, 128, "Q4_K_M");
    assert_choice(8, 8, "Q3_K_M");
    assert_choice(4, 4, "UD-IQ2_M");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_gets_the_largest_that_it_holds),
        cmocka_unit_test(a_small_gpu_shares_at_most_four_bits_with_the_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
