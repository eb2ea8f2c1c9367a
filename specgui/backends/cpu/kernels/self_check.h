/* Runs every kernel on fixed input of awkward sizes. A path must give the portable path's digest. */
#pragma once
#include "draft.h"
#include "pack.h"

enum { CHECK_ROWS = 83, CHECK_WORDS = 70, CHECK_HEAD = 72, CHECK_QKV = 8 * CHECK_HEAD, CHECK_WIDTH = 555, CHECK_CELL = 4096 };

typedef struct {
    float numbers[CHECK_QKV * CHECK_WIDTH], x[CHECK_ROWS * CHECK_QKV], y[CHECK_ROWS * CHECK_QKV + GROUP];
    float shares[CHECK_ROWS * GROUP], mixture[2 * CHECK_ROWS * CHECK_QKV], cells[2 * CHECK_CELL], branches[2 * BRANCH_FLOATS];
    Choice choices[2 * CHECK_ROWS];
    Link links[CHECK_ROWS];
    int8_t levels[CHECK_QKV * STRIDE(CHECK_WIDTH)];
    float scores[2 * 2 * MAX_QUERIES * SCORE_STRIDE(CHECK_ROWS)];
    uint8_t panels[CHECK_QKV / PANEL * PANEL_BYTES(8, CHECK_WIDTH)], cache[4 * CHECK_ROWS * (2 * STRIDE(CHECK_HEAD) + 4)];
    Packet packets[CHECK_ROWS * 2 * STRIP];
    uint16_t index_keys[CHECK_ROWS * CHECK_QKV];
    int32_t seen[CHECK_ROWS * CHECK_ROWS], chosen[CHECK_ROWS * CHECK_ROWS], outputs[CHECK_ROWS];
    Row rows[CHECK_ROWS];
} Check;

static uint64_t digest_of(Pool *pool, Check *c, int format, int rows, int panels_abreast, uint64_t digest) {
    int cache = format == 4 ? 8 : 16, is_fancy = !!(format & (SHIFTED | HALVED)), mixed = 4 * CHECK_HEAD;
#define HEADS .heads = 4, 2, CHECK_HEAD
    const Op ops[] = {
        {OP_EMBED, format, 0, CHECK_WIDTH, .constant = 3, .out = c->x, .table = c->panels},
        {OP_NORM, 0, CHECK_WIDTH, CHECK_WIDTH, .count = CHECK_WIDTH, .constant = 1e-5f, .source = c->x, c->y, c->numbers},
        {OP_QUANTIZE, format, CHECK_WIDTH, .source = c->y, c->packets, format == 4 ? c->numbers : NULL},
        {OP_LINEAR, format, CHECK_WIDTH, CHECK_QKV, 0, CHECK_QKV, .source = c->packets, c->y, c->panels},
        {OP_ADD, 0, CHECK_QKV, CHECK_QKV, .source = c->y, c->y, c->numbers},
        {is_fancy ? OP_HEAD_NORM : OP_CAP, 0, CHECK_QKV, .constant = 1e-5f, .cap = 50, .source = c->y, .table = c->numbers, HEADS},
        {OP_ROTATE, 0, CHECK_QKV, .count = CHECK_HEAD - 6 * is_fancy, .source = c->y, .table = c->numbers, HEADS},
        {OP_STORE, cache, CHECK_QKV, .source = c->y, .table = c->cache, HEADS},
        {OP_ATTEND, cache, CHECK_QKV, mixed, 0, 21 * is_fancy, 0.01f, 5 * is_fancy, c->y, c->x, c->cache, is_fancy ? c->numbers : NULL, HEADS},
        {OP_INDEX, 0, mixed, 0, 1, .source = c->x, .table = c->index_keys},
        {OP_POOL, 0, 0, mixed, 3, .out = c->mixture, .table = c->index_keys},
        {OP_CHOOSE, 0, mixed, 0, 3, 4, .source = c->mixture, c->chosen, c->index_keys, .heads = 3, 1, mixed / 3},
        {OP_ATTEND_CHOSEN, cache, CHECK_QKV, mixed, 3, 4, 0.01f, 0, c->y, c->mixture, c->cache, (float *)c->chosen, HEADS},
        {OP_ADD, 0, mixed, mixed, .source = c->x, c->x, .other = c->mixture},
        {OP_ADD, 0, 5, 5, .source = c->numbers, c->shares, c->numbers},
        {OP_ROUTE, 0, 5, 0, 0, 2, .source = c->shares, c->choices},
        {OP_GATHER, 0, mixed, mixed, 0, 2, .source = c->x, c->mixture, .other = (float *)c->choices},
        {OP_ADD, 0, mixed, mixed, .source = c->mixture, c->mixture, c->numbers, .stride = 4 * mixed},
        {OP_SCATTER, 0, mixed, mixed, 0, 2, .source = c->mixture, c->x, .other = (float *)c->choices},
        {OP_CONVOLVE, 0, mixed, 128, SILU, 4, .source = c->x, c->y, c->cells, c->numbers, .stride = 4 * CHECK_CELL},
        {OP_DELTA_RULE, 0, 128, 64, 0, 32, .source = c->y, c->mixture, c->cells + 384, c->numbers, c->numbers, 4 * CHECK_CELL, 2, 1, 32},
        {OP_COPY, 0, 64, mixed, .source = c->mixture, c->x},
        {OP_SELECT, 0, mixed, mixed, .source = c->x, c->y},
        {OP_GATE, 0, mixed, mixed / 2, 0, SILU + rows % 3, .source = c->y, c->x},
    };
#undef HEADS
    Program program = {ops, sizeof ops / sizeof *ops, CHECK_WORDS, 2, 2, CHECK_ROWS, CHECK_ROWS, CHECK_ROWS, c->seen, c->scores, NULL, c->branches, NULL, NULL, rows % FETCH_WAYS, panels_abreast, 1};
    Batch batch = {c->rows, NULL, c->outputs, NULL, rows, 0, rows, 0, c->links};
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
            c->links[i] = (Link){c->rows[i].parent, 0, i == 4 ? 0 : i == 2 ? 1 : -1};
            c->outputs[i] = i;
        }
        for (size_t i = 0; i < sizeof c->levels; i++) c->levels[i] = (int8_t)scramble(2, i);
#define LISTED(format) format,
        const int formats[] = {EACH_FORMAT(LISTED)};
        for (const int *format = formats; format < formats + sizeof formats / sizeof *formats; format++) {
            if (*format == 8 || *format & (SHIFTED | HALVED | TABLED)) sg_pack(pool, c->numbers, c->levels, NULL, CHECK_QKV, STRIDE(CHECK_WIDTH), *format, c->panels);
            else sg_pack(pool, c->numbers, NULL, NULL, CHECK_QKV, CHECK_WIDTH, *format, c->panels);
            for (int rows = 1; rows <= 7; rows++) digest = digest_of(pool, c, *format, rows < 7 ? rows : CHECK_ROWS, 0, digest);
            for (int rows = 1; rows <= 12; rows++) digest = digest_of(pool, c, *format, rows, 1 + rows % 4, digest);
        }
    }
    if (pool) sg_pool_close(pool);
    free(c);
    return digest;
}
