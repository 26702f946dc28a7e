/* Limits, named pipes, modes and symbolic links, which only POSIX systems have. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/file.h"
#include "base/os/memory.h"
#include "format/gguf_writer.h"
#include "support/gguf_checks.h"
#include "support/rewrite.h"
#include "support/test.h"

static void a_failed_write_keeps_the_old_file_and_leaves_no_other(void **state) {
    (void)state;
    static const float weights[4096];
    const gguf_tensor tensor = {gguf_string_of("w"), TYPE_F32, 1, {4096, 1, 1, 1}, .data = NULL};
    const scratch_name path = scratch_write("model.gguf", "<html>", 6);
    gloam_error error;
    gguf_writer *writer;
    assert_ok(gguf_writer_open(&writer, path.text, NULL, 0, &tensor, 1, &error), &error);

    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, usual.rlim_max});
    const gloam_status status = gguf_writer_append(writer, weights, sizeof weights, &error);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_fails_with(status, &error, "model.gguf: File too large");
    gguf_writer_close(writer);
    assert_int_equal(scratch_count_files(), 1);
    assert_gguf_refused(path.text, "HTML");

    assert_fails_with(
        gguf_writer_open(&writer, scratch_path("no/such").text, NULL, 0, NULL, 0, &error), &error,
        "No such file");
}

static void a_part_for_each_tensor_needs_few_descriptors(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    const scratch_name first = rewrite_save_split(edit, (int)edit->n_tensors + 1);
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, usual.rlim_max});
    assert_gguf_tensors(first.text, edit->source);
    setrlimit(RLIMIT_NOFILE, &usual);
    rewrite_close(edit);
}

static void a_named_pipe_is_no_model(void **state) {
    (void)state;
    assert_int_equal(mkfifo(scratch_path("pipe").text, 0600), 0);
    assert_gguf_refused(scratch_path("pipe").text, "not a regular file");
}

static void private_files_are_closed_to_others_and_follow_no_link(void **state) {
    (void)state;
    gloam_error error;
    const scratch_name folder = scratch_path("a/b"), path = scratch_path("a/b/file");
    assert_ok(os_make_private_folder(folder.text, &error), &error);
    assert_ok(os_write_file(path.text, "secret", 6, OS_PRIVATE, &error), &error);
    struct stat facts;
    assert_true(stat(folder.text, &facts) == 0 && (facts.st_mode & 0777) == 0700);
    assert_true(stat(path.text, &facts) == 0 && (facts.st_mode & 0777) == 0600);

    const scratch_name link = scratch_path("link");
    assert_ok(os_set_link(link.text, "a/b/file", &error), &error);
    assert_int_equal(os_path_info(link.text).inode, os_path_info(path.text).inode);
    os_file *file;
    assert_fails_with(os_file_open(&file, link.text, OS_PRIVATE, &error), &error, link.text);
}

static void free_memory_is_part_of_what_is_installed(void **state) {
    (void)state;
    assert_in_range(os_free_bytes(), 1, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_failed_write_keeps_the_old_file_and_leaves_no_other),
        scratch_test(a_part_for_each_tensor_needs_few_descriptors),
        scratch_test(a_named_pipe_is_no_model),
        scratch_test(private_files_are_closed_to_others_and_follow_no_link),
        cmocka_unit_test(free_memory_is_part_of_what_is_installed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
