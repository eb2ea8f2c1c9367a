/* Runs every kernel on fixed input of awkward sizes. A path must give the portable path's digest. */
#pragma once
#include "draft.h"
#include "pack.h"

enum { CHECK_ROWS = 83, CHECK_WORDS = 70, CHECK_HEAD = 72, CHECK_QKV = 8 * CHECK_HEAD, CHECK_WIDTH = 555 };

typedef struct {
    float numbers[CHECK_QKV * CHECK_WIDTH], x[CHECK_ROWS * CHECK_QKV], y[CHECK_ROWS * CHECK_QKV + GROUP];
    float scores[2 * MAX_QUERIES * SCORE_STRIDE(CHECK_ROWS)];
    uint8_t panels[CHECK_QKV / PANEL * CEIL_DIV(CHECK_WIDTH, GROUP) * BLOCK_BYTES(8)], cache[4 * CHECK_ROWS * 160];
    Packet packets[CHECK_ROWS * 2 * STRIP];
    int32_t seen[CHECK_ROWS * CHECK_ROWS], outputs[CHECK_ROWS];
    Row rows[CHECK_ROWS];
} Check;

static uint64_t digest_of(Pool *pool, Check *c, int bits, int rows, uint64_t digest) {
    const Op ops[] = {
        {OP_EMBED, bits, 0, CHECK_WIDTH, 0, NULL, c->x, c->panels, NULL},
        {OP_NORM, 0, CHECK_WIDTH, CHECK_WIDTH, 1e-5f, c->x, c->y, c->numbers, NULL},
        {OP_QUANTIZE, bits, CHECK_WIDTH, 0, 0, c->y, c->packets, NULL, NULL},
        {OP_LINEAR, bits, CHECK_WIDTH, CHECK_QKV, 0, c->packets, c->y, c->panels, c->x},
        {OP_ROTATE, 0, CHECK_QKV, 0, 0, c->y, NULL, c->numbers, NULL},
        {OP_STORE, bits == 4 ? 8 : 16, CHECK_QKV, 0, 0, c->y, NULL, c->cache, NULL},
        {OP_ATTEND, bits == 4 ? 8 : 16, CHECK_QKV, 4 * CHECK_HEAD, 0.01f, c->y, c->x, c->cache, NULL},
        {OP_SELECT, 0, 4 * CHECK_HEAD, 4 * CHECK_HEAD, 0, c->x, c->y, NULL, NULL},
        {OP_GATE, 0, 4 * CHECK_HEAD, 2 * CHECK_HEAD, 0, c->y, c->x, NULL, NULL},
    };
    Program program = {ops, sizeof ops / sizeof *ops, CHECK_WORDS, 4, 2, CHECK_HEAD, CHECK_ROWS, CHECK_ROWS, CHECK_ROWS, c->seen, c->scores, NULL};
    Batch batch = {c->rows, NULL, c->outputs, NULL, rows, 0, rows, 0};
    if (!sg_forward(pool, &program, &batch)) return 0;
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < 2 * CHECK_HEAD; i++) {
            uint32_t word;
            memcpy(&word, c->x + row * STRIDE(2 * CHECK_HEAD) + i, sizeof word);
            digest = scramble(digest, word);
        }
    return digest;
}

/* Returns 0 if the check could not run. */
EXPORT uint64_t sg_self_check(void) {
    Check *c = calloc(1, sizeof(Check));
    Pool *pool = sg_pool_open(2);
    uint64_t digest = 0;
    if (c && pool) {
        for (int i = 0; i < CHECK_QKV * CHECK_WIDTH; i++) c->numbers[i] = (float)(scramble(1, i) >> 40) / (1 << 23) - 1;
        for (int i = 0; i < CHECK_ROWS; i++) {
            c->rows[i] = (Row){i * 11 % CHECK_WORDS, i * 7 % CHECK_ROWS, i < 76 ? i - 1 : i - 3, 0, 0};
            c->outputs[i] = i;
        }
        for (int bits = 4; bits <= 8; bits += 2) {
            sg_pack(pool, c->numbers, CHECK_QKV, CHECK_WIDTH, bits, c->panels);
            for (int rows = 1; rows <= 7; rows++) digest = digest_of(pool, c, bits, rows < 7 ? rows : CHECK_ROWS, digest);
        }
    }
    if (pool) sg_pool_close(pool);
    free(c);
    return digest;
}
