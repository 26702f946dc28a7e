/* Another program, which shares this one's terminal. */
#ifndef GLOAM_BASE_OS_CHILD_H
#define GLOAM_BASE_OS_CHILD_H

#include "base/error.h"

/* Whether a folder of PATH has a program of that name. */
bool os_has_program(const char *name);

/* Starts the program of PATH that the first argument names. `variables` are "NAME=value", and are
 * added to this process's environment. Both lists end in NULL. From then on Ctrl-C is the child's
 * alone: this process ignores it. */
gloam_status os_child_start(int64_t *process, const char *const *arguments,
                            const char *const *variables, gloam_error *);

/* It does not wait. The status is as a shell gives it, with 128 added to a fatal signal. */
bool os_child_has_ended(int *exit_status, int64_t process);

/* Sends standard error to a new private file, until os_restore_errors is given the result. If that
 * fails, standard error stays as it is. */
int os_divert_errors(const char *path);
void os_restore_errors(int saved_stderr);

#endif
