/* Data shared by every kernel path. structs.py mirrors the structs that Python fills in. */
#pragma once
#define _GNU_SOURCE
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef QUICK_BUILD /* for tests: with a sanitizer, every copy of an unrolled tile would take minutes to compile */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define LOOP _Pragma("GCC unroll 1")
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* A weight matrix is a run of panels. A panel has a bfloat16 for each output, its unit, and then a block for each group
 * of inputs. A block holds each output's scale, as a 16-bit count of units, so that the instruction that widens a sum
 * can scale it too. Then come the weights, four inputs at a time for each output in turn.
 * So a vector lane is one output, and nothing is ever summed across lanes.
 * Weights are stored unsigned, in `bits` words for each output and group. A word's bytes hold four weights
 * in their low bits, and the bits above those hold the rest of the group. */
enum {
    GROUP = 32,         /* inputs that share a scale */
    PANEL = 32,         /* outputs stored side by side */
    SLOT_BLOCK = 512,   /* see cache.h */
    STRIP = 16,         /* groups multiplied with every row while they sit in the L1 cache */
    MAX_PARTS = 2,      /* in which a group is summed */
    MAX_ROWS = 352,     /* in one pass: room for a picture of Gemma's, beside other replies */
    MAX_HEAD = 512,     /* values in one attention head */
    MAX_QUERIES = 64,   /* query heads that read the keys together */
    MAX_EXPERTS = 512,
    MAX_TAPS = 16,      /* of a convolution */
    STATE_STRIP = 32,   /* see recurrent.h */
    MAX_KEY_SIZE = 256, /* in DeltaNet */
    REMEMBERED_ROWS = 64,
    MAX_THREADS = 256,
};
/* A format is its bits, plus one of these if its groups have a second count of units for each output:
 * a number to add to the group's weights, or a scale of its own for the group's last 16. */
enum { SHIFTED = 16, HALVED = 32 };
/* Or plus this, for 8-bit weights that were quantized here. A group falls into two halves, by taking pairs in turn.
 * The levels in a half, as a vector, are at most WEIGHT_LENGTH long, and the activations' at most INPUT_LENGTH.
 * So their dot product fits 16 bits, and AVX2 sums a group in one part, not two. */
enum { BOUNDED = 64, WEIGHT_LENGTH = 204, INPUT_LENGTH = INT16_MAX / WEIGHT_LENGTH };
enum { ROUNDING_LENGTH = 2 }; /* the most that rounding can add to the length of a half */
/* Or plus this, for MXFP4. Its levels count as 6 bits, but each is stored in 4, as its place in TABLED_LEVELS. */
enum { TABLED = 128 };
#define TABLED_LEVELS 32, 33, 34, 35, 36, 38, 40, 44, 32, 31, 30, 29, 28, 26, 24, 20
/* While many rows are multiplied, a strip is kept with a byte for each weight. */
enum { UNPACKED = 256 };
#define BITS(format) ((format) & 15)
#define STORED_BITS(format) ((format) & UNPACKED ? 8 : (format) & TABLED ? 4 : BITS(format))
/* At 4 bits a block is two groups, since the sum over a whole group fits 16 bits. Such a block, like a HALVED one, has
 * two halves with a scale each. Their sums end up in the two ends of a lane, and their scales are stored as such a pair. */
#define BLOCK_GROUPS(format) (BITS(format) == 4 ? 2 : 1)
#define HAS_HALVES(format) (BITS(format) == 4 || (format) & HALVED)
#define GROUP_NUMBERS(format) ((format) & (SHIFTED | HALVED) ? 2 : 1)
#define UNIT_BYTES (2 * PANEL)
#define HEADER_BYTES(format) (BLOCK_GROUPS(format) * GROUP_NUMBERS(format) * 2 * PANEL)
#define BLOCK_BYTES(format) (HEADER_BYTES(format) + BLOCK_GROUPS(format) * STORED_BITS(format) * 4 * PANEL)
#define BLOCK_COUNT(format, inputs) CEIL_DIV(inputs, BLOCK_GROUPS(format) * GROUP)
#define PANEL_BYTES(format, inputs) (UNIT_BYTES + (size_t)BLOCK_COUNT(format, inputs) * BLOCK_BYTES(format))
#define ZERO_POINT(format) (1 << (BITS(format) - 1))
#define EACH_FORMAT(X) X(8 | BOUNDED) X(8) X(6) X(4) X(4 | SHIFTED) X(6 | SHIFTED) X(8 | SHIFTED) X(6 | HALVED) X(6 | TABLED)
/* Rows of floats are padded to whole groups. */
#define STRIDE(width) ((size_t)ROUND_UP(width, GROUP))

/* One group of one row's activations. The first packet of a block has the numbers for all of it. */
typedef struct {
    int8_t values[GROUP];
    float scale;
    union {
        float total;
        int32_t half_totals; /* with two groups: each one's, as a pair, in units of `scale` */
    };
    union {
        int32_t starts[MAX_PARTS]; /* of the sum over each part of the block: they undo the weights' zero point */
        struct {
            int32_t start, ratios; /* with two groups: each one's own scale, as a pair, in 32,768ths of `scale` */
        };
    };
} Packet;

enum {
    OP_EMBED, OP_NORM, OP_QUANTIZE, OP_LINEAR, OP_HEAD, OP_ROTATE, OP_STORE, OP_ATTEND, OP_GATE, OP_SELECT,
    OP_HEAD_NORM, OP_ADD, OP_CAP, OP_ROUTE, OP_GATHER, OP_SCATTER, OP_COPY, OP_KEEP,
    OP_MULTIPLY, OP_SCALE, OP_COLUMNS, OP_CONVOLVE, OP_DELTA_RULE, OP_REMEMBER, OP_RECALL,
    OP_INDEX, OP_POOL, OP_CHOOSE, OP_ATTEND_CHOSEN, OP_PATCH,
};
enum { CAUSAL, WHOLE_CHAINS, WHOLE_PICTURES }; /* which later rows a row attends to */
enum { AS_IT_IS, SIGMOID, SILU, GELU, CLAMPED }; /* activations */

/* The task that carries an op out says what it takes `first`, `count` and `constant` for. */
typedef struct {
    int32_t kind;
    int32_t format;        /* of the weights that this op reads or prepares for, or the cache's bits */
    int32_t inputs, outputs; /* values in a row of `source` and of `out` */
    int32_t first, count;
    float constant, cap;
    void *source, *out;
    void *table;        /* weights, rotation angles, one layer's cache or cells, or kept states */
    const float *other; /* more rows, or more weights */
    const float *third;
    uint64_t stride;    /* bytes in the table from one expert's weights to the next one's, or from cell to cell */
    int32_t heads, kv_heads, head_size;
    int32_t has_window_slots;
} Op;

/* Ways to fetch weights ahead of their use (see linear.h). Cores differ in which is fastest; results do not. */
enum { INTO_L2, INTO_L1, INSISTENTLY, FETCH_WAYS };

/* A recorded forward pass, with the memory that it works in. */
typedef struct {
    const Op *ops;
    int32_t op_count;
    int32_t vocabulary, largest_group; /* of query heads that share a key head */
    int32_t cell_count, slot_count, context, max_rows;
    int32_t *seen;  /* [max_rows][context]: the slots that each row attends to, in order */
    float *scores;  /* [2 * threads][MAX_QUERIES][SCORE_STRIDE]: see sharing.h */
    float *logits;  /* [max_rows][STRIDE(vocabulary)] */
    float *branches; /* [threads][BRANCH_FLOATS]: see recurrent.h */
    const int32_t *window_slots; /* for each slot, if layers with a window have their own; or NULL */
    int32_t *seen_in_windows;    /* as `seen` */
    int32_t fetch_way;
    int32_t panels_abreast, lead_abreast; /* see abreast.h: how many, or 0; and how many blocks ahead each is fetched */
} Program;
#define SCORE_STRIDE(context) ((size_t)ROUND_UP(context, 64) + 80)

/* One row of a batch. It follows an earlier row, or else `length` slots of the slot table. */
typedef struct {
    int32_t token, slot, parent, table_start, length;
} Row;

/* For recurrent layers. A row that follows no other starts from a cell, or from zeros at -1. Any may be saved in one. */
typedef struct {
    int32_t parent, start, save;
} Link;

/* For pictures: a row of the table in cache/patches.py. */
typedef struct {
    int32_t embedding, reach, offsets[3];
} Patch;

typedef struct {
    const Row *rows;
    const int32_t *table;
    const int32_t *outputs; /* the rows that need logits */
    const int32_t *panels;  /* the panels of the output head to compute; NULL for all */
    int32_t row_count, table_size, output_count, panel_count;
    const Link *links; /* NULL for a model with no recurrent layer */
    const Patch *patches; /* NULL if no picture bears on the batch */
    const float *embeddings;
    int32_t embedding_count;
} Batch;

/* Rows that attend together: their first `shared` slots are the same. */
typedef struct {
    int32_t first, count, shared;
} Tile;

/* Neighbouring rows that go through one expert. Outside a mixture, all the rows are one share, of expert 0. */
typedef struct {
    int32_t expert, first, count;
} Share;

/* What a task needs to know while a pass runs. */
typedef struct {
    const Program *program;
    const Batch *batch;
    const Op *op, *next; /* the ops in hand: one, or a run that each row goes through */
    int32_t threads, rows, tile_count, share_count;
    int32_t positions[MAX_ROWS];
    int32_t chain_ends[MAX_ROWS]; /* the last of the neighbouring rows that follow each one in a line */
    int32_t output_numbers[MAX_ROWS]; /* -1 for a row that is no output */
    Share shares[MAX_EXPERTS];
    Tile tiles[MAX_ROWS];
} Pass;
