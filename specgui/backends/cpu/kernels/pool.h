/* A thread pool without barriers. Each thread starts on its own run of tasks, which keeps its
 * memory stream unbroken, and then takes from the others'. A thread that the system has put
 * aside therefore holds up only the task in its hands. Idle threads sleep. */
#pragma once
#include <stdatomic.h>

#include "system.h"
#include "vector.h"

typedef void (*Task)(const void *job, int task, int thread);
typedef struct Pool Pool;

typedef struct {
    _Alignas(128) _Atomic uint64_t run; /* next task << 32 | end */
    Pool *pool;
    Thread thread;
} Worker;

struct Pool {
    Worker workers[MAX_THREADS]; /* the first is the calling thread */
    _Alignas(128) _Atomic uint32_t epoch;
    _Atomic int sleepers, closing;
    Task task;
    const void *job;
    int threads;
    _Alignas(128) _Atomic int unfinished;
    Bell bell;
};

/* Long enough to bridge the gaps inside a pass; the web server gets the core between passes. */
static const double SPIN_SECONDS = 1e-4;

static int claim(Worker *owner) {
    uint64_t run = atomic_load(&owner->run);
    while (run >> 32 < (uint32_t)run)
        if (atomic_compare_exchange_weak(&owner->run, &run, run + (1ull << 32))) return (int)(run >> 32);
    return -1;
}

static void drain(Pool *pool, int me) {
    int done = 0;
    for (int i = 0; i < pool->threads; i++) {
        Worker *owner = &pool->workers[(me + i) % pool->threads];
        /* The job is read only after a claim, and cannot change until that task is counted. */
        for (int task; (task = claim(owner)) >= 0; done++) pool->task(pool->job, task, me);
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void await_job(Pool *pool, uint32_t seen) {
    double deadline = seconds_now() + SPIN_SECONDS;
    for (int spin = 1; atomic_load(&pool->epoch) == seen; spin++) {
        relax();
        if (spin % 64) continue;
        give_way(); /* a thread that was put aside with a task in its hands may need this core */
        if (seconds_now() < deadline) continue;
        hold_bell(&pool->bell);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->epoch) == seen) await_bell(&pool->bell);
        atomic_fetch_sub(&pool->sleepers, 1);
        release_bell(&pool->bell);
    }
}

THREAD_MAIN(work, argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (uint32_t seen = 0;;) {
        await_job(pool, seen);
        seen = atomic_load(&pool->epoch);
        if (atomic_load(&pool->closing)) return 0;
        drain(pool, (int)(worker - pool->workers));
    }
}

static void announce(Pool *pool) {
    atomic_fetch_add(&pool->epoch, 1);
    if (!atomic_load(&pool->sleepers)) return;
    hold_bell(&pool->bell);
    ring_bell(&pool->bell);
    release_bell(&pool->bell);
}

static void run_here(Task task, const void *job, int count) {
    for (int i = 0; i < count; i++) task(job, i, 0);
}

static void run_parallel(Pool *pool, Task task, const void *job, int count) {
    if (count <= 1 || pool->threads == 1) {
        run_here(task, job, count);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store(&pool->unfinished, count);
    for (uint64_t i = 0, threads = pool->threads; i < threads; i++)
        atomic_store(&pool->workers[i].run, (count * i / threads) << 32 | count * (i + 1) / threads);
    announce(pool);
    drain(pool, 0);
    for (int spin = 1; atomic_load(&pool->unfinished); spin++) {
        relax();
        if (spin > 2000) give_way(); /* the thread with the last task may need this core */
    }
}

EXPORT void sg_pool_close(Pool *pool) {
    atomic_store(&pool->closing, 1);
    announce(pool);
    for (int i = 1; i < pool->threads; i++) join_thread(pool->workers[i].thread);
    close_bell(&pool->bell);
    free_aligned(pool);
}

/* Starts as many of `threads` as the system allows. */
EXPORT Pool *sg_pool_open(int threads) {
    Pool *pool = allocate_aligned(128, sizeof(Pool));
    if (!pool) return NULL;
    memset(pool, 0, sizeof(Pool));
    open_bell(&pool->bell);
    for (pool->threads = 1; pool->threads < MIN(threads, MAX_THREADS); pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (!start_thread(&worker->thread, work, worker)) break;
    }
    return pool;
}
