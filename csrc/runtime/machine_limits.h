/* Probes of the machine's limits, against which the benchmarks compare the kernels. */
#pragma once

#include "runtime/context.h"

/* Reads one byte of each cache line of `data` on all threads, and returns their sum. Each thread
 * reads `streams` parts of its share side by side, and prefetches `prefetch_bytes` ahead in each.
 * The fastest values of the two depend on the CPU, so the caller tries several. */
int64_t fq_read_memory(const uint8_t *data, int64_t bytes, int streams, int prefetch_bytes,
                       const fq_context *context);

/* Runs `rounds` rounds of the instruction set's `int8_peak` loop, shared among all threads, and
 * returns the number of multiply-adds that it did. */
int64_t fq_multiply_in_registers(int64_t rounds, const fq_context *context);
