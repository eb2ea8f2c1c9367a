/* Tells which paths this CPU can run. It builds in a moment, so the best path need not wait for the portable one. */
#include "system.h"

#define HAS_ALL(word, bits) (((word) & (bits)) == (bits))

#if defined(__x86_64__)
#include <cpuid.h>

/* It asks the CPU itself: the compilers' own test needs a run-time library, which zig's leaves empty. */
static int runs(const char *path) {
    enum { SAVES_256 = 0x06, SAVES_512 = 0xe6 }; /* the registers that the system keeps across a switch of threads */
    unsigned a, b, c, d, saved, needed = bit_OSXSAVE | bit_FMA | bit_F16C;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS_ALL(c, needed) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    int wide = HAS_ALL(saved, SAVES_512) && HAS_ALL(b, (unsigned)(bit_AVX512F | bit_AVX512BW | bit_AVX512VL));
    if (!strcmp(path, "avx2")) return HAS_ALL(saved, SAVES_256) && HAS_ALL(b, bit_AVX2);
    return wide && (!strcmp(path, "avx512bw") || (!strcmp(path, "avx512") && HAS_ALL(c, bit_AVX512VNNI)));
}

#elif defined(__aarch64__)
#if defined(__APPLE__)
#include <sys/sysctl.h>

static int has_dot_products(void) { return 1; }
static int has_matrix_products(void) {
    int has = 0;
    size_t size = sizeof has;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, NULL, 0) && has;
}
#elif defined(_WIN32)
enum { DOT_PRODUCTS = 43, MATRIX_PRODUCTS = 66 }; /* older headers have no names for these */
static int has_dot_products(void) { return IsProcessorFeaturePresent(DOT_PRODUCTS); }
static int has_matrix_products(void) { return IsProcessorFeaturePresent(MATRIX_PRODUCTS); }
#else
#include <sys/auxv.h>

enum { DOT_PRODUCTS = 1 << 20, MATRIX_PRODUCTS = 1 << 13 }; /* older headers have no names for these */
static int has_dot_products(void) { return HAS_ALL(getauxval(AT_HWCAP), DOT_PRODUCTS); }
static int has_matrix_products(void) { return HAS_ALL(getauxval(AT_HWCAP2), MATRIX_PRODUCTS); }
#endif

static int runs(const char *path) { return has_dot_products() && (!strcmp(path, "neon") || (!strcmp(path, "i8mm") && has_matrix_products())); }

#else
static int runs(const char *path) { return 0; }
#endif

EXPORT int sg_cpu_runs(const char *path) { return !strcmp(path, "portable") || runs(path); }
