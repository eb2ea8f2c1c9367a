/* Shares attention out among the threads.
 *
 * A few rows over a few key heads make fewer tasks than there are threads. Each is then done in pieces, in two rounds: its scores by stretches
 * of positions, and its outputs by columns and by queries. No sum is cut, so no bit changes. */
#pragma once
#include "attention.h"
#include "pool.h"

enum { WORTH_PIECES = 512 }; /* positions; with fewer, a second round costs more than it saves */

typedef struct {
    const Pass *pass;
    int stretches, columns, query_sets; /* `columns` in one piece */
} Pieces;

/* Each thread has a place for scores, and after those each task has one. */
INLINE float *raw_scores(const Pass *pass, int task) { return scores_at(pass->program, pass->threads + task); }

INLINE void start_fetching(Workspace *work, const Head *head, Span span) {
    work->next = (Upcoming){head, head + (span.from < span.to), span, span.from};
    for (int i = 0; i < FETCH_AHEAD; i++) fetch_entry(&work->next);
}

static void score_piece(const void *given, int piece, int thread) {
    const Pieces *pieces = given;
    int task = piece / pieces->stretches, stretch = piece % pieces->stretches;
    Attending job;
    begin_attending(&job, pieces->pass, task, thread);
    job.work.scores = raw_scores(job.pass, task);
    /* Scores are stored in whole vectors. So only the last stretch may end within one, and the rows' own follow it. */
    Span span = job.spans[0];
    int blocks = MAX(0, span.to - span.from) / WIDE, is_last = stretch == pieces->stretches - 1;
    if (!is_last) span.to = span.from + blocks * (stretch + 1) / pieces->stretches * WIDE;
    span.from += blocks * stretch / pieces->stretches * WIDE;
    start_fetching(&job.work, &job.keys, span);
    round_queries(&job);
    score_span(job.keys, span, &job.work);
    for (int i = 1; is_last && i < job.span_count; i++) score_span(job.keys, job.spans[i], &job.work);
}

static void mix_piece(const void *given, int piece, int thread) {
    const Pieces *pieces = given;
    const Pass *pass = pieces->pass;
    int across = CEIL_DIV(pass->op->head_size, pieces->columns), task = piece / across / pieces->query_sets, set = piece / across % pieces->query_sets;
    Attending job;
    begin_attending(&job, pass, task, thread);
    int first_query = job.queries * set / pieces->query_sets, end_query = job.queries * (set + 1) / pieces->query_sets;
    int first_column = piece % across * pieces->columns, end_column = MIN(job.values.padded, first_column + pieces->columns);
    Head wanted = job.values;
    wanted.entries += first_column * wanted.bits / 8, wanted.fetched = (end_column - first_column) * wanted.bits / 8;
    start_fetching(&job.work, &wanted, job.spans[0]);
    round_queries(&job);
    for (int q = first_query; q < end_query; q++) { /* a copy, since other pieces turn the same scores into weights */
        int row = job.tile.first + q / job.group, first = first_seen(pass, row);
        size_t at = q * job.work.stride + first;
        memcpy(job.work.scores + at, raw_scores(pass, task) + at, (pass->positions[last_seen(pass, row)] + 1 - first) * sizeof(float));
    }
    mix(&job, first_query, end_query, first_column, end_column);
}

static void attend(Pool *pool, const Pass *pass) {
    const Op *op = pass->op;
    int tasks = pass->tile_count * op->kv_heads, length = pass->positions[0] + 1 - first_seen(pass, 0);
    if (tasks >= pass->threads || length < WORTH_PIECES) {
        run_parallel(pool, attend_task, pass, tasks);
        return;
    }
    int wanted = CEIL_DIV(2 * pass->threads, tasks), groups = CEIL_DIV(op->head_size, GROUP), columns = CEIL_DIV(groups, wanted) * GROUP;
    int across = CEIL_DIV(op->head_size, columns), queries = pass->tiles[0].count * op->heads / op->kv_heads;
    Pieces pieces = {pass, wanted, columns, MIN(queries, CEIL_DIV(pass->threads, tasks * across))};
    run_parallel(pool, score_piece, &pieces, tasks * pieces.stretches);
    run_parallel(pool, mix_piece, &pieces, tasks * across * pieces.query_sets);
}
