/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and later strips are fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "tile.h"

/* Each call has constant arguments, so that the tile is unrolled into registers. */
static void multiply(int format, int rows, Strip *strip, int column, const Packet *packets, Totals *totals) {
#define SIZE(f, n) \
    if (n <= TILE_ROWS && rows == n) multiply_tile(f, MIN(n, TILE_ROWS), STREAMING, 0, strip, column, packets, totals);
#define FORMAT(f) \
    case f: SIZE(f, 1) SIZE(f, 2) SIZE(f, 3) SIZE(f, 4) SIZE(f, 5) SIZE(f, 6) break;
    switch (format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
#undef SIZE
}

/* Among many rows, every tile is full or one row short. */
static void multiply_unpacked(int format, int rows, Strip *strip, int column, const Packet *packets, Totals *totals) {
#define SIZE(f, n) \
    if (rows == n) multiply_tile(f | UNPACKED, n, AMONG_MANY, 0, strip, column, packets, totals);
#define FORMAT(f) \
    case f: SIZE(f, TILE_ROWS - 1) SIZE(f, TILE_ROWS) break;
    switch (format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
#undef SIZE
}

INLINE void unpack_blocks(int format, const uint8_t *from, int count, uint8_t *to) {
    for (; count; count--, from += BLOCK_BYTES(format), to += BLOCK_BYTES(format | UNPACKED)) {
        memcpy(to, from, HEADER_BYTES(format));
        LOOP for (int column = 0; column < PANEL; column += LANES)
            UNROLL for (int step = 0; step < steps_in_block(format); step++)
                store(to + HEADER_BYTES(format) + 4 * (step * PANEL + column), (vf)unpack(format, from, column, step));
    }
}

static void unpack_strip(int format, Strip *strip, uint8_t *to) {
#define FORMAT(f) \
    if (format == (f) && BITS(f) < 8) unpack_blocks(f, strip->blocks, strip->count, to), strip->blocks = to;
    EACH_FORMAT(FORMAT)
#undef FORMAT
}

/* A draft's head may list the panels that it wants. Their outputs then lie side by side. */
INLINE const int32_t *listed_panels(const Pass *pass) { return pass->op->kind == OP_HEAD ? pass->batch->panels : NULL; }
INLINE int panel_count(const Pass *pass) { return listed_panels(pass) ? pass->batch->panel_count : CEIL_DIV(pass->op->count, PANEL); }
INLINE int panel_at(const Pass *pass, int place) { return listed_panels(pass) ? listed_panels(pass)[place] : place; }

/* An op writes `count` outputs from column `first`: matrices of different formats may share one row. */
INLINE float *output_of(const Op *op, int row, int place) { return (float *)op->out + row * STRIDE(op->outputs) + op->first + place * PANEL; }

INLINE const uint8_t *panel_of(const Pass *pass, Share share, int place) {
    return weights_of(pass->op, share) + panel_at(pass, place) * PANEL_BYTES(pass->op->format, pass->op->inputs);
}

/* Totals are counted in the panel's units. */
INLINE void write_totals(const Op *op, Share share, int place, const uint8_t *panel, const Totals *totals) {
    for (int row = 0; row < share.count; row++)
        UNROLL for (int v = 0; v < PANEL / LANES; v++) store(output_of(op, share.first + row, place) + v * LANES, totals[row][v] * load_units(panel, v * LANES));
}

static void multiply_panel(const Pass *pass, Share share, int place) {
    const Op *op = pass->op;
    const uint8_t *panel = panel_of(pass, share, place);
    int rows = share.count, groups = CEIL_DIV(op->inputs, GROUP), bytes = BLOCK_BYTES(op->format), block_groups = BLOCK_GROUPS(op->format);
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * PANEL / (vectors_for(rows / tiles) * LANES);
    int way = pass->program->fetch_way, pace = CEIL_DIV(bytes, sweeps), least = rows / tiles, taller = rows % tiles;
    /* Many rows are short of time, not of bandwidth. They share the unpacking of a strip, and fetch with no branch. */
    int are_many = pace <= 64 * LINES_AMONG_MANY && tiles >= TILE_ROWS - 1;
    _Alignas(64) uint8_t unpacked[STRIP * BLOCK_BYTES(6 | SHIFTED | UNPACKED)];
    _Alignas(64) Totals totals[MAX_ROWS];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {panel + UNIT_BYTES + (size_t)group / block_groups * bytes, 0, CEIL_DIV(MIN(STRIP, groups - group), block_groups), pace, way};
        /* The first of several sweeps needs its whole strip at once, so the fetching keeps a strip ahead. */
        strip.fetch = (uintptr_t)strip.blocks + MAX(FETCH_LEAD, sweeps > 1 ? STRIP / block_groups * bytes : 0);
        if (are_many) unpack_strip(op->format, &strip, unpacked);
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = least + (tile < taller);
            for (int r = row; group + STRIP >= groups && r < row + count; r++) prefetch_to_write(output_of(op, share.first + r, place), sizeof(Totals));
            for (int column = 0; column < PANEL; column += vectors_for(count) * LANES)
                (are_many ? multiply_unpacked : multiply)(op->format, count, &strip, column, packet_at(packets_of(op->source, op->inputs, share), rows, row, group), totals + row);
            row += count;
        }
    }
    write_totals(op, share, place, panel, totals);
}

static void linear_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    multiply_panel(pass, pass->shares[task / panel_count(pass)], task % panel_count(pass));
}
