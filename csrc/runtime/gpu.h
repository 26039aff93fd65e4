/* What a GPU API supplies: buffers, kernels and lists of launches. It knows no operation or format;
 * python/fastq4/_gpu chooses those. No function throws. Any thread may call them, but only one at a
 * time for each device, apart from fq_gpu_release. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { FQ_GPU_MAX_DEVICES = 64, FQ_GPU_MAX_OPERANDS = 6, FQ_GPU_MAX_ARGUMENT_BYTES = 160 };

typedef struct {
  char text[4096];
  bool is_out_of_memory;
} fq_gpu_error;

typedef struct {
  char name[256], architecture[256];
  char lacks[128]; /* what the kernels need and it does not have, or empty */
  bool is_apple, is_hardware, is_discrete, shares_memory;
  bool has_simd_groups; /* with every operation that the shaders use */
  int64_t simd_width, working_set_bytes;
  int64_t max_buffer_bytes, max_operand_bytes;
  int64_t page_bytes; /* for fq_gpu_wrap; 0 if it never works */
  bool wraps_files;   /* whether it may be given pages that are read-only or a file's */
} fq_gpu_facts;

/* `offset` is a multiple of 4. An operand that the launch does not use has no bytes. */
typedef struct {
  void *buffer;
  int64_t offset, bytes;
} fq_gpu_operand;

typedef struct {
  void *pipeline;
  int64_t groups, group_threads;
  bool waits; /* for all the launches before it; otherwise it may overlap them */
  int operand_count, argument_bytes;
  fq_gpu_operand operands[FQ_GPU_MAX_OPERANDS];
  char arguments[FQ_GPU_MAX_ARGUMENT_BYTES];
} fq_gpu_launch;

/* A copy between buffers. It has no bytes unless the CPU cannot see one of them. */
typedef struct {
  void *from, *to;
  int64_t from_offset, to_offset, bytes;
} fq_gpu_transfer;

typedef struct {
  fq_gpu_transfer in, out; /* before and after the launches */
  const fq_gpu_launch *launches;
  int64_t count;
  bool is_timed;
} fq_gpu_program;

/* Describes up to FQ_GPU_MAX_DEVICES devices, and returns how many. With none, it sets the error.
 */
int fq_gpu_list(fq_gpu_facts *facts, fq_gpu_error *error);

/* These return a handle for fq_gpu_release, or null if they fail. */
void *fq_gpu_open(int index, fq_gpu_error *error);
/* One of the embedded shader modules. If it is source, the lines in `defines` go before it. */
void *fq_gpu_compile(void *device, const char *module, const char *defines, fq_gpu_error *error);
/* If the module is compiled already, it is specialized by `constants`, whose ids are 0, 1, ... */
void *fq_gpu_pipeline(void *device, void *library, const char *kernel, const uint32_t *constants,
                      int constant_count, int64_t *max_threads, int64_t *simd_width,
                      fq_gpu_error *error);
/* The memory that kernels read fastest. The CPU sees it at *contents, unless that is null.
 * With `is_staging` it is memory that the CPU always sees, for transfers. */
void *fq_gpu_allocate(void *device, int64_t bytes, bool is_staging, void **contents);
/* Whole pages of the caller's memory, without a copy. They must outlive the buffer. */
void *fq_gpu_wrap(void *device, void *pages, int64_t bytes);

void fq_gpu_release(void *handle);

int64_t fq_gpu_allocated_bytes(void *device);

/* Runs the program as one submission, and waits. *recording starts null; a back end may leave a
 * handle there that serves later runs of the same program. If it is timed, `ns` gets the device's
 * time for the transfer in, each launch and the transfer out, which may take more submissions. */
bool fq_gpu_run(void *device, const fq_gpu_program *program, void **recording, int64_t *ns,
                fq_gpu_error *error);

#ifdef __cplusplus
}
#endif
