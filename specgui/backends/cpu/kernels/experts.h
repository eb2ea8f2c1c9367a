/* A mixture of experts. Each expert in turn gathers its rows, runs on them alone, and adds its share.
 * An expert that no row chose is never read. */
#pragma once
#include "rows.h"

/* Turns scores, in place, into shares for the best `count` experts and 0 for the rest. Clears `out`. */
static void route_task(const Pass *pass, const Op *op, int row) {
    float *scores = input_row(op, row), shares[MAX_EXPERTS] = {0}, peak = 0, total = 0;
    for (int taken = 0; taken < op->count; taken++) {
        int best = -1;
        for (int i = 0; i < op->inputs; i++)
            if (!shares[i] && (best < 0 || scores[i] > scores[best])) best = i;
        if (!taken) peak = scores[best];
        total += shares[best] = exponential(splat(scores[best] - peak))[0];
    }
    for (int i = 0; i < op->inputs; i++) scores[i] = shares[i] / total;
    memset(output_row(op, row), 0, STRIDE(op->outputs) * sizeof(float));
}

/* `first` is the expert, out of `count`. */
INLINE float share_of(const Op *op, int row) { return op->other[row * STRIDE(op->count) + op->first]; }

static int list_routed(Pass *pass) {
    int count = 0;
    for (int row = 0; row < pass->rows; row++)
        if (share_of(pass->op, row) != 0) pass->routed[count++] = row;
    return count;
}

static void gather_task(const Pass *pass, const Op *op, int row) {
    memcpy(output_row(op, row), input_row(op, pass->routed[row]), STRIDE(op->outputs) * sizeof(float));
}

static void scatter_task(const Pass *pass, const Op *op, int row) {
    const float *in = input_row(op, row);
    float *out = output_row(op, pass->routed[row]);
    vf share = splat(share_of(op, pass->routed[row]));
    for (size_t i = 0; i < STRIDE(op->outputs); i += LANES) store(out + i, fused(share, load(in + i), load(out + i)));
}
