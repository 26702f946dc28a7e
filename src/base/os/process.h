/* This process: its environment, its limits and its parent. */
#ifndef GLOAM_BASE_OS_PROCESS_H
#define GLOAM_BASE_OS_PROCESS_H

#include "base/buffer.h"

/* The value of an environment variable, or NULL if it is unset or empty. */
const char *os_environment(const char *name);

/* Sets a variable that a driver reads, unless the user has set it. */
void os_set_default_environment(const char *name, const char *value);

/* The user's home folder, or NULL. */
const char *os_home_folder(void);

/* Appends the path of gloam's folder among the user's caches. Returns false if there is none. */
bool os_cache_folder(buffer *path);

/* Always ends the name with a NUL. */
void os_host_name(char *name, size_t size);

/* Lets the process open this many files, as far as its hard limit allows. macOS starts at 256. */
void os_allow_open_files(size_t count);

int64_t os_process_id(void);
int64_t os_parent_id(void);

/* Whether a process runs a program file of this name. Always false on macOS. */
bool os_runs_program(int64_t process, const char *name);

/* Asks a process to end. */
void os_terminate(int64_t process);

#endif
