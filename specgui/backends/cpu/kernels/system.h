/* All that the kernels ask of the operating system: threads, waiting, a clock and aligned memory. */
#pragma once
#include "types.h"

enum { STACK_BYTES = 2 << 20 }; /* attention needs more than some systems give a thread */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOUSER
#include <malloc.h>
#include <windows.h>

typedef HANDLE Thread;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE rung;
} Bell;
#define THREAD_MAIN(name, argument) static DWORD WINAPI name(void *argument)

INLINE int start_thread(Thread *thread, LPTHREAD_START_ROUTINE main, void *argument) {
    return (*thread = CreateThread(NULL, STACK_BYTES, main, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL)) != NULL;
}
INLINE void join_thread(Thread thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
INLINE void give_way(void) { SwitchToThread(); }

INLINE void open_bell(Bell *bell) { InitializeSRWLock(&bell->lock), InitializeConditionVariable(&bell->rung); }
INLINE void close_bell(Bell *bell) {}
INLINE void hold_bell(Bell *bell) { AcquireSRWLockExclusive(&bell->lock); }
INLINE void release_bell(Bell *bell) { ReleaseSRWLockExclusive(&bell->lock); }
INLINE void await_bell(Bell *bell) { SleepConditionVariableSRW(&bell->rung, &bell->lock, INFINITE, 0); }
INLINE void ring_bell(Bell *bell) { WakeAllConditionVariable(&bell->rung); }

INLINE double seconds_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / rate.QuadPart;
}

INLINE void *allocate_aligned(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
INLINE void free_aligned(void *memory) { _aligned_free(memory); }

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_t Thread;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t rung;
} Bell;
#define THREAD_MAIN(name, argument) static void *name(void *argument)

INLINE int start_thread(Thread *thread, void *(*main)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
#ifdef __APPLE__ /* which keeps it on a fast core */
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
    int failure = pthread_create(thread, &attributes, main, argument);
    pthread_attr_destroy(&attributes);
    return !failure;
}
INLINE void join_thread(Thread thread) { pthread_join(thread, NULL); }
INLINE void give_way(void) { sched_yield(); }

INLINE void open_bell(Bell *bell) { pthread_mutex_init(&bell->lock, NULL), pthread_cond_init(&bell->rung, NULL); }
INLINE void close_bell(Bell *bell) { pthread_mutex_destroy(&bell->lock), pthread_cond_destroy(&bell->rung); }
INLINE void hold_bell(Bell *bell) { pthread_mutex_lock(&bell->lock); }
INLINE void release_bell(Bell *bell) { pthread_mutex_unlock(&bell->lock); }
INLINE void await_bell(Bell *bell) { pthread_cond_wait(&bell->rung, &bell->lock); }
INLINE void ring_bell(Bell *bell) { pthread_cond_broadcast(&bell->rung); }

INLINE double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

INLINE void *allocate_aligned(size_t alignment, size_t size) { return aligned_alloc(alignment, size); }
INLINE void free_aligned(void *memory) { free(memory); }
#endif

/* Between two looks at what another core may be about to write. */
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
