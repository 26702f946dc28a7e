/* Assertions about what opening a GGUF file gives. */
#ifndef GLOAM_TEST_GGUF_CHECKS_H
#define GLOAM_TEST_GGUF_CHECKS_H

#include "format/gguf.h"

void assert_gguf_refused(const char *path, const char *words);
void assert_gguf_tensors(const char *path, const gguf *expected);

#endif
