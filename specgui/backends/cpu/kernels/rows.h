/* The operations that work on one row at a time. */
#pragma once
#include "vector.h"

INLINE float *input_row(const Op *op, int row) { return (float *)op->in + row * STRIDE(op->inputs); }
INLINE float *output_row(const Op *op, int row) { return (float *)op->out + row * STRIDE(op->width); }

/* Embeddings are stored as panels too, so that a tied output head costs no memory. */
static void embed_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int token = pass->batch->rows[row].token, lane = token % PANEL, bits = op->bits;
    int groups = CEIL_DIV(op->width, GROUP);
    const uint8_t *block = (const uint8_t *)op->table + (size_t)(token / PANEL) * groups * BLOCK_BYTES(bits);
    float *out = output_row(op, row);
    for (int group = 0; group < groups; group++, block += BLOCK_BYTES(bits)) {
        float scale = load_halves(block + lane / LANES * LANES * 2)[lane % LANES];
        for (int step = 0; step < GROUP / 4; step++) {
            uint32_t four = unpack(bits, block, lane / LANES * LANES, step)[lane % LANES];
            for (int i = 0; i < 4; i++) *out++ = scale * ((int)(four >> 8 * i & 255) - ZERO_POINT(bits));
        }
    }
}

static void norm_task(const void *job, int row, int thread) {
    const Op *op = ((const Pass *)job)->op;
    const float *in = input_row(op, row), *weights = op->table;
    float *out = output_row(op, row);
    vf squares[STRAND_VECTORS] = {{0}};
    for (size_t i = 0; i < STRIDE(op->width); i += STRANDS)
        UNROLL for (int v = 0; v < STRAND_VECTORS; v++) {
            vf x = load(in + i + v * LANES);
            squares[v] = fused(x, x, squares[v]);
        }
    float scale = 1 / sqrtf(fold(squares) / op->width + op->constant);
    for (size_t i = 0; i < STRIDE(op->width); i += LANES) store(out + i, load(in + i) * scale * load(weights + i));
}

/* RoPE, in place, on the query and key heads. The table has each position's cosines, then sines. */
static void rotate_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Program *program = pass->program;
    int half = program->head_size / 2;
    const float *cosines = (const float *)pass->op->table + (size_t)pass->positions[row] * 2 * half, *sines = cosines + half;
    for (int head = 0; head < program->heads + program->kv_heads; head++) {
        float *restrict low = input_row(pass->op, row) + head * 2 * half, *restrict high = low + half;
        for (int i = 0; i < half; i++) {
            float a = low[i], b = high[i];
            low[i] = a * cosines[i] - b * sines[i];
            high[i] = b * cosines[i] + a * sines[i];
        }
    }
}

/* SwiGLU. The input has the gates, then the values. */
static void gate_task(const void *job, int row, int thread) {
    const Op *op = ((const Pass *)job)->op;
    const float *gates = input_row(op, row), *values = gates + op->width;
    float *out = output_row(op, row);
    for (int i = 0; i < op->width; i += LANES) {
        vf gate = load(gates + i);
        store(out + i, gate / (1 + exponential(-gate)) * load(values + i));
    }
}

static void select_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    memcpy(output_row(op, row), input_row(op, pass->batch->outputs[row]), STRIDE(op->width) * sizeof(float));
}
