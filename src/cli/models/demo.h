/* The toy model that demo.S puts inside the program. */
#ifndef GLOAM_CLI_MODELS_DEMO_H
#define GLOAM_CLI_MODELS_DEMO_H

#include "text/view.h"

#define DEMO_MODEL "demo"

extern const char gloam_demo_start[], gloam_demo_end[];

static inline text_view demo_file(void) {
    return (text_view){gloam_demo_start, (uintptr_t)gloam_demo_end - (uintptr_t)gloam_demo_start};
}

#endif
