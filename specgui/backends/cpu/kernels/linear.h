/* The integer matrix product. Weights are read from memory once, however many rows there are,
 * and later strips are fetched while this one is multiplied: extra rows hide behind that fetch. */
#pragma once
#include "vector.h"

enum { TILE_VECTORS = 4 };

/* Few rows leave registers for a wider tile, which reads the weights in one sweep. */
INLINE int vectors_for(int rows) { return rows <= 2 ? MIN(TILE_VECTORS, PANEL / LANES) : 2; }

/* Weights are fetched as one stream, evenly, every few steps, into the L2 cache or the L1. Or else side by side:
 * while some strips are multiplied, as many of the next are fetched. With more rows, fewer of those leave more of
 * the cache to the work. */
enum { STEPS_PER_FETCH = 2 };
INLINE int streams_for(int rows) { return rows == 1 ? 8 : 3; }

/* One row asks for memory faster than it comes, and does better if each step asks for one stream's share. */
INLINE int fetches_in_turn(int rows) { return streams_for(rows) == GROUP / 4; }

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
INLINE vf headroom(int bits, const vf values[GROUP]) {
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
    return bits == 4 ? peak : larger(peak, size * (bits == 6 ? 127.0f / 1014 : 127.0f / 252));
}

/* Quantizes LANES groups, one in each lane. `words` gets the fields of their packets, in order. */
INLINE void fill_packets(int format, const vf values[GROUP], vf *words) {
    vf peak = headroom(BITS(format), values), inverse = choose(peak > 1e-30f, 127 / peak, splat(0));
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

static void quantize_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    enum { WORDS = ROUND_UP(sizeof(Packet) / 4, LANES) };
    for (int start = 0; start < op->inputs; start += LANES * GROUP) {
        const float *in = (const float *)op->in + row * STRIDE(op->inputs) + start;
        int left = op->inputs - start;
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
        Packet *packets = packet_at(op->out, pass->rows, row, start / GROUP);
        UNROLL for (int i = 0; i < WORDS; i += LANES) {
            transpose(words + i);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                memcpy((float *)(packets + lane) + i, words + i + lane, MIN(sizeof(vf), sizeof(Packet) - 4 * i));
        }
    }
}

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int groups, pace; /* each stream moves on by `pace` bytes for each group multiplied */
    int way;
} Strip;

INLINE void multiply_tile(int format, int rows, Strip *strip, int column, const Packet *packets, float (*totals)[PANEL]) {
    const int bits = BITS(format), steps = steps_in_part(format), parts = CEIL_DIV(STEPS, steps), vectors = vectors_for(rows);
    vf total[TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
    EACH_SUM total[r][v] = load(&totals[r][column + v * LANES]);
    const uint8_t *block = strip->blocks;
    const int way = strip->way, side_by_side = way == SIDE_BY_SIDE;
    uintptr_t due = strip->fetch, fetch = ROUND_UP(due, 64);
    for (int group = strip->groups; group; group--, block += BLOCK_BYTES(format), packets++) {
        const uintptr_t unfetched = fetch;
        if (side_by_side && fetches_in_turn(rows)) due += strip->pace, fetch = ROUND_UP(due, 64);
        else if (side_by_side)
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
                if (!side_by_side && (part * steps + turn) % STEPS_PER_FETCH == 0)
                    for (due += CEIL_DIV(strip->pace * STEPS_PER_FETCH, STEPS); fetch < due; fetch += 64) prefetch_with_retries(fetch, way);
                if (side_by_side && fetches_in_turn(rows))
                    for (uintptr_t line = unfetched; line < fetch; line += 64) prefetch(line + step * STRIP * BLOCK_BYTES(format));
                /* A tile that takes every other line does better if those are brought from the L2 cache early. */
                if (LANES == 8 && vectors == 2 && step < bits)
                    __builtin_prefetch((const void *)((uintptr_t)words + 2 * BLOCK_BYTES(format) + HEADER_BYTES(format) + 4 * PANEL * step));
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
    int tiles = CEIL_DIV(rows, TILE_ROWS), sweeps = tiles * PANEL / (vectors_for(rows / tiles) * LANES);
    int way = pass->program->fetch_way, side_by_side = way == SIDE_BY_SIDE, streams = side_by_side ? streams_for(rows / tiles) : 1;
    int pace = CEIL_DIV(bytes, streams * sweeps), least = rows / tiles, taller = rows % tiles;
    float *out = (float *)op->out + op->first + task * PANEL;
    _Alignas(64) float totals[MAX_ROWS][PANEL];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int group = 0; group < groups; group += STRIP) {
        Strip strip = {(const uint8_t *)op->table + ((size_t)panel * groups + group) * bytes, 0, MIN(STRIP, groups - group), pace, way};
        size_t at = strip.blocks - (const uint8_t *)op->table, window = streams * STRIP * bytes;
        /* The first of several sweeps needs its whole strip at once, so the fetching keeps a strip ahead. */
        size_t lead = MAX(FETCH_LEAD, sweeps > 1 ? window : 0);
        strip.fetch = (uintptr_t)op->table + (side_by_side ? (at / window + 1) * window + at % window / streams : at + lead);
        for (int row = 0, tile = 0; tile < tiles; tile++) {
            int count = least + (tile < taller);
            /* Another core may hold the outputs' lines, and the claim of the next task would wait for them. */
            for (int r = row; group + STRIP >= groups && r < row + count; r++)
                UNROLL for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(out + r * STRIDE(op->width) + i, 1);
            for (int column = 0; column < PANEL; column += vectors_for(count) * LANES)
                multiply(op->format, count, &strip, column, packet_at(op->in, rows, row, group), totals + row);
            row += count;
        }
    }
    for (int row = 0; row < rows; row++) memcpy(out + row * STRIDE(op->width), totals[row], sizeof totals[row]);
}
