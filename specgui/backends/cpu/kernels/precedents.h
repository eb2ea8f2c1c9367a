/* Corrects a draft by how the target differed from it a moment ago.
 *
 * A precedent is one place in a recent tree, right or wrong, with both models' logits there. Where the draft now says
 * much what it said then, and not far away in the text, the target will differ from it in much the same way.
 * The constants were fitted to the target's choices in greedy chat, with the default pair. */
#pragma once
#include "vector.h"

enum { CANDIDATES = 32, PRECEDENTS = 64 };
enum { DRAFTED, CHECKED, SIDES };
/* A logit is kept as a byte: TOP, less its gap to the row's best, in steps. A short head leaves some unknown. */
enum { TOP = 127, STEPS_PER_LOGIT = 8, UNKNOWN = -128 };

/* The latest PRECEDENTS places, in a ring. */
typedef struct {
    int8_t *logits; /* [PRECEDENTS][SIDES][STRIDE(vocabulary)] */
    int32_t vocabulary, newest;
    int32_t slots[PRECEDENTS], positions[PRECEDENTS], is_checked[PRECEDENTS];
} Precedents;

INLINE int8_t *noted(const Precedents *past, int place, int side) { return past->logits + (place * SIDES + side) * STRIDE(past->vocabulary); }

/* `logits` lie side by side, for the tokens of the listed panels, or for all if `panels` is NULL. */
static void note_logits(int8_t *into, int vocabulary, const float *logits, const int32_t *panels, int panel_count) {
    float peak = -INFINITY;
    if (panels) memset(into, UNKNOWN, STRIDE(vocabulary));
    else panel_count = CEIL_DIV(vocabulary, PANEL);
    for (int is_writing = 0; is_writing < 2; is_writing++) {
        vf peaks = splat(peak);
        for (int panel = 0; panel < panel_count; panel++) {
            int first = PANEL * (panels ? panels[panel] : panel);
            const float *from = logits + PANEL * panel;
            float ragged[PANEL];
            if (first >= vocabulary) continue;
            if (first + PANEL > vocabulary) {
                for (int i = 0; i < PANEL; i++) ragged[i] = first + i < vocabulary ? from[i] : -INFINITY;
                from = ragged;
            }
            for (int i = 0; i < PANEL; i += LANES)
                if (is_writing) store_bytes(into + first + i, nearest(clamp((load(from + i) - peak) * STEPS_PER_LOGIT + TOP, -TOP, TOP)));
                else peaks = larger(peaks, load(from + i));
        }
        peak = largest_lane(peaks);
    }
}

/* Takes the ring's next place, and returns the draft's logits there. */
static const int8_t *note_draft(Precedents *past, int slot, int position, const float *logits, const Batch *batch) {
    int place = past->newest = (past->newest + 1) % PRECEDENTS;
    past->slots[place] = slot, past->positions[place] = position, past->is_checked[place] = 0;
    note_logits(noted(past, place, DRAFTED), past->vocabulary, logits, batch->panels, batch->panel_count);
    return noted(past, place, DRAFTED);
}

/* The place is the latest at which the draft read a guess in this slot, unless that has left the ring. */
EXPORT void sg_note_target(Precedents *past, int slot, const float *logits) {
    for (int age = 0; age < PRECEDENTS; age++) {
        int place = (past->newest + PRECEDENTS - age) % PRECEDENTS;
        if (past->slots[place] != slot) continue;
        past->is_checked[place] = 1;
        note_logits(noted(past, place, CHECKED), past->vocabulary, logits, NULL, 0);
        return;
    }
}

INLINE float from_byte(int8_t logit) { return (logit - TOP) * (1.0f / STEPS_PER_LOGIT); }

/* Adds a weighted mean of the precedents' differences to the `scores` of `tokens`. `now` has the draft's logits. */
static void correct(const Precedents *past, const int8_t *now, int position, const int32_t *tokens, int count, float *scores) {
    float shifts[CANDIDATES] = {0}, total = 1; /* leaving the draft as it is has a weight too */
    for (int place = 0; place < PRECEDENTS; place++) {
        if (!past->is_checked[place]) continue;
        const int8_t *drafted = noted(past, place, DRAFTED), *checked = noted(past, place, CHECKED);
        float differences[CANDIDATES], mean = 0, square = 0;
        for (int i = 0; i < count; i++) {
            int is_known = drafted[tokens[i]] != UNKNOWN;
            float then = from_byte(drafted[tokens[i]]), target = from_byte(checked[tokens[i]]);
            float change = is_known ? then - from_byte(now[tokens[i]]) : 0;
            mean += change, square += change * change;
            /* What the target found likely is also apt to come soon, whatever the draft thought of it. */
            differences[i] = (is_known ? 0.75f * (target - then) : 0) + 0.4f * MAX(0, target + 4);
        }
        mean /= count, square /= count;
        float distance = 1 + abs(position - past->positions[place]);
        float weight = 90 * powf(distance, -1.25f) * powf(0.1f + square, -0.75f) / (0.1f + square - mean * mean);
        total += weight;
        for (int i = 0; i < count; i++) shifts[i] += weight * differences[i];
    }
    for (int i = 0; i < count; i++) scores[i] += shifts[i] / total;
}
