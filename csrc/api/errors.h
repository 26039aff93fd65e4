/* Argument checks and error messages for the C API. */
#pragma once

#include "fastq4.h"
#include "runtime/context.h"

/* The limit on array lengths. No real array reaches it, and below it no size can overflow int64. */
#define FQ_MAX_ELEMENTS ((int64_t)1 << 48)

#define FQ_TRY(call)                                                                               \
  do {                                                                                             \
    fastq4_status status_ = (call);                                                                \
    if (status_ != FASTQ4_OK)                                                                      \
      return status_;                                                                              \
  } while (0)

/* If `condition` is false, sets the error message and returns FASTQ4_BAD_ARGUMENT. A variable named
 * `function` must hold the name of the public function that was called. */
#define FQ_REQUIRE(condition, ...)                                                                 \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fq_set_error(function, __VA_ARGS__);                                                         \
      return FASTQ4_BAD_ARGUMENT;                                                                  \
    }                                                                                              \
  } while (0)

/* Sets this thread's error message to "function: text". */
__attribute__((format(printf, 2, 3))) void fq_set_error(const char *function, const char *text,
                                                        ...);

/* Converts a runtime status to the API's, and sets the error message if it is a failure. */
fastq4_status fq_to_api_status(const char *function, fq_status status, const fq_context *context);

/* Checks an array argument's pointer, alignment and length. It may be null if `count` is 0. */
fastq4_status fq_check_floats(const char *function, const char *name, const float *floats,
                              size_t count);
