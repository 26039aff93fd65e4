/* Two probes for the benchmarks: one only reads memory, and one only multiplies int8 values. */
#include "runtime/machine_limits.h"

#include <stdatomic.h>

enum { LINE_BYTES = 64 };

typedef struct {
  const uint8_t *data;
  int streams, prefetch_bytes;
  _Atomic int64_t *sum;
} read_job;

static void read_lines(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const read_job *job = argument;
  int64_t stride = (end - begin) / job->streams, sum = 0;
  stride -=
      stride > 0 && stride % 2 == 0; /* An odd stride keeps streams in different cache sets. */
  for (int64_t line = begin; line < begin + stride; line++)
    for (int stream = 0; stream < job->streams; stream++) {
      const uint8_t *address = job->data + (line + stream * stride) * LINE_BYTES;
      __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)job->prefetch_bytes));
      sum += *address;
    }
  for (int64_t line = begin + stride * job->streams; line < end; line++)
    sum += job->data[line * LINE_BYTES];
  *job->sum += sum;
}

int64_t fq_read_memory(const uint8_t *data, int64_t bytes, int streams, int prefetch_bytes,
                       const fq_context *context) {
  _Atomic int64_t sum = 0;
  read_job job = {data, streams, prefetch_bytes, &sum};
  fq_parallel(context, (fq_work){read_lines, &job, fq_ceil_div(bytes, LINE_BYTES), .grain = 4096,
                                 .item_ns = 3});
  return sum;
}

typedef struct {
  const fq_kernels *kernels;
  _Atomic int64_t *multiply_adds;
} multiply_job;

static void multiply_rounds(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const multiply_job *job = argument;
  *job->multiply_adds += job->kernels->int8_peak(end - begin);
}

int64_t fq_multiply_in_registers(int64_t rounds, const fq_context *context) {
  _Atomic int64_t multiply_adds = 0;
  multiply_job job = {context->isa->kernels, &multiply_adds};
  fq_parallel(context, (fq_work){multiply_rounds, &job, rounds, .item_ns = 20});
  return multiply_adds;
}
