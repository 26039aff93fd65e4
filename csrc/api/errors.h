/* How the C API refuses a call. */
#pragma once

#include "fastq4.h"
#include "runtime/context.h"

/* No array is this long, and no size that is computed from a smaller one overflows. */
#define FQ_MOST_ELEMENTS ((int64_t)1 << 48)

#define FQ_TRY(call)                                                                               \
  do {                                                                                             \
    fastq4_status status_ = (call);                                                                \
    if (status_ != FASTQ4_OK)                                                                      \
      return status_;                                                                              \
  } while (0)

/* Returns from a function that has the public one's name in `function`, unless `holds`. */
#define FQ_REQUIRE(holds, ...)                                                                     \
  do {                                                                                             \
    if (!(holds)) {                                                                                \
      fq_explain(function, __VA_ARGS__);                                                           \
      return FASTQ4_BAD_ARGUMENT;                                                                  \
    }                                                                                              \
  } while (0)

/* Sets this thread's message. */
__attribute__((format(printf, 2, 3))) void fq_explain(const char *function, const char *text, ...);

/* The runtime's status, as the API reports it. */
fastq4_status fq_report(const char *function, fq_status status, const fq_context *context);

/* `count` floats that can be read at `floats`, which may be null if there are none. */
fastq4_status fq_check_floats(const char *function, const char *name, const float *floats,
                              size_t count);
