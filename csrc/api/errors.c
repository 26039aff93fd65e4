/* Keeps each thread's last error message. It is not a _Thread_local variable, because in a
 * dlopen'ed library glibc allocates those on first use, and aborts if that fails. */
#include "api/errors.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_BYTES = 256 };

void fq_set_error(const char *function, const char *text, ...) {
  char *message = fq_thread_memory(FQ_MESSAGE, MESSAGE_BYTES);
  if (!message)
    return;
  int used = snprintf(message, MESSAGE_BYTES, "%s: ", function);
  va_list arguments;
  va_start(arguments, text);
  vsnprintf(message + used, (size_t)(MESSAGE_BYTES - used), text, arguments);
  va_end(arguments);
}

const char *fastq4_last_error(void) {
  const char *message = fq_kept_thread_memory(FQ_MESSAGE);
  return message ? message : "fastq4: no call has failed, or there was no memory for the message";
}

fastq4_status fq_to_api_status(const char *function, fq_status status, const fq_context *context) {
  switch (status) {
  case FQ_OK: return FASTQ4_OK;
  case FQ_NO_MEMORY: fq_set_error(function, "out of memory"); return FASTQ4_NO_MEMORY;
  case FQ_UNQUANTIZABLE:
    fq_set_error(function,
                 "row %" PRId64 " holds NaN, infinity, or a value too large for the format",
                 context->fault.value);
    return FASTQ4_UNQUANTIZABLE;
  case FQ_BAD_INDEX:
  case FQ_INTERRUPTED: break; /* the C API passes no indices, and sets no fq_interrupt */
  }
  fq_set_error(function, "unexpected internal status %d", (int)status);
  return FASTQ4_BAD_ARGUMENT;
}

fastq4_status fq_check_floats(const char *function, const char *name, const float *floats,
                              size_t count) {
  FQ_REQUIRE(floats || count == 0, "%s is null", name);
  FQ_REQUIRE((uintptr_t)floats % sizeof(float) == 0, "%s is not aligned for floats", name);
  FQ_REQUIRE(count <= (uint64_t)FQ_MAX_ELEMENTS, "%s cannot have %zu floats: the limit is 2^48",
             name, count);
  return FASTQ4_OK;
}
