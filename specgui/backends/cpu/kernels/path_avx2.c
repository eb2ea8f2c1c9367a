/* x86 with AVX2, FMA and F16C. */
#define LANES 8
#define TILE_ROWS 5
#define TILE_QUERIES 3
#define SHORT_SUMS 1
#define ROWS_ABREAST 8
#include "vector.h"

#include <immintrin.h>

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, vf a) { _mm_storeu_si128(to, _mm256_cvtps_ph(a, 0)); }
INLINE vi load_shorts(const void *from) { return (vi)_mm256_cvtepi16_epi32(_mm_loadu_si128(from)); }
INLINE vf load_bytes(const int8_t *from) { return to_float((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from))); }

INLINE vi tabled(vi codes) { return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)(__v16qi){TABLED_LEVELS}), (__m256i)codes); }

INLINE float largest_lane(vf a) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE void store_bytes(int8_t *to, vi a) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}

INLINE void transpose(vf square[LANES]) {
    vf pairs[LANES], quads[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
    }
    UNROLL for (int i = 0; i < LANES; i += 4)
        UNROLL for (int j = 0; j < 2; j++) {
            quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
            quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
        }
    UNROLL for (int i = 0; i < 4; i++) {
        square[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

/* Sums are kept in 16 bits, where they may wrap on the way. See `headroom` in packets.h. */
INLINE vi dot_start(int bits, vi front, vi back) { return (vi)pair_of((vu)front, (vu)back); }

INLINE vi load_shorts_twice(const void *from) {
    const __m256i twice = _mm256_setr_epi8(0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7, 6, 7, 8, 9, 8, 9, 10, 11, 10, 11, 12, 13, 12, 13, 14, 15, 14, 15);
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), twice);
}

INLINE vi dot_step(int bits, vi sum, vi weights, vi activations) {
    sum = (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations));
    __asm__("" : "+x"(sum)); /* or GCC gathers all the products first, and runs out of registers */
    return sum;
}

INLINE vi times_ratios(vi pairs, vi ratios) { return (vi)_mm256_mulhrs_epi16((__m256i)pairs, (__m256i)ratios); }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return (vi)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b)); }

#include "library.h"
