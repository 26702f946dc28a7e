/* The instructions that the processor has. */
#include "base/os/processor.h"

#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

/* Linux saves the tiles only for a process that asks: ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA. */
static bool request_tiles(void) {
    return syscall(SYS_arch_prctl, 0x1023, 18) == 0;
}
#else
static bool request_tiles(void) {
    return false;
}
#endif

static bool has_extension(processor_feature feature) {
    unsigned a, b, c, d;
    __builtin_cpu_init(); /* A constructor may call this before main. */
    if (feature == HAS_AVX2)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (feature == HAS_AVX512_VBMI)
        return __builtin_cpu_supports("avx512vbmi");
    if (feature == HAS_AMX) /* AMX-BF16 and AMX-TILE, and then AVX512-BF16. */
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1) && (d >> 24 & 1) &&
               __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1) && request_tiles();
    if (feature == HAS_FAST_GATHERS) /* Fast gathers came with AVX-VNNI. */
        return __get_cpuid(0, &a, &b, &c, &d) && b == signature_INTEL_ebx &&
               __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    return feature == HAS_AVX512_VNNI && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool is_set(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static bool has_extension(processor_feature feature) {
    return (feature == HAS_DOTPROD && is_set("hw.optional.arm.FEAT_DotProd")) ||
           (feature == HAS_I8MM && is_set("hw.optional.arm.FEAT_I8MM"));
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_extension(processor_feature feature) {
    return (feature == HAS_DOTPROD && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) ||
           (feature == HAS_I8MM && (getauxval(AT_HWCAP2) & HWCAP2_I8MM));
}
#else
static bool has_extension(processor_feature feature) {
    (void)feature;
    return false;
}
#endif

bool processor_has(processor_feature feature) {
    switch (feature) {
    case HAS_BASELINE: return true;
    case HAS_AVX512_VNNI: return has_extension(HAS_AVX2) && has_extension(feature);
    case HAS_AMX:
        return has_extension(HAS_AVX2) && has_extension(HAS_AVX512_VNNI) && has_extension(feature);
    case HAS_I8MM: return has_extension(HAS_DOTPROD) && has_extension(feature);
    default: return has_extension(feature);
    }
}
