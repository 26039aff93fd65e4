/* Loads the library with dlopen, as Python does, and calls it with too little memory, threads or
 * stack. Each call must give the exact result or FASTQ4_NO_MEMORY, and must work again later.
 *
 * Usage: starved LIBRARY SCENARIO. It prints a line for each trial: how many calls had no memory,
 * and how many workers had started. Needs glibc. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "fastq4.h"

enum { ROWS = 256, COLS = 1024, VECTORS = 8, THREADS = 4, NOBODY = 65534, GO_ON = 100 };

static void *library;

#define CALL(name, ...) ((__typeof__(&fastq4_##name))functions.name)(__VA_ARGS__)
#define FUNCTIONS(X)                                                                               \
  X(quantize) X(pack) X(matvec) X(vecmat) X(dequantize) X(free) X(set_threads) X(last_error)

static struct {
#define X(name) void *name;
  FUNCTIONS(X)
#undef X
} functions;

/* ---- An allocator that fails on demand, for every library in the process ---- */

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);

static long allocations, first_failure = LONG_MAX, last_failure;

static bool fails(void) {
  if (++allocations < first_failure || allocations > last_failure)
    return false;
  errno = ENOMEM;
  return true;
}

void *malloc(size_t bytes) { return fails() ? NULL : __libc_malloc(bytes); }

void *calloc(size_t count, size_t bytes) { return fails() ? NULL : __libc_calloc(count, bytes); }

void *aligned_alloc(size_t to, size_t bytes) { return fails() ? NULL : __libc_memalign(to, bytes); }

int posix_memalign(void **block, size_t to, size_t bytes) {
  return (*block = aligned_alloc(to, bytes)) ? 0 : ENOMEM;
}

/* ---- The calls ---- */

static float values[ROWS * COLS];
static struct {
  float product[VECTORS * ROWS], sum[VECTORS * COLS], rows[VECTORS * COLS];
} got, expected;
static int refusals;

static bool worked(fastq4_status status) {
  CHECK(status == FASTQ4_OK || status == FASTQ4_NO_MEMORY);
  CHECK(status == FASTQ4_OK || strstr(CALL(last_error), "memory"));
  refusals += status != FASTQ4_OK;
  return status == FASTQ4_OK;
}

#define COMPARE(status, field)                                                                     \
  CHECK(!worked(status) || !expected.field[0] ||                                                   \
        !memcmp(got.field, expected.field, sizeof got.field))

static void call_everything(void) {
  fastq4_tensor *w, *packed;
  memset(&got, 0, sizeof got);
  if (worked(CALL(quantize, "q4_0", 0, values, COUNT(values), COLS, &w))) {
    const fastq4_tensor *best = worked(CALL(pack, w, &packed)) ? packed : w;
    COMPARE(CALL(matvec, best, values, VECTORS * COLS, got.product, VECTORS * ROWS, FASTQ4_FAST),
            product);
    COMPARE(CALL(vecmat, w, values, VECTORS * ROWS, got.sum, VECTORS * COLS), sum);
    COMPARE(CALL(dequantize, w, 0, got.rows, VECTORS * COLS), rows);
    CALL(free, packed);
  }
  CALL(free, w);
  CHECK(CALL(set_threads, -1) == FASTQ4_BAD_ARGUMENT && *CALL(last_error));
}

static int workers(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = -4; /* ".", "..", the main thread and this one */
  while (readdir(tasks))
    count++;
  closedir(tasks);
  return count;
}

/* ---- Trials, each on a thread that has not called before, in a process with no workers ---- */

static bool is_last_trial = true;

static void limit(int resource, rlim_t most) {
  struct rlimit limits;
  getrlimit(resource, &limits);
  limits.rlim_cur = most < limits.rlim_max ? most : limits.rlim_max;
  CHECK(setrlimit(resource, &limits) == 0);
}

static void fail_allocations(long index, long count) {
  first_failure = allocations + 1 + index;
  last_failure = first_failure + count - 1;
  call_everything();
  is_last_trial = allocations < first_failure;
}

static void fail_one_allocation(long index) { fail_allocations(index, 1); }

static void fail_later_allocations(long index) { fail_allocations(index, INT_MAX); }

/* Like `ulimit -v`, and exhausts the heap too. Each step then allows a quarter MiB more. */
static void limit_address_space(long step) {
  long pages;
  FILE *sizes = fopen("/proc/self/statm", "r");
  CHECK(fscanf(sizes, "%ld", &pages) == 1);
  limit(RLIMIT_AS, (rlim_t)(pages * getpagesize()));
  for (size_t bytes = 1 << 20; bytes >= 8; bytes = bytes > 1024 ? bytes / 2 : bytes - 8)
    while (malloc(bytes))
      continue;
  limit(RLIMIT_AS, (rlim_t)(pages * getpagesize() + (step << 18)));
  call_everything();
  is_last_trial = step == 40;
}

/* Like `ulimit -u`. That does not apply to root, so root first changes its user. */
static void limit_threads(long unused) {
  CHECK(getuid() != 0 || setuid(NOBODY) == 0);
  limit(RLIMIT_NPROC, 1);
  call_everything();
}

/* A cancelled call must finish, or the pool stays locked and workers use a dead thread's stack. */
static void cancel_caller(long unused) {
  pthread_cancel(pthread_self());
  for (int i = 0; i < 20; i++)
    call_everything();
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
}

static const struct scenario {
  const char *name;
  void (*run)(long step);
} scenarios[] = {
    {"one allocation", fail_one_allocation}, {"later allocations", fail_later_allocations},
    {"address space", limit_address_space},  {"threads", limit_threads},
    {"cancellation", cancel_caller},
};
static const struct scenario *scenario = scenarios;

static void *trial(void *step) {
  scenario->run((long)step);
  first_failure = LONG_MAX;
  limit(RLIMIT_AS, RLIM_INFINITY);
  limit(RLIMIT_NPROC, RLIM_INFINITY);
  printf("%d %d\n", refusals, workers());

  refusals = 0;
  for (call_everything(); workers() < THREADS - 1; call_everything())
    usleep(5000);
  CHECK(refusals == 0);
  exit(is_last_trial ? 0 : GO_ON);
}

static void run_trial(long step) {
  pthread_attr_t attributes;
  pthread_t thread;
  alarm(30);
  CALL(set_threads, THREADS);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 128 << 10); /* musl's default, the least of any system */
  CHECK(pthread_create(&thread, &attributes, trial, (void *)step) == 0);
  pthread_join(thread, NULL);
  CHECK(!"the trial's thread was ended");
}

int main(int count, char **arguments) {
  CHECK(count == 3 && (library = dlopen(arguments[1], RTLD_NOW)));
#define X(name) CHECK(functions.name = dlsym(library, "fastq4_" #name));
  FUNCTIONS(X)
#undef X
  while (strcmp(scenario->name, arguments[2]) != 0)
    CHECK(++scenario < scenarios + COUNT(scenarios));
  mallopt(M_ARENA_MAX, 1); /* a thread's own arena would hold 64 MiB in reserve */
  fill_floats(values, COUNT(values), 0);
  CALL(set_threads, 1);
  call_everything();
  CHECK(refusals == 0 && got.product[0] && got.sum[0] && got.rows[0]);
  expected = got;

  for (int step = 0, status = 1; status != 0; step++) {
    if (fork() == 0)
      run_trial(step);
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) % GO_ON == 0);
  }
  return 0;
}
