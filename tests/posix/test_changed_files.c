/* Files that another program changes while they are mapped. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/mapping.h"
#include "convert/convert.h"
#include "support/scratch.h"
#include "support/test.h"

enum { FILE_BYTES = 1 << 18, N_TOKENS = 6 };

static gloam_error error;

static scratch_name write_ones(const char *name) {
    static uint8_t ones[FILE_BYTES];
    memset(ones, 1, sizeof ones);
    return scratch_write(name, ones, sizeof ones);
}

/* Older kernels take a file's times from a clock that ticks as seldom as every 10 ms. */
static void await_clock_tick(void) {
    clock_sleep(0.02);
}

static mapped_file map(const char *path) {
    mapped_file file;
    assert_ok(os_map_file(&file, path, &error), &error);
    await_clock_tick();
    return file;
}

static scratch_name copy_file(const char *name, const char *source) {
    mapped_file original = map(source);
    const scratch_name path = scratch_write(name, original.bytes, original.size);
    os_unmap_file(&original);
    await_clock_tick();
    return path;
}

static uint8_t last_byte(const mapped_file *file) {
    return ((const volatile uint8_t *)file->bytes)[file->size - 1];
}

static void write_byte_and_restore_time(const char *path) {
    const os_file_info before = os_path_info(path);
    os_file *file;
    assert_ok(os_file_open(&file, path, OS_WRITE, &error), &error);
    assert_ok(os_file_write(file, before.size / 2, "x", 1, &error), &error);
    os_file_close(file);
    assert_true(os_set_modified(path, before.modified_ns));
}

static void a_truncated_file_reads_as_zeros_and_fails_its_check(void **state) {
    (void)state;
    const scratch_name path = write_ones("cut");
    mapped_file file = map(path.text), other = map(write_ones("whole").text);
    assert_ok(os_check_mapping(&file, &error), &error);
    assert_int_equal(truncate(path.text, 100), 0);
    assert_int_equal(last_byte(&file), 0);
    assert_fails_with(os_check_mapping(&file, &error), &error, "cut was truncated");
    write_ones("cut");
    assert_fails_with(os_check_mapping(&file, &error), &error, "cut was truncated");
    assert_int_equal(last_byte(&other), 1);
    assert_ok(os_check_mapping(&other, &error), &error);
    os_unmap_file(&file);
    os_unmap_file(&other);
}

static void a_write_is_noticed_although_it_keeps_size_and_time(void **state) {
    (void)state;
    const scratch_name path = write_ones("file");
    mapped_file file = map(path.text);
    write_byte_and_restore_time(path.text);
    assert_fails_with(os_check_mapping(&file, &error), &error, "file was changed");
    os_unmap_file(&file);
}

static void assert_intact(const mapped_file *file) {
    assert_int_equal(last_byte(file), 1);
    assert_ok(os_check_mapping(file, &error), &error);
    await_clock_tick();
}

static void new_names_modes_and_replacement_by_rename_do_no_harm(void **state) {
    (void)state;
    const scratch_name a = write_ones("a"), b = scratch_path("b"), c = scratch_path("c");
    mapped_file file = map(a.text);
    assert_int_equal(chmod(a.text, 0400), 0);
    assert_intact(&file);
    assert_int_equal(rename(a.text, b.text), 0);
    assert_intact(&file);
    assert_int_equal(link(b.text, c.text), 0);
    assert_intact(&file);
    assert_ok(os_write_file(b.text, "new", 3, 0, &error), &error);
    assert_intact(&file);
    assert_true(os_remove(c.text));
    assert_intact(&file);
    os_unmap_file(&file);
}

/* A child process plays a host program with handlers of its own. */
enum { OWN_FAULT_SEEN = 42 };
static struct sigaction handler_before;

static void exit_on_fault(int number) {
    (void)number;
    _exit(OWN_FAULT_SEEN);
}

static void pass_fault_on(int number, siginfo_t *info, void *context) {
    handler_before.sa_sigaction(number, info, context);
}

/* Maps one file through gloam and one by itself, truncates both and reads both. */
static int run_host(void (*first_handler)(int), bool installs_later) {
    const scratch_name ours = write_ones("ours"), theirs = write_ones("theirs");
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGBUS, first_handler);
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, NULL);
        mapped_file file;
        if (os_map_file(&file, ours.text, NULL) != GLOAM_OK)
            _exit(1);
        if (installs_later)
            sigaction(SIGBUS,
                      &(struct sigaction){.sa_sigaction = pass_fault_on, .sa_flags = SA_SIGINFO},
                      &handler_before);
        const volatile uint8_t *own =
            mmap(NULL, FILE_BYTES, PROT_READ, MAP_SHARED, open(theirs.text, O_RDONLY), 0);
        if (os_check_mapping(&file, NULL) != GLOAM_OK || truncate(ours.text, 0) != 0 ||
            last_byte(&file) != 0 || truncate(theirs.text, 0) != 0)
            _exit(2);
        _exit(own[0]);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(os_path_info(theirs.text).size, 0); /* It survived the fault in our file. */
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static void a_host_program_still_gets_its_own_faults(void **state) {
    (void)state;
    assert_int_equal(run_host(exit_on_fault, false), OWN_FAULT_SEEN);
    assert_int_equal(run_host(exit_on_fault, true), OWN_FAULT_SEEN);
    assert_int_equal(run_host(SIG_DFL, false), -SIGBUS);
    assert_int_equal(run_host(SIG_DFL, true), -SIGBUS);
}

static void the_hosts_handler_is_back_once_nothing_is_mapped(void **state) {
    (void)state;
    signal(SIGBUS, exit_on_fault);
    mapped_file file = map(write_ones("file").text);
    os_unmap_file(&file);
    assert_true(signal(SIGBUS, SIG_DFL) == exit_on_fault);
}

typedef struct {
    scratch_name path;
    gloam_model *model;
    gloam_engine *engine;
    gloam_sequence *sequence;
} running_model;

static running_model start_model(void) {
    running_model m = {.path = copy_file("model.gguf", TINY_FLASH)};
    const gloam_engine_options options = {sizeof options, "cpu", .n_threads = 2, .context = 64};
    assert_ok(gloam_model_open(&m.model, m.path.text, NULL, &error), &error);
    assert_ok(gloam_engine_open(&m.engine, m.model, &options, &error), &error);
    assert_ok(gloam_sequence_open(&m.sequence, m.engine, &error), &error);
    return m;
}

static void stop_model(running_model *m) {
    gloam_sequence_close(m->sequence);
    gloam_engine_close(m->engine);
    gloam_model_close(m->model);
}

static gloam_status generate(int32_t answer[N_TOKENS], running_model *m) {
    const gloam_sampling_options greedy = {.size = sizeof greedy};
    TRY(gloam_sequence_start(m->sequence, (int32_t[]){300, 400, 500}, 3, &greedy, &error));
    for (int i = 0; i < N_TOKENS; i++)
        TRY(gloam_sequence_next(&answer[i], m->sequence, &error));
    return GLOAM_OK;
}

static void copy_another_model_over(const char *path) {
    (void)path;
    copy_file("model.gguf", TINY_DSA);
}

static void empty_the_file(const char *path) {
    assert_int_equal(truncate(path, 0), 0);
}

static void the_library_refuses_a_model_that_changed(void **state) {
    (void)state;
    void (*const mishaps[])(const char *) = {copy_another_model_over, empty_the_file,
                                             write_byte_and_restore_time};
    for (size_t i = 0; i < sizeof mishaps / sizeof *mishaps; i++) {
        running_model m = start_model();
        int32_t answer[N_TOKENS];
        assert_ok(generate(answer, &m), &error);
        mishaps[i](m.path.text);
        assert_fails_with(generate(answer, &m), &error, m.path.text);
        const gloam_engine_options options = {sizeof options, "cpu", .context = 64};
        gloam_engine *second;
        assert_fails_with(gloam_engine_open(&second, m.model, &options, &error), &error,
                          m.path.text);
        stop_model(&m);
    }
}

static void a_model_that_was_replaced_by_rename_answers_as_before(void **state) {
    (void)state;
    running_model m = start_model();
    int32_t before[N_TOKENS], after[N_TOKENS];
    assert_ok(generate(before, &m), &error);
    assert_ok(os_rename(copy_file("new.gguf", TINY_DSA).text, m.path.text, &error), &error);
    assert_ok(generate(after, &m), &error);
    assert_memory_equal(before, after, sizeof before);
    stop_model(&m);
}

static void a_conversion_whose_input_is_truncated_writes_nothing(void **state) {
    (void)state;
    const scratch_name input = copy_file("model.gguf", "tests/data/random-llama.gguf");
    conversion plan;
    assert_ok(convert_plan(&plan, input.text, &(convert_options){.mix = "Q8_0"}, &error), &error);
    empty_the_file(input.text);
    assert_fails_with(convert_write(&plan, scratch_path("out.gguf").text, (progress){0}, &error),
                      &error, "model.gguf was truncated");
    convert_close(&plan);
    assert_int_equal(scratch_count_files(), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_truncated_file_reads_as_zeros_and_fails_its_check),
        scratch_test(a_write_is_noticed_although_it_keeps_size_and_time),
        scratch_test(new_names_modes_and_replacement_by_rename_do_no_harm),
        scratch_test(a_host_program_still_gets_its_own_faults),
        scratch_test(the_hosts_handler_is_back_once_nothing_is_mapped),
        scratch_test(the_library_refuses_a_model_that_changed),
        scratch_test(a_model_that_was_replaced_by_rename_answers_as_before),
        scratch_test(a_conversion_whose_input_is_truncated_writes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
