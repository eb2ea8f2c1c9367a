/* Grows draft trees with a small model, all steps in one native call.
 *
 * A node's value is the estimated chance that the target will accept the path to it. Each step
 * runs the most valuable leaves through the model, until another step would cost more than it finds. */
#pragma once
#include "pass.h"

enum { CANDIDATES = 32, MAX_CHILDREN = 8, MAX_NODES = 1024 };

/* One reply to draft for. Its own entry in `nodes` has the same index. */
typedef struct {
    uint64_t stream; /* of the reply's noise */
    int32_t position, depth, top_k;
    int32_t chain; /* draw one token a step to the full depth, as rejection sampling needs */
    float temperature, top_p, min_p;
    int32_t table_start, length; /* its slots, with those that the opening batch fills */
    const float *bias;           /* added to the logits; may be NULL */
} Root;

typedef struct {
    int32_t root, parent, token, depth, slot; /* slot is -1 until the model has read the node */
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
    int32_t spare_count, vocabulary, budget, width;
    float step_cost, least_value; /* in tokens: of one more step, and of one more row to verify */
    float softness;               /* how far the target's logits tend to lie from the draft's */
    int32_t node_count, steps;    /* results */
} Growth;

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

static void add_children(Growth *growth, const Program *program, const Batch *batch, int output, int parent) {
    Node from = growth->nodes[parent];
    const Root *root = &growth->roots[from.root];
    Shortlist list = {{0}, {0}};
    float scores[CANDIDATES], peak = -INFINITY, total = 0;
    int count = find_likeliest(program, batch, growth->vocabulary, program->logits + output * STRIDE(program->vocabulary), root->bias, list.tokens, scores);
    int left = truncate_shortlist(root, scores, count, list.probabilities);
    for (int i = 0; i < count; i++) {
        if (root->temperature > 0) {
            scores[i] += root->temperature * sg_gumbel(root->stream, root->position + from.depth, list.tokens[i]);
            /* The target's own cut may fall elsewhere, so in a tree a token past ours keeps a small chance. */
            if (i >= left) scores[i] -= root->chain ? INFINITY : 1.5f * growth->softness;
        }
        peak = MAX(peak, scores[i]);
    }
    for (int i = 0; i < count; i++) total += scores[i] = expf((scores[i] - peak) / growth->softness);
    for (int child = 0; child < MIN(count, root->chain ? 1 : MAX_CHILDREN) && growth->node_count < MAX_NODES; child++) {
        int best = 0;
        for (int i = 1; i < count; i++) best = scores[i] > scores[best] ? i : best;
        float confidence = scores[best] / total, value = root->chain ? 1 : from.value * confidence;
        if (!(confidence > 0) || (child && value < growth->least_value / 4)) break;
        if (root->chain) growth->shortlists[growth->node_count] = list;
        growth->nodes[growth->node_count++] = (Node){from.root, parent, list.tokens[best], from.depth + 1, -1, confidence, value};
        scores[best] = -1;
    }
}

static int descending(const void *a, const void *b) { return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b); }

/* What a new node must be worth to get a row in the target's pass. */
static float entry_value(const Growth *growth, int root_count) {
    float values[MAX_NODES];
    int count = growth->node_count - root_count;
    if (count < growth->budget) return growth->least_value;
    for (int i = 0; i < count; i++) values[i] = growth->nodes[root_count + i].value;
    qsort(values, count, sizeof(float), descending);
    return MAX(growth->least_value, values[growth->budget - 1]);
}

/* Gives a slot to each leaf that the next step will read, and returns how many there are. */
static int choose_leaves(Growth *growth, int root_count, int most, const int32_t *slots, int32_t *leaves) {
    float entry = entry_value(growth, root_count), gain = 0;
    int count = 0, forced = 0;
    for (; count < most; count++) {
        Node *best = NULL;
        for (Node *node = growth->nodes + root_count; node < growth->nodes + growth->node_count; node++)
            if (node->slot < 0 && node->depth < growth->roots[node->root].depth && (!best || node->value > best->value)) best = node;
        if (!best) break;
        int chain = growth->roots[best->root].chain;
        float hope = 0.8f * best->value - entry; /* a child is worth less than its parent */
        if (hope <= 0 && !chain) break;
        forced |= chain;
        gain += hope;
        best->slot = slots[count];
        leaves[count] = (int32_t)(best - growth->nodes);
    }
    return forced || gain > growth->step_cost ? count : 0;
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

static int roots_fit(const Program *program, const Batch *opening, const Growth *growth) {
    for (const Root *root = growth->roots; root < growth->roots + opening->output_count; root++)
        if (!within(root->length, program->context + 1) || !within(root->depth - 1, program->context - root->length + 1) ||
            !within(root->table_start, opening->table_size - root->length + 1))
            return 0;
    return growth->budget > 0 && within(growth->width - 1, MIN(program->max_rows, MAX_ROWS));
}

/* `opening` brings the model up to date, and has one output for each root. Returns 0 on bad input. */
EXPORT int sg_draft(Pool *pool, const Program *program, const Batch *opening, Growth *growth) {
    if (!roots_fit(program, opening, growth) || !sg_forward(pool, program, opening)) return 0;
    int root_count = growth->node_count = opening->output_count, used = 0, fits = 1;
    for (int i = 0; i < root_count; i++) growth->nodes[i] = (Node){i, -1, -1, 0, -1, 1, 1};
    for (int i = 0; i < root_count; i++) add_children(growth, program, opening, i, i);
    int32_t *table = malloc((size_t)growth->width * program->context * sizeof(int32_t)), leaves[MAX_ROWS], outputs[MAX_ROWS];
    Row rows[MAX_ROWS];
    for (growth->steps = 1; table; growth->steps++) {
        int count = choose_leaves(growth, root_count, MIN(growth->width, growth->spare_count - used), growth->spare_slots + used, leaves);
        if (!count) break;
        Batch batch = {rows, table, outputs, opening->panels, count, 0, count, opening->panel_count};
        for (int i = 0; i < count; i++) {
            rows[i] = row_for(growth, opening, leaves[i], table, batch.table_size);
            batch.table_size += rows[i].length;
            outputs[i] = i;
        }
        if (!(fits = sg_forward(pool, program, &batch))) break;
        for (int i = 0; i < count; i++) add_children(growth, program, &batch, i, leaves[i]);
        used += count;
    }
    free(table);
    return fits;
}
