/* Attention over a pool of slots.
 *
 * A tile of rows reads the keys and values that they share once; each row then goes on alone over
 * the rest of its own. A score is one running sum over the head, and an output one running sum over
 * positions, so neither tiling nor the slots' order can change a bit. */
#pragma once
#include "rows.h"

enum { WIDE = 4 * LANES };

/* One head's keys or values. An entry is half floats, or bytes followed by their scale. */
typedef struct {
    uint8_t *entries;
    int bits, size, padded, bytes;
} Head;

enum { KEYS, VALUES };

INLINE Head head_of(const Pass *pass, int part, int head) {
    const Program *program = pass->program;
    int bits = pass->op->format, padded = ROUND_UP(program->head_size, 16), bytes = bits == 16 ? 2 * padded : padded + 4;
    size_t start = (size_t)(part * program->kv_heads + head) * program->slot_count * bytes;
    return (Head){(uint8_t *)pass->op->table + start, bits, program->head_size, padded, bytes};
}

INLINE uint8_t *entry_of(Head head, int slot) { return head.entries + (size_t)slot * head.bytes; }

INLINE vf read_entry(Head head, const uint8_t *entry, int i) {
    if (head.bits == 16) return load_halves(entry + 2 * i);
    float scale;
    memcpy(&scale, entry + head.padded, sizeof scale);
    return load_bytes((const int8_t *)entry + i) * scale;
}

static void store_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Program *program = pass->program;
    const float *in = input_row(pass->op, row) + program->heads * program->head_size;
    float values[MAX_HEAD] = {0};
    for (int i = 0; i < 2 * program->kv_heads; i++, in += program->head_size) {
        Head head = head_of(pass, KEYS, i); /* the value heads follow the key heads in both */
        uint8_t *entry = entry_of(head, pass->batch->rows[row].slot);
        memcpy(values, in, head.size * sizeof(float));
        if (head.bits == 16) {
            for (int j = 0; j < head.padded; j += LANES) store_halves(entry + 2 * j, clamp(load(values + j), -65504, 65504));
        } else {
            float scale = to_bytes(values, head.padded, peak_of(values, head.padded), (int8_t *)entry);
            memcpy(entry + head.padded, &scale, sizeof scale);
        }
    }
}

/* out[query][column] (+)= the sum over i of left[query][i] * right[i][column]. */
typedef struct {
    const float *left, *right;
    float *out;
    size_t left_stride, right_stride, out_stride;
    int depth, add;
} Product;

INLINE void product_tile(int queries, int vectors, const Product *p, int query, int column) {
    const float *left = p->left + query * p->left_stride, *right = p->right + column;
    float *out = p->out + query * p->out_stride + column;
    vf sum[TILE_QUERIES][4];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) sum[q][v] = p->add ? load(out + q * p->out_stride + v * LANES) : splat(0);
    for (int i = 0; i < p->depth; i++, right += p->right_stride)
        UNROLL for (int q = 0; q < queries; q++) {
            vf factor = splat(left[q * p->left_stride + i]);
            UNROLL for (int v = 0; v < vectors; v++) sum[q][v] = fused(factor, load(right + v * LANES), sum[q][v]);
        }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) store(out + q * p->out_stride + v * LANES, sum[q][v]);
}

/* The entries that the next block will read. They are fetched a few at a time, between products. */
typedef struct {
    Head head;
    const int32_t *slots;
    int count;
} Upcoming;

INLINE void fetch_entries(Upcoming *next, int count) {
    for (; count > 0 && next->count > 0; count--, next->count--, next->slots++)
        for (int at = 0; at < next->head.bytes; at += 64) __builtin_prefetch(entry_of(next->head, *next->slots) + at, 0, 2);
}

static void product(const Product *p, int queries, int columns, Upcoming *next) {
    for (int query = 0, tiles = CEIL_DIV(queries, TILE_QUERIES); tiles; tiles--) {
        int count = CEIL_DIV(queries - query, tiles);
        fetch_entries(next, CEIL_DIV(next->count, tiles));
        for (int column = 0; column < columns;) {
            int wide = columns - column > WIDE - LANES;
#define SIZE(n)                                                           \
    case n:                                                               \
        if (wide) product_tile(MIN(n, TILE_QUERIES), 4, p, query, column); \
        else product_tile(MIN(n, TILE_QUERIES), 1, p, query, column);     \
        break;
            switch (MIN(count, TILE_QUERIES)) { SIZE(1) SIZE(2) SIZE(3) SIZE(4) SIZE(5) SIZE(6) }
#undef SIZE
            column += wide ? WIDE : LANES;
        }
        query += count;
    }
}

/* Some queries, and the positions [from, to) of the slots that they all attend to. */
typedef struct {
    const int32_t *slots;
    int from, to, first_query, queries;
} Span;

typedef struct {
    _Alignas(64) float block[MAX_HEAD * WIDE];
    _Alignas(64) float heads[MAX_QUERIES * MAX_HEAD]; /* the queries, and later their outputs */
    float *scores;
    size_t stride;
} Workspace;

INLINE Upcoming upcoming(Head head, Span span, int start) {
    int from = MIN(start + MAX(WIDE, 64), span.to);
    return (Upcoming){head, span.slots + from, MIN(WIDE, span.to - from)};
}

static void score_span(Head keys, Span span, Workspace *work) {
    for (int start = span.from; start < span.to; start += WIDE) {
        int count = MIN(WIDE, span.to - start);
        Upcoming next = upcoming(keys, span, start);
        for (int key = 0; key < count; key += LANES) {
            const uint8_t *entries[LANES];
            UNROLL for (int j = 0; j < LANES; j++) entries[j] = entry_of(keys, span.slots[start + MIN(key + j, count - 1)]);
            for (int i = 0; i < keys.padded; i += LANES) {
                vf square[LANES];
                if (span.queries <= TILE_QUERIES) fetch_entries(&next, CEIL_DIV(LANES * LANES, keys.padded));
                if (keys.bits == 16) {
                    UNROLL for (int j = 0; j < LANES; j++) square[j] = load_halves(entries[j] + 2 * i);
                } else {
                    UNROLL for (int j = 0; j < LANES; j++) square[j] = read_entry(keys, entries[j], i);
                }
                transpose(square);
                UNROLL for (int j = 0; j < LANES; j++) store(work->block + (i + j) * WIDE + key, square[j]);
            }
        }
        Product p = {work->heads + span.first_query * keys.padded, work->block, work->scores + span.first_query * work->stride + start,
                     keys.padded, WIDE, work->stride, keys.size, 0};
        product(&p, span.queries, count, &next);
    }
}

static void mix_span(Head values, Span span, Workspace *work) {
    for (int start = span.from; start < span.to; start += WIDE) {
        int count = MIN(WIDE, span.to - start);
        Upcoming next = upcoming(values, span, start);
        for (int j = 0; j < count; j++) {
            const uint8_t *entry = entry_of(values, span.slots[start + j]);
            if (span.queries <= TILE_QUERIES) fetch_entries(&next, 1);
            for (int i = 0; i < values.padded; i += LANES) store(work->block + j * values.padded + i, read_entry(values, entry, i));
        }
        Product p = {work->scores + span.first_query * work->stride + start, work->block, work->heads + span.first_query * values.padded,
                     work->stride, values.padded, values.padded, count, 1};
        product(&p, span.queries, values.padded, &next);
    }
}

/* Turns the scores of positions [first, length) into weights, and returns their sum.
 * Positions from `tile_first` up to those get the weight 0, which leaves an output's sum as it is. */
static float soften(const Op *op, float *scores, int tile_first, int first, int length) {
    int start = first / STRANDS * STRANDS;
    float scale = op->cap ? 1 : op->constant;
    for (int i = first; op->cap && i < length; i += LANES) store(scores + i, capped(load(scores + i) * op->constant, op->cap));
    for (int i = start; i < first; i++) scores[i] = -INFINITY;
    for (int i = 0; i < STRANDS; i += LANES) store(scores + length + i, splat(-INFINITY));
    vf peaks = splat(-INFINITY), sums[STRAND_VECTORS] = {{0}};
    for (int i = start; i < length; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = largest_lane(peaks);
    for (int i = start; i < length; i += STRANDS)
        UNROLL for (int v = 0; v < STRAND_VECTORS; v++) {
            vf weights = exponential((load(scores + i + v * LANES) - peak) * scale);
            store(scores + i + v * LANES, weights);
            sums[v] += weights;
        }
    memset(scores + tile_first, 0, (first - tile_first) * sizeof(float));
    return fold(sums);
}

/* The op's `count` is its sliding window, or 0. Its `constant` scales the scores. */
INLINE int first_seen(const Pass *pass, int row) { return pass->op->count ? MAX(0, pass->positions[row] + 1 - pass->op->count) : 0; }

INLINE const int32_t *seen_by(const Program *program, int row) { return program->seen + (size_t)row * program->context; }

/* The span that a whole tile shares, then what remains for each of its rows. */
static int spans_of(const Pass *pass, Tile tile, int group, Span *spans) {
    spans[0] = (Span){seen_by(pass->program, tile.first), tile.shared, tile.shared, 0, tile.count * group};
    for (int i = 0; i < tile.count; i++) {
        int row = tile.first + i, first = first_seen(pass, row);
        spans[0].from = MIN(spans[0].from, first);
        spans[i + 1] = (Span){seen_by(pass->program, row), MAX(tile.shared, first), pass->positions[row] + 1, i * group, group};
    }
    return tile.count + 1;
}

static void attend_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Program *program = pass->program;
    int head = task / pass->tile_count, group = program->heads / program->kv_heads, size = program->head_size;
    Tile tile = pass->tiles[task % pass->tile_count];
    Head keys = head_of(pass, KEYS, head), values = head_of(pass, VALUES, head);
    Span spans[MAX_QUERIES + 1];
    int span_count = spans_of(pass, tile, group, spans), queries = tile.count * group;
    Workspace work;
    work.stride = SCORE_STRIDE(program->context);
    work.scores = program->scores + thread * MAX_QUERIES * work.stride;
    float sums[MAX_QUERIES];

    int from = spans[0].from;
    Upcoming first_keys = {keys, spans[0].slots + from, tile.shared - from}, first_values = {values, first_keys.slots, first_keys.count};
    fetch_entries(&first_keys, 64);
    for (int q = 0; q < queries; q++) {
        const float *query = input_row(pass->op, tile.first + q / group) + (head * group + q % group) * size;
        memcpy(work.heads + q * keys.padded, query, size * sizeof(float));
    }
    for (int i = 0; i < span_count; i++) score_span(keys, spans[i], &work);
    fetch_entries(&first_values, 64);
    for (int q = 0; q < queries; q++) {
        int row = tile.first + q / group;
        sums[q] = soften(pass->op, work.scores + q * work.stride, from, first_seen(pass, row), pass->positions[row] + 1);
    }
    memset(work.heads, 0, queries * values.padded * sizeof(float));
    for (int i = 0; i < span_count; i++) mix_span(values, spans[i], &work);
    for (int q = 0; q < queries; q++) {
        float *out = output_row(pass->op, tile.first + q / group) + (head * group + q % group) * size, scale = 1 / sums[q];
        for (int i = 0; i < size; i++) out[i] = work.heads[q * values.padded + i] * scale;
    }
}

/* Neighbouring rows share a tile while they have most of their slots in common. */
static void plan_tiles(Pass *pass) {
    const Program *program = pass->program;
    int most = MAX(1, 48 / (program->heads / program->kv_heads));
    most = CEIL_DIV(pass->rows, CEIL_DIV(pass->rows, most));
    pass->tile_count = 0;
    for (int row = 0; row < pass->rows; row++) {
        int length = pass->positions[row] + 1;
        if (row) {
            Tile *tile = &pass->tiles[pass->tile_count - 1];
            const int32_t *ours = seen_by(program, row), *theirs = seen_by(program, tile->first);
            int common = 0;
            while (common < MIN(length, tile->shared) && ours[common] == theirs[common]) common++;
            if (tile->count < most && (tile->shared - common) * (tile->count - 1) <= common) {
                tile->count++;
                tile->shared = common;
                continue;
            }
        }
        pass->tiles[pass->tile_count++] = (Tile){row, 1, length};
    }
}
