/* What a call brings to the operations: its settings, its thread's memory, and its outcome. */
#pragma once

#include <stddef.h>

#include "runtime/isa.h"
#include "runtime/pool.h"

typedef enum {
  FQ_OK,
  FQ_NO_MEMORY,
  FQ_BAD_INDEX,     /* fault.value is outside [0, fault.limit) */
  FQ_UNQUANTIZABLE, /* fault.value is the first row that cannot be encoded */
} fq_status;

/* One run of one kernel. */
typedef struct {
  char kernel[96];
  int64_t ns, bytes;
} fq_timing;

typedef struct {
  const fq_isa *isa;
  int threads;
  fq_strategy strategy;
  fq_timing *timing; /* where the next step reports; null unless profiling */
  void *scratch;
  struct {
    int64_t value, limit;
    const char *what;
  } fault;
} fq_context;

/* Memory that a thread keeps from call to call, so that calls do not fault in fresh pages. */
typedef enum {
  FQ_SCRATCH,   /* for the caller's share of parallel work */
  FQ_WORKSPACE, /* shared by the tasks of one step */
  FQ_ARENA,     /* a program's intermediate values */
  FQ_MESSAGE,   /* the C API's last error */
  FQ_MEMORY_KINDS,
} fq_memory_kind;

/* Aligned to 64, and valid until the next request of its kind; null if there is no memory. */
void *fq_thread_memory(fq_memory_kind kind, int64_t bytes);

/* What the last request of this kind gave, or null. */
void *fq_kept_thread_memory(fq_memory_kind kind);

/* These two surround every call. The second frees what is too large to keep. */
fq_status fq_begin_call(fq_context *context);
void fq_end_call(void);

static inline void fq_parallel(const fq_context *context, fq_work work) {
  fq_pool_run(&work, context->threads, context->scratch);
}

/* FQ_BAD_INDEX unless every index is in [0, limit). `what` names them in the error. */
fq_status fq_check_indices(fq_context *context, const char *what, const int64_t *indices,
                           int64_t count, int64_t limit);

/* Names the kernel that the current step runs, as operation[/format/layout][/variant]/isa,
 * says how many bytes it must move besides `rows` rows of `w`, and starts its clock. Every step
 * calls it first when profiling, and never otherwise. */
void fq_profile_step(fq_context *context, const char *operation, const fq_matrix *w, int64_t rows,
                     const char *variant, int64_t bytes);

/* The bytes of one row, with its scales. */
int64_t fq_row_size(const fq_matrix *w);

static inline const fq_format_kernels *fq_kernels_for(const fq_kernels *kernels,
                                                      const fq_matrix *w) {
  return kernels->formats[w->format];
}

/* Roughly where a row's bytes are, for prefetching; the row may lie beyond the matrix. */
static inline uintptr_t fq_row_address(const fq_matrix *w, int64_t row) {
  return (uintptr_t)w->data + (uintptr_t)((w->first_row + row) * w->row_bytes);
}
