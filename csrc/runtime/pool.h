/* The thread pool. */
#pragma once

#include <stdint.h>

enum { FQ_MAX_THREADS = 1024, FQ_SCRATCH_BYTES = 1 << 20 };

/* Does items [begin, end) of a job. `scratch` is this thread's own, aligned to 64. */
typedef void fq_task(const void *job, int64_t begin, int64_t end, void *scratch);

typedef struct {
  fq_task *task;
  const void *job;
  int64_t items;
  int64_t grain;  /* items are claimed in multiples of this; 0 means 1 */
  double item_ns; /* a rough cost, which decides how many threads take part */
} fq_work;

/* Runs the work on the calling thread and up to `threads - 1` workers, and returns when it is
 * done. If another thread has the pool, or no worker can be started, the caller works alone. */
void fq_pool_run(const fq_work *work, int threads, void *scratch);

/* Between a call with +1 and one with -1, idle workers spin for longer, so that the steps of a
 * program share one wake-up. */
void fq_pool_hold(int change);

int64_t fq_now_ns(void);

/* How many of so many threads can run at one time. Work that is cut for more only streams worse. */
int fq_pool_concurrency(int threads);
