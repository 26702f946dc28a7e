#include "support/gguf_checks.h"

#include <stdio.h>
#include <string.h>

#include "support/test.h"

void assert_gguf_refused(const char *path, const char *words) {
    gloam_error error;
    gguf *file;
    assert_fails_with(gguf_open(&file, path, &error), &error, words);
    assert_null(file);
}

void assert_gguf_tensors(const char *path, const gguf *expected) {
    gloam_error error;
    gguf *file;
    assert_ok(gguf_open(&file, path, &error), &error);
    assert_int_equal(file->n_tensors, expected->n_tensors);
    for (size_t i = 0; i < file->n_tensors; i++) {
        const gguf_tensor *wanted = &expected->tensors[i];
        char name[128];
        snprintf(name, sizeof name, "%.*s", GGUF_PRINTED(wanted->name));
        const gguf_tensor *tensor = gguf_find_tensor(file, name);
        assert_non_null(tensor);
        assert_int_equal(tensor->bytes, wanted->bytes);
        assert_int_equal(memcmp(tensor->data, wanted->data, wanted->bytes), 0);
    }
    assert_non_null(gguf_find(file, "general.architecture"));
    gguf_close(file);
}
