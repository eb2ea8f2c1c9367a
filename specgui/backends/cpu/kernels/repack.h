/* Moves the levels and scales of GGUF's blocks into panels. model/formats/blocks.py gives the same in NumPy. */
#pragma once
#include "pack.h"

/* Each type with its format, the groups in one of its blocks, and that block's bytes. structs.py reads this. */
#define EACH_TYPE(X) \
    X(Q8_0, 8, 1, 34) X(Q4_0, 4, 1, 18) X(Q5_0, 6, 1, 22) X(Q4_1, 4 | SHIFTED, 1, 20) X(Q5_1, 6 | SHIFTED, 1, 24) \
    X(Q4_K, 4 | SHIFTED, 8, 144) X(Q5_K, 6 | SHIFTED, 8, 176) X(Q6_K, 6 | HALVED, 8, 210) X(MXFP4, 6 | TABLED, 1, 17)
#define NAMED(type, ...) type,
enum { EACH_TYPE(NAMED) };
#undef NAMED

typedef struct {
    const uint8_t *rows;
    uint8_t *panels;
    int outputs, inputs, type;
    float scale;
} Repacking;

INLINE float half_at(const uint8_t *bytes) {
    uint32_t half = bytes[0] | bytes[1] << 8, bits = (half & 0x7fff) << 13;
    float size;
    memcpy(&size, &bits, sizeof size);
    return size * (half >> 15 ? -0x1p112f : 0x1p112f);
}

/* Four of a group's levels at a time, a byte each, from every byte's low or high half. */
INLINE uint32_t word_at(const uint8_t *bytes, int step) {
    uint32_t word;
    memcpy(&word, bytes + 4 * step, sizeof word);
    return word;
}
INLINE uint32_t nibbles_at(const uint8_t *bytes, int step, int half) { return word_at(bytes, step) >> 4 * half & 0x0f0f0f0f; }

/* One step of the `group` of a block, as the format stores it. Five-bit levels move to the middle of six bits. */
INLINE uint32_t step_of(int type, const uint8_t *block, int group, int step) {
    if (type == Q8_0) return word_at(block + 2, step) ^ 0x80808080;
    if (type == Q4_K) return nibbles_at(block + 16 + group / 2 * 32, step, group % 2);
    if (type == Q5_K) return nibbles_at(block + 48 + group / 2 * 32, step, group % 2) + (word_at(block + 16, step) >> group & 0x01010101) * 16 + 0x10101010;
    if (type == Q6_K) return nibbles_at(block + group / 4 * 64 + group % 2 * 32, step, group / 2 % 2) | (word_at(block + 128 + group / 4 * 32, step) >> group % 4 * 2 & 0x03030303) << 4;
    int header = type == MXFP4 ? 1 : type == Q4_1 || type == Q5_1 ? 4 : 2;
    if (type != Q5_0 && type != Q5_1) return nibbles_at(block + header, step % 4, step / 4);
    uint32_t fifths = (word_at(block + header, 0) >> 4 * step & 15) * 0x00204081 & 0x01010101; /* a bit to each byte */
    return nibbles_at(block + header + 4, step % 4, step / 4) + fifths * 16 + 0x10101010;
}

/* The group's scale; and then its second scale, or what the format adds to centred levels. */
INLINE void numbers_of(int type, const uint8_t *block, int group, float numbers[2]) {
    numbers[0] = numbers[1] = half_at(block + (type == Q6_K ? 208 : 0));
    if (type == MXFP4) numbers[0] = ldexpf(1, block[0] - 128);
    if (type == Q6_K) for (int i = 0; i < 2; i++) numbers[i] *= (int8_t)block[192 + 2 * group + i];
    if (type == Q4_1 || type == Q5_1) numbers[1] = half_at(block + 2);
    if (type == Q4_K || type == Q5_K) {
        const uint8_t *six = block + 4 + group % 4; /* eight scales and eight minima, of six bits each */
        numbers[0] *= group < 4 ? six[0] & 63 : (six[8] & 15) | six[0] >> 6 << 4;
        numbers[1] = -half_at(block + 2) * (group < 4 ? six[4] & 63 : six[8] >> 4 | six[4] >> 6 << 4);
    }
    if (type == Q4_1 || type == Q4_K) numbers[1] += 8 * numbers[0];
    if (type == Q5_1 || type == Q5_K) numbers[1] += 16 * numbers[0];
}

INLINE void repack_panel(const Repacking *job, int panel, int type, int format, int block_groups, int block_bytes) {
    int groups = job->inputs / GROUP, outputs = MIN(PANEL, job->outputs - panel * PANEL);
    size_t row_bytes = (size_t)groups / block_groups * block_bytes;
    uint8_t *start = job->panels + panel * PANEL_BYTES(format, job->inputs);
    for (int group = 0; group < ROUND_UP(groups, BLOCK_GROUPS(format)); group++) {
        uint32_t steps[GROUP / 4][PANEL] = {{0}};
        float numbers[2][PANEL] = {{0}}, own[2];
        const uint8_t *from = job->rows + (size_t)panel * PANEL * row_bytes + group / block_groups * block_bytes;
        for (int output = 0; group < groups && output < outputs; output++, from += row_bytes) {
            UNROLL for (int step = 0; step < GROUP / 4; step++) steps[step][output] = step_of(type, from, group % block_groups, step);
            numbers_of(type, from, group % block_groups, own);
            numbers[0][output] = own[0], numbers[1][output] = own[1];
        }
        Place place = place_of(start, group, format);
        for (int lane = 0; lane < PANEL; lane += LANES) {
            vu lanes[GROUP / 4];
            UNROLL for (int step = 0; step < GROUP / 4; step++) lanes[step] = (vu)load(steps[step] + lane);
            store_steps(lanes, place, lane, format);
            for (int i = 0; i < GROUP_NUMBERS(format); i++)
                store_halves(place.numbers[i] + 2 * lane, clamp(load(numbers[i] + lane) * job->scale, -65504, 65504));
        }
    }
    finish_panel(start, job->inputs, format);
}

static void repack_task(const void *job, int panel, int thread) {
#define CASE(type, ...) \
    case type: repack_panel(job, panel, type, __VA_ARGS__); break;
    switch (((const Repacking *)job)->type) { EACH_TYPE(CASE) }
#undef CASE
}

/* `scale` is of all the weights. */
EXPORT void sg_repack(Pool *pool, const uint8_t *rows, int outputs, int inputs, int type, float scale, uint8_t *panels) {
    Repacking job = {rows, panels, outputs, inputs, type, scale};
    run_parallel(pool, repack_task, &job, CEIL_DIV(outputs, PANEL));
}
