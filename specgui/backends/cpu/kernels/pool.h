/* A thread pool without barriers. Each thread starts on its own run of tasks, which keeps its
 * memory stream unbroken, and then takes from the others'. A thread that the system has put
 * aside therefore holds up only the task in its hands. Idle threads sleep. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

typedef void (*Task)(const void *job, int task, int thread);
typedef struct Pool Pool;

typedef struct {
    _Alignas(128) _Atomic uint64_t run; /* next task << 32 | end */
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    Worker workers[MAX_THREADS]; /* the first is the calling thread */
    _Alignas(128) _Atomic uint32_t epoch;
    _Atomic int sleepers, closing;
    Task task;
    const void *job;
    int threads;
    _Alignas(128) _Atomic int unfinished;
    pthread_mutex_t lock;
    pthread_cond_t wake;
};

/* Long enough to bridge the gaps inside a pass; the web server gets the core between passes. */
enum { SPIN_NANOSECONDS = 100000 };

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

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
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (int spin = 1; atomic_load(&pool->epoch) == seen; spin++) {
        relax();
        if (spin % 64 || nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->epoch) == seen) pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *work(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (uint32_t seen = 0;;) {
        await_job(pool, seen);
        seen = atomic_load(&pool->epoch);
        if (atomic_load(&pool->closing)) return NULL;
        drain(pool, (int)(worker - pool->workers));
    }
}

static void announce(Pool *pool) {
    atomic_fetch_add(&pool->epoch, 1);
    if (!atomic_load(&pool->sleepers)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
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
        if (spin > 2000) sched_yield(); /* the thread with the last task may need this core */
    }
}

EXPORT void sg_pool_close(Pool *pool) {
    atomic_store(&pool->closing, 1);
    announce(pool);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

/* Starts as many of `threads` as the system allows. */
EXPORT Pool *sg_pool_open(int threads) {
    Pool *pool = aligned_alloc(128, sizeof(Pool));
    if (!pool) return NULL;
    memset(pool, 0, sizeof(Pool));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 2 << 20); /* musl's default is too small for attention */
    for (pool->threads = 1; pool->threads < MIN(threads, MAX_THREADS); pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (pthread_create(&worker->thread, &attributes, work, worker)) break;
    }
    pthread_attr_destroy(&attributes);
    return pool;
}
