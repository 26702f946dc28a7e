/* This process: its environment, its limits and its parent. */
#ifndef GLOAM_BASE_OS_PROCESS_H
#define GLOAM_BASE_OS_PROCESS_H

#include "base/buffer.h"

/* A program calls this first, with the arguments of main, and gets them back in UTF-8. From then on
 * the standard streams pass bytes unchanged, and a closed pipe or a limit on file sizes is an error
 * of the write that meets it. */
char **os_start_program(char **arguments);

/* The value of an environment variable, or NULL if it is unset or empty. */
const char *os_environment(const char *name);

/* Sets a variable that a driver reads, unless the user has set it. */
void os_set_default_environment(const char *name, const char *value);

/* The user's home folder, or NULL. */
const char *os_home_folder(void);

/* Appends the path of gloam's folder among the user's caches. Returns false if there is none. */
bool os_cache_folder(buffer *path);

/* Lets the process open this many files, as far as its hard limit allows. macOS starts at 256. */
void os_allow_open_files(size_t count);

int64_t os_process_id(void);

/* Asks a process to end. */
void os_terminate(int64_t process);

/* ---- Only gloam-mpi uses the rest, so Windows lacks it. ---- */

/* Always ends the name with a NUL. */
void os_host_name(char *name, size_t size);

int64_t os_parent_id(void);

/* Whether a process runs a program file of this name. Always false on macOS. */
bool os_runs_program(int64_t process, const char *name);

#endif
