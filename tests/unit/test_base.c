#include <string.h>

#include "base/buffer.h"
#include "base/os/memory.h"
#include "support/test.h"

static void a_buffer_grows_and_stays_a_string(void **state) {
    (void)state;
    buffer text = {0};
    assert_string_equal(buffer_text(&text), "");
    for (int i = 0; i < 1000; i++)
        buffer_format(&text, "%03d,", i);
    assert_int_equal(strlen(buffer_text(&text)), 4000);
    buffer_truncate(&text, 6);
    buffer_append_text(&text, "x");
    assert_string_equal(buffer_text(&text), "000,00x");
    assert_int_equal(buffer_status(&text, NULL), GLOAM_OK);
    buffer_free(&text);
}

static void a_lost_append_is_remembered(void **state) {
    (void)state;
    buffer text = {0};
    buffer_append_text(&text, "kept");
    buffer_append(&text, "", SIZE_MAX);
    buffer_append_text(&text, "lost");
    assert_int_equal(buffer_status(&text, NULL), GLOAM_ERROR_MEMORY);
    assert_string_equal(buffer_text(&text), "kept");
    buffer_free(&text);
}

static void pages_start_zeroed(void **state) {
    (void)state;
    const size_t size = (size_t)1 << 30;
    char *pages = os_allocate_pages(size);
    assert_non_null(pages);
    assert_int_equal(pages[0] | pages[size - 1], 0);
    os_release_pages(pages, size);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_buffer_grows_and_stays_a_string),
        cmocka_unit_test(a_lost_append_is_remembered),
        cmocka_unit_test(pages_start_zeroed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
