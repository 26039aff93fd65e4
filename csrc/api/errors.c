/* Each thread's last message. It is not _Thread_local, because glibc aborts when it cannot
 * allocate such a variable for a library that was loaded late. */
#include "api/errors.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_BYTES = 256 };

void fq_explain(const char *function, const char *text, ...) {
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
  return message ? message : "fastq4: no failure, or no memory to describe it";
}

fastq4_status fq_report(const char *function, fq_status status, const fq_context *context) {
  switch (status) {
  case FQ_OK: return FASTQ4_OK;
  case FQ_NO_MEMORY: fq_explain(function, "out of memory"); return FASTQ4_NO_MEMORY;
  case FQ_UNQUANTIZABLE:
    fq_explain(function, "row %" PRId64 " holds NaN, infinity, or a value too large for the format",
               context->fault.value);
    return FASTQ4_UNQUANTIZABLE;
  case FQ_BAD_INDEX: break;
  }
  fq_explain(function, "an index is out of range");
  return FASTQ4_BAD_ARGUMENT;
}

fastq4_status fq_check_floats(const char *function, const char *name, const float *floats,
                              size_t count) {
  FQ_REQUIRE(floats || count == 0, "%s is null", name);
  FQ_REQUIRE((uintptr_t)floats % sizeof(float) == 0, "%s is not aligned for floats", name);
  FQ_REQUIRE(count <= (uint64_t)FQ_MOST_ELEMENTS, "%s cannot have %zu floats", name, count);
  return FASTQ4_OK;
}
