/* Recurrent layers. A row's state follows from its parent's by one fixed sequence of sums, so it does not matter whether
 * that was in the same pass, in a tree, or in a cell. In these ops the table has the cells, `stride` bytes apart. */
#pragma once
#include "rows.h"

INLINE float *cell_of(const Op *op, int cell) { return (float *)((uint8_t *)op->table + cell * op->stride); }

static void remember_task(const Pass *pass, const Op *op, int row) {
    size_t number = pass->output_numbers[row];
    if (number < REMEMBERED_ROWS) memcpy((float *)op->table + number * op->inputs, input_row(op, row), op->inputs * sizeof(float));
}

static void recall_task(const Pass *pass, const Op *op, int row) {
    size_t number = pass->batch->rows[row].token % REMEMBERED_ROWS;
    memcpy(output_row(op, row), (float *)op->table + number * op->outputs, op->outputs * sizeof(float));
}

enum { CHANNEL_BLOCK = 512 };
static const float NO_HISTORY[CHANNEL_BLOCK];

/* The inputs from `channel` on, of a row and of those before it, oldest first. */
INLINE void find_taps(const Pass *pass, int row, int channel, const float **taps) {
    const Op *op = pass->op;
    int tap = op->count - 1, start = pass->batch->links[row].start;
    for (; tap >= 0 && row >= 0; tap--, row = pass->batch->links[row].parent) taps[tap] = input_row(op, row) + channel;
    for (int kept = op->count - 2; tap >= 0; tap--, kept--) taps[tap] = start < 0 ? NO_HISTORY : cell_of(op, start) + kept * op->outputs + channel;
}

/* `other` has the weights of each of `count` taps in turn, and `first` is the activation. */
static void convolve_task(const void *job, int task, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    int channel = task * CHANNEL_BLOCK, width = MIN(CHANNEL_BLOCK, op->outputs - channel);
    const float *taps[MAX_TAPS];
    for (int row = 0; row < pass->rows; row++) {
        find_taps(pass, row, channel, taps);
        for (int i = 0; i < width; i += LANES) {
            vf sum = {0};
            for (int tap = 0; tap < op->count; tap++) sum = fused(load(op->other + tap * op->outputs + channel + i), load(taps[tap] + i), sum);
            store(output_row(op, row) + channel + i, activated(op->first, sum));
        }
    }
    /* Afterwards, since a save may be over the history that later rows have read. */
    for (int row = 0; row < pass->rows; row++) {
        int save = pass->batch->links[row].save;
        if (save < 0) continue;
        find_taps(pass, row, channel, taps);
        for (int tap = 1; tap < op->count; tap++) memcpy(cell_of(op, save) + (tap - 1) * op->outputs + channel, taps[tap], width * sizeof(float));
    }
}

/* The columns of a head's matrix do not affect each other. So it is kept in strips, [key size][STATE_STRIP], and a strip
 * goes through all the rows while it sits in the L1 cache. A row at which the tree forks keeps its own copy. */
enum { STRIP_VECTORS = STATE_STRIP / LANES };
#define BRANCH_FLOATS ((size_t)MAX_ROWS * MAX_KEY_SIZE * STATE_STRIP)

typedef struct {
    float query_scale, key_scale, strength, decay;
} Gates;

INLINE void delta_step(int size, const float *from, float *to, const float *query, const float *key, const float *value, Gates gates, float *out) {
    vf recalled[STRIP_VECTORS] = {{0}}, correction[STRIP_VECTORS], read[STRIP_VECTORS] = {{0}};
#define EACH_VECTOR UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
    for (int i = 0; i < size; i++) EACH_VECTOR recalled[v] = fused(splat(key[i]), load(from + i * STATE_STRIP + v * LANES), recalled[v]);
    EACH_VECTOR correction[v] = (load(value + v * LANES) - recalled[v] * (gates.decay * gates.key_scale)) * (gates.strength * gates.key_scale);
    for (int i = 0; i < size; i++) {
        prefetch((uintptr_t)(from + (size + i) * STATE_STRIP)), prefetch((uintptr_t)(from + (size + i) * STATE_STRIP) + 64);
        EACH_VECTOR {
            vf state = fused(splat(key[i]), correction[v], load(from + i * STATE_STRIP + v * LANES) * gates.decay);
            store(to + i * STATE_STRIP + v * LANES, state);
            read[v] = fused(splat(query[i]), state, read[v]);
        }
    }
    EACH_VECTOR store(out + v * LANES, read[v] * gates.query_scale);
#undef EACH_VECTOR
}

/* A task has one of the `heads`, which have values of `head_size`. The input has the queries and keys of `kv_heads`, of
 * size `count`, and then the values. `other` has the rows before the convolution, which end in each head's strength and
 * step, and `third` the log of each one's rate of decay, then the bias of its step. With `first`, the heads are tiled. */
static void delta_rule_task(const void *job, int head, int thread) {
    const Pass *pass = job;
    const Op *op = pass->op;
    const Link *links = pass->batch->links;
    int size = op->count, key_head = op->first ? head % op->kv_heads : head / (op->heads / op->kv_heads), forks = 0;
    int query_at = key_head * size, key_at = query_at + op->kv_heads * size, value_at = 2 * op->kv_heads * size + head * op->head_size;
    size_t strip_size = (size_t)size * STATE_STRIP;
    float rate = exponential(splat(op->third[head]))[0], *rolling = pass->program->branches + thread * BRANCH_FLOATS, *homes[MAX_ROWS];
    Gates gates[MAX_ROWS];
    for (int row = 0; row < pass->rows; row++) {
        const float *in = input_row(op, row), *steps = op->other + row * STRIDE(op->inputs + 2 * op->heads) + op->inputs;
        gates[row] = (Gates){
            inverse_rms(in + query_at, size, 1e-6f / size) / size,
            inverse_rms(in + key_at, size, 1e-6f / size) / sqrtf(size),
            activated(SIGMOID, splat(steps[head]))[0],
            exponential(-rate * softplus(splat(steps[op->heads + head] + op->third[op->heads + head])))[0],
        };
        int parent = links[row].parent;
        homes[row] = rolling;
        if (parent >= 0 && parent < row - 1 && homes[parent] == rolling) homes[parent] = rolling + ++forks * strip_size;
    }
    for (int column = 0; column < op->head_size; column += STATE_STRIP) {
        size_t within = ((size_t)head * op->head_size + column) * size;
#define STATE_AFTER(row) (links[row].save < 0 ? homes[row] : cell_of(op, links[row].save) + within)
        for (int row = 0; row < pass->rows; row++) {
            Link link = links[row];
            const float *in = input_row(op, row);
            const float *from = link.parent >= 0 ? STATE_AFTER(link.parent) : link.start >= 0 ? cell_of(op, link.start) + within : memset(rolling, 0, strip_size * sizeof(float));
            for (int i = 0; row + 1 < pass->rows && i < size; i += 16)
                prefetch_into_l1((uintptr_t)(input_row(op, row + 1) + query_at + i)), prefetch_into_l1((uintptr_t)(input_row(op, row + 1) + key_at + i));
            delta_step(size, from, STATE_AFTER(row), in + query_at, in + key_at, in + value_at + column, gates[row], output_row(op, row) + head * op->head_size + column);
        }
#undef STATE_AFTER
    }
}
