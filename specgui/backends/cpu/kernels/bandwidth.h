/* Reads memory as fast as it can, to give the limit that decoding is measured against. */
#pragma once
#include "pool.h"
#include "vector.h"

enum { READ_CHUNK = 1 << 20 };
enum { NEVER, ONCE, JUST_AHEAD, RETRIES_INTO_L2, RETRIES_INTO_L1, MORE_RETRIES, PREFETCH_WAYS };

typedef struct {
    const uint8_t *memory;
    int streams, prefetches;
} Reading;

INLINE void read_chunk(const uint8_t *start, int streams, int prefetches) {
    int length = READ_CHUNK / streams;
    vi seen = {0};
    for (int at = 0; at < length; at += 256)
        for (int stream = 0; stream < streams; stream++) {
            const uint8_t *from = start + stream * length + at;
            UNROLL for (int i = 0; i < 256; i += 64) {
                if (prefetches == ONCE) prefetch((uintptr_t)from + 4096 + i);
                if (prefetches == JUST_AHEAD) prefetch_into_l1((uintptr_t)from + 512 + i);
                if (prefetches == RETRIES_INTO_L2) prefetch_with_retries((uintptr_t)from + FETCH_LEAD + i, INTO_L2);
                if (prefetches == RETRIES_INTO_L1) prefetch_with_retries((uintptr_t)from + FETCH_LEAD + i, INTO_L1);
                if (prefetches == MORE_RETRIES) prefetch_with_retries((uintptr_t)from + FETCH_LEAD + i, INSISTENTLY);
            }
            UNROLL for (int i = 0; i < 256; i += sizeof(vi)) seen |= (vi)load(from + i);
        }
    volatile vi kept = seen;
    (void)kept;
}

static void read_task(const void *job, int chunk, int thread) {
    const Reading *reading = job;
    UNROLL for (int way = 0; way < PREFETCH_WAYS; way++)
        if (way == reading->prefetches) read_chunk(reading->memory + (size_t)chunk * READ_CHUNK, reading->streams, way);
}

/* `streams` is how many places each thread reads at once: a power of two. CPUs differ in which is best,
 * and in whether prefetching helps or gets in the way of their own. */
EXPORT void sg_read(Pool *pool, const uint8_t *memory, int chunks, int streams, int prefetches) {
    Reading reading = {memory, streams, prefetches};
    run_parallel(pool, read_task, &reading, chunks);
}
