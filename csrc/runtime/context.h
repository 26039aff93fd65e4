/* The state of one call: its settings, its thread's buffers, and the details of a failure. */
#pragma once

#include <stddef.h>

#include "runtime/isa.h"
#include "runtime/pool.h"

typedef enum {
  FQ_OK,
  FQ_NO_MEMORY,
  FQ_BAD_INDEX,     /* fault.value is outside [0, fault.limit) */
  FQ_UNQUANTIZABLE, /* fault.value is the first row that cannot be encoded */
  FQ_INTERRUPTED,   /* should_stop returned true; the outputs are incomplete */
} fq_status;

/* The profiler's record of one step. */
typedef struct {
  char kernel[96];
  int64_t ns, bytes;
} fq_timing;

/* Lets a caller end a long call. About every `period_ns`, the calling thread calls `should_stop`.
 * No worker is running this call's tasks at that time, and the thread's buffers are set aside, so
 * `should_stop` may take any time, call the runtime again, or fork. */
typedef struct {
  bool (*should_stop)(void *argument);
  void *argument;
  int64_t period_ns;

  /* The runtime's own state, which starts as zero. */
  double untimed_ns; /* the estimated work since the clock was last read */
  int64_t next_check_ns;
  bool stopped;
} fq_interrupt;

typedef struct {
  const fq_isa *isa;
  int threads;
  fq_strategy strategy;
  fq_timing *timing;       /* the record that the next step fills; null unless profiling */
  void *scratch;           /* the calling thread's scratch buffer */
  fq_interrupt *interrupt; /* null if the call cannot be interrupted */
  uint64_t float_mode;     /* the caller's, which fq_end_call restores */
  struct {
    int64_t value, limit;
    const char *what;
  } fault;
} fq_context;

/* Buffers that each calling thread keeps between calls, to avoid page faults on fresh memory. */
typedef enum {
  FQ_SCRATCH,   /* used by the tasks that the calling thread runs itself */
  FQ_WORKSPACE, /* shared by all the tasks of one step */
  FQ_ARENA,     /* a program's intermediate values */
  FQ_MESSAGE,   /* the C API's last error message; the only one that outlives a call */
  FQ_MEMORY_KINDS,
} fq_memory_kind;

/* Returns the calling thread's buffer of this kind, with at least `bytes` bytes and aligned to 64,
 * or null if allocation fails. It stays valid until the next request for the same kind. */
void *fq_thread_memory(fq_memory_kind kind, int64_t bytes);

/* Returns the buffer of this kind without resizing it, or null if there is none. */
void *fq_kept_thread_memory(fq_memory_kind kind);

/* Every entry point calls these first and last. fq_end_call frees buffers too large to keep, and
 * returns `status`, or FQ_INTERRUPTED if the call was interrupted. */
fq_status fq_begin_call(fq_context *context);
fq_status fq_end_call(const fq_context *context, fq_status status);

static inline bool fq_is_interrupted(const fq_context *context) {
  return context->interrupt && context->interrupt->stopped;
}

/* The slow path of fq_parallel: it watches the clock, and pauses the loop when a check is due. */
void fq_parallel_with_checks(const fq_context *context, const fq_work *work);

/* Runs a parallel loop. Once the call has been interrupted, it skips the remaining items and all
 * later loops. So code outside the tasks must not use their results as sizes or indices. An
 * interrupt takes effect between items, so keep each item to a few milliseconds. */
static inline void fq_parallel(const fq_context *context, fq_work work) {
  const double max_untimed_ns = 1e6; /* so a short call never reads the clock for interrupts */
  fq_interrupt *interrupt = work.overwrites_input ? NULL : context->interrupt;
  if (interrupt)
    interrupt->untimed_ns += (double)work.items * work.item_ns;
  if (interrupt && (interrupt->untimed_ns > max_untimed_ns || interrupt->stopped))
    fq_parallel_with_checks(context, &work);
  else
    fq_pool_run(&work, 0, FQ_NO_DEADLINE, context->threads, context->scratch);
}

/* Returns FQ_BAD_INDEX unless every index is in [0, limit). `what` is their name in the error. */
fq_status fq_check_indices(fq_context *context, const char *what, const int64_t *indices,
                           int64_t count, int64_t limit);

/* Starts the current step's record. Every step calls this first if context->timing is set, and
 * never otherwise. The kernel is named operation[/format/layout][/variant]/isa. Its memory traffic
 * is `bytes` plus `rows` rows of `w`. `w` and `variant` may be null. */
void fq_profile_step(fq_context *context, const char *operation, const fq_matrix *w, int64_t rows,
                     const char *variant, int64_t bytes);

/* The bytes that each row has in `scales`, and in `biases` if the format has them. */
int64_t fq_scale_row_bytes(const fq_matrix *w);

/* The size of one row in bytes, including scales and biases that are stored separately. */
int64_t fq_row_size(const fq_matrix *w);

static inline const fq_format_kernels *fq_kernels_for(const fq_kernels *kernels,
                                                      const fq_matrix *w) {
  return kernels->formats[w->format];
}

/* The approximate address of a row, for prefetching only. The row may be past the matrix's end. */
static inline uintptr_t fq_row_address(const fq_matrix *w, int64_t row) {
  return (uintptr_t)w->data + (uintptr_t)((w->first_row + row) * w->row_bytes);
}
