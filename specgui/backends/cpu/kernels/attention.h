/* Attention over a pool of slots.
 *
 * A tile of rows reads the keys and values that they share once; each row then goes on alone over
 * the rest of its own. A score is a sum of integers, and an output one running sum over positions,
 * so neither tiling nor the slots' order can change a bit. */
#pragma once
#include "cache.h"

enum { WIDE = 4 * LANES, FETCH_AHEAD = 64, FEW_SCORES = 16 };

/* Some queries, and the positions [from, to) of the slots that they all attend to. */
typedef struct {
    const int32_t *slots;
    int from, to, first_query, queries;
} Span;

/* The entries that will be read next: a span's keys, its values, and perhaps the next head's keys.
 * They are fetched one at a time, in step with the arithmetic. */
typedef struct {
    const Head *head, *end;
    Span span;
    int at;
} Upcoming;

INLINE void fetch_entry(Upcoming *next) {
    if (next->head == next->end) return;
    uintptr_t entry = (uintptr_t)entry_of(*next->head, next->span.slots[next->at]);
    for (int at = 0; at < next->head->fetched; at += 64) prefetch(entry + at);
    if (++next->at == next->span.to) next->head++, next->at = next->span.from;
}

typedef struct {
    _Alignas(64) int32_t keys[MAX_HEAD / 2][WIDE]; /* a block of them, transposed by pairs of levels */
    _Alignas(64) float key_scales[WIDE];
    _Alignas(64) int16_t queries[MAX_QUERIES * MAX_HEAD];
    _Alignas(64) float outputs[MAX_QUERIES * MAX_HEAD];
    float *scores;
    size_t stride;
    Upcoming next;
} Workspace;

/* Splits a span's queries evenly into tiles. */
#define EACH_TILE(span) \
    for (int query = span.first_query, left = span.queries, tiles = CEIL_DIV(left, TILE_QUERIES), size; tiles && (size = CEIL_DIV(left, tiles)); query += size, left -= size, tiles--)
/* Each call has constant arguments, so that the tile is unrolled into registers. */
#define WITH_SIZE(CALL) \
    switch (MIN(size, TILE_QUERIES)) { \
        case 1: CALL(1); break; \
        case 2: CALL(2); break; \
        case 3: CALL(MIN(3, TILE_QUERIES)); break; \
        case 4: CALL(MIN(4, TILE_QUERIES)); break; \
        case 5: CALL(MIN(5, TILE_QUERIES)); break; \
        case 6: CALL(MIN(6, TILE_QUERIES)); break; \
    }
#define EACH_SUM UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)

INLINE void gather_keys(int bits, Head keys, const int32_t *slots, int count, int fetches, Workspace *work) {
    Upcoming next = work->next;
    for (int key = 0; key < count; key += LANES) {
        const uint8_t *entries[LANES];
        UNROLL for (int j = 0; j < LANES; j++) {
            entries[j] = entry_of(keys, slots[MIN(key + j, count - 1)]);
            work->key_scales[key + j] = scale_of(keys, entries[j]);
        }
        for (int i = 0; i < keys.padded; i += 2 * LANES) {
            for (int due = CEIL_DIV(2 * LANES * LANES, keys.padded); due && fetches; due--, fetches--) fetch_entry(&next);
            vf square[LANES];
            UNROLL for (int j = 0; j < LANES; j++) square[j] = (vf)read_key(bits, entries[j], i);
            transpose(square);
            UNROLL for (int j = 0; j < LANES; j++) store(&work->keys[i / 2 + j][key], square[j]);
        }
    }
    work->next = next;
}

INLINE void score_tile(int queries, int vectors, int padded, int query, int start, int column, int fetches, Workspace *work) {
    vi sum[TILE_QUERIES][4];
    Upcoming next = work->next;
    EACH_SUM sum[q][v] = splat_int(0);
    for (int i = 0; i < padded / 2; i++) {
        if (i < fetches) fetch_entry(&next);
        EACH_SUM {
            int32_t pair;
            memcpy(&pair, work->queries + (query + q) * MAX_HEAD + 2 * i, sizeof pair);
            sum[q][v] = dot_pairs(sum[q][v], (vi)load(&work->keys[i][column + v * LANES]), splat_int(pair));
        }
    }
    work->next = next;
    float *scores = work->scores + query * work->stride + start + column;
    size_t stride = work->stride;
    EACH_SUM store(scores + q * stride + v * LANES, to_float(sum[q][v]) * load(work->key_scales + column + v * LANES));
}

/* A tree's branches have too few keys to be worth transposing. */
static void score_singly(Head keys, Span span, Workspace *work) {
    for (int at = span.from; at < span.to; at++) {
        const uint8_t *entry = entry_of(keys, span.slots[at]);
        for (int query = span.first_query; query < span.first_query + span.queries; query++) {
            vi sums = {0};
            for (int i = 0; i < keys.padded; i += 2 * LANES) sums = dot_pairs(sums, read_key(keys.bits, entry, i), (vi)load(work->queries + query * MAX_HEAD + i));
            int32_t lanes[LANES], sum = 0;
            memcpy(lanes, &sums, sizeof sums);
            for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
            work->scores[query * work->stride + at] = sum * scale_of(keys, entry);
        }
    }
}

static void score_span(Head keys, Span span, Workspace *work) {
    if ((span.to - span.from) * span.queries <= FEW_SCORES) {
        score_singly(keys, span, work);
        return;
    }
    for (int start = span.from; start < span.to; start += WIDE) {
        int count = MIN(WIDE, span.to - start), share = CEIL_DIV(count, 1 + CEIL_DIV(span.queries, TILE_QUERIES));
        if (keys.bits == 16) gather_keys(16, keys, span.slots + start, count, share, work);
        else gather_keys(8, keys, span.slots + start, count, share, work);
        EACH_TILE(span) {
#define SCORE(n)                                                                      \
    if (count > WIDE - LANES) score_tile(n, 4, keys.padded, query, start, 0, share, work); \
    else                                                                              \
        for (int column = 0; column < count; column += LANES) score_tile(n, 1, keys.padded, query, start, column, column ? 0 : share, work)
            WITH_SIZE(SCORE)
#undef SCORE
        }
    }
}

INLINE void mix_tile(int queries, int vectors, int bits, Head values, Span block, int column, int fetches, Workspace *work) {
    const float *weights = work->scores + block.first_query * work->stride;
    float *out = work->outputs + block.first_query * values.padded + column;
    vf sum[TILE_QUERIES][4];
    Upcoming next = work->next;
    EACH_SUM sum[q][v] = load(out + q * values.padded + v * LANES);
    for (int at = block.from; at < block.to; at++) {
        if (at - block.from < fetches) fetch_entry(&next);
        const uint8_t *entry = entry_of(values, block.slots[at]);
        const int8_t *from = (const int8_t *)entry + column * (bits / 8);
        __asm__("" : "+r"(from)); /* or GCC keeps an offset for each load in a register of its own */
        /* The weights are held and the values pass through one register, since the sums leave AVX2 only four. */
        vf weight[TILE_QUERIES];
        UNROLL for (int q = 0; q < queries; q++) weight[q] = splat(weights[q * work->stride + at]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vf value = bits == 16 ? load_halves(from + 2 * v * LANES) : load_bytes(from + v * LANES) * scale_of(values, entry);
            UNROLL for (int q = 0; q < queries; q++) sum[q][v] = fused(weight[q], value, sum[q][v]);
        }
    }
    work->next = next;
    EACH_SUM store(out + q * values.padded + v * LANES, sum[q][v]);
}

INLINE void mix_span(int bits, Head values, Span span, int first_column, int end_column, Workspace *work) {
    int sweeps = CEIL_DIV(span.queries, TILE_QUERIES) * CEIL_DIV(end_column - first_column, WIDE);
    for (int start = span.from; start < span.to; start += FETCH_AHEAD) EACH_TILE(span) {
        Span block = {span.slots, start, MIN(start + FETCH_AHEAD, span.to), query, size};
        int share = CEIL_DIV(block.to - start, sweeps);
        for (int column = first_column; column < end_column; column += WIDE) {
#define MIX(n)                                                                                       \
    if (LANES < 16 || end_column - column >= WIDE) mix_tile(n, 4, bits, values, block, column, share, work); \
    else mix_tile(n, 2, bits, values, block, column, share, work)
            WITH_SIZE(MIX)
#undef MIX
        }
    }
}

#undef EACH_SUM
#undef WITH_SIZE
#undef EACH_TILE

/* Turns the scores of positions [first, length) into weights, and returns their sum, with that of any sink.
 * Positions from `tile_first` up to those get the weight 0, which leaves an output's sum as it is. */
static float soften(const Op *op, float query_scale, const float *sink, float *scores, int tile_first, int first, int length) {
    int start = first / STRANDS * STRANDS;
    float before_cap = query_scale * op->constant, scale = op->cap ? 1 : before_cap;
    for (int i = first; op->cap && i < length; i += LANES) store(scores + i, capped(load(scores + i) * before_cap, op->cap));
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
    return fold(sums) + (sink ? exponential(splat(*sink - peak * scale))[0] : 0);
}

/* The op's `count` is its sliding window, or 0. Its `constant` scales the scores, and `other` has any sinks. */
INLINE int first_seen(const Pass *pass, int row) { return pass->op->count ? MAX(0, pass->positions[row] + 1 - pass->op->count) : 0; }

/* The row whose slots this one attends to: itself, unless the op's `first` says otherwise. */
INLINE int last_seen(const Pass *pass, int row) {
    if (pass->op->first == WHOLE_CHAINS) return pass->chain_ends[row];
    return pass->op->first == WHOLE_PICTURES && pass->batch->patches ? row + pass->batch->patches[row].reach : row;
}

INLINE const int32_t *seen_by(const Program *program, int row) { return program->seen + (size_t)row * program->context; }

INLINE const int32_t *seen_in_layer(const Pass *pass, int row) {
    return (pass->op->has_window_slots ? pass->program->seen_in_windows : pass->program->seen) + (size_t)row * pass->program->context;
}

/* The span that a whole tile shares, then what remains for each of its rows. */
static int spans_of(const Pass *pass, Tile tile, int group, Span *spans) {
    spans[0] = (Span){seen_in_layer(pass, tile.first), tile.shared, tile.shared, 0, tile.count * group};
    for (int i = 0; i < tile.count; i++) {
        int row = tile.first + i, first = first_seen(pass, row), last = last_seen(pass, row);
        spans[0].from = MIN(spans[0].from, first);
        spans[i + 1] = (Span){seen_in_layer(pass, last), MAX(tile.shared, first), pass->positions[last] + 1, i * group, group};
    }
    return tile.count + 1;
}

/* One key head's work for one tile. Query q is of the tile's row q / group. */
typedef struct {
    const Pass *pass;
    Tile tile;
    int head, group, queries, span_count;
    Head keys, values;
    Span spans[MAX_QUERIES + 1];
    float query_scales[MAX_QUERIES];
    Workspace work;
} Attending;

INLINE float *scores_at(const Program *program, int place) { return program->scores + place * MAX_QUERIES * SCORE_STRIDE(program->context); }

static void begin_attending(Attending *job, const Pass *pass, int task, int thread) {
    const Op *op = pass->op;
    job->pass = pass, job->tile = pass->tiles[task % pass->tile_count];
    job->head = task / pass->tile_count, job->group = op->heads / op->kv_heads, job->queries = job->tile.count * job->group;
    job->keys = head_of(pass->program, op, KEYS, job->head), job->values = head_of(pass->program, op, VALUES, job->head);
    job->span_count = spans_of(pass, job->tile, job->group, job->spans);
    job->work.stride = SCORE_STRIDE(pass->program->context), job->work.scores = scores_at(pass->program, thread);
}

/* Where a query lies in its row, and its output in that one's. */
INLINE int place_of_query(const Attending *job, int q) { return (job->head * job->group + q % job->group) * job->pass->op->head_size; }

static void round_queries(Attending *job) {
    float padded[MAX_HEAD] = {0};
    for (int q = 0; q < job->queries; q++) {
        memcpy(padded, input_row(job->pass->op, job->tile.first + q / job->group) + place_of_query(job, q), job->pass->op->head_size * sizeof(float));
        job->query_scales[q] = to_shorts(padded, job->keys.padded, job->work.queries + q * MAX_HEAD);
    }
}

/* From scores to outputs, for some of the queries and some of their columns. */
static void mix(Attending *job, int first_query, int end_query, int first_column, int end_column) {
    const Pass *pass = job->pass;
    Workspace *work = &job->work;
    float sums[MAX_QUERIES];
    for (int q = first_query; q < end_query; q++) {
        int row = job->tile.first + q / job->group;
        const float *sink = pass->op->other ? pass->op->other + job->head * job->group + q % job->group : NULL;
        sums[q] = soften(pass->op, job->query_scales[q], sink, work->scores + q * work->stride, job->spans[0].from, first_seen(pass, row), pass->positions[last_seen(pass, row)] + 1);
    }
    memset(work->outputs, 0, job->queries * job->values.padded * sizeof(float));
    for (int i = 0; i < job->span_count; i++) {
        Span span = job->spans[i];
        int end = MIN(end_query, span.first_query + span.queries);
        span.first_query = MAX(first_query, span.first_query), span.queries = end - span.first_query;
        if (span.queries <= 0) continue;
        if (job->values.bits == 16) mix_span(16, job->values, span, first_column, end_column, work);
        else mix_span(8, job->values, span, first_column, end_column, work);
    }
    for (int q = first_query; q < end_query; q++) {
        float *out = output_row(pass->op, job->tile.first + q / job->group) + place_of_query(job, q), scale = 1 / sums[q];
        for (int i = first_column; i < MIN(end_column, pass->op->head_size); i++) out[i] = work->outputs[q * job->values.padded + i] * scale;
    }
}

static void attend_task(const void *given, int task, int thread) {
    const Pass *pass = given;
    Attending job;
    begin_attending(&job, pass, task, thread);
    int goes_on = (task + 1) % pass->tile_count == 0 && job.head + 1 < pass->op->kv_heads, width = job.group * pass->op->head_size;
    Head in_order[] = {job.keys, job.values, head_of(pass->program, pass->op, KEYS, job.head + goes_on)};
    Span shared = job.spans[0];
    job.work.next = (Upcoming){in_order, in_order + (shared.from < shared.to ? 2 + goes_on : 0), shared, shared.from};
    for (int row = job.tile.first; row < job.tile.first + job.tile.count; row++) {
        for (int i = 0; i < width; i += 16) prefetch_into_l1((uintptr_t)(input_row(pass->op, row) + job.head * width + i));
        prefetch_to_write(output_row(pass->op, row) + job.head * width, width * sizeof(float));
    }
    /* Unless this head starts the thread's share, the one before it has fetched its first keys. */
    int follows = pass->tile_count == 1 && job.head > pass->op->kv_heads * thread / pass->threads;
    if (follows && shared.to - shared.from > FETCH_AHEAD) job.work.next.at += FETCH_AHEAD;
    else for (int i = 0; i < FETCH_AHEAD; i++) fetch_entry(&job.work.next);
    round_queries(&job);
    for (int i = 0; i < job.span_count; i++) score_span(job.keys, job.spans[i], &job.work);
    mix(&job, 0, job.queries, 0, job.values.padded);
}

/* Neighbouring rows share a tile while they have most of their slots in common. */
static void plan_tiles(Pass *pass) {
    const Program *program = pass->program;
    int most = MAX(1, 48 / program->largest_group);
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
