/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and the next strip is fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "vector.h"

enum { TILE_VECTORS = 4, FETCH_AHEAD = 4096 };

/* Few rows leave registers for a wider tile, which reads the weights in one sweep. */
INLINE int vectors_for(int rows) { return rows <= 2 ? MIN(TILE_VECTORS, PANEL / LANES) : 2; }

/* Packets lie strip by strip, then row by row, so that a tile reads one run of memory. */
INLINE Packet *packet_at(void *packets, int rows, int row, int group) {
    return (Packet *)packets + ((size_t)group / STRIP * rows + row) * STRIP + group % STRIP;
}

/* A group is summed in two halves if each has its own scale, or if 16 bits would not hold the whole. */
INLINE int parts_of(int format) { return format & HALVED || (SHORT_SUMS && BITS(format) == 8) ? 2 : 1; }

/* The value to put at 127, so that no weights can overflow a 16-bit sum. That halves the work on AVX2,
 * and every path does it, so that all give the same result.
 *
 * One multiplication adds two neighbouring inputs, times unsigned weights. A sum then gathers that pair
 * from each step of half a group at 8 bits, and of a whole group at 6. The limits allow for rounding.
 * They seldom bind in a group with an outlier, which is where precision is short. */
INLINE float headroom(int bits, const float *values) {
    float peak = peak_of(values, GROUP), pairs[GROUP / 2], sizes[GROUP / 2], sums[4];
    if (bits == 4) return peak;
    for (int i = 0; i < GROUP / 2; i++) {
        pairs[i] = values[2 * i] + values[2 * i + 1];
        sizes[i] = fabsf(values[2 * i]) + fabsf(values[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const float *size = sizes + i / 2 * 8 + i % 2;
        sums[i] = (size[0] + size[2]) + (size[4] + size[6]);
    }
    if (bits == 6) return MAX(peak, MAX(sums[0] + sums[2], sums[1] + sums[3]) * (127.0f / 1014));
    return MAX(MAX(peak, peak_of(pairs, GROUP / 2)), MAX(MAX(sums[0], sums[1]), MAX(sums[2], sums[3])) * (127.0f / 251));
}

/* Of 16 bytes, adds up the first two of every four, and the last two. */
INLINE void add_pairs(const int8_t *bytes, int32_t *front, int32_t *back) {
    uint64_t words[2], sums = 0;
    memcpy(words, bytes, sizeof words);
    for (int i = 0; i < 4; i++) sums += (words[i / 2] ^ 0x8080808080808080ull) >> i % 2 * 8 & 0x00ff00ff00ff00ffull;
    sums += sums >> 32;
    *front = (int32_t)(sums & 0xffff) - 8 * 128;
    *back = (int32_t)(sums >> 16 & 0xffff) - 8 * 128;
}

static void quantize_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    const float *in = (const float *)op->in + row * STRIDE(op->inputs);
    int bits = BITS(op->format), zero = ZERO_POINT(op->format);
    for (int start = 0; start < op->inputs; start += GROUP) {
        float padded[GROUP];
        const float *values = in + start;
        if (op->inputs - start < GROUP) {
            memset(padded, 0, sizeof padded);
            values = memcpy(padded, values, (op->inputs - start) * sizeof(float));
        }
        Packet *packet = packet_at(op->out, pass->rows, row, start / GROUP);
        packet->scale = to_bytes(values, GROUP, headroom(bits, values), packet->values);
        int32_t front[2], back[2];
        for (int half = 0; half < 2; half++) add_pairs(packet->values + half * GROUP / 2, front + half, back + half);
        packet->total = packet->scale * (front[0] + front[1] + back[0] + back[1]);
        if (parts_of(op->format) == 1) front[0] += front[1], back[0] += back[1];
        for (int part = 0; part < 2; part++) packet->starts[part] = dot_start(bits, -zero * front[part], -zero * back[part]);
    }
}

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int groups, lines; /* `lines` cache lines are fetched for each group multiplied */
} Strip;

INLINE void multiply_tile(int format, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
    const int bits = BITS(format), parts = parts_of(format), steps = GROUP / 4 / parts, vectors = vectors_for(rows);
    vf total[TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
    EACH_SUM total[r][v] = load(&totals[r][column + v * LANES]);
    const uint8_t *block = strip->blocks;
    uintptr_t fetch = strip->fetch;
    for (int group = strip->groups; group; group--, block += BLOCK_BYTES(format), packets++) {
        for (int line = strip->lines; line; line--, fetch += 64) __builtin_prefetch((const void *)fetch);
        const uint8_t *words = block + 4 * column;
        __asm__("" : "+r"(words)); /* or GCC keeps an offset for each load in a register of its own */
        vi sum[TILE_ROWS][TILE_VECTORS], first_half[TILE_ROWS][TILE_VECTORS];
        UNROLL for (int part = 0; part < parts; part++) {
            EACH_SUM sum[r][v] = splat_int(packets[r * STRIP].starts[part]);
            UNROLL for (int turn = 0; turn < steps; turn++) {
                /* Steps that share a word run together, so that it need not be held in a register. */
                int step = bits == 4 ? turn / 2 + turn % 2 * 4 : part * steps + turn;
                vi weights[TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++) weights[v] = unpack(format, words, v * LANES, step);
                EACH_SUM {
                    int32_t four;
                    memcpy(&four, packets[r * STRIP].values + 4 * step, 4);
                    sum[r][v] = dot_step(bits, sum[r][v], weights[v], splat_int(four));
                }
            }
            int is_joined = parts == 2 && !(format & HALVED);
            if (is_joined && !part) {
                EACH_SUM first_half[r][v] = dot_finish(sum[r][v]);
                continue;
            }
            EACH_SUM {
                vf scales = load_halves(block + 2 * ((format & HALVED ? part * PANEL : 0) + column + v * LANES));
                vi dot = is_joined ? dot_finish(sum[r][v]) + first_half[r][v] : dot_finish(sum[r][v]);
                total[r][v] = fused(to_float(dot), scales * packets[r * STRIP].scale, total[r][v]);
            }
        }
        if (format & SHIFTED) {
            EACH_SUM total[r][v] = fused(load_halves(block + 2 * (PANEL + column + v * LANES)), splat(packets[r * STRIP].total), total[r][v]);
        }
    }
    strip->fetch = fetch;
    EACH_SUM store(&totals[r][column + v * LANES], total[r][v]);
#undef EACH_SUM
}

/* Each call has constant arguments, so that the tile is unrolled into registers. */
static void multiply(int format, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
#define SIZE(f, n) \
    if (n <= TILE_ROWS && rows == n) multiply_tile(f, MIN(n, TILE_ROWS), strip, column, packets, totals);
#define FORMAT(f) \
    case f: SIZE(f, 1) SIZE(f, 2) SIZE(f, 3) SIZE(f, 4) SIZE(f, 5) SIZE(f, 6) break;
    switch (format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
#undef SIZE
}

/* Writes `count` outputs from column `first`: matrices of different formats may share one row. */
static void linear_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int panel = op->kind == OP_HEAD && pass->batch->panels ? pass->batch->panels[task] : task;
    int rows = pass->rows, groups = CEIL_DIV(op->inputs, GROUP), bytes = BLOCK_BYTES(op->format);
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * PANEL / (vectors_for(rows / tiles) * LANES);
    _Alignas(64) float totals[MAX_ROWS][PANEL];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {(const uint8_t *)op->table + ((size_t)panel * groups + group) * bytes, 0, MIN(STRIP, groups - group), 0};
        strip.fetch = (uintptr_t)strip.blocks + (sweeps == 1 ? FETCH_AHEAD : STRIP * bytes);
        int lines = bytes / 64, sweeps_left = sweeps;
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = CEIL_DIV(rows - row, tiles - tile);
            for (int column = 0; column < PANEL; column += vectors_for(count) * LANES, sweeps_left--) {
                strip.lines = CEIL_DIV(lines, MAX(1, sweeps_left));
                lines -= strip.lines;
                multiply(op->format, count, &strip, column, packet_at(op->in, rows, row, group), totals + row);
            }
            row += count;
        }
    }
    for (int row = 0; row < rows; row++)
        memcpy((float *)op->out + row * STRIDE(op->width) + op->first + task * PANEL, totals[row], sizeof totals[row]);
}
