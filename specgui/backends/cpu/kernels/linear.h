/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and the next strip is fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "vector.h"

enum { TILE_VECTORS = 2, TILE_WIDTH = TILE_VECTORS * LANES, FETCH_AHEAD = 4096 };

/* Packets lie strip by strip, then row by row, so that a tile reads one run of memory. */
INLINE Packet *packet_at(void *packets, int rows, int row, int group) {
    return (Packet *)packets + ((size_t)group / STRIP * rows + row) * STRIP + group % STRIP;
}

static void quantize_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    const float *in = (const float *)op->in + row * STRIDE(op->inputs);
    for (int start = 0; start < op->inputs; start += GROUP) {
        float padded[GROUP];
        const float *values = in + start;
        if (op->inputs - start < GROUP) {
            memset(padded, 0, sizeof padded);
            values = memcpy(padded, values, (op->inputs - start) * sizeof(float));
        }
        Packet *packet = packet_at(op->out, pass->rows, row, start / GROUP);
        int32_t sum;
        packet->scale = to_bytes(values, GROUP, packet->values, &sum);
        packet->offset = -ZERO_POINT(op->bits) * sum;
    }
}

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int groups, lines; /* `lines` cache lines are fetched for each group multiplied */
} Strip;

INLINE void multiply_tile(int bits, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
    vf total[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) total[r][v] = load(&totals[r][column + v * LANES]);
    const uint8_t *block = strip->blocks;
    uintptr_t fetch = strip->fetch;
    for (int group = strip->groups; group; group--, block += BLOCK_BYTES(bits), packets++) {
        for (int line = strip->lines; line; line--, fetch += 64) __builtin_prefetch((const void *)fetch);
        vi sum[TILE_ROWS][TILE_VECTORS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sum[r][v] = dot_start(bits, packets[r * STRIP].offset);
        UNROLL for (int turn = 0; turn < GROUP / 4; turn++) {
            /* Steps that share a word run together, so that it need not be held in a register. */
            int step = bits == 4 ? turn / 2 + turn % 2 * 4 : bits == 6 ? (turn % 4 == 3 ? 6 + turn / 4 : turn - turn / 4) : turn;
            vi weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = unpack(bits, block, column + v * LANES, step);
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t four;
                memcpy(&four, packets[r * STRIP].values + 4 * step, 4);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sum[r][v] = dot_step(bits, sum[r][v], weights[v], splat_int(four));
            }
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            vf scales = load_halves(block + 2 * (column + v * LANES));
            UNROLL for (int r = 0; r < rows; r++) {
                const Packet *packet = &packets[r * STRIP];
                vf dot = to_float(dot_finish(bits, sum[r][v], packet->offset));
                total[r][v] = fused(dot, scales * packet->scale, total[r][v]);
            }
        }
    }
    strip->fetch = fetch;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(&totals[r][column + v * LANES], total[r][v]);
}

/* Each call has constant arguments, so that the tile is unrolled into registers. */
static void multiply(int bits, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
#define TILE(bits, n) multiply_tile(bits, MIN(n, TILE_ROWS), strip, column, packets, totals)
#define SIZE(n) \
    case n: bits == 4 ? TILE(4, n) : bits == 6 ? TILE(6, n) : TILE(8, n); break;
    switch (MIN(rows, TILE_ROWS)) { SIZE(1) SIZE(2) SIZE(3) SIZE(4) SIZE(5) SIZE(6) }
#undef SIZE
#undef TILE
}

static void linear_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int panel = op->kind == OP_HEAD && pass->batch->panels ? pass->batch->panels[task] : task;
    int rows = pass->rows, groups = CEIL_DIV(op->inputs, GROUP), bytes = BLOCK_BYTES(op->bits);
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * (PANEL / TILE_WIDTH);
    _Alignas(64) float totals[MAX_ROWS][PANEL];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {(const uint8_t *)op->table + ((size_t)panel * groups + group) * bytes, 0, MIN(STRIP, groups - group), 0};
        strip.fetch = (uintptr_t)strip.blocks + (sweeps == 1 ? FETCH_AHEAD : STRIP * bytes);
        int lines = bytes / 64, sweeps_left = sweeps;
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = CEIL_DIV(rows - row, tiles - tile);
            for (int column = 0; column < PANEL; column += TILE_WIDTH, sweeps_left--) {
                strip.lines = CEIL_DIV(lines, sweeps_left);
                lines -= strip.lines;
                multiply(op->bits, count, &strip, column, packet_at(op->in, rows, row, group), totals + row);
            }
            row += count;
        }
    }
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < PANEL; i += LANES) {
            size_t at = row * STRIDE(op->width) + task * PANEL + i;
            vf total = load(&totals[row][i]);
            store((float *)op->out + at, op->residual ? total + load(op->residual + at) : total);
        }
}
