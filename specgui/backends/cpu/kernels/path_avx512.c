/* x86 with AVX-512 VNNI. */
#define SHORT_SUMS 0
#define ROWS_ABREAST 12
#include "avx512.h"

INLINE vi dot_start(int bits, vi front, vi back) { return front + back; }

INLINE vi dot_step(int bits, vi sum, vi weights, vi activations) {
    /* With the intrinsic, GCC copies the accumulator at every step. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
    return sum;
}

INLINE vi dot_pairs(vi sum, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "library.h"
