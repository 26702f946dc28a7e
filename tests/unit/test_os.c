#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/library.h"
#include "base/os/mapping.h"
#include "base/os/sha.h"
#include "base/os/socket.h"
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

static void a_mapped_file_can_be_replaced_and_removed(void **state) {
    (void)state;
    const scratch_name path = scratch_write("file", "old", 3);
    mapped_file old, new;
    assert_ok(os_map_file(&old, path.text, &error), &error);
    assert_ok(os_write_file(path.text, "new", 3, 0, &error), &error);
    assert_ok(os_map_file(&new, path.text, &error), &error);
    assert_false(os_mapping_is_of(&old, path.text));
    assert_true(os_remove(path.text));
    assert_false(os_exists(path.text));
    assert_int_equal(scratch_count_files(), 0);
    assert_memory_equal(old.bytes, "old", 3);
    assert_memory_equal(new.bytes, "new", 3);
    assert_ok(os_check_mapping(&old, &error), &error);
    os_unmap_file(&old);
    os_unmap_file(&new);
}

static void a_failed_rename_keeps_the_open_file(void **state) {
    (void)state;
    const scratch_name path = scratch_write("file", "old", 3);
    mapped_file file;
    assert_ok(os_map_file(&file, path.text, &error), &error);
    assert_fails_with(os_rename(scratch_path("absent").text, path.text, &error), &error, "No such");
    assert_holds(path.text, "old");
    os_unmap_file(&file);
}

static void files_reach_past_4_gib(void **state) {
    (void)state;
    const uint64_t offset = (4ULL << 30) + 5;
    const scratch_name path = scratch_write_at("sparse", offset, "end", 3);
    mapped_file file;
    assert_ok(os_map_file(&file, path.text, &error), &error);
    assert_int_equal(file.size, offset + 3);
    assert_memory_equal(file.bytes + offset - 1, "\0end", 4);
    assert_int_equal(file.bytes[5], 0);
    os_unmap_file(&file);
}

static void a_path_may_be_long_and_in_any_script(void **state) {
    (void)state;
    char name[400];
    snprintf(name, sizeof name, "модели/%0150d/%0150d/./模型 🌙.gguf", 1, 2);
    const scratch_name path = scratch_path(name);
    assert_ok(os_make_parents(path.text, &error), &error);
    assert_ok(os_write_file(path.text,
                            "a\r\n\x1A"
                            "b\n",
                            6, 0, &error),
              &error);
    assert_ok(os_check_room(path.text, 1, &error), &error);
    assert_fails_with(os_check_room(path.text, SIZE_MAX / 2, &error), &error, "not enough space");

    buffer real = {0};
    assert_ok(os_real_path(&real, path.text, &error), &error);
    assert_string_equal(strrchr(real.data, '/'), "/模型 🌙.gguf");
    assert_null(strstr(real.data, "/./"));
    FILE *stream;
    char text[8] = "";
    assert_ok(os_open_stream(&stream, real.data, &error), &error);
    assert_int_equal(fread(text, 1, sizeof text, stream), 6);
    assert_string_equal(text, "a\r\n\x1A"
                              "b\n");
    fclose(stream);
    buffer_free(&real);
}

static void a_link_is_the_same_file_and_keeps_its_time(void **state) {
    (void)state;
    const scratch_name file = scratch_write("blob", "data", 4), link = scratch_path("a/link");
    assert_true(os_set_modified(file.text, 1234567890123456700));
    assert_ok(os_make_parents(link.text, &error), &error);
    for (int i = 0; i < 2; i++)
        assert_ok(os_set_link(link.text, "../blob", &error), &error);
    assert_int_equal(os_path_info(link.text).inode, os_path_info(file.text).inode);
    assert_int_equal(os_path_info(link.text).modified_ns, 1234567890123456700);
    assert_ok(os_remove_all(scratch_path("a").text, &error), &error);
    assert_holds(file.text, "data");
}

static void a_lock_stops_other_locks_but_no_reader(void **state) {
    (void)state;
    const scratch_name path = scratch_write("file", "data", 4);
    os_file *first, *second;
    assert_ok(os_file_open(&first, path.text, OS_WRITE, &error), &error);
    assert_ok(os_file_open(&second, path.text, 0, &error), &error);
    assert_true(os_file_lock(first, false));
    assert_false(os_file_lock(second, false));
    assert_holds(path.text, "data");
    os_file_close(first);
    assert_true(os_file_lock(second, true));
    os_file_close(second);
}

static void assert_hash_of_abc(os_sha_kind kind, const char *start) {
    os_sha *sha;
    uint8_t hash[OS_SHA256];
    assert_ok(os_sha_open(&sha, kind, &error), &error);
    os_sha_add(sha, "a", 1);
    os_sha_add(sha, "bc", 2);
    assert_int_equal(os_sha_finish(hash, sha), kind);
    assert_memory_equal(hash, start, strlen(start));
    os_sha_close(sha);
}

static void hashes_match_the_standards_examples(void **state) {
    (void)state;
    assert_hash_of_abc(OS_SHA1, "\xA9\x99\x3E\x36\x47\x06\x81\x6A");
    assert_hash_of_abc(OS_SHA256, "\xBA\x78\x16\xBF\x8F\x01\xCF\xEA");
}

static void a_port_has_one_listener(void **state) {
    (void)state;
    os_socket first, second;
    assert_ok(os_socket_bind(&first, "127.0.0.1", 0, &error), &error);
    assert_ok(os_socket_listen(first, &error), &error);
    const int port = (int)strtol(os_socket_address(first).port, NULL, 10);
    assert_fails_with(os_socket_bind(&second, "127.0.0.1", port, &error), &error, "already in use");
    os_socket_close(first);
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
        scratch_test(a_mapped_file_can_be_replaced_and_removed),
        scratch_test(a_failed_rename_keeps_the_open_file),
        scratch_test(files_reach_past_4_gib),
        scratch_test(a_path_may_be_long_and_in_any_script),
        scratch_test(a_link_is_the_same_file_and_keeps_its_time),
        scratch_test(a_lock_stops_other_locks_but_no_reader),
        cmocka_unit_test(hashes_match_the_standards_examples),
        cmocka_unit_test(a_port_has_one_listener),
        scratch_test(a_folder_lists_each_entry_once),
        cmocka_unit_test(every_thread_waits_for_the_one_initialisation),
        cmocka_unit_test(symbols_are_found_and_a_missing_library_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
