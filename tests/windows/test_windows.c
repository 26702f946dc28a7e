/* What only the Windows implementation of base/os has to do. The program is also its own child. */
#include <stdlib.h>
#include <string.h>

#include "base/os/child.h"
#include "base/os/clock.h"
#include "base/os/mapping.h"
#include "base/os/memory.h"
#include "base/os/process.h"
#include "base/os/signals.h"
#include "base/os/windows/groups.h"
#include "base/os/windows/system.h"
#include "base/sizes.h"
#include "support/scratch.h"
#include "support/test.h"

static gloam_error error;

static void set_variable(const wchar_t *name, const char *value) {
    wchar_t *wide = utf16_of(value);
    assert_true(SetEnvironmentVariableW(name, wide));
    free(wide);
}

static void backslashes_drives_and_shares_are_understood(void **state) {
    (void)state;
    assert_string_equal(os_file_name("C:\\a/b\\c d.gguf"), "c d.gguf");
    assert_string_equal(os_file_name("C:model.gguf"), "model.gguf");
    assert_int_equal(wcscmp(native_path_of("C:/a/../b\\c").text, L"\\\\?\\C:\\b\\c"), 0);
    assert_int_equal(wcscmp(native_path_of("\\\\nas\\m/x").text, L"\\\\?\\UNC\\nas\\m\\x"), 0);
    assert_int_equal(os_path_info("NUL").kind, OS_SPECIAL);

    const scratch_name path = scratch_path("a b\\c\\file");
    assert_ok(os_make_parents(path.text, &error), &error);
    assert_ok(os_write_file(path.text, "x", 1, 0, &error), &error);
    buffer real = {0};
    assert_ok(os_real_path(&real, path.text, &error), &error);
    assert_true(real.data[1] == ':' && strstr(real.data, "/a b/c/file"));
    buffer_free(&real);
}

static void the_cache_is_in_localappdata(void **state) {
    (void)state;
    set_variable(L"LOCALAPPDATA", "C:\\Users\\Zoë 王\\AppData\\Local");
    buffer path = {0};
    assert_true(os_cache_folder(&path));
    assert_string_equal(path.data, "C:\\Users\\Zoë 王\\AppData\\Local\\gloam");
    buffer_free(&path);
}

static void nobody_can_write_to_a_mapped_file(void **state) {
    (void)state;
    const scratch_name path = scratch_write("file", "data", 4);
    mapped_file file;
    os_file *writer;
    assert_ok(os_map_file(&file, path.text, &error), &error);
    assert_fails_with(os_file_open(&writer, path.text, OS_WRITE, &error), &error, "is using it");
    os_unmap_file(&file);
}

static void a_lost_disk_reads_as_zeros_and_fails_the_check(void **state) {
    (void)state;
    mapped_file file;
    assert_ok(os_map_file(&file, scratch_write_at("file", 1 << 20, "x", 1).text, &error), &error);
    const ULONG_PTR failed_read[] = {EXCEPTION_READ_FAULT, (ULONG_PTR)file.bytes};
    RaiseException(EXCEPTION_IN_PAGE_ERROR, 0, COUNT_OF(failed_read), failed_read);
    assert_int_equal(((const volatile uint8_t *)file.bytes)[1 << 20], 0);
    assert_fails_with(os_check_mapping(&file, &error), &error, "file became unreadable");
    os_unmap_file(&file);
}

static void an_unknown_card_has_no_budget(void **state) {
    (void)state;
    assert_true(os_gpu_budget_bytes("unknown") == SIZE_MAX);
}

/* Two groups: 32 fast cores of two threads, and 32 slow cores of one on another node. */
static void a_machine_may_have_more_than_64_processors(void **state) {
    (void)state;
    static SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records[65];
    for (int i = 0; i < 64; i++) {
        records[i].Relationship = RelationProcessorCore;
        records[i].Size = sizeof *records;
        ((BYTE *)&records[i].Processor)[1] = i < 32;
        records[i].Processor.GroupMask[0].Mask = i < 32 ? 3ULL << 2 * i : 1ULL << (i - 32);
        records[i].Processor.GroupMask[0].Group = i >= 32;
    }
    records[64].Relationship = RelationNumaNode;
    records[64].Size = sizeof *records;
    records[64].NumaNode.NodeNumber = 1;
    records[64].NumaNode.GroupMask = (GROUP_AFFINITY){.Mask = UINT32_MAX, .Group = 1};
    const group_masks all = {{UINT64_MAX, UINT32_MAX}};

    processor_topology found;
    groups_read_records(&found, records, sizeof records, &all);
    assert_int_equal(found.n_threads, 96);
    assert_memory_equal(&found.threads[63], (&(hardware_thread){31, 0, FULL_SPEED}),
                        sizeof(hardware_thread));
    assert_memory_equal(&found.threads[95], (&(hardware_thread){63, 1, 750}),
                        sizeof(hardware_thread));
    groups_read_records(&found, records, sizeof records, &(group_masks){{0, 7}});
    assert_int_equal(found.n_threads, 3);
    assert_int_equal(found.threads[0].speed, FULL_SPEED);

    int n_threads[MAX_GROUPS] = {0};
    for (int i = 0; i < 48; i++)
        groups_choose(n_threads, &all);
    assert_int_equal(n_threads[0], 32);
    assert_int_equal(n_threads[1], 16);

    processor_read_topology(&found, "");
    assert_in_range(found.n_threads, 1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

/* ---- Children ---- */

enum { CHILD_SUCCEEDED = 42 };

#define AWKWARD "", "a b", "王 🌙", "x={\"y\": \"a&b|c\"}", "C:\\a b\\", "\\\"", "<(^!)>"
static const char *const awkward[] = {AWKWARD, NULL};

static bool child_got_its_arguments(char **arguments) {
    for (size_t i = 0; awkward[i]; i++)
        if (!arguments[i] || strcmp(arguments[i], awkward[i]) != 0)
            return false;
    return strcmp(os_environment("gloam_test"), "Zoë") == 0;
}

/* It takes a console of its own, so that the event reaches no other process. */
static bool child_catches_ctrl_c(void) {
    FreeConsole();
    AllocConsole();
    SetConsoleCtrlHandler(NULL, FALSE);
    const atomic_bool *was_caught = os_catch_signals(OS_INTERRUPT);
    GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0);
    for (int i = 0; i < 6000 && !*was_caught; i++)
        clock_sleep(0.01);
    return *was_caught;
}

static int run_child(const char *const *arguments) {
    wchar_t own[OS_MAX_PATH];
    GetModuleFileNameW(NULL, own, COUNT_OF(own));
    assert_true(CopyFileW(own, native_path_of(scratch_path("child.exe").text).text, FALSE));
    set_variable(L"PATH", scratch_path("").text);
    set_variable(L"GLOAM_TEST", "replaced");
    int64_t child;
    assert_ok(os_child_start(&child, arguments, (const char *[]){"gloam_test=Zoë", NULL}, &error),
              &error);
    int status;
    while (!os_child_has_ended(&status, child))
        clock_sleep(0.01);
    return status;
}

static void a_program_gets_its_arguments_unchanged(void **state) {
    (void)state;
    assert_int_equal(run_child((const char *[]){"child", "arguments", AWKWARD, NULL}),
                     CHILD_SUCCEEDED);
}

static void a_batch_file_passes_its_arguments_on_unchanged(void **state) {
    (void)state;
    const char *script = "@\"%~dp0child.exe\" %*\r\n";
    scratch_write("shim.cmd", script, strlen(script));
    assert_int_equal(run_child((const char *[]){"shim", "arguments", AWKWARD, NULL}),
                     CHILD_SUCCEEDED);
    assert_fails_with(os_child_start(&(int64_t){0}, (const char *[]){"shim", "a\nb", NULL},
                                     (const char *[]){NULL}, &error),
                      &error, "several lines");
}

static void ctrl_c_sets_the_flag(void **state) {
    (void)state;
    assert_int_equal(run_child((const char *[]){"child", "interrupt", NULL}), CHILD_SUCCEEDED);
}

int main(int argc, char **argv) {
    argv = os_start_program(argv);
    if (argc > 1)
        return (strcmp(argv[1], "interrupt") == 0 ? child_catches_ctrl_c()
                                                  : child_got_its_arguments(argv + 2))
                   ? CHILD_SUCCEEDED
                   : EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        scratch_test(backslashes_drives_and_shares_are_understood),
        cmocka_unit_test(the_cache_is_in_localappdata),
        scratch_test(nobody_can_write_to_a_mapped_file),
        scratch_test(a_lost_disk_reads_as_zeros_and_fails_the_check),
        cmocka_unit_test(an_unknown_card_has_no_budget),
        cmocka_unit_test(a_machine_may_have_more_than_64_processors),
        scratch_test(a_program_gets_its_arguments_unchanged),
        scratch_test(a_batch_file_passes_its_arguments_on_unchanged),
        scratch_test(ctrl_c_sets_the_flag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
