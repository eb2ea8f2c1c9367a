/* The matrix product for a few rows, over several distant panels at once, a block of each in turn.
 *
 * Some cores read several streams much faster than one, provided that each is fetched only just ahead of its use. */
#pragma once
#include "linear.h"

enum { MOST_PANELS_ABREAST = 8 };

/* The rows make one tile, or two where there are only 16 registers. */
enum { TALLEST_TILE = LANES == 8 ? 6 : MOST_TILE_ROWS };

/* Tall tiles compile slowly, so only the usual formats have them. */
INLINE int most_rows_abreast(int format) {
    return format & BOUNDED ? ROWS_ABREAST : MIN(ROWS_ABREAST, format == 8 || format == 6 || format & HALVED ? TALLEST_TILE : TILE_ROWS);
}

typedef struct {
    int count, blocks, lead;
    const uint8_t *panels[MOST_PANELS_ABREAST];
    _Alignas(64) Totals totals[MOST_PANELS_ABREAST][MOST_TILE_ROWS];
} Abreast;

INLINE void multiply_abreast(int format, int rows, Abreast *work, void *packets) {
    const int bytes = BLOCK_BYTES(format), columns = vectors_for(rows) * LANES, sweeps = PANEL / columns, count = work->count;
    const int share = bytes / 64 / sweeps, spare = bytes / 64 % sweeps; /* lines to fetch: for a sweep, and left over */
    const int lower = rows > TALLEST_TILE ? rows / 2 : 0, lower_share = lower ? share / 2 : 0; /* the second tile's rows and lines */
    /* The lines to fetch during the first block: one of each panel in turn, `lead` blocks ahead of that panel's use. */
    uintptr_t order[MOST_PANELS_ABREAST * BLOCK_BYTES(4 | SHIFTED) / 64];
    for (int i = 0; i < count; i++) {
        uintptr_t first = (uintptr_t)work->panels[i] + UNIT_BYTES + work->lead * bytes - i * ROUND_UP(bytes / count, 64);
        for (int line = 0; line < bytes / 64; line++) order[line * count + i] = first + 64 * line;
    }
    for (int taken = 0; taken < work->blocks; taken++) {
        const Packet *inputs = packet_at(packets, rows, 0, taken * BLOCK_GROUPS(format));
        const uintptr_t *lines = order, done = (size_t)taken * bytes;
        LOOP for (int i = 0; i < count; i++) {
            /* The inputs of a tall tile outgrow the L1 cache, and a miss would queue behind the weights. */
            for (int row = i; rows > TILE_ROWS && row < rows; row += count) prefetch_into_l1((uintptr_t)packet_at(packets, rows, row, MIN(taken + 1, work->blocks - 1) * BLOCK_GROUPS(format)) + sizeof(Packet) - 1);
            UNROLL for (int line = 0; line < spare; line++) prefetch_into_l1(*lines++ + done);
            LOOP for (int column = 0; column < PANEL; column += columns, lines += share) {
                __asm__ volatile("" : "+r"(inputs)); /* or GCC spreads the inputs once, and keeps them on the stack */
                Strip block = {work->panels[i] + UNIT_BYTES + done, done, .count = 1, .lines = lines};
                multiply_tile(format, rows - lower, ABREAST, share - lower_share, &block, column, inputs, work->totals[i]);
                if (!lower) continue;
                __asm__ volatile("" ::: "memory"); /* or GCC keeps the weights for the second tile, on the stack */
                block.lines += share - lower_share;
                multiply_tile(format, lower, ABREAST, lower_share, &block, column, inputs + (rows - lower) * STRIP, work->totals[i] + rows - lower);
            }
        }
    }
}

/* Constant arguments unroll a tile into registers. One function for all sizes would take far longer to compile. */
#define EACH_SIZE(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#define FORMAT(f) \
    if (format == (f) && rows <= most_rows_abreast(f)) multiply_abreast(f, MIN(rows, MOST_TILE_ROWS), work, packets);
#define DEFINE(n) \
    static void multiply_abreast_##n(int format, Abreast *work, void *packets) { const int rows = n; EACH_FORMAT(FORMAT) }
#define LIST(n) multiply_abreast_##n,
EACH_SIZE(DEFINE)
static void (*const multipliers_abreast[])(int, Abreast *, void *) = {EACH_SIZE(LIST)};
#undef LIST
#undef DEFINE
#undef FORMAT
#undef EACH_SIZE

/* Fewer than wanted, if a thread would otherwise be left without a task. */
INLINE int panels_abreast(const Pass *pass) {
    int wanted = MIN(pass->program->panels_abreast, MOST_PANELS_ABREAST);
    return MAX(1, MIN(wanted, MIN(panel_count(pass), pass->share_count * panel_count(pass) / (2 * pass->threads))));
}

/* For each expert. The panels that are left over come last, and go singly. */
INLINE int abreast_task_count(const Pass *pass) { return panel_count(pass) / panels_abreast(pass) + panel_count(pass) % panels_abreast(pass); }

static void abreast_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int count = panels_abreast(pass), gap = panel_count(pass) / count, tasks = abreast_task_count(pass);
    Share share = pass->shares[task / tasks];
    int rows = share.count;
    task %= tasks;
    if (task >= gap) {
        multiply_panel(pass, share, task + gap * (count - 1));
        return;
    }
    if (!ROWS_ABREAST || rows > most_rows_abreast(op->format)) { /* an expert that is busier than the others */
        for (int i = 0; i < count; i++) multiply_panel(pass, share, task * count + i);
        return;
    }
    Abreast work;
    work.count = count, work.blocks = BLOCK_COUNT(op->format, op->inputs), work.lead = pass->program->lead_abreast;
    for (int i = 0; i < count; i++) {
        work.panels[i] = panel_of(pass, share, task + i * gap);
        memset(work.totals[i], 0, rows * sizeof work.totals[i][0]);
        for (int row = 0; row < rows; row++) prefetch_to_write(output_of(op, share.first + row, task + i * gap), sizeof(Totals));
    }
    multipliers_abreast[rows - 1](op->format, &work, packets_of(op->source, op->inputs, share));
    for (int i = 0; i < count; i++) write_totals(op, share, task + i * gap, work.panels[i], work.totals[i]);
}
