/* The runtime's entry points, for the Python package's extension module. They are not public API.
 *
 * The extension calls them through the shared library, instead of linking its own copy, so that
 * Python and C users in one process share one thread pool and one copy of the kernels. */
#pragma once

#include "fastq4.h"
#include "runtime/ops/calibration.h"
#include "runtime/ops/layouts.h"
#include "runtime/program.h"

typedef struct {
  const fq_isa *isas;
  const int *isa_count;
  const fq_isa *(*fastest_isa)(void);
  const fq_format *(*format_of)(fq_format_id);
  int (*usable_cpus)(const char *root);
  void (*forget_defaults)(void);
  fq_status (*run_step)(const fq_step *, fq_context *);
  fq_status (*run_program)(const fq_program *, void *const *buffers, fq_context *);
  fq_status (*encode)(const fq_matrix *, const float *, fq_context *);
  fq_status (*calibrate)(const fq_calibration *, fq_context *);
  fq_status (*repack)(const fq_matrix *from, const fq_matrix *to, fq_context *);
  fq_status (*transpose_codes)(const fq_transposition *, fq_context *);
  fq_status (*reorder_codes)(const fq_reordering *, fq_context *);
  fq_status (*join_blocks)(const fq_joining *, fq_context *);
  int64_t (*read_memory)(const uint8_t *, int64_t bytes, int streams, int prefetch_bytes,
                         const fq_context *);
  int64_t (*multiply_in_registers)(int64_t rounds, const fq_context *);
} fq_internals;

/* This table differs between releases, so check fastq4_version before using it. */
FASTQ4_API const fq_internals *fastq4_internals(void);
