/* The operations that work on one row at a time. */
#pragma once
#include "vector.h"

INLINE float *input_row(const Op *op, int row) { return (float *)op->source + row * STRIDE(op->inputs); }
INLINE float *output_row(const Op *op, int row) { return (float *)op->out + row * STRIDE(op->outputs); }

INLINE Share share_of(const Pass *pass, int row) {
    int low = 0, high = pass->share_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (pass->shares[middle].first <= row) low = middle;
        else high = middle - 1;
    }
    return pass->shares[low];
}

INLINE const uint8_t *weights_of(const Op *op, Share share) { return (const uint8_t *)op->table + share.expert * op->stride; }

/* Embeddings are stored as panels too, so that a tied output head costs no memory. `constant` scales them. */
static void embed_task(const Pass *pass, const Op *op, int row) {
    int token = pass->batch->rows[row].token, lane = token % LANES, column = token % PANEL - lane, format = op->format;
    const uint8_t *panel = (const uint8_t *)op->table + token / PANEL * PANEL_BYTES(format, op->outputs);
    const int steps = BLOCK_GROUPS(format) * GROUP / 4;
    float *out = output_row(op, row), unit = load_units(panel, column)[lane];
    for (size_t taken = 0; taken < STRIDE(op->outputs) / 4; taken++) {
        const uint8_t *block = panel + UNIT_BYTES + taken / steps * BLOCK_BYTES(format);
        int step = taken % steps, half = step >= steps / 2;
        const int16_t *own = (const int16_t *)block + (HAS_HALVES(format) ? 2 * (token % PANEL) + half : token % PANEL);
        float scale = unit * own[0], shift = format & SHIFTED ? unit * own[BLOCK_GROUPS(format) * PANEL] : 0;
        vu words[2];
        for (int i = 0; i < 2; i++) words[i] = (vu)unpack(format, block, column, step % (steps / 2) + i * steps / 2);
        if (HAS_HALVES(format)) zip_halves(words, words + 1); /* which undoes itself */
        for (int i = 0; i < 4; i++) *out++ = (scale * ((int)(words[half][lane] >> 8 * i & 255) - ZERO_POINT(format)) + shift) * op->constant;
    }
}

static void patch_task(const Pass *pass, const Op *op, int row) {
    int at = pass->batch->patches ? pass->batch->patches[row].embedding : -1;
    if (at >= 0) memcpy(input_row(op, row), pass->batch->embeddings + (size_t)at * op->inputs, op->inputs * sizeof(float));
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

/* Of each `count` values: the whole row, or whole groups. `constant` is the epsilon. With `first`, each has its own weights. */
static void norm_task(const Pass *pass, const Op *op, int row) {
    for (int start = 0; start < op->outputs; start += op->count) {
        const float *in = input_row(op, row) + start, *weights = (const float *)op->table + op->first * start;
        float *out = output_row(op, row) + start, scale = inverse_rms(in, op->count, op->constant);
        for (size_t i = 0; i < STRIDE(op->count); i += LANES) store(out + i, load(in + i) * scale * load(weights + i));
    }
}

/* The same, in place, on each query and key head. The table has the queries' weights, then the keys'.
 * With `first`, the values' heads are normed too, with no weights. */
static void head_norm_task(const Pass *pass, const Op *op, int row) {
    int size = op->head_size, weighted = op->heads + op->kv_heads;
    float padded[MAX_HEAD] = {0};
    for (int head = 0; head < weighted + op->first * op->kv_heads; head++) {
        const float *weights = (const float *)op->table + (head < op->heads ? 0 : size);
        float *values = input_row(op, row) + head * size;
        float scale = inverse_rms(memcpy(padded, values, size * sizeof(float)), size, op->constant);
        if (head < weighted) for (int i = 0; i < size; i++) values[i] = padded[i] * scale * weights[i];
        else for (int i = 0; i < size; i++) values[i] = padded[i] * scale;
    }
}

/* RoPE, in place, on the first `count` values of each query and key head.
 * The table has each position's cosines, then sines. The queries' start `first` values further on.
 * If RoPE has axes, `other` has each pair's. */
static void rotate_task(const Pass *pass, const Op *op, int row) {
    int half = op->count / 2;
    const float *angles = (const float *)op->table + (size_t)pass->positions[row] * (op->count + op->first);
    float mixed[2 * MAX_HEAD];
    if (op->other && pass->batch->patches) {
        const int32_t *axes = (const int32_t *)op->other, *offsets = pass->batch->patches[row].offsets, width = op->count + op->first;
        for (int i = 0; i < width; i++) mixed[i] = angles[(ptrdiff_t)offsets[axes[i % half]] * width + i];
        angles = mixed;
    }
    for (int head = 0; head < op->heads + op->kv_heads; head++) {
        const float *cosines = angles + (head < op->heads ? op->first : 0), *sines = cosines + half;
        float *restrict low = input_row(op, row) + head * op->head_size, *restrict high = low + half;
        for (int i = 0; i < half; i++) {
            float a = low[i], b = high[i];
            low[i] = a * cosines[i] - b * sines[i];
            high[i] = b * cosines[i] + a * sines[i];
        }
    }
}

/* The input has the gates, then the values. `count` is the activation. */
static void gate_task(const Pass *pass, const Op *op, int row) {
    const float *gates = input_row(op, row), *values = gates + op->outputs;
    float *out = output_row(op, row);
    for (int i = 0; i < op->outputs; i += LANES) {
        prefetch_into_l1((uintptr_t)(gates + i) + 1024), prefetch_into_l1((uintptr_t)(values + i) + 1024);
        vf value = op->count == CLAMPED ? clamp(load(values + i), -7, 7) + 1 : load(values + i);
        store(out + i, activated(op->count, load(gates + i)) * value);
    }
}

/* By the activation `count` of `other`, whose rows have `first` values: one for each of ours, or for each stretch. */
static void multiply_task(const Pass *pass, const Op *op, int row) {
    const float *in = input_row(op, row), *factors = op->other + row * STRIDE(op->first);
    float *out = output_row(op, row);
    int stretch = op->inputs / op->first;
    if (stretch == 1) for (int i = 0; i < op->inputs; i += LANES) store(out + i, load(in + i) * activated(op->count, load(factors + i)));
    else for (int each = 0; each < op->first; each++) {
        float factor = activated(op->count, splat(factors[each]))[0];
        for (int i = each * stretch; i < (each + 1) * stretch; i++) out[i] = in[i] * factor;
    }
}

/* By the table's one value, or else by `constant`. */
static void scale_task(const Pass *pass, const Op *op, int row) {
    float factor = op->table ? *(const float *)op->table : op->constant;
    for (int i = 0; i < op->inputs; i += LANES) store(output_row(op, row) + i, load(input_row(op, row) + i) * factor);
}

/* The table has `count` runs to copy, each a start and a length. */
static void columns_task(const Pass *pass, const Op *op, int row) {
    const int32_t *run = op->table;
    float *out = output_row(op, row);
    for (int i = 0; i < op->count; i++, out += run[1], run += 2)
        if (run[1] == 1) *out = input_row(op, row)[run[0]]; /* a permutation has thousands */
        else memcpy(out, input_row(op, row) + run[0], run[1] * sizeof(float));
}

/* Adds the table, as a bias, or else the same row of `other`. */
static void add_task(const Pass *pass, const Op *op, int row) {
    const float *in = input_row(op, row), *added = op->table ? (const float *)weights_of(op, share_of(pass, row)) : op->other + row * STRIDE(op->outputs);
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
