/* Quantizes activations into packets, for the integer matrix product. */
#pragma once
#include "rows.h"

/* Packets lie strip by strip, then row by row, so that a tile reads one run of memory. */
INLINE Packet *packet_at(void *packets, int rows, int row, int group) {
    return (Packet *)packets + ((size_t)group / STRIP * rows + row) * STRIP + group % STRIP;
}

/* Each expert's rows are laid out on their own. */
INLINE Packet *packets_of(void *packets, int width, Share share) { return (Packet *)packets + (size_t)share.first * ROUND_UP(CEIL_DIV(width, GROUP), STRIP); }

/* A group is summed in parts if its halves have their own scales, or if 16 bits would not hold the whole. */
enum { STEPS = GROUP / 4, SHORT_PART = 3 };
INLINE int steps_in_part(int format) {
    if (format & HALVED) return STEPS / 2;
    return SHORT_SUMS && format == 8 ? SHORT_PART : STEPS;
}

/* The value to put at 127, so that no weights can overflow a 16-bit sum. That saves a third of the work on
 * AVX2, and every path does it, so that all give the same result.
 *
 * One multiplication adds two neighbouring inputs, times unsigned weights. A sum then gathers that pair
 * from every step of a part. The limits allow for rounding. They seldom bind in a group with an outlier,
 * which is where precision is short. */
INLINE vf headroom(int format, const vf values[GROUP]) {
    const int bits = BITS(format);
    vf peak = {0}, size = {0}, sizes[MAX_PARTS][4] = {{{0}}};
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int i = 0; i < 4; i++) {
            const vf *value = values + 4 * step + i;
            peak = larger(peak, magnitude(*value));
            if (bits == 8 && i % 2) peak = larger(peak, magnitude(value[-1] + *value));
            sizes[bits == 8 ? step / SHORT_PART : 0][i] += magnitude(*value);
        }
    UNROLL for (int part = 0; part < MAX_PARTS; part++)
        size = larger(size, larger(sizes[part][0] + sizes[part][1], sizes[part][2] + sizes[part][3]));
    if (format & BOUNDED) return larger(peak, half_length(values) * (127.0f / (INPUT_LENGTH - ROUNDING_LENGTH)));
    return bits == 4 ? peak : larger(peak, size * (bits == 6 ? 127.0f / 1014 : 127.0f / 252));
}

/* Slightly coarser scales round differently. Taking the best of a few wins back some of what the bound costs. */
enum { PEAK_TRIALS = 6 };
static vf best_peak(const vf values[GROUP], vf least) {
    vf best = least, best_error = splat(INFINITY), inverse = 127 / larger(least, splat(LEAST_PEAK));
    LOOP for (int trial = 0; trial < PEAK_TRIALS; trial++) {
        float stretch = 1 + trial / 128.0f;
        vf trial_inverse = inverse * (1 / stretch), squares[4] = {{0}};
        UNROLL for (int i = 0; i < GROUP; i++) {
            vf level = values[i] * trial_inverse, miss = level - (level + ROUNDER - ROUNDER);
            squares[i % 4] = fused(miss, miss, squares[i % 4]);
        }
        vf error = (squares[0] + squares[1] + (squares[2] + squares[3])) * (stretch * stretch);
        best = choose(error < best_error, least * stretch, best);
        best_error = smaller(error, best_error);
    }
    return best;
}

/* Quantizes LANES groups, one in each lane. `words` gets the fields of their packets, in order. */
INLINE void fill_packets(int format, const vf values[GROUP], vf *words) {
    vf peak = headroom(format, values);
    if (format & BOUNDED) peak = best_peak(values, peak);
    vf inverse = choose(peak > LEAST_PEAK, 127 / peak, splat(0));
    vu total = {0};
    const uint32_t zero = ZERO_POINT(format);
    const int length = steps_in_part(format);
    UNROLL for (int first = 0; first < STEPS; first += length) {
        vu pairs[2] = {{0}};
        UNROLL for (int step = first; step < MIN(first + length, STEPS); step++) {
            vu four = {0};
            UNROLL for (int i = 0; i < 4; i++) {
                vu level = (vu)nearest(values[4 * step + i] * inverse);
                pairs[i / 2] += level;
                four |= (level & 255) << 8 * i;
            }
            words[step] = (vf)four;
        }
        words[STEPS + 2 + first / length] = (vf)dot_start(BITS(format), (vi)(-zero * pairs[0]), (vi)(-zero * pairs[1]));
        total += pairs[0] + pairs[1];
    }
    words[STEPS] = peak / 127;
    words[STEPS + 1] = words[STEPS] * to_float((vi)total);
}

static void quantize_task(const Pass *pass, const Op *op, int row) {
    enum { WORDS = ROUND_UP(sizeof(Packet) / 4, LANES) };
    Share share = share_of(pass, row);
    for (int start = 0; start < op->inputs; start += LANES * GROUP) {
        const float *in = (const float *)op->source + row * STRIDE(op->inputs) + start;
        int left = op->inputs - start;
        Packet *packets = packet_at(packets_of(op->out, op->inputs, share), share.count, row - share.first, start / GROUP);
        prefetch_to_write(packets, LANES * sizeof(Packet));
        vf values[GROUP], words[WORDS];
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            UNROLL for (int lane = 0; lane < LANES; lane++) values[i + lane] = load(in + (lane * GROUP < left ? lane * GROUP : 0) + i);
            transpose(values + i);
        }
        for (int i = left % GROUP; left < LANES * GROUP && i % GROUP; i++) values[i][left / GROUP] = 0;
        UNROLL for (int i = 0; i < WORDS; i++) words[i] = splat(0);
#define FORMAT(f) \
    case f: fill_packets(f, values, words); break;
        switch (op->format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
        UNROLL for (int i = 0; i < WORDS; i += LANES) {
            transpose(words + i);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                memcpy((float *)(packets + lane) + i, words + i + lane, MIN(sizeof(vf), sizeof(Packet) - 4 * i));
        }
    }
}
