/* cmocka, and assertions about gloam's errors. */
#ifndef GLOAM_TEST_H
#define GLOAM_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/error.h"

#define TINY_FLASH "models/tiny-flash-q4_k_m.gguf"
#define TINY_DSA "tests/data/tiny-dsa-q4_k_m.gguf"

/* Whether a machine may lack this back end. */
bool is_gpu(const char *backend_name);

/* A software Vulkan device is slow, so tests use one only if its driver was asked for. */
bool needs_real_gpu(void);

/* Fails the test, with the error's message, unless `status` is GLOAM_OK. */
void assert_ok(gloam_status status, const gloam_error *error);

/* Fails the test unless `status` is a failure whose message contains `words`. */
void assert_fails_with(gloam_status status, const gloam_error *error, const char *words);

#endif
