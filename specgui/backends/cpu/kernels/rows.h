/* The operations that work on one row at a time. */
#pragma once
#include "vector.h"

INLINE float *input_row(const Op *op, int row) { return (float *)op->source + row * STRIDE(op->inputs); }
INLINE float *output_row(const Op *op, int row) { return (float *)op->out + row * STRIDE(op->outputs); }

/* Embeddings are stored as panels too, so that a tied output head costs no memory. `constant` scales them. */
static void embed_task(const Pass *pass, const Op *op, int row) {
    int token = pass->batch->rows[row].token, lane = token % LANES, column = token % PANEL - lane, format = op->format;
    int groups = CEIL_DIV(op->outputs, GROUP);
    const uint8_t *block = (const uint8_t *)op->table + (size_t)(token / PANEL) * groups * BLOCK_BYTES(format);
    float *out = output_row(op, row);
    for (int group = 0; group < groups; group++, block += BLOCK_BYTES(format))
        for (int step = 0; step < GROUP / 4; step++) {
            float scale = load_halves(block + 2 * (format & HALVED && step >= 4 ? PANEL + column : column))[lane];
            float shift = format & SHIFTED ? load_halves(block + 2 * (PANEL + column))[lane] : 0;
            uint32_t four = unpack(format, block, column, step)[lane];
            for (int i = 0; i < 4; i++) *out++ = (scale * ((int)(four >> 8 * i & 255) - ZERO_POINT(format)) + shift) * op->constant;
        }
}

/* `in` has zeros after its `width` values, to the end of a group. */
INLINE float inverse_rms(const float *in, int width, float epsilon) {
    vf squares[STRAND_VECTORS] = {{0}};
    for (size_t i = 0; i < STRIDE(width); i += STRANDS)
        UNROLL for (int v = 0; v < STRAND_VECTORS; v++) {
            vf x = load(in + i + v * LANES);
            squares[v] = fused(x, x, squares[v]);
        }
    return 1 / sqrtf(fold(squares) / width + epsilon);
}

/* `constant` is the epsilon. */
static void norm_task(const Pass *pass, const Op *op, int row) {
    const float *in = input_row(op, row), *weights = op->table;
    float *out = output_row(op, row), scale = inverse_rms(in, op->outputs, op->constant);
    for (size_t i = 0; i < STRIDE(op->outputs); i += LANES) store(out + i, load(in + i) * scale * load(weights + i));
}

/* The same, in place, on each query and key head. The table has the queries' weights, then the keys'. */
static void head_norm_task(const Pass *pass, const Op *op, int row) {
    int size = pass->program->head_size, queries = pass->program->heads;
    float padded[MAX_HEAD] = {0};
    for (int head = 0; head < queries + pass->program->kv_heads; head++) {
        const float *weights = (const float *)op->table + (head < queries ? 0 : size);
        float *values = input_row(op, row) + head * size;
        float scale = inverse_rms(memcpy(padded, values, size * sizeof(float)), size, op->constant);
        for (int i = 0; i < size; i++) values[i] = padded[i] * scale * weights[i];
    }
}

/* RoPE, in place, on the first `count` values of each query and key head.
 * The table has each position's cosines, then sines. */
static void rotate_task(const Pass *pass, const Op *op, int row) {
    const Program *program = pass->program;
    int half = op->count / 2;
    const float *cosines = (const float *)op->table + (size_t)pass->positions[row] * 2 * half, *sines = cosines + half;
    for (int head = 0; head < program->heads + program->kv_heads; head++) {
        float *restrict low = input_row(op, row) + head * program->head_size, *restrict high = low + half;
        for (int i = 0; i < half; i++) {
            float a = low[i], b = high[i];
            low[i] = a * cosines[i] - b * sines[i];
            high[i] = b * cosines[i] + a * sines[i];
        }
    }
}

/* The input has the gates, then the values. SiLU, or if `count` is 1, GELU in its tanh form. */
static void gate_task(const Pass *pass, const Op *op, int row) {
    const float *gates = input_row(op, row), *values = gates + op->outputs;
    float *out = output_row(op, row);
    for (int i = 0; i < op->outputs; i += LANES) {
        prefetch_into_l1((uintptr_t)(gates + i) + 1024), prefetch_into_l1((uintptr_t)(values + i) + 1024);
        vf gate = load(gates + i), odds = op->count ? gate * (1.59576912f + 0.0713548163f * gate * gate) : gate;
        store(out + i, gate / (1 + exponential(-odds)) * load(values + i));
    }
}

/* Adds the table, as a bias, or else the same row of `other`. */
static void add_task(const Pass *pass, const Op *op, int row) {
    const float *in = input_row(op, row), *added = op->table ? op->table : op->other + row * STRIDE(op->outputs);
    for (size_t i = 0; i < STRIDE(op->outputs); i += LANES) store(output_row(op, row) + i, load(in + i) + load(added + i));
}

static void cap_task(const Pass *pass, const Op *op, int row) {
    float *values = input_row(op, row);
    for (int i = 0; i < op->inputs; i += LANES) store(values + i, capped(load(values + i), op->cap));
}

static void select_task(const Pass *pass, const Op *op, int row) {
    memcpy(output_row(op, row), input_row(op, pass->batch->outputs[row]), STRIDE(op->outputs) * sizeof(float));
}

/* Into the output from its column `first`. */
static void copy_task(const Pass *pass, const Op *op, int row) {
    memcpy(output_row(op, row) + op->first, input_row(op, row), op->inputs * sizeof(float));
}

/* Into the row's slot, as bfloat16: a residual stream can overflow half floats. */
static void keep_task(const Pass *pass, const Op *op, int row) {
    uint16_t *kept = (uint16_t *)op->table + (size_t)pass->batch->rows[row].slot * op->inputs;
    for (int i = 0; i < op->inputs; i++) {
        uint32_t bits;
        memcpy(&bits, input_row(op, row) + i, sizeof bits);
        kept[i] = (uint16_t)((bits + 0x8000) >> 16);
    }
}
