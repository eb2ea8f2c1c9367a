/* What the two Arm paths share. */
#pragma once
#define LANES 4
#define TILE_ROWS 6
#define TILE_QUERIES 5
#define SHORT_SUMS 0
#define ROWS_ABREAST 0
#include "vector.h"

#include <arm_neon.h>

INLINE vf fused(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf larger(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf smaller(vf a, vf b) { return vminq_f32(a, b); }
INLINE float largest_lane(vf a) { return vmaxvq_f32(a); }
INLINE vf load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(void *to, vf a) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(a))); }
INLINE vi tabled(vi codes) { return (vi)vqtbl1q_u8((uint8x16_t){TABLED_LEVELS}, (uint8x16_t)codes); }
INLINE vi load_shorts(const void *from) { return vmovl_s16(vreinterpret_s16_u8(vld1_u8(from))); }
INLINE vf load_bytes(const int8_t *from) { return (vf){from[0], from[1], from[2], from[3]}; }

INLINE void store_bytes(int8_t *to, vi a) {
    int16x4_t shorts = vqmovn_s32(a);
    int8x8_t bytes = vqmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, LANES);
}

INLINE void transpose(vf square[LANES]) {
    UNROLL for (int round = 0; round < 2; round++) {
        vf a = square[0], b = square[1], c = square[2], d = square[3];
        square[0] = vzip1q_f32(a, c);
        square[1] = vzip2q_f32(a, c);
        square[2] = vzip1q_f32(b, d);
        square[3] = vzip2q_f32(b, d);
    }
}

/* sdot wants both sides signed: narrow weights already are, and whole bytes are centred first. */
INLINE vi dot_start(int bits, vi front, vi back) { return bits < 8 ? front + back : splat_int(0); }

INLINE int8x16_t centred(int bits, vi weights) { return bits < 8 ? (int8x16_t)weights : veorq_s8((int8x16_t)weights, vdupq_n_s8(-128)); }
INLINE vi dot_step(int bits, vi sum, vi weights, vi activations) { return vdotq_s32(sum, centred(bits, weights), (int8x16_t)activations); }

INLINE vi times_ratios(vi pairs, vi ratios) { return (vi)vqrdmulhq_s16((int16x8_t)pairs, (int16x8_t)ratios); }

INLINE vi dot_pairs(vi sum, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vi)((vu)sum + (vu)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}
