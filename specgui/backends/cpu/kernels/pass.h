/* Replays a recorded program over a batch: one native call a pass. */
#pragma once
#include "abreast.h"
#include "experts.h"
#include "indexer.h"
#include "pool.h"
#include "recurrent.h"
#include "sharing.h"

/* Below this many values, handing rows to other threads costs more than it saves. */
enum { WORTH_SHARING = 8192 };

INLINE int within(int32_t value, int32_t limit) { return value >= 0 && value < limit; }

static int counts_fit(const Program *program, const Batch *batch) {
    if (!within(batch->row_count - 1, MIN(program->max_rows, MAX_ROWS)) || !within(batch->output_count, batch->row_count + 1)) return 0;
    for (int i = 0; i < batch->output_count; i++)
        if (!within(batch->outputs[i], batch->row_count)) return 0;
    return 1;
}

/* Lists the slots that each row attends to. Returns 0 if any index is out of range. */
static int trace_rows(Pass *pass) {
    const Program *program = pass->program;
    const Batch *batch = pass->batch;
    if (!counts_fit(program, batch)) return 0;
    for (int i = 0; i < batch->table_size; i++)
        if (!within(batch->table[i], program->slot_count)) return 0;
    for (int i = 0; i < batch->row_count; i++) {
        Row row = batch->rows[i];
        if (!within(row.token, program->vocabulary) || !within(row.slot, program->slot_count) || row.parent >= i) return 0;
        int rooted = row.parent < 0, position = rooted ? row.length : pass->positions[row.parent] + 1;
        if (!within(position, program->context) || (rooted && !within(row.table_start, batch->table_size - position + 1))) return 0;
        int32_t *seen = program->seen + (size_t)i * program->context;
        if (position) memcpy(seen, rooted ? batch->table + row.table_start : seen_by(program, row.parent), position * sizeof(int32_t));
        seen[position] = row.slot;
        pass->positions[i] = position;
        for (int at = 0; program->window_slots && at <= position; at++) program->seen_in_windows[(size_t)i * program->context + at] = program->window_slots[seen[at]];
    }
    for (int i = batch->row_count - 1; i >= 0; i--)
        pass->chain_ends[i] = i + 1 < batch->row_count && batch->rows[i + 1].parent == i ? pass->chain_ends[i + 1] : i;
    for (int i = 0; batch->patches && i < batch->row_count; i++) {
        Patch patch = batch->patches[i];
        if (patch.embedding >= batch->embedding_count || !within(patch.reach, pass->chain_ends[i] - i + 1)) return 0;
        for (int axis = 0; axis < 3; axis++)
            if (patch.offsets[axis] > 0 || patch.offsets[axis] < -pass->positions[i]) return 0;
    }
    for (int i = 0; i < batch->row_count; i++) pass->output_numbers[i] = -1;
    for (int i = 0; i < batch->output_count; i++) pass->output_numbers[batch->outputs[i]] = i;
    if (program->cell_count && !batch->links) return 0;
    for (int i = 0; program->cell_count && i < batch->row_count; i++) {
        Link link = batch->links[i];
        if (link.parent >= i || link.start >= program->cell_count || link.save >= program->cell_count) return 0;
    }
    int panels = CEIL_DIV(program->vocabulary, PANEL);
    for (int i = 0; i < batch->panel_count; i++)
        if (i >= panels || !within(batch->panels[i], panels)) return 0;
    return 1;
}

static void (*const ROW_TASKS[])(const Pass *, const Op *, int row) = {
    [OP_EMBED] = embed_task, [OP_NORM] = norm_task, [OP_QUANTIZE] = quantize_task, [OP_ROTATE] = rotate_task,
    [OP_STORE] = store_task, [OP_GATE] = gate_task, [OP_SELECT] = select_task, [OP_HEAD_NORM] = head_norm_task,
    [OP_ADD] = add_task, [OP_CAP] = cap_task, [OP_ROUTE] = route_task, [OP_GATHER] = gather_task, [OP_SCATTER] = scatter_task,
    [OP_COPY] = copy_task, [OP_KEEP] = keep_task, [OP_MULTIPLY] = multiply_task, [OP_SCALE] = scale_task,
    [OP_COLUMNS] = columns_task, [OP_REMEMBER] = remember_task, [OP_RECALL] = recall_task,
    [OP_INDEX] = index_task, [OP_POOL] = pool_task, [OP_PATCH] = patch_task,
};

/* Ops that touch no row but their own. One thread takes a row through a run of them, while it is in the L1 cache. */
enum {
    OWN_ROW = 1 << OP_EMBED | 1 << OP_NORM | 1 << OP_QUANTIZE | 1 << OP_ROTATE | 1 << OP_STORE | 1 << OP_HEAD_NORM | 1 << OP_ADD | 1 << OP_CAP
        | 1 << OP_COPY | 1 << OP_KEEP | 1 << OP_MULTIPLY | 1 << OP_SCALE | 1 << OP_COLUMNS | 1 << OP_REMEMBER | 1 << OP_RECALL | 1 << OP_INDEX
        | 1 << OP_PATCH,
    LASTING = 1 << OP_STORE | 1 << OP_KEEP | 1 << OP_CONVOLVE | 1 << OP_DELTA_RULE | 1 << OP_INDEX, /* ops that write to a slot or a cell */
};

static void row_task(const void *job, int row, int thread) {
    const Pass *pass = job;
    for (const Op *op = pass->op; op < pass->next; op++) ROW_TASKS[op->kind](pass, op, row);
}

INLINE int is_product(const Op *op) { return op->kind == OP_HEAD || op->kind == OP_LINEAR; }
INLINE int goes_abreast(const Pass *pass) { return pass->program->panels_abreast && pass->rows <= pass->share_count * most_rows_abreast(pass->op->format); }

INLINE void take_rows(Pass *pass, int rows) {
    pass->shares[0] = (Share){0, 0, pass->rows = rows};
    pass->share_count = 1;
}

/* Carries out `pass->op`, and any that can run with it. */
static void run_ops(Pool *pool, Pass *pass, const Op *end) {
    const Op *op = pass->op;
    pass->next = op + 1;
    if (op->kind == OP_SELECT) take_rows(pass, pass->batch->output_count);
    if (op->kind == OP_GATHER) share_out(pass);
    if (op->kind == OP_SCATTER) take_rows(pass, pass->rows / op->count);
    if (!pass->rows) return;
    int values = MAX(op->inputs, op->outputs) * (op->kind == OP_GATHER || op->kind == OP_SCATTER ? op->count : 1);
    /* The gate reads past the end of an odd row, so it can only start a run. */
    for (; (OWN_ROW | 1 << OP_GATE) >> op->kind & 1 && pass->next < end && OWN_ROW >> pass->next->kind & 1; pass->next++) values += pass->next->inputs;
    if (is_product(op) && goes_abreast(pass)) run_parallel(pool, abreast_task, pass, pass->share_count * abreast_task_count(pass));
    else if (is_product(op)) run_parallel(pool, linear_task, pass, pass->share_count * panel_count(pass));
    else if (op->kind == OP_ATTEND) attend(pool, pass);
    else if (op->kind == OP_ATTEND_CHOSEN) attend_to_chosen(pool, pass);
    else if (op->kind == OP_CHOOSE) run_parallel(pool, choose_task, pass, pass->rows);
    else if (op->kind == OP_CONVOLVE) run_parallel(pool, convolve_task, pass, CEIL_DIV(op->outputs, CHANNEL_BLOCK));
    else if (op->kind == OP_DELTA_RULE) run_parallel(pool, delta_rule_task, pass, op->heads);
    else if (pass->rows * values >= WORTH_SHARING) run_parallel(pool, row_task, pass, pass->rows);
    else run_here(row_task, pass, pass->rows);
    if (op->kind == OP_GATHER) pass->rows *= op->count;
}

/* Returns 0, having computed nothing, if the batch does not fit the program. */
EXPORT int sg_forward(Pool *pool, const Program *program, const Batch *batch) {
    Pass pass = {.program = program, .batch = batch, .threads = pool->threads};
    take_rows(&pass, batch->row_count);
    if (!trace_rows(&pass)) return 0;
    plan_tiles(&pass);
    const Op *end = program->ops + program->op_count;
    /* What follows the last lasting write only leads to outputs. */
    while (!batch->output_count && end > program->ops && !(LASTING >> end[-1].kind & 1)) end--;
    for (pass.op = program->ops; pass.op < end; pass.op = pass.next) run_ops(pool, &pass, end);
    return 1;
}
