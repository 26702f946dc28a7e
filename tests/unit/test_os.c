#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/library.h"
#include "base/os/thread.h"
#include "support/scratch.h"
#include "support/test.h"

static gloam_error error;

static void assert_holds(const char *path, const char *expected) {
    os_file *file;
    char text[32] = "";
    size_t length;
    assert_ok(os_file_open(&file, path, 0, &error), &error);
    assert_ok(os_file_read(&length, file, 0, text, sizeof text - 1, &error), &error);
    os_file_close(file);
    assert_int_equal(length, strlen(expected));
    assert_string_equal(text, expected);
}

static os_file *begin_replacement(const char *path, const char *text) {
    os_file *file;
    assert_ok(os_replacement_open(&file, path, OS_DURABLE, &error), &error);
    assert_ok(os_file_write(file, 0, text, strlen(text), &error), &error);
    return file;
}

static void a_replacement_appears_whole_or_not_at_all(void **state) {
    (void)state;
    const scratch_name path = scratch_write("file", "old", 3);
    os_file_close(begin_replacement(path.text, "abandoned"));
    assert_int_equal(scratch_count_files(), 1);

    scratch_write("file" OS_PARTIAL_SUFFIX, "left by a killed process", 24);
    os_file *file = begin_replacement(path.text, "new");
    assert_fails_with(os_write_file(path.text, "rival", 5, 0, &error), &error, "another process");
    assert_holds(path.text, "old");
    assert_ok(os_replacement_commit(file, &error), &error);
    os_file_close(file);
    assert_holds(path.text, "new");
    assert_int_equal(scratch_count_files(), 1);
}

static void private_files_are_closed_to_others_and_follow_no_link(void **state) {
    (void)state;
    const scratch_name folder = scratch_path("a/b"), path = scratch_path("a/b/file");
    assert_ok(os_make_private_folder(folder.text, &error), &error);
    assert_ok(os_write_file(path.text, "secret", 6, OS_PRIVATE, &error), &error);
    struct stat facts;
    assert_true(stat(folder.text, &facts) == 0 && (facts.st_mode & 0777) == 0700);
    assert_true(stat(path.text, &facts) == 0 && (facts.st_mode & 0777) == 0600);

    const scratch_name link = scratch_path("link");
    assert_ok(os_set_link(link.text, "a/b/file", &error), &error);
    assert_holds(link.text, "secret");
    os_file *file;
    assert_fails_with(os_file_open(&file, link.text, OS_PRIVATE, &error), &error, link.text);
}

static void add_size(void *total, const char *name, const char *path) {
    assert_string_equal(scratch_path(name).text, path);
    *(uint64_t *)total += os_path_info(path).size;
}

static void a_folder_lists_each_entry_once(void **state) {
    (void)state;
    scratch_write("a", "1", 1);
    scratch_write(".b", "10", 2);
    scratch_name folder = scratch_path("");
    folder.text[strlen(folder.text) - 1] = '\0';
    uint64_t total = 0;
    assert_ok(os_list_folder(folder.text, add_size, &total, &error), &error);
    assert_int_equal(total, 3);
    assert_int_equal(os_path_info(folder.text).kind, OS_FOLDER);
    assert_int_equal(os_path_info(scratch_path("c").text).kind, OS_MISSING);
}

static atomic_int n_initialised, n_that_saw_it;

static void initialise_slowly(void) {
    clock_sleep(0.01);
    n_initialised++;
}

static void initialise_and_look(void *flag) {
    os_once(flag, initialise_slowly);
    n_that_saw_it += n_initialised;
}

static void every_thread_waits_for_the_one_initialisation(void **state) {
    (void)state;
    static os_once_flag once;
    enum { N_THREADS = 4 };
    os_thread *threads[N_THREADS];
    for (size_t i = 0; i < N_THREADS; i++)
        assert_ok(os_thread_start(&threads[i], initialise_and_look, &once, &error), &error);
    for (size_t i = 0; i < N_THREADS; i++)
        os_thread_join(threads[i]);
    assert_int_equal(n_initialised, 1);
    assert_int_equal(n_that_saw_it, N_THREADS);
}

static void symbols_are_found_and_a_missing_library_is_named(void **state) {
    (void)state;
    assert_non_null(os_library_symbol(NULL, "strlen"));
    assert_null(os_library_symbol(NULL, "no_such_symbol"));
    os_library *library;
    assert_fails_with(os_library_open(&library, "libabsent.so", &error), &error, "libabsent.so");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_replacement_appears_whole_or_not_at_all),
        scratch_test(private_files_are_closed_to_others_and_follow_no_link),
        scratch_test(a_folder_lists_each_entry_once),
        cmocka_unit_test(every_thread_waits_for_the_one_initialisation),
        cmocka_unit_test(symbols_are_found_and_a_missing_library_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
