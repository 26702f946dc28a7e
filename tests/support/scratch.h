/* A temporary folder, whose name has a space and a Chinese character in it. */
#ifndef GLOAM_TEST_SCRATCH_H
#define GLOAM_TEST_SCRATCH_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    char text[512];
} scratch_name;

/* cmocka's set-up and tear-down. */
int scratch_create(void **state);
int scratch_remove(void **state);

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

scratch_name scratch_path(const char *name);
scratch_name scratch_write(const char *name, const void *bytes, size_t size);
size_t scratch_count_files(void);

/* These create the file if it is missing, and keep the rest of it. */
scratch_name scratch_write_at(const char *name, uint64_t offset, const void *bytes, size_t size);
void scratch_resize(const char *name, uint64_t size);

#endif
