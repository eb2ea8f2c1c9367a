/* A mixture of experts. Each row is copied once for each of its experts, and the copies are sorted by expert. So one
 * product serves them all, and an expert that no row chose is never read. */
#pragma once
#include "rows.h"

typedef struct {
    int32_t expert, place; /* of the row's copy */
    float weight;
} Choice;

/* `count` is the experts for each row, in all three ops. */
INLINE Choice *choices_of(const void *choices, const Op *op, int row) { return (Choice *)choices + row * op->count; }

/* Best first. Of equal scores, the first expert's is better. */
static void route_task(const Pass *pass, const Op *op, int row) {
    const float *scores = input_row(op, row);
    Choice *best = choices_of(op->out, op, row);
    for (int expert = 0; expert < op->inputs; expert++) {
        int rank = MIN(expert, op->count);
        for (; rank && scores[expert] > scores[best[rank - 1].expert]; rank--)
            if (rank < op->count) best[rank] = best[rank - 1];
        if (rank < op->count) best[rank].expert = expert;
    }
    float total = 0;
    for (int i = 0; i < op->count; i++) total += best[i].weight = exponential(splat(scores[best[i].expert] - scores[best[0].expert]))[0];
    for (int i = 0; i < op->count; i++) best[i].weight /= total;
}

static void share_out(Pass *pass) {
    Choice *choices = choices_of(pass->op->other, pass->op, 0), *end = choices + pass->rows * pass->op->count;
    int32_t counts[MAX_EXPERTS] = {0}, next[MAX_EXPERTS];
    for (Choice *choice = choices; choice < end; choice++) counts[choice->expert]++;
    pass->share_count = 0;
    for (int expert = 0, first = 0; expert < MAX_EXPERTS; first += counts[expert++])
        if (counts[expert]) pass->shares[pass->share_count++] = (Share){expert, next[expert] = first, counts[expert]};
    for (Choice *choice = choices; choice < end; choice++) choice->place = next[choice->expert]++;
}

static void gather_task(const Pass *pass, const Op *op, int row) {
    const Choice *choices = choices_of(op->other, op, row);
    for (int i = 0; i < op->count; i++) memcpy(output_row(op, choices[i].place), input_row(op, row), STRIDE(op->outputs) * sizeof(float));
}

static void scatter_task(const Pass *pass, const Op *op, int row) {
    const Choice *choices = choices_of(op->other, op, row);
    for (size_t column = 0; column < STRIDE(op->outputs); column += LANES) {
        vf sum = {0};
        for (int i = 0; i < op->count; i++) sum = fused(splat(choices[i].weight), load(input_row(op, choices[i].place) + column), sum);
        store(output_row(op, row) + column, sum);
    }
}
