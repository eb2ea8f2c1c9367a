/* Quantizes float weights into the panels that types.h describes. */
#pragma once
#include "pool.h"
#include "vector.h"

typedef struct {
    const float *weights;
    const int8_t *levels;
    const float *importance; /* of each input, padded to whole blocks; or NULL */
    uint8_t *panels;
    int outputs, inputs, format;
} Packing;

INLINE vf inverse_of(vf scale) { return choose(magnitude(scale) > 1e-30f, 1 / scale, splat(0)); }

INLINE vi level(vf weight, vf inverse, int bits) {
    return nearest(clamp(weight * inverse, MAX(-127, -ZERO_POINT(bits)), ZERO_POINT(bits) - 1));
}

/* It pays to try the peak on several levels, and keep the best fit.
 * Below 8 bits, if the inputs' importance is not known, large weights count for more: a plain least-squares fit clips
 * them, and the model does worse. At 8 bits no trial clips, and the trials can lie further apart, so that they round
 * more differently. */
static vf fit_scale(const vf weights[GROUP], const float *importance, vf peak, int bits, vf most_inverse) {
    vf best_scale = {0}, best_fit = {0}, costs[GROUP];
    for (int i = 0; i < GROUP; i++) costs[i] = importance ? splat(importance[i]) : bits == 8 ? splat(1) : magnitude(weights[i]);
    const int trials = 16;
    const float spacing = bits == 8 ? 0.45f : 0.17f;
    vf lowest = splat(ZERO_POINT(bits) - (bits == 4 ? 1.2f : 2));
    if (bits == 8) lowest = smaller(splat(127.2f), most_inverse * magnitude(peak)) - spacing * (trials - 0.5f);
    for (int trial = 0; trial < trials; trial++) {
        vf inverse = inverse_of(peak) * -(lowest + spacing * trial), cross = {0}, energy = {0};
        for (int i = 0; i < GROUP; i++) {
            vf rounded = to_float(level(weights[i], inverse, bits));
            vf weighted = rounded * costs[i];
            cross = fused(weighted, weights[i], cross);
            energy = fused(weighted, rounded, energy);
        }
        vf scale = cross * inverse_of(energy);
        vi better = scale * cross > best_fit;
        best_scale = choose(better, scale, best_scale);
        best_fit = choose(better, scale * cross, best_fit);
    }
    return best_scale;
}

/* Where a group goes. Its numbers are half floats, one for each output in a row, until `finish_panel`. */
typedef struct {
    uint8_t *numbers[2], *words;
} Place;

INLINE Place place_of(uint8_t *panel, int group, int format) {
    const int groups = BLOCK_GROUPS(format);
    uint8_t *block = panel + UNIT_BYTES + (size_t)group / groups * BLOCK_BYTES(format), *numbers = block + group % groups * 2 * PANEL;
    return (Place){{numbers, numbers + groups * 2 * PANEL}, block + HEADER_BYTES(format) + group % groups * STORED_BITS(format) * 4 * PANEL};
}

/* The inverse of `unpack`, for a whole group: each step has four stored levels, a byte each. */
INLINE void store_steps(const vu steps[GROUP / 4], Place place, int lane, int format) {
    const int bits = STORED_BITS(format);
    UNROLL for (int i = 0; i < bits; i++) {
        const vu *four = steps + i / 3 % 2 * 4;
        vu word = bits == 8 ? steps[i] : bits == 4 ? steps[i] | steps[i + 4] << 4 : four[i % 3];
        if (bits == 6) word |= ((four[3] ^ fourth_of(four[0], four[1], four[2])) >> i % 3 * 2 & 0x03030303) << 6;
        store(place.words + (i * PANEL + lane) * 4, (vf)word);
    }
}

static void store_levels(const vu levels[GROUP], Place place, int lane, int format) {
    vu steps[GROUP / 4] = {{0}};
    for (int i = 0; i < GROUP; i++) steps[i / 4] |= (levels[i] & ((1 << STORED_BITS(format)) - 1)) << i % 4 * 8;
    store_steps(steps, place, lane, format);
}

/* Turns a panel's half floats into counts of units, and lays its halves out. A unit is a power of 2, so a number is exact
 * unless it is below an eighth of its output's largest. A shift or a second part adds to a sum, which then has a bit less to spare. */
static void finish_panel(uint8_t *panel, int inputs, int format) {
    const int count = HEADER_BYTES(format) / (2 * PANEL), half_bytes = (BLOCK_BYTES(format) - HEADER_BYTES(format)) / 2;
    uint8_t *end = panel + PANEL_BYTES(format, inputs), halves[4 * 2 * PANEL];
    vf inverses[PANEL / LANES];
    for (int lane = 0; lane < PANEL; lane += LANES) {
        vf peak = {0};
        for (uint8_t *block = panel + UNIT_BYTES; block < end; block += BLOCK_BYTES(format))
            for (int i = 0; i < count; i++) peak = larger(peak, magnitude(load_halves(block + 2 * (i * PANEL + lane))));
        vf unit = (vf)((vi)peak & 0x7f800000) * (format & SHIFTED || format == 8 ? 0x1p-13f : 0x1p-14f);
        store_shorts(panel + 2 * lane, (vi)unit >> 16);
        inverses[lane / LANES] = inverse_of(unit);
    }
    for (uint8_t *block = panel + UNIT_BYTES; block < end; block += BLOCK_BYTES(format)) {
        memcpy(halves, block, HEADER_BYTES(format));
#define UNITS(i) nearest(load_halves(halves + 2 * ((i) * PANEL + lane)) * inverses[lane / LANES])
        for (int lane = 0; lane < PANEL; lane += LANES)
            if (HAS_HALVES(format)) for (int i = 0; i < count; i += 2) store(block + 2 * i * PANEL + 4 * lane, (vf)pair_of((vu)UNITS(i), (vu)UNITS(i + 1)));
            else for (int i = 0; i < count; i++) store_shorts(block + 2 * (i * PANEL + lane), UNITS(i));
#undef UNITS
        for (int at = HEADER_BYTES(format); HAS_HALVES(format) && at < HEADER_BYTES(format) + half_bytes; at += sizeof(vu)) {
            vu first = (vu)load(block + at), second = (vu)load(block + at + half_bytes);
            zip_halves(&first, &second);
            store(block + at, (vf)first), store(block + at + half_bytes, (vf)second);
        }
    }
}

static void quantize_lanes(const vf weights[GROUP], const float *importance, Place place, int lane, int format, vu levels[GROUP]) {
    const int bits = BITS(format);
    vf peak = {0}, most_inverse = splat(1e30f);
    if (format & BOUNDED) most_inverse = (WEIGHT_LENGTH - ROUNDING_LENGTH) / larger(half_length(weights), splat(LEAST_PEAK));
    for (int i = 0; i < GROUP; i++) peak = choose(magnitude(weights[i]) > magnitude(peak), weights[i], peak);
    store_halves(place.numbers[0] + 2 * lane, clamp(fit_scale(weights, importance, peak, bits, most_inverse), -65504, 65504));
    /* The scale has been fitted and rounded since, and a tiny one coarsely. */
    vf inverse = smaller(larger(inverse_of(load_halves(place.numbers[0] + 2 * lane)), -most_inverse), most_inverse);
    for (int i = 0; i < GROUP; i++) levels[i] = (vu)level(weights[i], inverse, bits) + ZERO_POINT(bits);
}

/* For weights that come quantized: their levels and scales are only moved into place. */
static void copy_lanes(const Packing *packing, int first, int group, Place place, vu levels[GROUP]) {
    int seconds = GROUP_NUMBERS(packing->format), outputs = group * GROUP < packing->inputs ? MIN(LANES, packing->outputs - first) : 0;
    vf scales[2] = {{0}};
    memset(levels, 0, GROUP * sizeof *levels);
    for (int output = 0; output < outputs; output++) {
        size_t at = (size_t)(first + output) * (packing->inputs / GROUP) + group;
        for (int i = 0; i < GROUP; i++) levels[i][output] = packing->levels[at * GROUP + i] + ZERO_POINT(packing->format);
        for (int i = 0; i < seconds; i++) scales[i][output] = packing->weights[at * seconds + i];
    }
    for (int i = 0; i < seconds; i++) store_halves(place.numbers[i] + 2 * (first % PANEL), clamp(scales[i], -65504, 65504));
}

static void pack_task(const void *job, int panel, int thread) {
    const Packing *packing = job;
    int groups = BLOCK_COUNT(packing->format, packing->inputs) * BLOCK_GROUPS(packing->format);
    uint8_t *start = packing->panels + panel * PANEL_BYTES(packing->format, packing->inputs);
    for (int lane = 0; lane < PANEL; lane += LANES) {
        int first = panel * PANEL + lane, outputs = MIN(LANES, packing->outputs - first);
        for (int group = 0; group < groups; group++) {
            Place place = place_of(start, group, packing->format);
            vu levels[GROUP];
            if (packing->levels) copy_lanes(packing, first, group, place, levels);
            else {
                vf weights[GROUP] = {{0}};
                for (int output = 0; output < outputs; output++) {
                    const float *row = packing->weights + (size_t)(first + output) * packing->inputs + group * GROUP;
                    for (int i = 0; i < MIN(GROUP, packing->inputs - group * GROUP); i++) weights[i][output] = row[i];
                }
                quantize_lanes(weights, packing->importance ? packing->importance + group * GROUP : NULL, place, lane, packing->format, levels);
            }
            store_levels(levels, place, lane, packing->format);
        }
    }
    finish_panel(start, packing->inputs, packing->format);
}

/* With `levels`, `weights` holds each group's one or two scales, and the inputs are whole groups. */
EXPORT void sg_pack(Pool *pool, const float *weights, const int8_t *levels, const float *importance, int outputs, int inputs, int format, uint8_t *panels) {
    Packing packing = {weights, levels, importance, panels, outputs, inputs, format};
    run_parallel(pool, pack_task, &packing, CEIL_DIV(outputs, PANEL));
}
