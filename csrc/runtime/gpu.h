/* The interface that each GPU host (Metal, Vulkan) implements: buffers, pipelines and lists of
 * launches. It knows no operation or format; python/fastq4/_backends/gpu chooses the kernels.
 *
 * No function throws. Any thread may call them, but only one thread at a time for each device.
 * fq_gpu_release is the exception: it may be called at any time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { FQ_GPU_MAX_DEVICES = 64, FQ_GPU_MAX_OPERANDS = 24, FQ_GPU_MAX_ARGUMENT_BYTES = 160 };

typedef struct {
  char text[4096];
  bool is_out_of_memory;
} fq_gpu_error;

/* `fastq4 gpu-check --json` prints these under the same names. */
typedef struct {
  char name[256], architecture[256];
  char lacks[128]; /* a required feature that the device does not have, or "" */
  bool is_apple, is_hardware, is_discrete, shares_memory;
  bool has_simd_groups; /* simdgroups or subgroups, with every operation that the shaders use */
  int64_t simd_width, working_set_bytes;
  int64_t max_buffer_bytes, max_operand_bytes; /* the largest allocation, and the largest binding */
  int64_t page_bytes; /* the alignment that fq_gpu_wrap needs; 0 if the device cannot wrap */
  bool wraps_files;   /* whether fq_gpu_wrap accepts read-only or file-backed pages */
} fq_gpu_properties;

/* A range of a buffer. `offset` is a multiple of 4, and `bytes` is 0 for an unused operand. */
typedef struct {
  void *buffer;
  int64_t offset, bytes;
} fq_gpu_operand;

typedef struct {
  void *pipeline;
  int64_t workgroups, workgroup_size;
  bool needs_barrier; /* whether all earlier launches must finish before this one starts */
  /* These two keep each submission shorter than the driver's watchdog allows. */
  bool starts_submission; /* whether it must not share a submission with earlier launches */
  int64_t parts; /* how many submissions its workgroups should be divided among. Metal cannot. */
  int operand_count, argument_bytes;
  fq_gpu_operand operands[FQ_GPU_MAX_OPERANDS];
  char arguments[FQ_GPU_MAX_ARGUMENT_BYTES];
} fq_gpu_launch;

/* A copy to or from a staging buffer. `bytes` is 0 if the CPU can map the device's memory. */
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

/* Describes up to FQ_GPU_MAX_DEVICES devices and returns their number. If it is 0, sets `error`. */
int fq_gpu_list(fq_gpu_properties *properties, fq_gpu_error *error);

/* These return a handle for fq_gpu_release, or null if they fail. */
void *fq_gpu_open(int index, fq_gpu_error *error);
/* Loads an embedded shader module. Metal compiles its source, with `defines` put in front. */
void *fq_gpu_compile(void *device, const char *module, const char *defines, fq_gpu_error *error);
/* Vulkan passes `constants` as the specialization constants 0, 1, ...; Metal ignores them. */
void *fq_gpu_pipeline(void *device, void *library, const char *kernel, const uint32_t *constants,
                      int constant_count, int64_t *max_threads, int64_t *simd_width,
                      fq_gpu_error *error);
/* Allocates the memory that kernels read fastest, or with `is_staging`, memory that the CPU can
 * always map. *contents receives the mapped address, or null if there is none. */
void *fq_gpu_allocate(void *device, int64_t bytes, bool is_staging, void **contents);
/* Makes a buffer of whole pages of the caller's memory, with no copy. They must outlive it. */
void *fq_gpu_wrap(void *device, void *pages, int64_t bytes);

void fq_gpu_release(void *handle);

int64_t fq_gpu_allocated_bytes(void *device);

/* Submits the program, and waits for it. *recording is null on the first run.
 * The host may store a handle there, which the caller passes to later runs and finally releases.
 *
 * For a timed program, `ns` receives the device's time for the transfer in, each launch and the
 * transfer out. */
bool fq_gpu_run(void *device, const fq_gpu_program *program, void **recording, int64_t *ns,
                fq_gpu_error *error);

#ifdef __cplusplus
}
#endif
