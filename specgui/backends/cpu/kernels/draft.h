/* Grows draft trees with a small model, a step in each native call.
 *
 * A node's value is the estimated chance that the target will accept the path to it. Each step
 * runs the most valuable leaves through the model, until another step would cost more than it finds.
 *
 * More rows cost less than more steps, so the draft speculates too: under a leaf go "hunches", tokens
 * that a cheaper drafter expects there. Where it agrees, it has gone deeper without a step. */
#pragma once
#include "pass.h"
#include "precedents.h"

enum { MAX_CHILDREN = 8, MAX_NODES = 1024 };
#define SOFTNESS 1.0f /* how far the target's logits tend to lie from the draft's */

/* One reply to draft for. Its own entry in `nodes` has the same index. */
typedef struct {
    uint64_t stream; /* of the reply's noise */
    int32_t position, depth, top_k;
    int32_t chain; /* draw one token a step to the full depth, as rejection sampling needs */
    float temperature, top_p, min_p;
    int32_t table_start, length; /* its slots, with those that the opening batch fills */
    /* Each of these may be NULL. */
    const float *bias, *opening_bias; /* added to the logits; the second stands in at the first token */
    const int32_t *noise_ids;         /* for each token, the target's whose noise it is drawn with */
    Precedents *precedents;
} Root;

typedef struct {
    int32_t root, parent, token, depth, slot; /* slot is -1 until the model has read the node */
    int32_t advance; /* the target's tokens that the path makes: its depth, unless the caller knows better */
    float confidence, value;
} Node;

/* The tokens that a draw was made from, likeliest first. Unused entries have probability 0. */
typedef struct {
    int32_t tokens[CANDIDATES];
    float probabilities[CANDIDATES];
} Shortlist;

typedef struct {
    const Root *roots;
    const int32_t *spare_slots;
    Node *nodes;           /* [MAX_NODES] */
    Shortlist *shortlists; /* [MAX_NODES]: what each node of a chain was drawn from */
    const float *hurdles;  /* what the best node must be worth to get a row in the target's pass, then the second... */
    int32_t root_count, spare_count, vocabulary, hurdle_count, most_leaves;
    float step_cost; /* in tokens */
    int32_t node_count, spares_used, leaf_count; /* these start at 0 */
    int32_t leaves[MAX_ROWS];                    /* the nodes that the next step will read */
} Growth;

/* Those for one leaf are neighbours, and follow each other in a line. */
typedef struct {
    int32_t leaf, token;
} Hunch;

/* One pass of the draft. */
typedef struct {
    Batch batch;
    Row rows[MAX_ROWS];
    int32_t outputs[MAX_ROWS];
    int32_t node_of[MAX_ROWS]; /* for each row with an output; -1 for a hunch that the draft has not agreed with */
} Step;

/* The same hash as sampling/noise.py. */
INLINE uint64_t scramble(uint64_t key, uint64_t index) {
    uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

EXPORT float sg_gumbel(uint64_t stream, int32_t position, int32_t token) {
    return (float)-log(-log(((scramble(scramble(stream, position), token) >> 41) + 0.5) / (1 << 23)));
}

static int find_likeliest(const Program *program, const Batch *batch, int vocabulary, const float *row, const float *bias, int32_t *tokens, float *logits) {
    int count = 0, panels = batch->panels ? batch->panel_count : CEIL_DIV(program->vocabulary, PANEL);
    float least = -INFINITY;
    for (int panel = 0; panel < panels; panel++, row += PANEL) {
        int first = PANEL * (batch->panels ? batch->panels[panel] : panel);
        float biased[PANEL];
        vf peaks = splat(-INFINITY);
        for (int i = 0; i < PANEL; i += LANES) {
            vf x = bias ? load(row + i) + load(bias + first + i) : load(row + i);
            store(biased + i, x);
            peaks = larger(peaks, x);
        }
        if (!(largest_lane(peaks) > least)) continue;
        for (int i = 0; i < MIN(PANEL, MIN(vocabulary, program->vocabulary) - first); i++) {
            if (!(biased[i] > least)) continue;
            int at = count < CANDIDATES ? count++ : count - 1;
            for (; at && logits[at - 1] < biased[i]; at--) logits[at] = logits[at - 1], tokens[at] = tokens[at - 1];
            logits[at] = biased[i], tokens[at] = first + i;
            if (count == CANDIDATES) least = logits[count - 1];
        }
    }
    return count;
}

/* Applies the reply's top-k, top-p and min-p, and returns how many tokens are left. */
static int truncate_shortlist(const Root *root, const float *logits, int count, float *probabilities) {
    float total = 0, kept = 0;
    if (root->top_k > 0) count = MIN(count, root->top_k);
    for (int i = 0; i < count; i++)
        total += probabilities[i] = root->temperature > 0 ? expf((logits[i] - logits[0]) / root->temperature) : i == 0;
    int left = 0;
    while (left < count && (!left || (kept < root->top_p * total && probabilities[left] >= root->min_p))) kept += probabilities[left++];
    for (int i = 0; i < CANDIDATES; i++) probabilities[i] = i < left ? probabilities[i] / kept : 0;
    return left;
}

static void sort_shortlist(int32_t *tokens, float *logits, int count) {
    for (int i = 1; i < count; i++) {
        int32_t token = tokens[i], at = i;
        float logit = logits[i];
        for (; at && logits[at - 1] < logit; at--) logits[at] = logits[at - 1], tokens[at] = tokens[at - 1];
        logits[at] = logit, tokens[at] = token;
    }
}

static void add_children(Growth *growth, const Program *program, const Batch *batch, int output, int parent) {
    Node from = growth->nodes[parent];
    const Root *root = &growth->roots[from.root];
    Shortlist list = {{0}, {0}};
    float scores[CANDIDATES], peak = -INFINITY, total = 0;
    const float *logits = program->logits + output * STRIDE(program->vocabulary);
    const float *bias = root->opening_bias && !from.depth ? root->opening_bias : root->bias;
    int count = find_likeliest(program, batch, growth->vocabulary, logits, bias, list.tokens, scores);
    int position = root->length + from.depth - 1;
    const int8_t *now = root->precedents ? note_draft(root->precedents, from.slot, position, logits, batch) : NULL;
    if (now && count) correct(root->precedents, now, position, list.tokens, count, scores);
    sort_shortlist(list.tokens, scores, count);
    int left = truncate_shortlist(root, scores, count, list.probabilities);
    for (int i = 0; i < count; i++) {
        if (root->temperature > 0) {
            int32_t id = root->noise_ids ? root->noise_ids[list.tokens[i]] : list.tokens[i];
            scores[i] += root->temperature * sg_gumbel(root->stream, root->position + from.advance, id);
            /* The target's own cut may fall elsewhere, so in a tree a token past ours keeps a small chance. */
            if (i >= left) scores[i] -= root->chain ? INFINITY : 1.5f * SOFTNESS;
        }
        peak = MAX(peak, scores[i]);
    }
    for (int i = 0; i < count; i++) total += scores[i] = expf((scores[i] - peak) / SOFTNESS);
    for (int child = 0; child < MIN(count, root->chain ? 1 : MAX_CHILDREN) && growth->node_count < MAX_NODES; child++) {
        int best = 0;
        for (int i = 1; i < count; i++) best = scores[i] > scores[best] ? i : best;
        float confidence = scores[best] / total, value = root->chain ? 1 : from.value * confidence;
        if (!(confidence > 0) || (child && value < growth->hurdles[0] / 4)) break;
        if (root->chain) growth->shortlists[growth->node_count] = list;
        growth->nodes[growth->node_count++] = (Node){from.root, parent, list.tokens[best], from.depth + 1, -1, from.advance + 1, confidence, value};
        scores[best] = -1;
    }
}

static int descending(const void *a, const void *b) { return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b); }

/* What a new node must be worth to get a row in the target's pass, by ousting another or by paying for its own. */
static float entry_value(const Growth *growth) {
    float values[MAX_NODES];
    int count = growth->node_count - growth->root_count;
    for (int i = 0; i < count; i++) values[i] = growth->nodes[growth->root_count + i].value;
    qsort(values, count, sizeof(float), descending);
    int kept = 0;
    while (kept < MIN(count, growth->hurdle_count) && values[kept] > growth->hurdles[kept]) kept++;
    return MIN(kept ? values[kept - 1] : INFINITY, kept < growth->hurdle_count ? growth->hurdles[kept] : INFINITY);
}

/* Gives a slot to each leaf that the next step will read, and returns how many there are. */
static int choose_leaves(Growth *growth) {
    int32_t *leaves = growth->leaves;
    float entry = entry_value(growth), gain = 0;
    int count = 0, forced = 0;
    for (; count < growth->most_leaves && growth->spares_used < growth->spare_count; count++) {
        Node *best = NULL;
        for (Node *node = growth->nodes + growth->root_count; node < growth->nodes + growth->node_count; node++)
            if (node->slot < 0 && node->depth < growth->roots[node->root].depth && (!best || node->value > best->value)) best = node;
        if (!best) break;
        int chain = growth->roots[best->root].chain;
        float hope = 0.9f * best->value - entry; /* a child is worth less than its parent */
        if (hope <= 0 && !chain) break;
        forced |= chain;
        gain += hope;
        best->slot = growth->spare_slots[growth->spares_used++];
        leaves[count] = (int32_t)(best - growth->nodes);
    }
    if (forced || gain > growth->step_cost) return count;
    while (count) growth->nodes[leaves[--count]].slot = -1;
    return 0;
}

/* Writes the slots that a leaf attends to into `table`, and returns its row. */
static Row row_for(const Growth *growth, const Batch *opening, int leaf, int32_t *table, int table_start) {
    Node node = growth->nodes[leaf];
    const Root *root = &growth->roots[node.root];
    memcpy(table + table_start, opening->table + root->table_start, root->length * sizeof(int32_t));
    for (Node above = growth->nodes[node.parent]; above.depth; above = growth->nodes[above.parent])
        table[table_start + root->length + above.depth - 1] = above.slot;
    return (Row){node.token, node.slot, -1, table_start, root->length + node.depth - 1};
}

static void add_hunches(Growth *growth, Step *step, const Hunch *hunches, int count, int most_rows) {
    for (int i = 0; i < count && step->batch.row_count < most_rows && growth->spares_used < growth->spare_count; i++) {
        int row = step->batch.row_count++, parent = i && hunches[i - 1].leaf == hunches[i].leaf ? row - 1 : step->outputs[hunches[i].leaf];
        step->rows[row] = (Row){hunches[i].token, growth->spare_slots[growth->spares_used++], parent, 0, 0};
        step->outputs[step->batch.output_count++] = row;
        step->node_of[row] = -1;
    }
}

/* The node that a hunch turns out to be, which now has its slot; or -1. */
static int confirm(Growth *growth, const Step *step, Row hunch) {
    int parent = step->node_of[hunch.parent];
    for (int i = parent + 1; parent >= 0 && i < growth->node_count; i++)
        if (growth->nodes[i].parent == parent && growth->nodes[i].token == hunch.token) {
            growth->nodes[i].slot = hunch.slot;
            return i;
        }
    return -1;
}

/* The outputs are the leaves', then the hunches'. */
static int take_step(Pool *pool, const Program *program, Growth *growth, Step *step, const Hunch *hunches, int hunch_count) {
    for (int i = 0; i < hunch_count; i++)
        if (!within(hunches[i].leaf, growth->leaf_count)) return 0;
    add_hunches(growth, step, hunches, hunch_count, MIN(program->max_rows, MAX_ROWS));
    if (!sg_forward(pool, program, &step->batch)) return 0;
    for (int i = 0; i < step->batch.output_count; i++) {
        int32_t *node = &step->node_of[step->outputs[i]];
        if (*node < 0) *node = confirm(growth, step, step->rows[step->outputs[i]]);
        if (*node >= 0) add_children(growth, program, &step->batch, i, *node);
    }
    growth->leaf_count = choose_leaves(growth);
    return 1;
}

static int roots_fit(const Program *program, const Batch *opening, const Growth *growth) {
    for (const Root *root = growth->roots; root < growth->roots + growth->root_count; root++)
        if (!within(root->length, program->context + 1) || !within(root->depth - 1, program->context - root->length + 1) ||
            !within(root->table_start, opening->table_size - root->length + 1) ||
            (root->precedents && (root->precedents->vocabulary != growth->vocabulary || growth->vocabulary > program->vocabulary)))
            return 0;
    return growth->root_count == opening->output_count && growth->hurdle_count > 0 && within(growth->most_leaves - 1, MIN(program->max_rows, MAX_ROWS));
}

/* Call it until no leaf is left. The first step runs `opening`, which brings the model up to date, and has one output
 * for each root. Returns 0 on bad input. */
EXPORT int sg_draft_step(Pool *pool, const Program *program, const Batch *opening, Growth *growth, const Hunch *hunches, int hunch_count) {
    if (!counts_fit(program, opening) || !roots_fit(program, opening, growth)) return 0;
    Step step = {*opening};
    if (!growth->node_count) {
        step.batch.rows = memcpy(step.rows, opening->rows, opening->row_count * sizeof(Row));
        step.batch.outputs = memcpy(step.outputs, opening->outputs, opening->output_count * sizeof(int32_t));
        growth->node_count = growth->leaf_count = growth->root_count;
        for (int i = 0; i < growth->root_count; i++) growth->nodes[step.node_of[step.outputs[i]] = i] = (Node){i, -1, -1, 0, -1, 0, 1, 1};
        return take_step(pool, program, growth, &step, hunches, hunch_count);
    }
    int32_t count = growth->leaf_count, *table = malloc((size_t)count * program->context * sizeof(int32_t));
    step.batch = (Batch){step.rows, table, step.outputs, opening->panels, count, 0, count, opening->panel_count};
    for (int i = 0; table && i < count; i++) {
        step.rows[i] = row_for(growth, opening, step.node_of[i] = growth->leaves[i], table, step.batch.table_size);
        step.batch.table_size += step.rows[i].length;
        step.outputs[i] = i;
    }
    int fits = table && take_step(pool, program, growth, &step, hunches, hunch_count);
    free(table);
    return fits;
}
