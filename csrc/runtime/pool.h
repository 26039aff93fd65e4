/* The process's thread pool, which runs parallel loops. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "system/system.h"

enum { FQ_MAX_THREADS = 1024, FQ_SCRATCH_BYTES = 1 << 20 };

/* The body of a parallel loop: processes items [begin, end). `job` points to its arguments.
 * `scratch` is FQ_SCRATCH_BYTES that belong to the running thread, aligned to 64. */
typedef void fq_task(const void *job, int64_t begin, int64_t end, void *scratch);

/* A parallel loop over `items` items. */
typedef struct {
  fq_task *task;
  const void *job;
  int64_t items;
  int64_t grain;  /* a chunk is a multiple of this many items; 0 means 1 */
  double item_ns; /* estimated time for one item, which sets the thread count and chunk size */
  /* fq_parallel does not interrupt such a loop, which would lose both its input and its result. */
  bool overwrites_input;
} fq_work;

#define FQ_NO_DEADLINE INT64_MAX

/* Runs items [begin, work->items) on the calling thread and up to `threads - 1` workers. If another
 * thread is using the pool, or no worker can start, the caller runs them all.
 *
 * Once fq_now_ns passes `deadline_ns`, no more chunks are started. Returns the first item that was
 * not run, from which a later call can continue. Every chunk that started has finished by then. */
int64_t fq_pool_run(const fq_work *work, int64_t begin, int64_t deadline_ns, int threads,
                    void *scratch);

/* From a call with +1 until the matching call with -1, idle workers spin for longer before they
 * sleep. A program uses this so that the workers need waking only once, not for every step. */
void fq_pool_keep_awake(int change);

/* How many of `threads` threads can run at the same time. Split work by this number: more and
 * smaller chunks would only shorten the sequential reads. */
int fq_pool_concurrency(int threads);
