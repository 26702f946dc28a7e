/* For a .S file that puts other files in the program's read-only data. */
#ifdef __APPLE__
#define SYMBOL(name) _##name
    .const
#elif defined(__ELF__)
#define SYMBOL(name) name
    .section .note.GNU-stack, "", %progbits
    .section .rodata
#else
#define SYMBOL(name) name
    .section .rdata, "dr"
#endif
