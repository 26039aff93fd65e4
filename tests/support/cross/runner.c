/* A server that runs the programs that runner.py sends to its standard input.
 *
 * Usage: runner ISA. Without an argument, it lists the instruction sets that it detects.
 * Every buffer is placed against a guard page, so an access past that end crashes the runner. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/ops/weights.h"
#include "runtime/program.h"

enum {
  RUN,
  RUN_PROFILED,
  ENCODE, /* the program is one dequantize step, whose `y` holds the floats to encode into `w` */
  LIST_KERNELS,
  INT8_PEAK, /* runs one round of the benchmarks' probe, which no program calls */
};

typedef struct {
  int64_t action, threads, strategy, step_bytes, binding_bytes, arena_bytes, buffers;
} request;

/* ---- Which kernels have run ---- */

/* Clang's -fsanitize-coverage passes us these two arrays, with an element for each function. */
typedef struct {
  uintptr_t address, flags;
} function;
static const function *functions, *functions_end;
static bool *was_entered;

void __sanitizer_cov_bool_flag_init(bool *start, bool *end) { was_entered = start; }

void __sanitizer_cov_pcs_init(const function *start, const function *end) {
  functions = start, functions_end = end;
}

/* Prints every word of the table that is a function's address, so it finds new kernels too. */
static void list_table(const char *name, const void *table, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += sizeof(uintptr_t)) {
    uintptr_t word;
    memcpy(&word, (const char *)table + offset, sizeof word);
    for (const function *f = functions; f < functions_end; f++)
      if (f->address == word)
        printf("%s %" PRIxPTR " %d\n", name, word, was_entered[f - functions]);
  }
}

/* Prints a line for each kernel: its table, its address, and whether it ran since the last list. */
static void list_kernels(const fq_kernels *kernels) {
  list_table("common", kernels, sizeof *kernels);
  for (int id = 0; id < FQ_FORMAT_COUNT; id++)
    list_table(fq_format_of(id)->name, kernels->formats[id], sizeof *kernels->formats[id]);
  for (const function *f = functions; f < functions_end; f++)
    was_entered[f - functions] = false;
  puts("");
}

/* ---- Programs ---- */

typedef struct {
  char *mapping, *start;
  size_t mapped, size;
} guarded_buffer;

static void *receive(void *to, size_t bytes) {
  if (!to || fread(to, 1, bytes, stdin) != bytes)
    exit(1);
  return to;
}

static void *receive_new(int64_t bytes) {
  return receive(malloc((size_t)bytes + 1), (size_t)bytes);
}

/* Returns the address of the array's first element, which with negative strides is not its start.
 * The guard page is directly after the buffer if `at_end`, and otherwise directly before it. */
static char *receive_buffer(guarded_buffer *buffer, bool at_end) {
  int64_t bounds[2];
  receive(bounds, sizeof bounds);
  size_t page = (size_t)getpagesize(), size = (size_t)(bounds[1] - bounds[0]);
  size_t inner = (size + page - 1) / page * page;
  char *mapping = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || (size && mprotect(mapping + page, inner, PROT_READ | PROT_WRITE)))
    exit(1);
  char *start = mapping + page + (at_end ? inner - size : 0);
  *buffer = (guarded_buffer){mapping, start, inner + 2 * page, size};
  return (char *)receive(start, size) - bounds[0];
}

static fq_status encode(const fq_program *program, void *const *arrays, fq_context *context) {
  fq_step step = program->steps[0];
  for (const fq_binding *b = program->bindings; b < program->bindings + program->binding_count; b++)
    memcpy((char *)&step + b->field, &arrays[b->buffer], sizeof(void *));
  return fq_encode(&step.dequantize.w, step.dequantize.y, context);
}

/* The reply is a line with the status and the value at fault, a line for each profiled step, an
 * empty line, and then the contents of every buffer. */
static void serve(const request *r, const fq_isa *isa, bool at_end) {
  fq_step *steps = receive_new(r->step_bytes);
  fq_binding *bindings = receive_new(r->binding_bytes);
  fq_program program = {.steps = steps,
                        .step_count = r->step_bytes / (int64_t)sizeof *steps,
                        .bindings = bindings,
                        .binding_count = r->binding_bytes / (int64_t)sizeof *bindings,
                        .arena_bytes = r->arena_bytes};
  guarded_buffer buffers[r->buffers + 1];
  void *arrays[r->buffers + 1];
  for (int64_t i = 1; i <= r->buffers; i++)
    arrays[i] = receive_buffer(&buffers[i], at_end);

  fq_timing timings[program.step_count + 1];
  fq_context context = {.isa = isa,
                        .threads = (int)r->threads,
                        .strategy = (fq_strategy)r->strategy,
                        .timing = r->action == RUN_PROFILED ? timings : NULL};
  fq_status status = (r->action == ENCODE ? encode : fq_run_program)(&program, arrays, &context);
  printf("%d %" PRId64 "\n", (int)status, context.fault.value);
  for (const fq_timing *t = timings; context.timing && t < context.timing; t++)
    printf("%s %" PRId64 " %" PRId64 "\n", t->kernel, t->ns, t->bytes);
  puts("");
  for (int64_t i = 1; i <= r->buffers; i++) {
    fwrite(buffers[i].start, 1, buffers[i].size, stdout);
    munmap(buffers[i].mapping, buffers[i].mapped);
  }
  free(steps);
  free(bindings);
}

int main(int count, char **arguments) {
  for (const fq_isa *isa = fq_isas; isa < fq_isas + fq_isa_count; isa++) {
    if (count == 1 && isa->kernels && isa->cpu_has())
      puts(isa->name);
    if (count == 2 && isa->kernels && strcmp(isa->name, arguments[1]) == 0) {
      request r;
      for (int served = 0; fread(&r, sizeof r, 1, stdin) == 1; served++) {
        if (r.action == LIST_KERNELS)
          list_kernels(isa->kernels);
        else if (r.action == INT8_PEAK)
          printf("%" PRId64 "\n\n", isa->kernels->int8_peak(1));
        else
          serve(&r, isa, served % 4 != 3);
        fflush(stdout);
      }
    }
  }
  if (count == 1)
    printf("default=%s\n", fq_fastest_isa()->name);
  return 0;
}
