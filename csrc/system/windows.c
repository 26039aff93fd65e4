/* system.h's threads, clock, memory and libraries, for Windows 10 and later. */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

#include "system/system.h"

_Static_assert(sizeof(SRWLOCK) == sizeof(void *) && sizeof(CONDITION_VARIABLE) == sizeof(void *),
               "fq_monitor has room for each");

static unsigned __stdcall run_thread(void *argument) {
  fq_thread *thread = argument;
  thread->main(thread);
  return 0;
}

/* Ctrl-C needs no mask here: Windows runs its handlers on a thread of their own. */
bool fq_start_thread(fq_thread *thread, size_t stack_bytes) {
  uintptr_t handle = _beginthreadex(NULL, (unsigned)stack_bytes, run_thread, thread,
                                    STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  if (handle)
    CloseHandle((HANDLE)handle);
  return handle != 0;
}

void fq_yield(void) { SwitchToThread(); }

/* Fiber-local storage, unlike the thread-local kind, calls a function when its thread exits. */
bool fq_create_thread_key(fq_thread_key *key, void (*on_exit)(void *)) {
  *key = FlsAlloc(on_exit);
  return *key != FLS_OUT_OF_INDEXES;
}

bool fq_set_thread_value(fq_thread_key key, void *value) { return FlsSetValue(key, value); }

void *fq_thread_value(fq_thread_key key) { return FlsGetValue(key); }

void fq_init_monitor(fq_monitor *monitor) {
  InitializeSRWLock((SRWLOCK *)&monitor->lock);
  InitializeConditionVariable((CONDITION_VARIABLE *)&monitor->changed);
}

void fq_wait_until(fq_monitor *monitor, bool (*is_ready)(void *), void *argument) {
  SRWLOCK *lock = (SRWLOCK *)&monitor->lock;
  AcquireSRWLockExclusive(lock);
  while (!is_ready(argument))
    SleepConditionVariableSRW((CONDITION_VARIABLE *)&monitor->changed, lock, INFINITE, 0);
  ReleaseSRWLockExclusive(lock);
}

void fq_notify(fq_monitor *monitor) {
  /* Taking the lock ensures that the thread is asleep, or no longer needs to be. */
  AcquireSRWLockExclusive((SRWLOCK *)&monitor->lock);
  ReleaseSRWLockExclusive((SRWLOCK *)&monitor->lock);
  WakeConditionVariable((CONDITION_VARIABLE *)&monitor->changed);
}

int64_t fq_now_ns(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  const int64_t ticks = now.QuadPart, each_second = frequency.QuadPart, billion = 1000000000;
  return ticks / each_second * billion +
         ticks % each_second * billion / each_second; /* no overflow */
}

void *fq_allocate(size_t bytes) { return _aligned_malloc(bytes, FQ_ALIGNMENT); }

/* Windows gives large pages only to accounts with the right to lock memory, which none has by
 * default, and can never page them out. That is not a library's choice to make. */
void *fq_allocate_large_pages(size_t bytes) { return fq_allocate(bytes); }

void fq_free(void *block) { _aligned_free(block); }

int64_t fq_process_id(void) { return GetCurrentProcessId(); }

void fq_after_fork(void (*in_child)(void)) {}

void fq_keep_loaded(void) {
  HMODULE library;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                     (LPCWSTR)(void *)fq_keep_loaded, &library);
}

fq_function fq_load_function(const char *library, const char *name) {
  HMODULE loaded = LoadLibraryExA(library, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  return loaded ? (fq_function)GetProcAddress(loaded, name) : NULL;
}

const char fq_vulkan_loader[] = "vulkan-1.dll";
