/* Per-thread buffers, interruption of long calls, and small helpers that the operations share. */
#include "runtime/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/float_mode.h"

enum { MAX_KEPT_BYTES = 16 << 20 };

typedef struct {
  void *start[FQ_MEMORY_KINDS];
  int64_t bytes[FQ_MEMORY_KINDS];
} thread_memory;

static fq_thread_key memory_key;
static bool has_memory_key;

static void release(thread_memory *memory, int kind) {
  fq_free(memory->start[kind]);
  memory->start[kind] = NULL;
  memory->bytes[kind] = 0;
}

static void on_thread_exit(void *memory) {
  for (int kind = 0; kind < FQ_MEMORY_KINDS; kind++)
    release(memory, kind);
  free(memory);
}

__attribute__((constructor)) static void on_load(void) {
  has_memory_key = fq_create_thread_key(&memory_key, on_thread_exit);
}

/* Allocates the record on first use. Returns null if that fails. */
static thread_memory *this_threads_memory(void) {
  if (!has_memory_key)
    return NULL;
  thread_memory *memory = fq_thread_value(memory_key);
  if (!memory && (memory = calloc(1, sizeof *memory)) && !fq_set_thread_value(memory_key, memory)) {
    free(memory);
    return NULL;
  }
  return memory;
}

void *fq_thread_memory(fq_memory_kind kind, int64_t bytes) {
  thread_memory *memory = this_threads_memory();
  if (!memory)
    return NULL;
  if (!memory->start[kind] || bytes > memory->bytes[kind]) {
    release(memory, kind);
    bytes = fq_round_up(fq_max(bytes, 1), 4096);
    memory->start[kind] = fq_allocate((size_t)bytes);
    memory->bytes[kind] = bytes;
  }
  return memory->start[kind];
}

void *fq_kept_thread_memory(fq_memory_kind kind) {
  thread_memory *memory = this_threads_memory();
  return memory ? memory->start[kind] : NULL;
}

fq_status fq_begin_call(fq_context *context) {
  context->scratch = fq_thread_memory(FQ_SCRATCH, FQ_SCRATCH_BYTES);
  if (!context->scratch)
    return FQ_NO_MEMORY;
  context->float_mode = fq_enter_float_mode();
  return FQ_OK;
}

fq_status fq_end_call(const fq_context *context, fq_status status) {
  fq_leave_float_mode(context->float_mode);
  thread_memory *memory = fq_thread_value(memory_key);
  for (int kind = 0; kind < FQ_MEMORY_KINDS; kind++)
    if (memory->bytes[kind] > MAX_KEPT_BYTES)
      release(memory, kind);
  return fq_is_interrupted(context) ? FQ_INTERRUPTED : status;
}

/* `should_stop` runs the application's code, which may call the runtime on this same thread. Such
 * a nested call must not reuse this call's buffers, so they are hidden until it returns. */
static bool ask_to_stop(const fq_context *context) {
  thread_memory *memory = fq_thread_value(memory_key), ours = *memory;
  for (int kind = 0; kind < FQ_MESSAGE; kind++)
    memory->start[kind] = NULL, memory->bytes[kind] = 0;

  bool stop = context->interrupt->should_stop(context->interrupt->argument);

  for (int kind = 0; kind < FQ_MESSAGE; kind++) {
    release(memory, kind);
    memory->start[kind] = ours.start[kind], memory->bytes[kind] = ours.bytes[kind];
  }
  return stop;
}

void fq_parallel_with_checks(const fq_context *context, const fq_work *work) {
  fq_interrupt *interrupt = context->interrupt;
  interrupt->untimed_ns = 0;
  if (!interrupt->next_check_ns)
    interrupt->next_check_ns = fq_now_ns() + interrupt->period_ns;
  for (int64_t done = 0; done < work->items && !interrupt->stopped;) {
    done = fq_pool_run(work, done, interrupt->next_check_ns, context->threads, context->scratch);
    if (fq_now_ns() >= interrupt->next_check_ns) {
      interrupt->stopped = ask_to_stop(context);
      interrupt->next_check_ns = fq_now_ns() + interrupt->period_ns;
    }
  }
}

fq_status fq_check_indices(fq_context *context, const char *what, const int64_t *indices,
                           int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; i++)
    if (indices[i] < 0 || indices[i] >= limit) {
      context->fault.what = what;
      context->fault.value = indices[i];
      context->fault.limit = limit;
      return FQ_BAD_INDEX;
    }
  return FQ_OK;
}

int64_t fq_scale_row_bytes(const fq_matrix *w) {
  const fq_format *format = fq_format_of(w->format);
  if (format->scaling == FQ_GROUP_SCALES)
    return w->cols / w->group_size * fq_type_size(w->scale_type);
  return format->has_factors && w->scales ? sizeof(fq_row_factor) : 0;
}

int64_t fq_row_size(const fq_matrix *w) {
  const fq_format *format = fq_format_of(w->format);
  return w->cols / format->block_weights * format->block_bytes +
         fq_scale_row_bytes(w) * (1 + format->has_biases);
}

void fq_profile_step(fq_context *context, const char *operation, const fq_matrix *w, int64_t rows,
                     const char *variant, int64_t bytes) {
  const char *layout = !w ? "" : w->packed ? "/packed" : "/in-place";
  snprintf(context->timing->kernel, sizeof context->timing->kernel, "%s%s%s%s%s%s/%s", operation,
           w ? "/" : "", w ? fq_format_of(w->format)->name : "", layout, variant ? "/" : "",
           variant ? variant : "", context->isa->name);
  context->timing->bytes = bytes + (w ? rows * fq_row_size(w) : 0);
  context->timing->ns = fq_now_ns();
}
