/* Workers that join whatever work is open, claim chunks of it, spin briefly, then sleep.
 *
 * The caller never waits for a worker to arrive, only for those that have joined. A worker that
 * the system has not scheduled therefore costs nothing, and neither do more threads than cores. */
#define _GNU_SOURCE
#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "formats/format.h"
#include "runtime/cpu_count.h"

enum {
  THREAD_WORK_NS = 4000, /* less work than this does not repay a thread */
  MIN_CHUNK_NS = 1000,
  MAX_CHUNK_NS = 400000, /* what a descheduled worker can hold up */
  IDLE_SPIN_NS = 100000,
  HELD_SPIN_NS = 2000000,
  POLITE_AFTER_NS = 20000, /* from then on a spinning thread offers its core to others */
  RETRY_START_NS = 20000000,
  STACK_BYTES = 1 << 20,
};

/* `door` holds the work's serial number, whether it is open, and how many workers are inside. */
#define DOOR_SERIAL ((uint64_t)1 << 32)
#define DOOR_OPEN ((uint64_t)1 << 31)
#define DOOR_INSIDE (DOOR_OPEN - 1)

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t rung;
  atomic_bool asleep;
} bell;

typedef struct {
  bell bell;
  int index;
  void *scratch;
} worker;

static struct {
  _Alignas(128) _Atomic uint64_t door;
  atomic_int helpers; /* workers below this index are wanted */
  fq_work work;
  int64_t min_chunk, max_chunk;
  uint64_t float_mode;

  _Alignas(128) _Atomic int64_t next_item;

  _Alignas(128) atomic_bool taken; /* by the one caller who may change the pool */
  atomic_int holds;
  bell caller;
  atomic_int cpus; /* 0 until a worker is started */
  int worker_count;
  int64_t next_start_ns;
  worker *workers[FQ_MAX_THREADS];
} pool;

int64_t fq_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Workers take on the caller's rounding and flush-to-zero mode, or bits would depend on who ran. */
#if defined(__x86_64__)
#include <xmmintrin.h>
static void relax(void) { _mm_pause(); }
static uint64_t get_float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("isb"); }
static uint64_t get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static void relax(void) {}
static uint64_t get_float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif

/* ---- Waiting ---- */

typedef bool condition(uint64_t door, uint64_t seen);

static bool has_new_work(uint64_t door, uint64_t seen) {
  return door / DOOR_SERIAL != seen / DOOR_SERIAL;
}

static bool is_empty(uint64_t door, uint64_t seen) { return (door & DOOR_INSIDE) == 0; }

static void init_bell(bell *b) {
  pthread_mutex_init(&b->mutex, NULL);
  pthread_cond_init(&b->rung, NULL);
  atomic_init(&b->asleep, false);
}

static void ring(bell *b) {
  if (!atomic_load(&b->asleep) || !atomic_exchange(&b->asleep, false))
    return;
  pthread_mutex_lock(&b->mutex); /* the sleeper is now either waiting or gone */
  pthread_mutex_unlock(&b->mutex);
  pthread_cond_signal(&b->rung);
}

static bool spin_until(condition *holds, uint64_t seen) {
  for (int64_t start = 0;;) {
    for (int i = 0; i < 32; i++, relax())
      if (holds(atomic_load(&pool.door), seen))
        return true;
    int64_t now = fq_now_ns();
    start = start ? start : now;
    if (now - start > (atomic_load(&pool.holds) ? HELD_SPIN_NS : IDLE_SPIN_NS))
      return false;
    if (now - start > POLITE_AFTER_NS)
      sched_yield();
  }
}

/* A caller that was cancelled here would leave the pool taken, and workers on its stack. */
static void sleep_until(condition *holds, uint64_t seen, bell *b) {
  int cancel_state;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  pthread_mutex_lock(&b->mutex);
  while (atomic_store(&b->asleep, true), !holds(atomic_load(&pool.door), seen))
    pthread_cond_wait(&b->rung, &b->mutex);
  atomic_store(&b->asleep, false);
  pthread_mutex_unlock(&b->mutex);
  pthread_setcancelstate(cancel_state, &cancel_state);
}

/* ---- Working ---- */

/* Chunks shrink as the work runs out: long streams first, and an even finish. */
static void claim_chunks(void *scratch) {
  const fq_work *work = &pool.work;
  int64_t shares = 2 * fq_pool_concurrency(atomic_load(&pool.helpers) + 1);
  int64_t begin = atomic_load(&pool.next_item);
  while (begin < work->items) {
    int64_t size = fq_max(fq_min((work->items - begin) / shares, pool.max_chunk), pool.min_chunk);
    int64_t end = fq_min(begin + fq_round_up(size, work->grain), work->items);
    if (atomic_compare_exchange_weak(&pool.next_item, &begin, end)) {
      work->task(work->job, begin, end, scratch);
      begin = atomic_load(&pool.next_item);
    }
  }
}

/* Wakes two more workers, who do the same. The caller counts as worker -1. Workers beyond the
 * number of CPUs can only take turns with the others, so they are left asleep for short work. */
static void wake_followers(int index) {
  int wanted = atomic_load(&pool.helpers);
  if ((double)(pool.work.items - atomic_load(&pool.next_item)) * pool.work.item_ns < HELD_SPIN_NS)
    wanted = (int)fq_min(wanted, pool.cpus - 1);
  for (int i = 2 * index + 2; i < 2 * index + 4 && i < wanted; i++)
    ring(&pool.workers[i]->bell);
}

/* Returns whether the open work wanted this worker. */
static bool join(worker *self, uint64_t door) {
  do {
    if (self->index >= atomic_load(&pool.helpers))
      return false;
    if (!(door & DOOR_OPEN))
      return true;
  } while (!atomic_compare_exchange_weak(&pool.door, &door, door + 1));
  set_float_mode(pool.float_mode);
  wake_followers(self->index);
  claim_chunks(self->scratch);
  if ((atomic_fetch_sub(&pool.door, 1) & (DOOR_OPEN | DOOR_INSIDE)) == 1)
    ring(&pool.caller);
  return true;
}

static void *serve(void *argument) {
  worker *self = argument;
  fq_use_process_cpus();
  const bool has_own_cpu = self->index < pool.cpus - 1;
  for (;;) {
    uint64_t door = atomic_load(&pool.door);
    bool wanted = join(self, door) || atomic_load(&pool.holds);
    if (!(wanted && has_own_cpu && spin_until(has_new_work, door)))
      sleep_until(has_new_work, door, &self->bell);
  }
  return NULL;
}

/* ---- Starting ---- */

/* A forked child has none of the workers, and another thread may have been half-way through
 * anything. It starts over, and leaves the old workers' memory alone. */
static void reset_pool(void) {
  atomic_store(&pool.door, 0);
  atomic_store(&pool.holds, 0);
  atomic_store(&pool.taken, false);
  pool.worker_count = 0;
  pool.next_start_ns = 0;
  init_bell(&pool.caller);
}

__attribute__((constructor)) static void on_load(void) {
  reset_pool();
  pthread_atfork(NULL, NULL, reset_pool);
}

static bool start_worker(void) {
  worker *self = malloc(sizeof *self);
  void *scratch = aligned_alloc(64, FQ_SCRATCH_BYTES);
  bool started = false;
  if (self && scratch) {
    *self = (worker){.index = pool.worker_count, .scratch = scratch};
    init_bell(&self->bell);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t asynchronous, before; /* signals belong to the application's threads */
    sigfillset(&asynchronous);
    sigdelset(&asynchronous, SIGSEGV);
    sigdelset(&asynchronous, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &asynchronous, &before);
    pthread_t thread;
    started = pthread_create(&thread, &attributes, serve, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
  }
  if (started) {
    pool.workers[pool.worker_count++] = self;
  } else {
    free(scratch);
    free(self);
  }
  return started;
}

/* A failed start costs more than a small product, so at a limit it is retried only now and then. */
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

void fq_pool_run(const fq_work *work, int threads, void *scratch) {
  if (work->items <= 0)
    return;
  int64_t grain = fq_max(work->grain, 1);
  double worthwhile = (double)work->items * work->item_ns / THREAD_WORK_NS;
  if (worthwhile < threads)
    threads = (int)worthwhile;
  if (threads > 1)
    threads = (int)fq_min(threads, fq_ceil_div(work->items, grain));
  if (threads <= 1 || atomic_exchange(&pool.taken, true)) {
    work->task(work->job, 0, work->items, scratch);
    return;
  }

  atomic_store(&pool.helpers, start_workers(threads - 1));
  pool.work = *work;
  pool.work.grain = grain;
  pool.min_chunk = 1 + (int64_t)(MIN_CHUNK_NS / work->item_ns);
  pool.max_chunk = 1 + (int64_t)(MAX_CHUNK_NS / work->item_ns);
  pool.float_mode = get_float_mode();
  atomic_store(&pool.next_item, 0);
  atomic_fetch_add(&pool.door, DOOR_SERIAL + DOOR_OPEN);
  wake_followers(-1);

  claim_chunks(scratch);
  atomic_fetch_and(&pool.door, ~DOOR_OPEN);
  if (!spin_until(is_empty, 0))
    sleep_until(is_empty, 0, &pool.caller);
  atomic_store(&pool.taken, false);
}

int fq_pool_concurrency(int threads) {
  const int cpus = pool.cpus;
  return cpus > 0 && cpus < threads ? cpus : threads;
}

void fq_pool_hold(int change) { atomic_fetch_add(&pool.holds, change); }
