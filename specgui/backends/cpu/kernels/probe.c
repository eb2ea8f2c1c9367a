/* Tells which paths this CPU can run. It builds in a moment, so the best path need not wait for the portable one. */
#include "types.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

EXPORT int sg_cpu_runs(const char *path) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    __builtin_cpu_init();
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    int wide = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (!strcmp(path, "avx2")) return avx2;
    if (!strcmp(path, "avx512bw")) return wide;
    if (!strcmp(path, "avx512")) return wide && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(path, "neon")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    if (!strcmp(path, "neon")) return 1;
#endif
    return !strcmp(path, "portable");
}
