/* Any CPU. The other paths must give this one's results. */
#define LANES 4
#define TILE_ROWS 2
#define TILE_QUERIES 2
#define SHORT_SUMS 0
#define ROWS_ABREAST 0
#include "vector.h"

#define EACH_LANE UNROLL for (int i = 0; i < LANES; i++)

INLINE vf fused(vf a, vf b, vf c) {
#if defined(__FP_FAST_FMAF) || defined(__aarch64__)
    EACH_LANE c[i] = fmaf(a[i], b[i], c[i]);
#else /* the C library's emulation is many times slower, and differs once in about 2^29 */
    EACH_LANE c[i] = (float)((double)a[i] * b[i] + c[i]);
#endif
    return c;
}

INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE float largest_lane(vf a) { return MAX(MAX(a[0], a[1]), MAX(a[2], a[3])); }
INLINE vf load_bytes(const int8_t *from) { return (vf){from[0], from[1], from[2], from[3]}; }
INLINE void store_bytes(int8_t *to, vi a) { EACH_LANE to[i] = (int8_t)a[i]; }

INLINE vi load_shorts(const void *from) {
    narrow shorts;
    memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, vi);
}

static __attribute__((noinline)) vi look_up(vi codes) { /* inlined into every tile, it would take long to compile */
    static const uint8_t levels[] = {TABLED_LEVELS};
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = levels[bytes[i]];
    return (vi)load(bytes);
}
INLINE vi tabled(vi codes) { return look_up(codes); }

/* Halves are finite here: every store is clamped first. */
INLINE vf load_halves(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    vu bits = {halves[0], halves[1], halves[2], halves[3]};
    return (vf)((vu)((vf)((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
}

INLINE void store_halves(void *to, vf a) {
    vf size = magnitude(a);
    vu normal = ((vu)size - (112u << 23) + 0xfff + ((vu)size >> 13 & 1)) >> 13;
    vu bits = (vu)choose(size < 0x1p-14f, (vf)nearest(size * 0x1p24f), (vf)normal) | ((vu)a >> 16 & 0x8000);
    uint16_t halves[LANES];
    EACH_LANE halves[i] = (uint16_t)bits[i];
    memcpy(to, halves, sizeof halves);
}

INLINE void transpose(vf square[LANES]) {
    vf a = square[0], b = square[1], c = square[2], d = square[3];
    EACH_LANE square[i] = (vf){a[i], b[i], c[i], d[i]};
}

INLINE vi dot_start(int bits, vi front, vi back) { return front + back; }

INLINE vi dot_step(int bits, vi sum, vi weights, vi activations) {
    vw w = (vw)weights, a = (vw)activations;
    vu even = (vu)((vs)(w & 255) * ((vs)(a << 8) >> 8)), odd = (vu)((vs)(w >> 8) * ((vs)a >> 8));
    return sum + ((vi)(even << 16) >> 16) + ((vi)even >> 16) + ((vi)(odd << 16) >> 16) + ((vi)odd >> 16);
}

INLINE vi times_ratios(vi pairs, vi ratios) {
    vi low = ((vi)((vu)pairs << 16) >> 16) * (ratios & 0xffff), high = (pairs >> 16) * (ratios >> 16);
    return (vi)pair_of((vu)((low + 0x4000) >> 15), (vu)((high + 0x4000) >> 15));
}

INLINE vi dot_pairs(vi sum, vi a, vi b) {
    return (vi)((vu)sum + (vu)(((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16)) + (vu)((a >> 16) * (b >> 16)));
}

#include "library.h"
