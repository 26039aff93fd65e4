/* Runs steps and programs on the CPU, and times them for the profiler. */
#include "runtime/program.h"

#include <string.h>

static fq_status dispatch(const fq_step *step, fq_context *context) {
  switch (step->primitive) {
#define FQ_PRIMITIVE(name, fields)                                                                 \
  case FQ_STEP_##name: return fq_run_##name(&step->name, context);
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
  }
  return FQ_OK;
}

static fq_status timed_dispatch(const fq_step *step, fq_context *context) {
  if (!context->timing)
    return dispatch(step, context);
  fq_status status = dispatch(step, context);
  context->timing->ns = fq_now_ns() - context->timing->ns; /* fq_profile_step stored the start */
  context->timing++;
  return status;
}

fq_status fq_run_step(const fq_step *step, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  return fq_end_call(context, timed_dispatch(step, context));
}

fq_status fq_run_program(const fq_program *program, void *const *buffers, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  char *arena = fq_thread_memory(FQ_ARENA, program->arena_bytes);
  if (!arena)
    status = FQ_NO_MEMORY;

  fq_pool_keep_awake(+1);
  for (int64_t i = 0, next = 0; i < program->step_count && status == FQ_OK; i++) {
    fq_step step = program->steps[i];
    for (; next < program->binding_count && program->bindings[next].step == i; next++) {
      const fq_binding *binding = &program->bindings[next];
      char *pointer =
          (binding->buffer ? (char *)buffers[binding->buffer] : arena) + binding->offset;
      memcpy((char *)&step + binding->field, &pointer, sizeof pointer);
    }
    status = timed_dispatch(&step, context);
    if (fq_is_interrupted(context))
      break;
  }
  fq_pool_keep_awake(-1);
  return fq_end_call(context, status);
}
