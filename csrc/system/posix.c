/* system.h's threads, clock, memory and libraries, for Linux and macOS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "system/system.h"

enum { HUGE_PAGE = 2 << 20 };

static void *run_thread(void *argument) {
  fq_thread *thread = argument;
  thread->main(thread);
  return NULL;
}

bool fq_start_thread(fq_thread *thread, size_t stack_bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  sigset_t asynchronous, before;
  sigfillset(&asynchronous);
  sigdelset(&asynchronous, SIGSEGV);
  sigdelset(&asynchronous, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &asynchronous, &before);
  pthread_t id;
  bool started = pthread_create(&id, &attributes, run_thread, thread) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

void fq_yield(void) { sched_yield(); }

bool fq_create_thread_key(fq_thread_key *key, void (*on_exit)(void *)) {
  return pthread_key_create(key, on_exit) == 0;
}

bool fq_set_thread_value(fq_thread_key key, void *value) {
  return pthread_setspecific(key, value) == 0;
}

void *fq_thread_value(fq_thread_key key) { return pthread_getspecific(key); }

void fq_init_monitor(fq_monitor *monitor) {
  pthread_mutex_init(&monitor->lock, NULL);
  pthread_cond_init(&monitor->changed, NULL);
}

void fq_wait_until(fq_monitor *monitor, bool (*is_ready)(void *), void *argument) {
  int cancel_state;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  pthread_mutex_lock(&monitor->lock);
  while (!is_ready(argument))
    pthread_cond_wait(&monitor->changed, &monitor->lock);
  pthread_mutex_unlock(&monitor->lock);
  pthread_setcancelstate(cancel_state, &cancel_state);
}

void fq_notify(fq_monitor *monitor) {
  /* Taking the lock ensures that the thread is inside pthread_cond_wait, or no longer needs it. */
  pthread_mutex_lock(&monitor->lock);
  pthread_mutex_unlock(&monitor->lock);
  pthread_cond_signal(&monitor->changed);
}

int64_t fq_now_ns(void) {
  struct timespec now;
#ifdef __APPLE__ /* where CLOCK_MONOTONIC ticks in microseconds */
  clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void *allocate_aligned(size_t alignment, size_t bytes) {
  void *block;
  return posix_memalign(&block, alignment, bytes) == 0 ? block : NULL;
}

void *fq_allocate(size_t bytes) { return allocate_aligned(FQ_ALIGNMENT, bytes); }

void *fq_allocate_large_pages(size_t bytes) {
  if (bytes < 2 * HUGE_PAGE)
    return fq_allocate(bytes);
  void *block = allocate_aligned(HUGE_PAGE, bytes);
#ifdef MADV_HUGEPAGE
  if (block)
    madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return block;
}

void fq_free(void *block) { free(block); }

int64_t fq_process_id(void) { return getpid(); }

void fq_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

/* Apple's linker has no flag for this. */
void fq_keep_loaded(void) {
  Dl_info library;
  if (dladdr((void *)fq_keep_loaded, &library))
    dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

fq_function fq_load_function(const char *library, const char *name) {
  void *loaded = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  return loaded ? (fq_function)dlsym(loaded, name) : NULL;
}

const char fq_vulkan_loader[] = "libvulkan.so.1";
