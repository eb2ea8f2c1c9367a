/* 64-bit Arm with the matrix extension, whose one instruction multiplies two rows by two outputs, over two steps. */
#define PAIRS_ROWS 1
#include "neon.h"

INLINE void swap_corners(vi *upper, vi *lower) {
    int64x2_t a = (int64x2_t)*upper, b = (int64x2_t)*lower;
    *upper = (vi)vzip1q_s64(a, b), *lower = (vi)vzip2q_s64(a, b);
}

INLINE void dot_square(int bits, vi *left, vi *right, vi weights, vi next_weights, const int8_t *upper, const int8_t *lower) {
    int8x16_t activations = vcombine_s8(vld1_s8(upper), vld1_s8(lower));
    *left = vmmlaq_s32(*left, activations, centred(bits, vzip1q_s32(weights, next_weights)));
    *right = vmmlaq_s32(*right, activations, centred(bits, vzip2q_s32(weights, next_weights)));
}

#include "library.h"
