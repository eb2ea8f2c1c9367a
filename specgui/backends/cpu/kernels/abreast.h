/* The matrix product for a few rows, over several distant panels at once, a block of each in turn.
 *
 * Some cores read several streams much faster than one, provided that each is fetched only just ahead of its use. */
#pragma once
#include "linear.h"

/* A second tile of rows gains nothing. Narrow vectors are spared the time that all this takes to compile. */
enum { MOST_ROWS_ABREAST = LANES > 4 ? 5 : 0 };

INLINE void multiply_abreast(int format, int rows, const uint8_t *const panels[ABREAST], int groups, void *packets, float (*totals)[TILE_ROWS][PANEL]) {
    const int bytes = BLOCK_BYTES(format), columns = vectors_for(rows) * LANES, sweeps = ABREAST * PANEL / columns;
    const int share = bytes / 64 / sweeps, spare = bytes / 64 % sweeps; /* lines of each stream: for a sweep, and left over */
    uintptr_t streams[ABREAST], fetch = 0;
    /* Each is fetched about one block ahead of its own turn. */
    for (int i = 0; i < ABREAST; i++) streams[i] = (uintptr_t)panels[i] + bytes - i * ROUND_UP(bytes / ABREAST, 64);
    for (int group = 0; group < groups; group++) {
        const Packet *inputs = packet_at(packets, rows, 0, group);
        UNROLL for (int line = 0; line < spare; line++, fetch += 64)
            UNROLL for (int i = 0; i < ABREAST; i++) prefetch_into_l1(streams[i] + fetch);
        LOOP for (int i = 0; i < ABREAST; i++)
            LOOP for (int column = 0; column < PANEL; column += columns, fetch += 64 * share) {
                __asm__ volatile("" : "+r"(inputs)); /* or GCC spreads the inputs once, and keeps them on the stack */
                Strip block = {panels[i] + (size_t)group * bytes, fetch, .groups = 1, .streams = streams};
                multiply_tile(format, rows, ABREAST * share, &block, column, inputs, totals[i]);
            }
    }
}

/* The panels that are left over come last, and go singly. */
INLINE int abreast_task_count(const Pass *pass) { return panel_count(pass) / ABREAST + panel_count(pass) % ABREAST; }

static void abreast_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int gap = panel_count(pass) / ABREAST, rows = pass->rows, groups = CEIL_DIV(op->inputs, GROUP);
    if (task >= gap) {
        linear_task(job, task + gap * (ABREAST - 1), thread);
        return;
    }
    const uint8_t *panels[ABREAST];
    for (int i = 0; i < ABREAST; i++) panels[i] = (const uint8_t *)op->table + (size_t)panel_at(pass, task + i * gap) * groups * BLOCK_BYTES(op->format);
    _Alignas(64) float totals[ABREAST][TILE_ROWS][PANEL] = {{{0}}};
#define SIZE(f, n) \
    if (n <= MOST_ROWS_ABREAST && rows == n) multiply_abreast(f, MIN(n, TILE_ROWS), panels, groups, op->in, totals);
#define FORMAT(f) \
    case f: SIZE(f, 1) SIZE(f, 2) SIZE(f, 3) SIZE(f, 4) SIZE(f, 5) break;
    switch (op->format) { EACH_FORMAT(FORMAT) }
#undef FORMAT
#undef SIZE
    for (int i = 0; i < ABREAST; i++)
        for (int row = 0; row < rows; row++)
            memcpy((float *)op->out + row * STRIDE(op->width) + op->first + (task + i * gap) * PANEL, totals[i][row], sizeof totals[i][row]);
}
