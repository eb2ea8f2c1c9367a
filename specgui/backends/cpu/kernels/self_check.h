/* Runs every kernel on fixed input of awkward sizes. A path must give the portable path's digest. */
#pragma once
#include "draft.h"
#include "pack.h"

enum { CHECK_ROWS = 83, CHECK_WORDS = 70, CHECK_HEAD = 72, CHECK_QKV = 8 * CHECK_HEAD, CHECK_WIDTH = 555 };

typedef struct {
    float numbers[CHECK_QKV * CHECK_WIDTH], x[CHECK_ROWS * CHECK_QKV], y[CHECK_ROWS * CHECK_QKV + GROUP];
    float shares[CHECK_ROWS * GROUP], mixture[CHECK_ROWS * CHECK_QKV];
    int8_t levels[CHECK_QKV * STRIDE(CHECK_WIDTH)];
    float scores[2 * MAX_QUERIES * SCORE_STRIDE(CHECK_ROWS)];
    uint8_t panels[CHECK_QKV / PANEL * CEIL_DIV(CHECK_WIDTH, GROUP) * BLOCK_BYTES(8)], cache[4 * CHECK_ROWS * (2 * STRIDE(CHECK_HEAD) + 4)];
    Packet packets[CHECK_ROWS * 2 * STRIP];
    int32_t seen[CHECK_ROWS * CHECK_ROWS], outputs[CHECK_ROWS];
    Row rows[CHECK_ROWS];
} Check;

static uint64_t digest_of(Pool *pool, Check *c, int format, int rows, int panels_abreast, uint64_t digest) {
    int cache = format == 4 ? 8 : 16, is_fancy = !!(format & (SHIFTED | HALVED)), mixed = 4 * CHECK_HEAD;
    const Op ops[] = {
        {OP_EMBED, format, 0, CHECK_WIDTH, .constant = 3, .out = c->x, .table = c->panels},
        {OP_NORM, 0, CHECK_WIDTH, CHECK_WIDTH, .constant = 1e-5f, .source = c->x, c->y, c->numbers},
        {OP_QUANTIZE, format, CHECK_WIDTH, .source = c->y, c->packets},
        {OP_LINEAR, format, CHECK_WIDTH, CHECK_QKV, 0, CHECK_QKV, .source = c->packets, c->y, c->panels},
        {OP_ADD, 0, CHECK_QKV, CHECK_QKV, .source = c->y, c->y, c->numbers},
        {is_fancy ? OP_HEAD_NORM : OP_CAP, 0, CHECK_QKV, .constant = 1e-5f, .cap = 50, .source = c->y, .table = c->numbers},
        {OP_ROTATE, 0, CHECK_QKV, .count = CHECK_HEAD - 6 * is_fancy, .source = c->y, .table = c->numbers},
        {OP_STORE, cache, CHECK_QKV, .source = c->y, .table = c->cache},
        {OP_ATTEND, cache, CHECK_QKV, mixed, 0, 21 * is_fancy, 0.01f, 5 * is_fancy, c->y, c->x, c->cache},
        {OP_ADD, 0, 5, 5, .source = c->numbers, c->shares, c->numbers},
        {OP_ROUTE, 0, 5, mixed, 0, 2, .source = c->shares, c->mixture},
        {OP_GATHER, 0, mixed, mixed, 1, 5, .source = c->x, c->y, .other = c->shares},
        {OP_SCATTER, 0, mixed, mixed, 1, 5, .source = c->y, c->x, .other = c->shares},
        {OP_SELECT, 0, mixed, mixed, .source = c->x, c->y},
        {OP_GATE, 0, mixed, mixed / 2, 0, is_fancy, .source = c->y, c->x},
    };
    Program program = {ops, sizeof ops / sizeof *ops, CHECK_WORDS, 4, 2, CHECK_HEAD, CHECK_ROWS, CHECK_ROWS, CHECK_ROWS, c->seen, c->scores, NULL, rows % FETCH_WAYS, panels_abreast, 1};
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
        for (size_t i = 0; i < sizeof c->levels; i++) c->levels[i] = (int8_t)scramble(2, i);
#define LISTED(format) format,
        const int formats[] = {EACH_FORMAT(LISTED)};
        for (const int *format = formats; format < formats + sizeof formats / sizeof *formats; format++) {
            if (*format == 8 || *format & (SHIFTED | HALVED)) sg_pack(pool, c->numbers, c->levels, CHECK_QKV, STRIDE(CHECK_WIDTH), *format, c->panels);
            else sg_pack(pool, c->numbers, NULL, CHECK_QKV, CHECK_WIDTH, *format, c->panels);
            for (int rows = 1; rows <= 7; rows++) digest = digest_of(pool, c, *format, rows < 7 ? rows : CHECK_ROWS, 0, digest);
            for (int rows = 1; rows <= 12; rows++) digest = digest_of(pool, c, *format, rows, 1 + rows % 4, digest);
        }
    }
    if (pool) sg_pool_close(pool);
    free(c);
    return digest;
}
