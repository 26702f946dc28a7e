#include "base/os/child.h"

#include <fcntl.h>
#include <io.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <wchar.h>

#include "base/os/process.h"
#include "base/os/windows/privacy.h"
#include "base/sizes.h"

/* npm installs each program as a batch file. The current folder is never searched. */
static bool find_program(char path[OS_MAX_PATH], const char *name) {
    static const char *const suffixes[] = {".exe", ".cmd", ".bat"};
    for (const char *folder = os_environment("PATH"); folder;) {
        const size_t length = strcspn(folder, ";"), n_quotes = length > 1 && folder[0] == '"';
        for (size_t i = 0; length > 0 && i < COUNT_OF(suffixes); i++) {
            snprintf(path, OS_MAX_PATH, "%.*s\\%s%s", (int)(length - 2 * n_quotes),
                     folder + n_quotes, name, suffixes[i]);
            if (os_path_info(path).kind == OS_REGULAR)
                return true;
        }
        folder = folder[length] ? folder + length + 1 : NULL;
    }
    return false;
}

bool os_has_program(const char *name) {
    char path[OS_MAX_PATH];
    return find_program(path, name);
}

/* A program splits its own command line, where backslashes are special only before a quote. A
 * doubled quote keeps cmd.exe within the quotation too. Even there it would expand %NAME%, so each
 * percent sign is followed by an empty expansion, which leaves it no name to find. */
static void append_quoted(buffer *line, const char *argument, bool is_for_batch) {
    buffer_append_text(line, "\"");
    for (const char *c = argument; *c; c++) {
        const char after_backslashes = c[strspn(c, "\\")];
        const bool is_doubled =
            *c == '"' || (*c == '\\' && (after_backslashes == '"' || !after_backslashes));
        buffer_append(line, c, 1);
        if (is_doubled)
            buffer_append(line, c, 1);
        else if (*c == '%' && is_for_batch)
            buffer_append_text(line, "%cd:~,%");
    }
    buffer_append_text(line, "\"");
}

static gloam_status write_command_line(buffer *line, const char *path, const char *const *arguments,
                                       gloam_error *error) {
    const bool is_batch = strcasecmp(strrchr(path, '.'), ".exe") != 0;
    if (is_batch) {
        const char *root = os_environment("SystemRoot");
        buffer_format(line, "\"%s\\System32\\cmd.exe\" /d /e:on /v:off /s /c \"",
                      root ? root : "C:\\Windows");
    }
    append_quoted(line, path, is_batch);
    for (const char *const *argument = arguments + 1; *argument; argument++) {
        if (is_batch && strpbrk(*argument, "\r\n"))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "%s is a batch file, which cannot take an argument of several lines", path);
        buffer_append_text(line, " ");
        append_quoted(line, *argument, is_batch);
    }
    buffer_append_text(line, is_batch ? "\"" : "");
    return buffer_status(line, error);
}

/* Names are the same in either case. */
static bool is_replaced(const char *variable, const char *const *replacements) {
    for (; *replacements; replacements++)
        if (strncasecmp(variable, *replacements, strcspn(*replacements, "=") + 1) == 0)
            return true;
    return false;
}

static void append_wide(buffer *block, const wchar_t *text) {
    block->failed |= !text;
    if (text)
        buffer_append(block, text, (wcslen(text) + 1) * sizeof *text);
}

/* Appends a block of wide strings, of which the last is empty. */
static void merge_environment(buffer *block, const char *const *variables) {
    wchar_t *inherited = GetEnvironmentStringsW();
    for (const wchar_t *own = inherited; own && *own; own += wcslen(own) + 1) {
        char *text = utf8_of(own);
        if (!text || !is_replaced(text, variables))
            append_wide(block, own);
        free(text);
    }
    FreeEnvironmentStringsW(inherited);
    for (; *variables; variables++) {
        wchar_t *wide = utf16_of(*variables);
        if (!is_replaced(*variables, variables + 1))
            append_wide(block, wide);
        free(wide);
    }
    append_wide(block, L"");
}

static BOOL WINAPI ignore_keys(DWORD event) {
    return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
}

/* The child's handle stays open, so that its number cannot pass to another process. */
static gloam_status spawn(int64_t *process, const char *path, const char *line, void *environment,
                          gloam_error *error) {
    wchar_t *wide_line = utf16_of(line);
    if (!wide_line)
        return FAIL_MEMORY(error);
    SetConsoleCtrlHandler(ignore_keys, TRUE);
    STARTUPINFOW settings = {.cb = sizeof settings,
                             .dwFlags = STARTF_USESTDHANDLES,
                             .hStdInput = GetStdHandle(STD_INPUT_HANDLE),
                             .hStdOutput = GetStdHandle(STD_OUTPUT_HANDLE),
                             .hStdError = GetStdHandle(STD_ERROR_HANDLE)};
    PROCESS_INFORMATION child;
    gloam_status status = GLOAM_OK;
    if (CreateProcessW(NULL, wide_line, NULL, NULL, TRUE, CREATE_UNICODE_ENVIRONMENT, environment,
                       NULL, &settings, &child)) {
        CloseHandle(child.hThread);
        *process = child.dwProcessId;
    } else {
        status = fail_with_last_error(error, "start", path);
    }
    free(wide_line);
    return status;
}

gloam_status os_child_start(int64_t *process, const char *const *arguments,
                            const char *const *variables, gloam_error *error) {
    char path[OS_MAX_PATH];
    if (!find_program(path, arguments[0]))
        return FAIL(error, GLOAM_ERROR_IO, "cannot start %s: no folder of PATH has it",
                    arguments[0]);
    buffer line = {0}, environment = {0};
    merge_environment(&environment, variables);
    gloam_status status = buffer_status(&environment, error);
    if (status == GLOAM_OK)
        status = write_command_line(&line, path, arguments, error);
    if (status == GLOAM_OK)
        status = spawn(process, path, line.data, environment.data, error);
    buffer_free(&line);
    buffer_free(&environment);
    return status;
}

bool os_child_has_ended(int *exit_status, int64_t process) {
    HANDLE child =
        OpenProcess(SYNCHRONIZE | PROCESS_QUERY_LIMITED_INFORMATION, FALSE, (DWORD)process);
    const bool has_ended = WaitForSingleObject(child, 0) != WAIT_TIMEOUT;
    DWORD code = EXIT_FAILURE;
    if (has_ended) {
        GetExitCodeProcess(child, &code);
        *exit_status = (int)code;
    }
    CloseHandle(child);
    return has_ended;
}

int os_divert_errors(const char *path) {
    HANDLE handle = create_file(path, GENERIC_WRITE, SHARE_ALL, CREATE_ALWAYS, OS_PRIVATE);
    if (handle == INVALID_HANDLE_VALUE)
        return -1;
    const int file = _open_osfhandle((intptr_t)handle, _O_APPEND | _O_NOINHERIT);
    if (file < 0) {
        CloseHandle(handle);
        return -1;
    }
    const int earlier = _dup(_fileno(stderr));
    if (earlier >= 0)
        _dup2(file, _fileno(stderr));
    _close(file);
    return earlier;
}

void os_restore_errors(int saved_stderr) {
    if (saved_stderr < 0)
        return;
    _dup2(saved_stderr, _fileno(stderr));
    _close(saved_stderr);
}
