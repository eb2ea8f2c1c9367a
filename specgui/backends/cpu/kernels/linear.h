/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and later strips are fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "packets.h"

enum { TILE_VECTORS = 4, MOST_TILE_ROWS = MAX(TILE_ROWS, ROWS_ABREAST) };

/* Few rows leave registers for a wider tile, which reads the weights in one sweep. */
INLINE int vectors_for(int rows) { return rows <= 2 ? MIN(TILE_VECTORS, PANEL / LANES) : 2; }

/* Weights are fetched as one stream, evenly, every few steps, into the L2 cache or the L1. */
enum { STEPS_PER_FETCH = 2 };

/* AVX2 is short of time, not of bandwidth, with several rows of small weights. There, asking once for each of a sweep's
 * lines with no branch beats any of the ways. Further tiles ask for some lines again, which costs little. */
INLINE int lines_unconditionally(int format, int rows) { return LANES == 8 && BITS(format) < 8 && rows > 2 ? CEIL_DIV(BLOCK_BYTES(format), 128) : 0; }

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int groups, pace; /* the fetching moves on by `pace` bytes for each group multiplied */
    int way;
    const uintptr_t *lines; /* if panels are read abreast: what `fetch` is added to, for each line */
} Strip;

typedef vf Totals[PANEL / LANES]; /* of one row */

/* `lines` is how many of the strip's to fetch, or 0 to go by its `way`. A strip with lines is a single block, so its
 * totals stay in memory, which leaves registers for more rows. */
INLINE void multiply_tile(int format, int rows, int lines, Strip *strip, int column, const Packet *packets, Totals *totals) {
    const int bits = BITS(format), steps = steps_in_part(format), parts = CEIL_DIV(STEPS, steps), vectors = vectors_for(rows);
    vf held[MOST_TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
#define STORED totals[r][column / LANES + v]
#define TOTAL *(lines ? &STORED : &held[r][v])
    EACH_SUM if (!lines) held[r][v] = STORED;
    const uint8_t *block = strip->blocks;
    const int way = strip->way, own_lines = lines ? 0 : lines_unconditionally(format, rows);
    uintptr_t due = strip->fetch, fetch = ROUND_UP(due, 64);
    for (int group = strip->groups; group; group--, block += BLOCK_BYTES(format), packets++) {
        const uint8_t *words = block + 4 * column;
        __asm__("" : "+r"(words)); /* or GCC keeps an offset for each load in a register of its own */
        vi sum[MOST_TILE_ROWS][TILE_VECTORS], earlier[MOST_TILE_ROWS][TILE_VECTORS];
        UNROLL for (int part = 0; part < parts; part++) {
            EACH_SUM sum[r][v] = splat_int(packets[r * STRIP].starts[part]);
            UNROLL for (int turn = 0; turn < MIN(steps, STEPS - part * steps); turn++) {
                /* Steps that share a word run together, so that it need not be held in a register. */
                int step = STORED_BITS(format) == 4 ? turn / 2 + turn % 2 * 4 : part * steps + turn;
                const int taken = part * steps + turn;
                UNROLL for (int line = 0; line < lines; line++)
                    if (line * STEPS / lines == taken) prefetch_into_l1(strip->lines[line] + due);
                UNROLL for (int line = 0; line < own_lines; line++)
                    if (line * STEPS / own_lines == taken) prefetch_into_l1(due + 64 * line);
                if (own_lines && taken == STEPS - 1) due += strip->pace;
                if (!lines && !own_lines && taken % STEPS_PER_FETCH == 0)
                    for (due += CEIL_DIV(strip->pace * STEPS_PER_FETCH, STEPS); fetch < due; fetch += 64) prefetch_with_retries(fetch, way);
                /* A tile that takes every other line does better if those are brought from the L2 cache early. */
                if (!lines && LANES == 8 && vectors == 2 && step < STORED_BITS(format))
                    prefetch_into_l1((uintptr_t)words + 2 * BLOCK_BYTES(format) + HEADER_BYTES(format) + 4 * PANEL * step);
                vi weights[TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++) weights[v] = unpack(format, words, v * LANES, step);
                EACH_SUM {
                    int32_t four;
                    memcpy(&four, packets[r * STRIP].values + 4 * step, 4);
                    sum[r][v] = dot_step(bits, sum[r][v], weights[v], splat_int(four));
                }
            }
            vf scales[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) scales[v] = load_halves(block + 2 * ((format & HALVED ? part * PANEL : 0) + column + v * LANES));
            EACH_SUM {
                vi dot = dot_finish(sum[r][v]);
                if (!(format & HALVED)) earlier[r][v] = dot = part ? earlier[r][v] + dot : dot;
                if (!(format & HALVED) && part < parts - 1) continue;
                TOTAL = fused(to_float(dot), scales[v] * packets[r * STRIP].scale, TOTAL);
            }
        }
        if (format & SHIFTED) {
            EACH_SUM TOTAL = fused(load_halves(block + 2 * (PANEL + column + v * LANES)), splat(packets[r * STRIP].total), TOTAL);
        }
    }
    strip->fetch = due;
    EACH_SUM if (!lines) STORED = held[r][v];
#undef TOTAL
#undef STORED
#undef EACH_SUM
}

/* Each call has constant arguments, so that the tile is unrolled into registers. */
static void multiply(int format, int rows, Strip *strip, int column, const Packet *packets, Totals *totals) {
#define SIZE(f, n) \
    if (n <= TILE_ROWS && rows == n) multiply_tile(f, MIN(n, TILE_ROWS), 0, strip, column, packets, totals);
#define FORMAT(f) \
    case f: SIZE(f, 1) SIZE(f, 2) SIZE(f, 3) SIZE(f, 4) SIZE(f, 5) SIZE(f, 6) break;
    switch (format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
#undef SIZE
}

/* A draft's head may list the panels that it wants. Their outputs then lie side by side. */
INLINE const int32_t *listed_panels(const Pass *pass) { return pass->op->kind == OP_HEAD ? pass->batch->panels : NULL; }
INLINE int panel_count(const Pass *pass) { return listed_panels(pass) ? pass->batch->panel_count : CEIL_DIV(pass->op->count, PANEL); }
INLINE int panel_at(const Pass *pass, int place) { return listed_panels(pass) ? listed_panels(pass)[place] : place; }

/* An op writes `count` outputs from column `first`: matrices of different formats may share one row. */
INLINE float *output_of(const Op *op, int row, int place) { return (float *)op->out + row * STRIDE(op->outputs) + op->first + place * PANEL; }

static void multiply_panel(const Pass *pass, Share share, int place) {
    const Op *op = pass->op;
    int panel = panel_at(pass, place), rows = share.count, groups = CEIL_DIV(op->inputs, GROUP), bytes = BLOCK_BYTES(op->format);
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * PANEL / (vectors_for(rows / tiles) * LANES);
    int way = pass->program->fetch_way, pace = CEIL_DIV(bytes, sweeps), least = rows / tiles, taller = rows % tiles;
    _Alignas(64) Totals totals[MAX_ROWS];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {weights_of(op, share) + ((size_t)panel * groups + group) * bytes, 0, MIN(STRIP, groups - group), pace, way};
        /* The first of several sweeps needs its whole strip at once, so the fetching keeps a strip ahead. */
        strip.fetch = (uintptr_t)strip.blocks + MAX(FETCH_LEAD, sweeps > 1 ? STRIP * bytes : 0);
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = least + (tile < taller);
            for (int r = row; group + STRIP >= groups && r < row + count; r++) prefetch_to_write(output_of(op, share.first + r, place), sizeof(Totals));
            for (int column = 0; column < PANEL; column += vectors_for(count) * LANES)
                multiply(op->format, count, &strip, column, packet_at(packets_of(op->source, op->inputs, share), rows, row, group), totals + row);
            row += count;
        }
    }
    for (int row = 0; row < rows; row++) memcpy(output_of(op, share.first + row, place), totals[row], sizeof totals[row]);
}

static void linear_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    multiply_panel(pass, pass->shares[task / panel_count(pass)], task % panel_count(pass));
}
