/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and later strips are fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "vector.h"

enum { TILE_VECTORS = 4, NEAR_FETCH = 4096 };

/* Few rows leave registers for a wider tile, which reads the weights in one sweep. */
INLINE int vectors_for(int rows) { return rows <= 2 ? MIN(TILE_VECTORS, PANEL / LANES) : 2; }

/* Some cores read memory faster in several places at once. There, while some strips are multiplied, as
 * many of the next are fetched side by side. With more rows, two leave more of the cache to the work. */
INLINE int streams_for(int rows) { return MIN(STREAMS, rows <= 2 ? 4 : 2); }

/* With few rows and one stream, memory sets the pace, and it is read fastest evenly and from close by. */
INLINE int fetches_evenly(int rows) { return rows <= 2 && STREAMS == 1; }

/* Packets lie strip by strip, then row by row, so that a tile reads one run of memory. */
INLINE Packet *packet_at(void *packets, int rows, int row, int group) {
    return (Packet *)packets + ((size_t)group / STRIP * rows + row) * STRIP + group % STRIP;
}

/* A group is summed in parts if its halves have their own scales, or if 16 bits would not hold the whole. */
enum { STEPS = GROUP / 4, SHORT_PART = 3 };
INLINE int steps_in_part(int format) { return format & HALVED ? STEPS / 2 : SHORT_SUMS && BITS(format) == 8 ? SHORT_PART : STEPS; }

/* The value to put at 127, so that no weights can overflow a 16-bit sum. That saves a third of the work on
 * AVX2, and every path does it, so that all give the same result.
 *
 * One multiplication adds two neighbouring inputs, times unsigned weights. A sum then gathers that pair
 * from SHORT_PART steps at 8 bits, and from all at 6. The limits allow for rounding. They seldom bind in
 * a group with an outlier, which is where precision is short. Longer parts are faster, and less accurate. */
INLINE float headroom(int bits, const float *values) {
    float peak = peak_of(values, GROUP), pairs[GROUP / 2], sizes[MAX_PARTS][4] = {{0}}, size = 0;
    if (bits == 4) return peak;
    UNROLL for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < 4; i++) sizes[bits == 8 ? step / SHORT_PART : 0][i] += fabsf(values[4 * step + i]);
    UNROLL for (int part = 0; part < MAX_PARTS; part++)
        size = MAX(size, MAX(sizes[part][0] + sizes[part][1], sizes[part][2] + sizes[part][3]));
    if (bits == 6) return MAX(peak, size * (127.0f / 1014));
    for (int i = 0; i < GROUP / 2; i++) pairs[i] = values[2 * i] + values[2 * i + 1];
    float pair = peak_of(pairs, GROUP / 2);
    return MAX(MAX(peak, pair), size * (127.0f / 252));
}

INLINE void fill_packet(int format, const float *values, Packet *packet) {
    packet->scale = to_bytes(values, GROUP, headroom(BITS(format), values), packet->values);
    int32_t total = 0, zero = ZERO_POINT(format), length = steps_in_part(format);
    UNROLL for (int first = 0; first < STEPS; first += length) {
        uint32_t sums = 0, steps = MIN(length, STEPS - first); /* both pairs' at once, with 128 added to each byte */
        UNROLL for (uint32_t step = first; step < first + steps; step++) {
            uint32_t four;
            memcpy(&four, packet->values + 4 * step, 4);
            sums += ((four ^ 0x80808080) & 0x00ff00ff) + ((four ^ 0x80808080) >> 8 & 0x00ff00ff);
        }
        int32_t front = (int32_t)((sums & 0xffff) - 256 * steps), back = (int32_t)((sums >> 16) - 256 * steps);
        packet->starts[first / length] = dot_start(BITS(format), -zero * front, -zero * back);
        total += front + back;
    }
    packet->total = packet->scale * total;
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
#define FORMAT(f) \
    case f: fill_packet(f, values, packet); break;
        switch (op->format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
    }
}

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int groups, pace; /* each stream moves on by `pace` bytes for each group multiplied */
} Strip;

INLINE void multiply_tile(int format, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
    const int bits = BITS(format), steps = steps_in_part(format), parts = CEIL_DIV(STEPS, steps), vectors = vectors_for(rows);
    vf total[TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
    EACH_SUM total[r][v] = load(&totals[r][column + v * LANES]);
    const uint8_t *block = strip->blocks;
    uintptr_t due = strip->fetch, fetch = ROUND_UP(due, 64);
    for (int group = strip->groups; group; group--, block += BLOCK_BYTES(format), packets++) {
        if (!fetches_evenly(rows))
            for (due += strip->pace; fetch < due; fetch += 64)
                UNROLL for (int s = 0; s < streams_for(rows); s++) prefetch(fetch + s * STRIP * BLOCK_BYTES(format));
        const uint8_t *words = block + 4 * column;
        __asm__("" : "+r"(words)); /* or GCC keeps an offset for each load in a register of its own */
        vi sum[TILE_ROWS][TILE_VECTORS], earlier[TILE_ROWS][TILE_VECTORS];
        UNROLL for (int part = 0; part < parts; part++) {
            EACH_SUM sum[r][v] = splat_int(packets[r * STRIP].starts[part]);
            UNROLL for (int turn = 0; turn < MIN(steps, STEPS - part * steps); turn++) {
                /* Steps that share a word run together, so that it need not be held in a register. */
                int step = bits == 4 ? turn / 2 + turn % 2 * 4 : part * steps + turn;
                if (fetches_evenly(rows))
                    for (due += CEIL_DIV(strip->pace, STEPS); fetch < due; fetch += 64) prefetch(fetch);
                vi weights[TILE_VECTORS];
                UNROLL for (int v = 0; v < vectors; v++) weights[v] = unpack(format, words, v * LANES, step);
                EACH_SUM {
                    int32_t four;
                    memcpy(&four, packets[r * STRIP].values + 4 * step, 4);
                    sum[r][v] = dot_step(bits, sum[r][v], weights[v], splat_int(four));
                }
            }
            EACH_SUM {
                vi dot = dot_finish(sum[r][v]);
                if (!(format & HALVED)) earlier[r][v] = dot = part ? earlier[r][v] + dot : dot;
                if (!(format & HALVED) && part < parts - 1) continue;
                vf scales = load_halves(block + 2 * ((format & HALVED ? part * PANEL : 0) + column + v * LANES));
                total[r][v] = fused(to_float(dot), scales * packets[r * STRIP].scale, total[r][v]);
            }
        }
        if (format & SHIFTED) {
            EACH_SUM total[r][v] = fused(load_halves(block + 2 * (PANEL + column + v * LANES)), splat(packets[r * STRIP].total), total[r][v]);
        }
    }
    strip->fetch = due;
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
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * PANEL / (vectors_for(rows / tiles) * LANES), streams = streams_for(rows / tiles);
    _Alignas(64) float totals[MAX_ROWS][PANEL];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {(const uint8_t *)op->table + ((size_t)panel * groups + group) * bytes, 0, MIN(STRIP, groups - group), 0};
        size_t at = strip.blocks - (const uint8_t *)op->table, window = streams * STRIP * bytes;
        strip.fetch = (uintptr_t)op->table + (fetches_evenly(rows) ? at + NEAR_FETCH : (at / window + 1) * window + at % window / streams);
        strip.pace = CEIL_DIV(bytes, streams * sweeps);
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = CEIL_DIV(rows - row, tiles - tile);
            for (int column = 0; column < PANEL; column += vectors_for(count) * LANES)
                multiply(op->format, count, &strip, column, packet_at(op->in, rows, row, group), totals + row);
            row += count;
        }
    }
    for (int row = 0; row < rows; row++)
        memcpy((float *)op->out + row * STRIDE(op->width) + op->first + task * PANEL, totals[row], sizeof totals[row]);
}
