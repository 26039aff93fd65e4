/* Everything that the native code needs from the operating system.
 *
 * posix.c and posix_cpus.c implement it for Linux and macOS, and windows.c and windows_cpus.c for
 * Windows. No other file includes a system's own headers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef struct {
  void *lock, *changed; /* an SRWLOCK and a CONDITION_VARIABLE, without including <windows.h> */
} fq_monitor;
typedef uint32_t fq_thread_key;
#else
#include <pthread.h>
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
} fq_monitor;
typedef pthread_key_t fq_thread_key;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Threads ---- */

typedef struct fq_thread {
  void (*main)(struct fq_thread *);
} fq_thread;

/* Starts a detached thread, which runs thread->main(thread) and leaves signals to other threads. */
bool fq_start_thread(fq_thread *thread, size_t stack_bytes);

/* Lets another thread run on this CPU. */
void fq_yield(void);

/* A key names one pointer in each thread, which starts as null. When a thread exits, `on_exit` gets
 * its pointer unless either is null. Creating and setting return false if memory runs out. */
bool fq_create_thread_key(fq_thread_key *key, void (*on_exit)(void *));
bool fq_set_thread_value(fq_thread_key key, void *value);
void *fq_thread_value(fq_thread_key key);

/* ---- Waiting. A monitor is a lock and a condition variable, for one thread to sleep on. ---- */

void fq_init_monitor(fq_monitor *monitor);

/* Sleeps until `is_ready`, which runs under the lock, returns true. It cannot be cancelled. */
void fq_wait_until(fq_monitor *monitor, bool (*is_ready)(void *), void *argument);

/* Wakes the sleeper. Call it after the change that makes `is_ready` true. */
void fq_notify(fq_monitor *monitor);

/* A monotonic clock. */
int64_t fq_now_ns(void);

/* ---- Memory ---- */

enum { FQ_ALIGNMENT = 64 };

/* Both return memory aligned to FQ_ALIGNMENT, or null. The second is for weights: it asks for large
 * pages, which reduce TLB misses, if the block is large enough. */
void *fq_allocate(size_t bytes);
void *fq_allocate_large_pages(size_t bytes);
void fq_free(void *block);

/* ---- CPUs ---- */

/* Counts the CPUs that the process may use and that are not efficiency cores, up to the container's
 * CPU quota. `root` is a prefix for Linux's paths /proc and /sys: "" except in tests. */
int fq_usable_cpus(const char *root);

/* Lets the calling thread, the pool's worker number `index`, use CPUs that its creator does not.
 * A new thread may inherit a mask of one CPU on Linux, and one processor group on Windows. */
void fq_place_worker(int index);

/* What only the system can say about the CPU. On x86, isa.c reads all the rest with CPUID. */
typedef enum {
  FQ_AVX512_ON_DEMAND, /* it saves a thread's AVX-512 registers only after their first use */
  FQ_ARM_DOTPROD,
  FQ_ARM_I8MM,
  FQ_APPLE_CORE,
} fq_cpu_feature;

bool fq_cpu_has(fq_cpu_feature feature);

/* ---- Processes and libraries ---- */

int64_t fq_process_id(void);

/* Registers a function for a forked child to run. Windows has no fork. */
void fq_after_fork(void (*in_child)(void));

/* Stops the library that holds this code from being unloaded. */
void fq_keep_loaded(void);

/* Loads a library for good and returns one of its functions, or null. It never searches the current
 * folder. */
typedef void (*fq_function)(void);
fq_function fq_load_function(const char *library, const char *name);

/* The file name of Khronos's Vulkan loader on this system. */
extern const char fq_vulkan_loader[];

#ifdef __cplusplus
}
#endif
