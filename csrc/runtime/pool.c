/* The thread pool.
 *
 *   caller: publish the loop, wake workers, run chunks, close the loop, wait for those who joined
 *   worker: join the open loop, run chunks, leave, spin for a short time, then sleep
 *
 * There is no barrier that every worker must reach: the caller waits only for workers that have
 * joined. So a worker that the OS has not scheduled delays nothing, and running more threads than
 * cores costs little. */
#include "runtime/pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "formats/format.h"
#include "runtime/float_mode.h"

enum {
  MIN_THREAD_WORK_NS = 4000, /* another thread pays off only if it gets this much work */
  MIN_CHUNK_NS = 1000,
  MAX_CHUNK_NS = 400000,     /* limits the work that is stuck behind a preempted worker */
  SERIAL_CHUNK_NS = 2000000, /* how often a caller that runs alone looks at its deadline */
  IDLE_SPIN_NS = 100000,
  KEEP_AWAKE_SPIN_NS = 2000000,
  YIELD_AFTER_NS = 20000, /* a thread that has spun for this long starts to yield its CPU */
  RETRY_START_NS = 20000000,
  STACK_BYTES = 1 << 20,
};

/* pool.state packs three fields, so that one compare-and-swap can join a loop only if it is open:
 * bits 32-63 count the loops so far, bit 31 is set while workers may join, and bits 0-30 count
 * the workers that have joined and not left. */
#define STATE_GENERATION ((uint64_t)1 << 32)
#define STATE_OPEN ((uint64_t)1 << 31)
#define STATE_JOINED (STATE_OPEN - 1)

/* What one thread sleeps on. */
typedef struct {
  fq_monitor monitor;
  atomic_bool asleep;
} sleeper;

typedef struct {
  fq_thread thread; /* first, so that a pointer to it is one to the worker */
  sleeper sleeper;
  int index;
  void *scratch;
} worker;

/* The three parts are on separate cache lines, to avoid false sharing. */
static struct {
  _Alignas(128) _Atomic uint64_t state;
  atomic_int wanted_workers; /* workers with an index below this may join */
  fq_work work;
  int64_t min_chunk, max_chunk;
  uint64_t float_mode; /* the caller's; results would otherwise depend on which thread ran */

  _Alignas(128) _Atomic int64_t next_item;

  _Alignas(128) atomic_bool in_use; /* a lock: only the caller that set it may change the pool */
  atomic_int keep_awake;
  sleeper caller;
  atomic_int cpus; /* 0 until the first worker is started */
  int worker_count;
  int64_t next_start_ns;
  worker *workers[FQ_MAX_THREADS];
} pool;

static bool has_passed(int64_t deadline_ns) {
  return deadline_ns != FQ_NO_DEADLINE && fq_now_ns() >= deadline_ns;
}

static void spin_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

/* ---- Waiting ---- */

typedef bool condition(uint64_t state, uint64_t seen);

static bool has_new_loop(uint64_t state, uint64_t seen) {
  return state / STATE_GENERATION != seen / STATE_GENERATION;
}

static bool all_have_left(uint64_t state, uint64_t seen) { return (state & STATE_JOINED) == 0; }

static void init_sleeper(sleeper *s) {
  fq_init_monitor(&s->monitor);
  atomic_init(&s->asleep, false);
}

static void wake(sleeper *s) {
  if (atomic_load(&s->asleep) && atomic_exchange(&s->asleep, false))
    fq_notify(&s->monitor);
}

static bool spin_until(condition *is_met, uint64_t seen) {
  for (int64_t start = 0;;) {
    for (int i = 0; i < 32; i++, spin_pause())
      if (is_met(atomic_load(&pool.state), seen))
        return true;
    int64_t now = fq_now_ns();
    start = start ? start : now;
    if (now - start > (atomic_load(&pool.keep_awake) ? KEEP_AWAKE_SPIN_NS : IDLE_SPIN_NS))
      return false;
    if (now - start > YIELD_AFTER_NS)
      fq_yield();
  }
}

typedef struct {
  condition *is_met;
  uint64_t seen;
  sleeper *sleeper;
} sleep_reason;

/* `asleep` is set before the state is read, so a thread that then changes the state will wake us.
 */
static bool may_wake(void *argument) {
  const sleep_reason *reason = argument;
  atomic_store(&reason->sleeper->asleep, true);
  return reason->is_met(atomic_load(&pool.state), reason->seen);
}

/* It must not be cancelled. A cancelled caller would leave the pool locked, and the workers would
 * still be reading arguments from its stack. */
static void sleep_until(condition *is_met, uint64_t seen, sleeper *s) {
  fq_wait_until(&s->monitor, may_wake, &(sleep_reason){is_met, seen, s});
  atomic_store(&s->asleep, false);
}

/* ---- Working ---- */

/* Guided scheduling: early chunks are large, for long sequential reads, and late ones are small, so
 * that the threads finish together. Runs at least one chunk, if there is one, whatever the
 * deadline. */
static void run_chunks(void *scratch, int64_t deadline_ns) {
  const fq_work *work = &pool.work;
  int64_t divisor = 2 * fq_pool_concurrency(atomic_load(&pool.wanted_workers) + 1);
  int64_t begin = atomic_load(&pool.next_item);
  while (begin < work->items) {
    int64_t size = fq_max(fq_min((work->items - begin) / divisor, pool.max_chunk), pool.min_chunk);
    int64_t end = fq_min(begin + fq_round_up(size, work->grain), work->items);
    if (atomic_compare_exchange_weak(&pool.next_item, &begin, end)) {
      work->task(work->job, begin, end, scratch);
      if (has_passed(deadline_ns))
        return;
      begin = atomic_load(&pool.next_item);
    }
  }
}

/* Workers are woken as a binary tree: each wakes two more, and the caller is the root, with index
 * -1. Workers beyond the CPU count could only time-share with the others, so they are not woken
 * if little work remains. */
static void wake_children(int index) {
  int wanted = atomic_load(&pool.wanted_workers);
  if ((double)(pool.work.items - atomic_load(&pool.next_item)) * pool.work.item_ns <
      KEEP_AWAKE_SPIN_NS)
    wanted = (int)fq_min(wanted, pool.cpus - 1);
  for (int i = 2 * index + 2; i < 2 * index + 4 && i < wanted; i++)
    wake(&pool.workers[i]->sleeper);
}

/* Works on the current loop if it is still open. Returns false if the loop uses too few threads
 * to include this worker. */
static bool try_to_join(worker *self, uint64_t state) {
  do {
    if (self->index >= atomic_load(&pool.wanted_workers))
      return false;
    if (!(state & STATE_OPEN))
      return true;
  } while (!atomic_compare_exchange_weak(&pool.state, &state, state + 1));
  fq_set_float_mode(pool.float_mode);
  wake_children(self->index);
  run_chunks(self->scratch, FQ_NO_DEADLINE);
  if ((atomic_fetch_sub(&pool.state, 1) & (STATE_OPEN | STATE_JOINED)) == 1)
    wake(&pool.caller);
  return true;
}

static void worker_main(fq_thread *thread) {
  worker *self = (worker *)thread;
  fq_place_worker(self->index);
  const bool has_own_cpu = self->index < pool.cpus - 1;
  for (;;) {
    uint64_t state = atomic_load(&pool.state);
    bool wanted = try_to_join(self, state) || atomic_load(&pool.keep_awake);
    if (!(wanted && has_own_cpu && spin_until(has_new_loop, state)))
      sleep_until(has_new_loop, state, &self->sleeper);
  }
}

/* ---- Starting ---- */

/* Also runs in the child after fork. The child has none of the workers, and another thread may have
 * been in the middle of changing the pool. So it starts afresh, and leaks the workers' memory. */
static void reset_pool(void) {
  atomic_store(&pool.state, 0);
  atomic_store(&pool.keep_awake, 0);
  atomic_store(&pool.in_use, false);
  pool.worker_count = 0;
  pool.next_start_ns = 0;
  init_sleeper(&pool.caller);
}

__attribute__((constructor)) static void on_load(void) {
  reset_pool();
  fq_after_fork(reset_pool);
}

static bool start_worker(void) {
  worker *self = malloc(sizeof *self);
  void *scratch = fq_allocate(FQ_SCRATCH_BYTES);
  bool started = false;
  if (self && scratch) {
    *self = (worker){.thread = {worker_main}, .index = pool.worker_count, .scratch = scratch};
    init_sleeper(&self->sleeper);
    started = fq_start_thread(&self->thread, STACK_BYTES);
  }
  if (started) {
    pool.workers[pool.worker_count++] = self;
  } else {
    fq_free(scratch);
    free(self);
  }
  return started;
}

/* Returns how many workers there are, up to `wanted`. Failing to start one takes longer than a
 * small product, so after a failure the next attempt waits for RETRY_START_NS. */
static int start_workers(int wanted) {
  if (pool.worker_count < wanted && fq_now_ns() >= pool.next_start_ns) {
    if (pool.worker_count == 0)
      pool.cpus = fq_usable_cpus("");
    while (pool.worker_count < wanted && start_worker())
      continue;
    if (pool.worker_count < wanted)
      pool.next_start_ns = fq_now_ns() + RETRY_START_NS;
  }
  return (int)fq_min(wanted, pool.worker_count);
}

static int64_t run_serially(const fq_work *work, int64_t begin, int64_t deadline_ns,
                            void *scratch) {
  int64_t chunk = work->items;
  if (deadline_ns != FQ_NO_DEADLINE)
    chunk = fq_round_up(1 + (int64_t)(SERIAL_CHUNK_NS / work->item_ns), fq_max(work->grain, 1));
  do {
    int64_t end = fq_min(begin + chunk, work->items);
    work->task(work->job, begin, end, scratch);
    begin = end;
  } while (begin < work->items && !has_passed(deadline_ns));
  return begin;
}

int64_t fq_pool_run(const fq_work *work, int64_t begin, int64_t deadline_ns, int threads,
                    void *scratch) {
  const int64_t items = work->items - begin, grain = fq_max(work->grain, 1);
  if (items <= 0)
    return begin;
  double useful_threads = (double)items * work->item_ns / MIN_THREAD_WORK_NS;
  if (useful_threads < threads)
    threads = (int)useful_threads;
  if (threads > 1)
    threads = (int)fq_min(threads, fq_ceil_div(items, grain));
  if (threads <= 1 || atomic_exchange(&pool.in_use, true))
    return run_serially(work, begin, deadline_ns, scratch);

  atomic_store(&pool.wanted_workers, start_workers(threads - 1));
  pool.work = *work;
  pool.work.grain = grain;
  pool.min_chunk = 1 + (int64_t)(MIN_CHUNK_NS / work->item_ns);
  pool.max_chunk = 1 + (int64_t)(MAX_CHUNK_NS / work->item_ns);
  pool.float_mode = fq_get_float_mode();
  atomic_store(&pool.next_item, begin);
  atomic_fetch_add(&pool.state, STATE_GENERATION + STATE_OPEN);
  wake_children(-1);

  run_chunks(scratch, deadline_ns);
  int64_t end = work->items;
  if (deadline_ns != FQ_NO_DEADLINE) /* take the unclaimed items away from the workers */
    end = atomic_exchange(&pool.next_item, work->items);
  atomic_fetch_and(&pool.state, ~STATE_OPEN);
  if (!spin_until(all_have_left, 0))
    sleep_until(all_have_left, 0, &pool.caller);
  atomic_store(&pool.in_use, false);
  return end;
}

int fq_pool_concurrency(int threads) {
  const int cpus = pool.cpus;
  return cpus > 0 && cpus < threads ? cpus : threads;
}

/* The count stops at zero, because a fork in the middle of a program resets it in the child. */
void fq_pool_keep_awake(int change) {
  int count = atomic_load(&pool.keep_awake);
  while (count + change >= 0 &&
         !atomic_compare_exchange_weak(&pool.keep_awake, &count, count + change))
    continue;
}
