#include "base/os/windows/privacy.h"

#include <aclapi.h>
#include <sddl.h>
#include <wchar.h>

#include "base/os/thread.h"
#include "base/sizes.h"

static struct {
    TOKEN_USER token;
    BYTE sid[SECURITY_MAX_SID_SIZE];
} user;

static SECURITY_ATTRIBUTES user_only = {.nLength = sizeof user_only};

/* The list of rights is protected from inheritance, and gives this user everything. */
static void describe_user(void) {
    HANDLE token;
    wchar_t *sid, rights[256];
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token))
        return;
    if (GetTokenInformation(token, TokenUser, &user, sizeof user, &(DWORD){0}) &&
        ConvertSidToStringSidW(user.token.User.Sid, &sid)) {
        swprintf(rights, COUNT_OF(rights), L"D:P(A;OICI;FA;;;%ls)", sid);
        ConvertStringSecurityDescriptorToSecurityDescriptorW(rights, SDDL_REVISION_1,
                                                             &user_only.lpSecurityDescriptor, NULL);
        LocalFree(sid);
    }
    CloseHandle(token);
}

static bool knows_user(void) {
    static os_once_flag once;
    os_once(&once, describe_user);
    return user_only.lpSecurityDescriptor != NULL;
}

static bool is_link(HANDLE file) {
    FILE_ATTRIBUTE_TAG_INFO facts;
    return GetFileInformationByHandleEx(file, FileAttributeTagInfo, &facts, sizeof facts) &&
           (facts.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) &&
           IsReparseTagNameSurrogate(facts.ReparseTag);
}

HANDLE create_file(const char *path, DWORD access, DWORD sharing, DWORD disposition, int flags) {
    const native_path native = native_path_of(path);
    if (!(flags & OS_PRIVATE))
        return CreateFileW(native.text, access, sharing, NULL, disposition, 0, NULL);
    if (knows_user()) {
        HANDLE file = CreateFileW(native.text, access, sharing, &user_only, disposition,
                                  FILE_FLAG_OPEN_REPARSE_POINT, NULL);
        if (file == INVALID_HANDLE_VALUE || !is_link(file))
            return file;
        CloseHandle(file);
    }
    SetLastError(ERROR_ACCESS_DENIED);
    return INVALID_HANDLE_VALUE;
}

/* What a user creates in an elevated terminal belongs to the administrators. */
static bool is_ours(HANDLE folder) {
    PSID owner;
    PSECURITY_DESCRIPTOR facts;
    if (GetSecurityInfo(folder, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION, &owner, NULL, NULL,
                        NULL, &facts) != ERROR_SUCCESS)
        return false;
    const bool is_own = owner && (EqualSid(owner, user.token.User.Sid) ||
                                  IsWellKnownSid(owner, WinBuiltinAdministratorsSid));
    LocalFree(facts);
    return is_own;
}

gloam_status os_make_private_folder(const char *path, gloam_error *error) {
    TRY(os_make_parents(path, error));
    if (knows_user() && !CreateDirectoryW(native_path_of(path).text, &user_only) &&
        GetLastError() != ERROR_ALREADY_EXISTS)
        return fail_with_last_error(error, "create", path);
    HANDLE folder = open_existing(path, READ_CONTROL | WRITE_DAC, 0);
    if (folder == INVALID_HANDLE_VALUE)
        return fail_with_last_error(error, "open", path);
    const bool is_private =
        knows_user() && file_info_of(folder).kind == OS_FOLDER && is_ours(folder) &&
        SetKernelObjectSecurity(folder, DACL_SECURITY_INFORMATION, user_only.lpSecurityDescriptor);
    CloseHandle(folder);
    return is_private ? GLOAM_OK
                      : FAIL(error, GLOAM_ERROR_IO, "cannot make %s private to this user", path);
}
