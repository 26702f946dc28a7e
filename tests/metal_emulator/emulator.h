/* Runs Metal kernels on one CPU thread. This is what the kernels, compiled as C++ for OpenCL, share
 * with the C that schedules them.
 *
 * Threadgroups run one after another, and each of their threads is a fiber. A lane runs on alone
 * until its simdgroup must meet, and a simdgroup until a barrier, so a missing barrier gives wrong
 * results. Every other threadgroup takes its threads in the opposite order.
 */
#ifndef GLOAM_TEST_METAL_EMULATOR_H
#define GLOAM_TEST_METAL_EMULATOR_H

#ifdef __cplusplus
#define HOST __global
extern "C" {
#else
#define HOST
#endif

enum { EMULATED_LANES = 32, EMULATED_VALUE_BYTES = 16 };

typedef struct {
    HOST void *buffers[17]; /* The arguments come first. */
    HOST void *shared;
    unsigned group[3];
    unsigned tid;
    /* Lanes write their values here, meet, and then read them. */
    HOST char *board;
    int is_first_back; /* It is the first lane to go on after a meeting. */
    /* What the running lane has asked of simdgroup matrices since it last met the others. */
    unsigned long matrix_calls;
    /* The watchdog measures time by this count of products of simdgroup matrices. */
    unsigned long n_products;
} emulated_thread;

extern HOST emulated_thread emulated;

/* `site` tells the calls in the source apart: all who meet must come from the same one. */
void emulated_meet(int site);
void emulated_barrier(int site, int whole_group);

typedef struct {
    int argument_bytes, n_buffers, n_shared;
} emulated_signature;

/* In kernels.clcpp, by the order of FOR_EACH_KERNEL. */
void emulated_run_kernel(int index);
emulated_signature emulated_signature_of(int index);

#ifdef __cplusplus
}
#endif

#endif
