/* Quantizes activations into packets, for the integer matrix product. */
#pragma once
#include "rows.h"

/* Packets lie strip by strip, then row by row, so that a tile reads one run of memory. */
INLINE Packet *packet_at(void *packets, int rows, int row, int group) {
    return (Packet *)packets + ((size_t)group / STRIP * rows + row) * STRIP + group % STRIP;
}

/* Each expert's rows are laid out on their own. */
INLINE Packet *packets_of(void *packets, int width, Share share) { return (Packet *)packets + (size_t)share.first * ROUND_UP(CEIL_DIV(width, GROUP), STRIP); }

/* A block is summed in parts if 16 bits would not hold the whole. */
enum { STEPS = GROUP / 4, SHORT_PART = STEPS / MAX_PARTS };
INLINE int steps_in_block(int format) { return BLOCK_GROUPS(format) * STEPS; }
INLINE int steps_in_part(int format) { return SHORT_SUMS && BITS(format) == 8 && !(format & BOUNDED) ? SHORT_PART : steps_in_block(format); }

/* A path with long sums also keeps a block's two halves in one lane: it sums the second, turns the lane by 16 bits, and
 * sums the first. Each is raised by half of its range, so that neither borrows from the other. */
static const uint32_t HALF_BIASES = 0x80008000;

/* The value to put at 127, so that no weights can overflow a 16-bit sum. That saves a third of the work on
 * AVX2, and every path does it, so that all give the same result.
 *
 * One multiplication adds two neighbouring inputs, times unsigned weights. A sum then gathers that pair
 * from every step of a part, or else one of a block's halves. The limits allow for rounding. They seldom bind in a group with an outlier,
 * which is where precision is short. */
INLINE vf headroom(int format, const vf values[GROUP]) {
    const int bits = BITS(format);
    vf peak = {0}, size = {0}, sizes[MAX_PARTS][4] = {{{0}}};
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int i = 0; i < 4; i++) {
            const vf *value = values + 4 * step + i;
            peak = larger(peak, magnitude(*value));
            if (bits == 8 && i % 2) peak = larger(peak, magnitude(value[-1] + *value));
            sizes[bits == 8 ? step / SHORT_PART : 0][format & HALVED ? step / 4 * 2 + i % 2 : i] += magnitude(*value);
        }
    UNROLL for (int part = 0; part < MAX_PARTS; part++)
        size = larger(size, larger(sizes[part][0] + sizes[part][1], sizes[part][2] + sizes[part][3]));
    if (format & BOUNDED) return larger(peak, half_length(values) * (127.0f / (INPUT_LENGTH - ROUNDING_LENGTH)));
    return bits == 4 ? peak : larger(peak, size * (bits == 6 ? 127.0f / 1014 : 127.0f / 251));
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

/* With one scale for two groups, an outlier would flatten twice as many values. So each has a share of `whole`, which
 * is just enough for its peak. */
INLINE vu ratios_for(vf peaks[2], vf *whole) {
    vi ratios[2];
    *whole = larger(peaks[0], peaks[1]) * (32768.0f / 32766);
    UNROLL for (int i = 0; i < 2; i++) {
        ratios[i] = nearest(peaks[i] * (32768 / larger(*whole, splat(LEAST_PEAK)))) + 1;
        peaks[i] = *whole * to_float(ratios[i]) / 32768;
    }
    return pair_of((vu)ratios[0], (vu)ratios[1]);
}

enum { PACKET_WORDS = ROUND_UP(sizeof(Packet) / 4, LANES) };

/* Quantizes LANES blocks, one in each lane. `words` gets the fields of their packets, in order. */
INLINE void fill_packets(int format, const vf *values, vu words[][PACKET_WORDS]) {
#define WORD(step) words[(step) / STEPS][(step) % STEPS]
    vf peak = headroom(format, values);
    if (BITS(format) == 8) peak = best_peak(values, peak);
    vf peaks[2] = {peak, BLOCK_GROUPS(format) == 2 ? headroom(format, values + GROUP) : peak};
    vu total = {0}, sums[2], *numbers = words[0] + STEPS;
    if (BLOCK_GROUPS(format) == 2) numbers[3] = ratios_for(peaks, &peak);
    vf inverses[2], scale = peak / 127;
    UNROLL for (int i = 0; i < 2; i++) inverses[i] = choose(peak > LEAST_PEAK, 127 / peaks[i], splat(0));
    const uint32_t zero = ZERO_POINT(format);
    const int steps = steps_in_block(format), length = steps_in_part(format);
    UNROLL for (int first = 0; first < steps; first += length) {
        sums[0] = sums[1] = (vu){0};
        UNROLL for (int step = first; step < MIN(first + length, steps); step++) {
            vu four = {0};
            UNROLL for (int i = 0; i < 4; i++) {
                vu level = (vu)nearest(values[4 * step + i] * inverses[step / STEPS]);
                sums[HAS_HALVES(format) ? step >= steps / 2 : i / 2] += level;
                four |= (level & 255) << 8 * i;
            }
            WORD(step) = four;
        }
        vu front = -zero * sums[0], back = -zero * sums[1];
        numbers[2 + first / length] = HAS_HALVES(format) && !SHORT_SUMS ? (front << 16) + back + HALF_BIASES : (vu)dot_start(BITS(format), (vi)front, (vi)back);
        total += sums[0] + sums[1];
    }
    if (HAS_HALVES(format)) UNROLL for (int step = 0; step < steps / 2; step++) zip_halves(&WORD(step), &WORD(step + steps / 2));
    numbers[0] = (vu)scale;
    numbers[1] = BLOCK_GROUPS(format) == 2 ? (vu)times_ratios((vi)pair_of(sums[0], sums[1]), (vi)numbers[3]) : (vu)(scale * to_float((vi)total));
#undef WORD
}

/* Any table has a factor for each input, which undoes the matrix's balancing (see weights.py). */
static void quantize_task(const Pass *pass, const Op *op, int row) {
    const int groups = BLOCK_GROUPS(op->format), width = groups * GROUP;
    Share share = share_of(pass, row);
    Packet *packets = packets_of(op->out, op->inputs, share);
    for (int start = 0; start < op->inputs; start += LANES * width) {
        const float *in = input_row(op, row) + start;
        int left = op->inputs - start, blocks = MIN(LANES, CEIL_DIV(left, width));
#define PACKET(lane) packet_at(packets, share.count, row - share.first, start / GROUP + (lane) * groups)
        for (int lane = 0; lane < blocks; lane++) prefetch_to_write(PACKET(lane), groups * sizeof(Packet));
        vf values[2 * GROUP];
        vu words[2][PACKET_WORDS];
        for (int i = 0; i < width; i += LANES) {
#define AT(lane) ((lane) * width + i < left ? (lane) * width + i : 0)
            UNROLL for (int lane = 0; lane < LANES; lane++) values[i + lane] = load(in + AT(lane));
            if (op->table) UNROLL for (int lane = 0; lane < LANES; lane++) values[i + lane] *= load((const float *)op->table + start + AT(lane));
#undef AT
            transpose(values + i);
        }
        for (int i = left % width; left < LANES * width && i % width; i++) values[i][left / width] = 0;
        UNROLL for (int i = STEPS; i < PACKET_WORDS; i++) words[0][i] = words[1][i] = (vu){0};
#define FORMAT(f) \
    case f: fill_packets(f, values, words); break;
        switch (op->format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
        for (int group = 0; group < groups; group++)
            UNROLL for (int i = 0; i < PACKET_WORDS; i += LANES) {
                vf square[LANES];
                memcpy(square, words[group] + i, sizeof square);
                transpose(square);
                UNROLL for (int lane = 0; lane < LANES; lane++)
                    if (lane < blocks) memcpy((float *)(PACKET(lane) + group) + i, square + lane, MIN(sizeof(vf), sizeof(Packet) - 4 * i));
            }
#undef PACKET
    }
}
