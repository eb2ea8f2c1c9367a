/* Sparse attention. In these ops the table has an indexer's key for each slot, as half floats, and `first` is the tokens
 * in a block. The slot that ends a block comes to hold the whole block's key. */
#pragma once
#include "sharing.h"

INLINE uint16_t *index_key(const Op *op, int size, int slot) { return (uint16_t *)op->table + (size_t)slot * size; }

/* Only for a row that ends a block. */
static void index_task(const Pass *pass, const Op *op, int row) {
    if ((pass->positions[row] + 1) % op->first) return;
    uint16_t *key = index_key(op, op->inputs, pass->batch->rows[row].slot);
    for (int i = 0; i < op->inputs; i += LANES) store_halves(key + i, clamp(load(input_row(op, row) + i), -65504, 65504));
}

/* The mean of the keys in the row's block, so far. */
static void pool_task(const Pass *pass, const Op *op, int row) {
    const int32_t *slots = seen_by(pass->program, row);
    int last = pass->positions[row];
    for (int i = 0; i < op->outputs; i += LANES) {
        vf sum = {0};
        for (int at = last - last % op->first; at <= last; at++) sum += load_halves(index_key(op, op->outputs, slots[at]) + i);
        store(output_row(op, row) + i, sum / (float)op->first);
    }
}

/* As its bits, which for floats of one sign are in the same order. */
static uint32_t block_score(const Op *op, const float *queries, const uint16_t *stored) {
    float key[MAX_HEAD], score = 0;
    for (int i = 0; i < op->head_size; i += LANES) store(key + i, load_halves(stored + i));
    for (int head = 0; head < op->heads; head++, queries += op->head_size) {
        vf sums[STRAND_VECTORS] = {{0}};
        for (int i = 0; i < op->head_size; i += STRANDS)
            UNROLL for (int v = 0; v < STRAND_VECTORS; v++) sums[v] = fused(load(queries + i + v * LANES), load(key + i + v * LANES), sums[v]);
        float product = fold(sums);
        score += product > 0 ? product : 0;
    }
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits;
}

INLINE int count_reaching(const uint32_t *scores, int count, uint32_t least) {
    int reaching = 0;
    for (int i = 0; i < count; i++) reaching += scores[i] >= least;
    return reaching;
}

/* The slots that a row does not attend to: whole blocks, past the budget of `count`. */
INLINE int left_out(const Op *op, int position) { return MAX(0, (position + 1) / op->first - op->count) * op->first; }

/* Lists slots as `seen` does: the best blocks', and then the unfinished one's. Of equal scores, the earlier wins. */
static void choose_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    const Program *program = pass->program;
    const int32_t *slots = seen_by(program, row);
    int32_t *chosen = (int32_t *)op->out + (size_t)row * program->context;
    int length = pass->positions[row] + 1, size = op->first, blocks = left_out(op, length - 1) ? length / size : 0;
    uint32_t *scores = (uint32_t *)scores_at(program, thread), least = 0;
    for (int block = 0; block < blocks; block++) scores[block] = block_score(op, input_row(op, row), index_key(op, op->head_size, slots[(block + 1) * size - 1]));
    for (uint32_t bit = 1u << 30; bit; bit >>= 1)
        if (count_reaching(scores, blocks, least | bit) >= op->count) least |= bit;
    int ties = op->count - count_reaching(scores, blocks, least + 1);
    for (int block = 0; block < blocks; block++)
        if (scores[block] > least || (scores[block] == least && ties-- > 0)) chosen = (int32_t *)memcpy(chosen, slots + block * size, size * sizeof *slots) + size;
    memcpy(chosen, slots + blocks * size, (length - blocks * size) * sizeof *slots);
}

/* Plain attention, as if each row had before it only the slots that `other` lists. */
static void attend_to_chosen(Pool *pool, const Pass *whole) {
    Op op = *whole->op;
    Program program = *whole->program;
    Pass pass = *whole;
    for (int row = 0; row < pass.rows; row++) pass.positions[row] -= left_out(&op, pass.positions[row]);
    program.seen = (int32_t *)op.other;
    op.first = op.count = 0, op.other = NULL;
    pass.op = &op, pass.program = &program;
    plan_tiles(&pass);
    attend(pool, &pass);
}
