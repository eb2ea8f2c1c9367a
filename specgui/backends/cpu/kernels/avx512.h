/* What the two AVX-512 paths share: all but the dot products. */
#pragma once
#define LANES 16
#define TILE_ROWS 6
#define TILE_QUERIES 6
#include "vector.h"

#include <immintrin.h>

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE float largest_lane(vf a) { return _mm512_reduce_max_ps(a); }
INLINE vf load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_halves(void *to, vf a) { _mm256_storeu_si256(to, _mm512_cvtps_ph(a, 0)); }
INLINE vi load_shorts(const void *from) { return (vi)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }
INLINE vf load_bytes(const int8_t *from) { return to_float((vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from))); }
INLINE vi tabled(vi codes) { return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)(__v16qi){TABLED_LEVELS}), (__m512i)codes); }
INLINE vi times_ratios(vi pairs, vi ratios) { return (vi)_mm512_mulhrs_epi16((__m512i)pairs, (__m512i)ratios); }
INLINE void store_bytes(int8_t *to, vi a) { _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i)a)); }

INLINE void transpose(vf square[LANES]) {
    const vi low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLL for (int round = 0; round < 4; round++) {
        vf zipped[LANES];
        UNROLL for (int i = 0; i < 8; i++) {
            zipped[2 * i] = _mm512_permutex2var_ps(square[i], (__m512i)low, square[i + 8]);
            zipped[2 * i + 1] = _mm512_permutex2var_ps(square[i], (__m512i)(low + 8), square[i + 8]);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}
