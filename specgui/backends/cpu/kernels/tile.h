/* The innermost loop of the integer matrix product: a few rows, by a few vectors of outputs, over a strip of blocks. */
#pragma once
#include "packets.h"

enum { TILE_VECTORS = 4, MOST_TILE_ROWS = MAX(TILE_ROWS, ROWS_ABREAST) };

/* Few rows leave registers for a wider tile, which reads the weights in one sweep. */
INLINE int vectors_for(int rows) { return rows <= 2 ? MIN(TILE_VECTORS, PANEL / LANES) : 2; }

/* How a tile fetches what it will need: for few rows, abreast (see abreast.h), or for many (see `multiply_panel`). */
enum { STREAMING, ABREAST, AMONG_MANY };

/* Weights are fetched as one stream, evenly, every few steps, into the L2 cache or the L1. */
enum { STEPS_PER_FETCH = 2 };

/* With many rows, each tile has only a few lines of the next strip to ask for. */
enum { LINES_AMONG_MANY = 2 };

/* AVX2 is short of time, not of bandwidth, with several rows of small weights. There, asking once for each of a sweep's
 * lines with no branch beats any of the ways. Further tiles ask for some lines again, which costs little. */
INLINE int lines_unconditionally(int format, int rows) { return LANES == 8 && BITS(format) < 8 && rows > 2 ? CEIL_DIV(BLOCK_BYTES(format), 128) : 0; }

typedef struct {
    const uint8_t *blocks;
    uintptr_t fetch; /* may run past the matrix, which is harmless for a prefetch */
    int count, pace; /* the fetching moves on by `pace` bytes for each block multiplied */
    int way;
    const uintptr_t *lines; /* if panels are read abreast: what `fetch` is added to, for each line */
} Strip;

typedef vf Totals[PANEL / LANES]; /* of one row */

#define EACH_LINE(lines) UNROLL for (int line = CEIL_DIV(turn * (lines), steps); line < CEIL_DIV((turn + 1) * (lines), steps); line++)

/* The step to take at a turn. Steps that share a word run together, so that it need not be held in a register. */
INLINE int step_at(int format, int turn) {
    if (HAS_HALVES(format) && !SHORT_SUMS) turn = (turn + steps_in_block(format) / 2) % steps_in_block(format);
    return STORED_BITS(format) == 4 && !PAIRS_ROWS ? turn / 8 * 8 + turn % 8 / 2 + turn % 2 * 4 : turn;
}

/* Adds a block's sum to a total. `sum` is the last part's, and `earlier` is any other's.
 * Whichever way a path takes, the exact product of sum and scale is rounded once. */
INLINE vf add_block(int format, const uint8_t *block, int column, const Packet *packet, vi earlier, vi sum, vf total) {
    if (HAS_HALVES(format)) {
        vi sums = SHORT_SUMS ? sum : (vi)((vu)sum ^ HALF_BIASES);
        if (BLOCK_GROUPS(format) == 2) sums = times_ratios(sums, splat_int(packet->ratios));
        vi dot = dot_pairs((vi){0}, sums, (vi)load(block + 4 * column));
        if (format & SHIFTED) dot = dot_pairs(dot, splat_int(packet->half_totals), (vi)load(block + 4 * (PANEL + column)));
        return fused(to_float(dot), splat(packet->scale), total);
    }
#if SHORT_SUMS
    vi scales = load_shorts_twice(block + 2 * column), dot = dot_pairs((vi){0}, sum, scales);
    vf scaled = to_float(steps_in_part(format) < STEPS ? dot_pairs(dot, earlier, scales) : dot);
#else
    vf scaled = to_float(sum) * to_float(load_shorts(block + 2 * column));
#endif
    total = fused(scaled, splat(packet->scale), total);
    return format & SHIFTED ? fused(to_float(load_shorts(block + 2 * (PANEL + column))), splat(packet->total), total) : total;
}

/* Abreast, `lines` is how many of the strip's to fetch. Such a strip is a single block, so its totals are read last,
 * which leaves registers for more rows. */
INLINE void multiply_tile(int format, int rows, int manner, int lines, Strip *strip, int column, const Packet *packets, Totals *totals) {
    const int steps = steps_in_block(format), length = steps_in_part(format), vectors = vectors_for(rows), paired = PAIRS_ROWS ? rows / 2 * 2 : 0;
    vf held[MOST_TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
#define EACH_PAIR UNROLL for (int r = 0; r < paired; r += 2) UNROLL for (int v = 0; v < vectors; v++)
#define INPUTS(r) (packets[(r) * STRIP + step / STEPS].values + 4 * (step % STEPS))
#define STORED totals[r][column / LANES + v]
    EACH_SUM if (manner != ABREAST) held[r][v] = STORED;
    const uint8_t *block = strip->blocks;
    const int way = strip->way, pace = strip->pace, own_lines = manner == STREAMING ? lines_unconditionally(format, rows) : 0;
    /* Many rows' inputs outgrow the caches. This tile's sweeps share the fetching of the next tile's, which follow its own. */
    const int input_pace = rows * BLOCK_GROUPS(format) * (int)sizeof(Packet) * vectors * LANES / PANEL;
    uintptr_t next_inputs = (uintptr_t)(packets + rows * STRIP) + rows * STRIP * sizeof(Packet) * column / PANEL;
    uintptr_t due = strip->fetch, fetch = ROUND_UP(due, 64);
    for (int left = strip->count; left; left--, block += BLOCK_BYTES(format), packets += BLOCK_GROUPS(format)) {
        const uint8_t *words = block + 4 * column;
        __asm__("" : "+r"(words)); /* or GCC keeps an offset for each load in a register of its own */
        vi sum[MOST_TILE_ROWS][TILE_VECTORS], earlier[MOST_TILE_ROWS][TILE_VECTORS];
        EACH_SUM earlier[r][v] = (vi){0};
        UNROLL for (int turn = 0; turn < steps; turn++) {
            const int step = step_at(format, turn);
            EACH_SUM if (turn % length == 0) {
                if (turn) earlier[r][v] = sum[r][v];
                sum[r][v] = splat_int(packets[r * STRIP].starts[turn / length]);
            }
            EACH_PAIR if (!turn) swap_corners(&sum[r][v], &sum[r + 1][v]);
            EACH_SUM if (HAS_HALVES(format) && !SHORT_SUMS && turn == steps / 2) sum[r][v] = (vi)pair_of((vu)sum[r][v] >> 16, (vu)sum[r][v]);
            if (manner == ABREAST) EACH_LINE(lines) prefetch_into_l1(strip->lines[line] + due);
            else if (manner == AMONG_MANY) {
                EACH_LINE(LINES_AMONG_MANY) prefetch(due + 64 * line);
                EACH_LINE(CEIL_DIV(input_pace, 64)) prefetch_into_l1(next_inputs + 64 * line);
                if (turn == steps - 1) due += pace, next_inputs += input_pace;
            } else if (own_lines) {
                EACH_LINE(own_lines) prefetch_into_l1(due + 64 * line);
                if (turn == steps - 1) due += pace;
            } else if (turn % STEPS_PER_FETCH == 0)
                for (due += CEIL_DIV(pace * STEPS_PER_FETCH, steps); fetch < due; fetch += 64) prefetch_with_retries(fetch, way);
            /* A tile that takes every other line does better if those are brought from the L2 cache early. */
            if (manner == STREAMING && LANES == 8 && vectors == 2 && step % STEPS < STORED_BITS(format))
                prefetch_into_l1((uintptr_t)words + 2 / BLOCK_GROUPS(format) * BLOCK_BYTES(format) + HEADER_BYTES(format) + 4 * PANEL * (step / STEPS * 4 + step % STEPS));
            if (LANES == 8 && STORED_BITS(format) == 6 && step % 4 == 3) __asm__("" : "+r"(words)); /* or GCC keeps three words, on the stack */
            vi weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) weights[v] = unpack(format, words, v * LANES, step);
            EACH_PAIR if (turn % 2 == 0) dot_square(BITS(format), &sum[r][v], &sum[r + 1][v], weights[v], unpack(format, words, v * LANES, step + 1), INPUTS(r), INPUTS(r + 1));
            EACH_SUM if (r >= paired) {
                int32_t four;
                memcpy(&four, INPUTS(r), 4);
                sum[r][v] = dot_step(BITS(format), sum[r][v], weights[v], splat_int(four));
            }
        }
        EACH_PAIR swap_corners(&sum[r][v], &sum[r + 1][v]);
        EACH_SUM held[r][v] = add_block(format, block, column + v * LANES, packets + r * STRIP, earlier[r][v], sum[r][v], manner == ABREAST ? STORED : held[r][v]);
    }
    strip->fetch = due;
    EACH_SUM STORED = held[r][v];
#undef STORED
#undef INPUTS
#undef EACH_PAIR
#undef EACH_SUM
#undef EACH_LINE
}
