/* The model `demo`. The build defines DEMO_PATH. */
#ifdef __APPLE__
#define SYMBOL(name) _##name
    .const
#else
#define SYMBOL(name) name
    .section .note.GNU-stack, "", %progbits
    .section .rodata
#endif

    .globl SYMBOL(gloam_demo_start), SYMBOL(gloam_demo_end)
    .balign 64
SYMBOL(gloam_demo_start):
    .incbin DEMO_PATH
SYMBOL(gloam_demo_end):
