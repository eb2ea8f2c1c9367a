/* Vector types and arithmetic for a path that has defined LANES.
 *
 * No result may depend on LANES, on the thread count or on the other rows of a pass. So each sum
 * has one fixed order, and the compiler is told not to fuse or reorder floating-point operations. */
#pragma once
#include "types.h"

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vw __attribute__((vector_size(4 * LANES)));
typedef int16_t narrow __attribute__((vector_size(2 * LANES)));

/* What each path supplies. */
INLINE vf fused(vf a, vf b, vf c); /* a * b + c, rounded once */
INLINE vf larger(vf a, vf b);
INLINE vf smaller(vf a, vf b);
INLINE float largest_lane(vf a);
INLINE vf load_halves(const void *from);
INLINE void store_halves(void *to, vf a);
INLINE vi load_shorts(const void *from);
#if SHORT_SUMS
INLINE vi load_shorts_twice(const void *from); /* each into both ends of a lane */
#endif
INLINE vf load_bytes(const int8_t *from);
INLINE void store_bytes(int8_t *to, vi a);
INLINE void transpose(vf square[LANES]);
INLINE vi tabled(vi codes); /* each byte's entry in TABLED_LEVELS */
/* A dot product over a group, or a part of one: a start, and steps of four bytes a lane. Weights come
 * as stored. The start is given for the first two bytes of every step, and for the last two. */
INLINE vi dot_start(int bits, vi front, vi back);
INLINE vi dot_step(int bits, vi sum, vi weights, vi activations);
INLINE vi dot_pairs(vi sum, vi a, vi b); /* adds the products of two 16-bit numbers in each lane */
INLINE vi times_ratios(vi pairs, vi ratios); /* each 16-bit number by so many 32,768ths, rounded half up */
#ifdef PAIRS_ROWS
/* Two rows' sums trade a half each, and become the left and the right square of their outputs; or the other way. */
INLINE void swap_corners(vi *upper, vi *lower);
INLINE void dot_square(int bits, vi *left, vi *right, vi weights, vi next_weights, const int8_t *upper, const int8_t *lower);
#else
#define PAIRS_ROWS 0
INLINE void swap_corners(vi *upper, vi *lower) {}
INLINE void dot_square(int bits, vi *left, vi *right, vi weights, vi next_weights, const int8_t *upper, const int8_t *lower) {}
#endif

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi a) { return __builtin_convertvector(a, vf); }
INLINE vf magnitude(vf a) { return (vf)((vi)a & 0x7fffffff); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf clamp(vf a, float low, float high) { return smaller(larger(a, splat(low)), splat(high)); }

INLINE vf load(const void *from) {
    vf a;
    memcpy(&a, from, sizeof a);
    return a;
}

INLINE void store(void *to, vf a) { memcpy(to, &a, sizeof a); }

INLINE void store_shorts(void *to, vi a) {
    narrow shorts = __builtin_convertvector(a, narrow);
    memcpy(to, &shorts, sizeof shorts);
}

INLINE vf load_units(const uint8_t *panel, int column) { return (vf)((vu)load_shorts(panel + 2 * column) << 16); }

INLINE vu pair_of(vu low, vu high) { return (low & 0xffff) | high << 16; }

/* A path with SHORT_SUMS adds up the first two bytes of every step apart from the last two. So there, a word from a
 * block's first half swaps its last two bytes for the first two of the matching word in the second half. */
INLINE void zip_halves(vu *first, vu *second) {
    vu a = *first, b = *second;
    if (SHORT_SUMS) *first = pair_of(a, b), *second = pair_of(a >> 16, b >> 16);
}

/* Into the L2 cache, which can have more lines on their way than the L1 can. Any address is harmless. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
INLINE void prefetch_into_l1(uintptr_t address) { __builtin_prefetch((const void *)address); }

/* For lines that are in memory or with another core: stores would wait for them one by one. */
INLINE void prefetch_to_write(void *start, int bytes) {
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const void *)((uintptr_t)start + at), 1);
}

/* For a stream that is fetched FETCH_LEAD bytes ahead. On Zen 4, asking three times for each line reads a sixth
 * faster than asking once: it seems that a busy core drops prefetches, and then stalls on the lines that it missed.
 * One or two rows outrun the memory by most, and have the time to insist. */
enum { FETCH_LEAD = 10240, RETRY_GAP = 3072, FETCH_TRIES = 3, INSISTENT_GAP = 2048, INSISTENT_TRIES = 5 };
INLINE void prefetch_with_retries(uintptr_t address, int way) {
    if (way == INSISTENTLY) UNROLL for (int i = 0; i < INSISTENT_TRIES; i++) prefetch(address - i * INSISTENT_GAP);
    else if (way == INTO_L1) UNROLL for (int i = 0; i < FETCH_TRIES; i++) prefetch_into_l1(address - i * RETRY_GAP);
    else UNROLL for (int i = 0; i < FETCH_TRIES; i++) prefetch(address - i * RETRY_GAP);
}

/* Three words of 6-bit levels have a fourth in their spare bits. Masking each word first would cost more, so low bits get
 * mixed in here, and `store_steps` mixes them in beforehand to cancel that. */
INLINE vu fourth_of(vu a, vu b, vu c) { return (vu)((((vw)a >> 2 ^ (vw)b) >> 2 ^ (vw)c) >> 2) & 0x3f3f3f3f; }

/* The weights for inputs 4 * step to 4 * step + 3, a byte each, for LANES outputs from `column`. */
INLINE vi unpack(int format, const uint8_t *block, int column, int step) {
#define WORD(index) (vu) load(block + HEADER_BYTES(format) + ((index) * PANEL + column) * 4)
    if (STORED_BITS(format) == 8) return (vi)WORD(step);
    if (format & TABLED) return tabled((vi)(WORD(step % 4) >> step / 4 * 4 & 0x0f0f0f0f));
    if (BITS(format) == 4) return (vi)(WORD(step / 8 * 4 + step % 4) >> step % 8 / 4 * 4 & 0x0f0f0f0f);
    int first = step / 4 * 3;
    if (step % 4 < 3) return (vi)(WORD(first + step % 4) & 0x3f3f3f3f);
    return (vi)fourth_of(WORD(first), WORD(first + 1), WORD(first + 2));
#undef WORD
}

static const float LEAST_PEAK = 1e-15f; /* a group below this counts as zeros, since its squares would underflow */

/* Of the longer half of a group: see BOUNDED. */
INLINE vf half_length(const vf values[GROUP]) {
    vf squares[4] = {{0}};
    UNROLL for (int i = 0; i < GROUP; i++) squares[i % 4] = fused(values[i], values[i], squares[i % 4]);
    vf length = larger(squares[0] + squares[1], squares[2] + squares[3]);
    for (int lane = 0; lane < LANES; lane++) length[lane] = sqrtf(length[lane]);
    return length;
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
static const float ROUNDER = 12582912.0f;
INLINE vi nearest(vf a) { return (vi)((vu)(a + ROUNDER) - 0x4b400000); }

/* Floored at e^-60, so that nothing downstream meets a slow subnormal number. */
INLINE vf exponential(vf x) {
    x = clamp(x, -60, 60);
    vi twos = nearest(x * 1.44269504f);
    vf rest = fused(to_float(twos), splat(-0.693359375f), x);
    rest = fused(to_float(twos), splat(2.12194440e-4f), rest);
    const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vf sum = splat(1.0f / 720);
    UNROLL for (int i = 0; i < 6; i++) sum = fused(sum, rest, splat(taylor[i]));
    return (vf)((vu)sum + ((vu)twos << 23));
}

/* log(1 + e^x). The logarithm is the series for 2 atanh, whose argument is at most a third. */
INLINE vf softplus(vf x) {
    vf small = exponential(-magnitude(x)), ratio = small / (2 + small), sum = splat(1.0f / 15);
    UNROLL for (int power = 13; power > 0; power -= 2) sum = fused(sum, ratio * ratio, splat(1.0f / power));
    return larger(x, splat(0)) + 2 * ratio * sum;
}

/* GELU is in its tanh form. */
INLINE vf activated(int activation, vf x) {
    if (activation == AS_IT_IS) return x;
    if (activation == CLAMPED) x = smaller(x, splat(7));
    vf odds = activation == GELU ? x * (1.59576912f + 0.0713548163f * x * x) : activation == CLAMPED ? 1.702f * x : x;
    return (activation == SIGMOID ? splat(1) : x) / (1 + exponential(-odds));
}

/* Squeezes x to within plus and minus `cap`, by tanh. */
INLINE vf capped(vf x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1); }

/* Long sums run in 16 strands on every path, and are folded in one order. */
enum { STRANDS = 16, STRAND_VECTORS = STRANDS / LANES };

INLINE float fold(const vf strands[STRAND_VECTORS]) {
    float parts[STRANDS];
    memcpy(parts, strands, sizeof parts);
    UNROLL for (int half = STRANDS / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) parts[i] += parts[i + half];
    return parts[0];
}

/* Rounds `count` values to bytes, with the largest at 127, and returns the scale. */
INLINE float to_bytes(const float *values, int count, int8_t *bytes) {
    vf peaks = {0};
    for (int i = 0; i < count; i += LANES) peaks = larger(peaks, magnitude(load(values + i)));
    float peak = largest_lane(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
    for (int i = 0; i < count; i += LANES) store_bytes(bytes + i, nearest(load(values + i) * inverse));
    return peak / 127;
}
