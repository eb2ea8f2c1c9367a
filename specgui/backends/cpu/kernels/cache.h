/* How keys and values lie in the cache. */
#pragma once
#include "rows.h"

/* One head's keys or values. At 8 bits an entry is bytes, then their scale. At 16, values are half floats, and
 * keys are integers and their scale: those multiply twice as fast, and round less. */
typedef struct {
    uint8_t *entries;
    size_t gap; /* from the end of its entries in one block of slots to their start in the next */
    int bits, padded, bytes;
    int fetched; /* the bytes of an entry to fetch ahead */
} Head;

enum { KEYS, VALUES };

/* A layer's cache is a row of blocks, each with every head's entries for SLOT_BLOCK slots. Low slots so lie together,
 * and a short chat touches few of a large cache's huge pages. */
INLINE Head head_of(const Program *program, const Op *op, int part, int head) {
    int bits = op->format, padded = STRIDE(op->head_size);
    int key_bytes = padded * bits / 8 + 4, value_bytes = bits == 16 ? 2 * padded : key_bytes;
    size_t before = part == VALUES ? head * value_bytes : op->kv_heads * value_bytes + head * key_bytes;
    size_t block = MIN(SLOT_BLOCK, program->slot_count), slot_bytes = op->kv_heads * (key_bytes + value_bytes);
    int bytes = part == VALUES ? value_bytes : key_bytes;
    return (Head){(uint8_t *)op->table + before * block, block * (slot_bytes - bytes), bits, padded, bytes, bytes};
}

INLINE uint8_t *entry_of(Head head, int slot) { return head.entries + (size_t)slot * head.bytes + (unsigned)slot / SLOT_BLOCK * head.gap; }

INLINE float scale_of(Head head, const uint8_t *entry) {
    float scale;
    memcpy(&scale, entry + head.bytes - sizeof scale, sizeof scale);
    return scale;
}

/* Levels from the `first`, two in each lane. */
INLINE vi read_key(int bits, const uint8_t *entry, int first) {
    if (bits == 16) return (vi)load(entry + 2 * first);
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, entry + first, sizeof bytes);
    return (vi)__builtin_convertvector(bytes, vs);
}

/* Scales a query or a key, with zeros after it, to a length of 32,760, and returns the scale. Each level then fits
 * 16 bits, and the product of two such vectors fits 32. */
INLINE float to_shorts(const float *values, int padded, void *shorts) {
    float inverse = inverse_rms(values, padded, 1e-20f) * (32760 / sqrtf(padded));
    for (int i = 0; i < padded; i += LANES) store_shorts((uint8_t *)shorts + 2 * i, nearest(load(values + i) * inverse));
    return 1 / inverse;
}

static void store_task(const Pass *pass, const Op *op, int row) {
    const Program *program = pass->program;
    const float *in = input_row(op, row) + op->heads * op->head_size;
    float values[MAX_HEAD] = {0};
    int slot = op->has_window_slots ? program->window_slots[pass->batch->rows[row].slot] : pass->batch->rows[row].slot;
    for (int part = KEYS; part <= VALUES; part++)
        for (int i = 0; i < op->kv_heads; i++) {
            Head head = head_of(program, op, part, i);
            prefetch_to_write(entry_of(head, slot), head.bytes);
        }
    for (int part = KEYS; part <= VALUES; part++)
        for (int i = 0; i < op->kv_heads; i++, in += op->head_size) {
            Head head = head_of(program, op, part, i);
            uint8_t *entry = entry_of(head, slot);
            memcpy(values, in, op->head_size * sizeof(float));
            if (head.bits == 16 && part == VALUES) {
                for (int j = 0; j < head.padded; j += LANES) store_halves(entry + 2 * j, clamp(load(values + j), -65504, 65504));
                continue;
            }
            float scale = head.bits == 16 ? to_shorts(values, head.padded, entry) : to_bytes(values, head.padded, (int8_t *)entry);
            memcpy(entry + head.bytes - sizeof scale, &scale, sizeof scale);
        }
}
