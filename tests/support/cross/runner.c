/* Runs the programs that runner.py sends, on the instruction set that it is given by name. With no
 * name, it lists the sets that it detects. Every buffer touches a page that cannot be read. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/ops/weights.h"
#include "runtime/program.h"

typedef struct {
  int64_t encodes; /* the one step then names a matrix, and in `y` the floats to encode */
  int64_t threads, strategy, step_bytes, binding_bytes, arena_bytes, buffers;
} request;

typedef struct {
  char *mapping, *start;
  size_t mapped, size;
} guarded;

static void *receive(void *to, size_t bytes) {
  if (!to || fread(to, 1, bytes, stdin) != bytes)
    exit(1);
  return to;
}

static void *receive_new(int64_t bytes) {
  return receive(malloc((size_t)bytes + 1), (size_t)bytes);
}

/* Returns where the array's first element is. */
static char *receive_buffer(guarded *buffer, bool at_end) {
  int64_t bounds[2];
  receive(bounds, sizeof bounds);
  size_t page = (size_t)getpagesize(), size = (size_t)(bounds[1] - bounds[0]);
  size_t inner = (size + page - 1) / page * page;
  char *mapping = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || (size && mprotect(mapping + page, inner, PROT_READ | PROT_WRITE)))
    exit(1);
  *buffer =
      (guarded){mapping, mapping + page + (at_end ? inner - size : 0), inner + 2 * page, size};
  return (char *)receive(buffer->start, size) - bounds[0];
}

static fq_status encode(const fq_program *program, void **arrays, fq_context *context) {
  fq_step step = program->steps[0];
  for (const fq_binding *b = program->bindings; b < program->bindings + program->binding_count; b++)
    memcpy((char *)&step + b->field, &arrays[b->buffer], sizeof(void *));
  return fq_encode(&step.dequantize.w, step.dequantize.y, context);
}

static bool has_formats(const fq_kernels *kernels, const fq_step *step) {
  switch (step->primitive) {
  case FQ_STEP_matvec:
    for (int64_t i = 0; i < step->matvec.count; i++)
      if (!fq_kernels_for(kernels, &step->matvec.w[i]))
        return false;
    return true;
  case FQ_STEP_expert_matvec: return fq_kernels_for(kernels, &step->expert_matvec.w);
  case FQ_STEP_vecmat: return fq_kernels_for(kernels, &step->vecmat.w);
  case FQ_STEP_dequantize: return fq_kernels_for(kernels, &step->dequantize.w);
  default: return true;
  }
}

/* A status, or -1 if a format that it needs is not in this build's sample. */
static int64_t run(const request *r, const fq_program *program, void **arrays,
                   fq_context *context) {
  for (int64_t i = 0; i < program->step_count; i++)
    if (!has_formats(context->isa->kernels, &program->steps[i]))
      return -1;
  return r->encodes ? encode(program, arrays, context) : fq_run_program(program, arrays, context);
}

static void serve(const request *r, const fq_isa *isa, bool at_end) {
  fq_step *steps = receive_new(r->step_bytes);
  fq_binding *bindings = receive_new(r->binding_bytes);
  fq_program program = {steps, r->step_bytes / (int64_t)sizeof *steps, bindings,
                        r->binding_bytes / (int64_t)sizeof *bindings, r->arena_bytes};
  guarded buffers[r->buffers + 1];
  void *arrays[r->buffers + 1];
  for (int64_t i = 1; i <= r->buffers; i++)
    arrays[i] = receive_buffer(&buffers[i], at_end);

  fq_context context = {isa, (int)r->threads, (fq_strategy)r->strategy};
  int64_t status = run(r, &program, arrays, &context);
  fwrite((int64_t[]){status, context.fault.value}, sizeof(int64_t), 2, stdout);
  for (int64_t i = 1; i <= r->buffers; i++) {
    fwrite(buffers[i].start, 1, buffers[i].size, stdout);
    munmap(buffers[i].mapping, buffers[i].mapped);
  }
  fflush(stdout);
  free(steps);
  free(bindings);
}

int main(int count, char **arguments) {
  for (const fq_isa *isa = fq_isas; isa < fq_isas + fq_isa_count; isa++) {
    if (count == 1 && isa->kernels && isa->cpu_has())
      puts(isa->name);
    if (count == 2 && isa->kernels && strcmp(isa->name, arguments[1]) == 0) {
      request r;
      for (int served = 0; fread(&r, sizeof r, 1, stdin) == 1; served++)
        serve(&r, isa, served % 4 != 3);
    }
  }
  return 0;
}
