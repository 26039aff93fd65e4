/* Programs on the CPU: lists of steps whose buffers are supplied at each run. */
#pragma once

#include "runtime/primitives.h"

/* Says where one operand is: the pointer at byte `field` of step number `step` is set to
 * buffers[buffer] + offset. Buffer 0 is the arena, which holds the intermediate values and is
 * allocated by the runtime. */
typedef struct {
  int64_t step, field, buffer, offset;
} fq_binding;

typedef struct {
  const fq_step *steps;
  int64_t step_count;
  const fq_binding *bindings; /* sorted by step */
  int64_t binding_count;
  int64_t arena_bytes;
} fq_program;

/* Runs one step whose pointers are already set. When profiling, it fills one fq_timing. */
fq_status fq_run_step(const fq_step *step, fq_context *context);

/* Runs the steps in order, and stops at the first that fails. buffers[0] is ignored. When
 * profiling, it fills one fq_timing for each step. Several threads may run one program at once. */
fq_status fq_run_program(const fq_program *program, void *const *buffers, fq_context *context);
