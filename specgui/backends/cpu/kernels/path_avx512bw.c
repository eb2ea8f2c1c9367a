/* x86 with AVX-512 but no VNNI, as on Skylake servers: the 16-bit sums of path_avx2.c, twice as wide. */
#define SHORT_SUMS 1
#define ROWS_ABREAST 6
#include "avx512.h"

INLINE vi dot_start(int bits, vi front, vi back) { return (vi)pair_of((vu)front, (vu)back); }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return (vi)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b)); }

INLINE vi load_shorts_twice(const void *from) {
    vu once = (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
    return (vi)(once | once << 16);
}

INLINE vi dot_step(int bits, vi sum, vi weights, vi activations) {
    sum = (vi)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)activations));
    __asm__("" : "+v"(sum)); /* or GCC gathers all the products first, and runs out of registers */
    return sum;
}

#include "library.h"
