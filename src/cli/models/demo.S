/* The model `demo`. The build defines DEMO_PATH. */
#include "base/embed.inc"

    .globl SYMBOL(gloam_demo_start), SYMBOL(gloam_demo_end)
    .balign 64
SYMBOL(gloam_demo_start):
    .incbin DEMO_PATH
SYMBOL(gloam_demo_end):
