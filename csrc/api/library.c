/* The shared library's version, and its table of internal entry points. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "api/internals.h"
#include "api/settings.h"
#include "runtime/cpu_count.h"
#include "runtime/machine_limits.h"
#include "runtime/ops/weights.h"

/* dlclose must not unmap the library, because the workers are asleep inside it. Apple's linker has
 * no flag for that. */
__attribute__((constructor)) static void stay_loaded(void) {
  Dl_info library;
  if (dladdr((void *)stay_loaded, &library))
    dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

int fastq4_api_version(void) { return FASTQ4_API_VERSION; }

const char *fastq4_version(void) { return FQ_VERSION; }

const fq_internals *fastq4_internals(void) {
  static const fq_internals internals = {
      .isas = fq_isas,
      .isa_count = &fq_isa_count,
      .fastest_isa = fq_fastest_isa,
      .format_of = fq_format_of,
      .usable_cpus = fq_usable_cpus,
      .forget_defaults = fq_forget_defaults,
      .run_step = fq_run_step,
      .run_program = fq_run_program,
      .encode = fq_encode,
      .calibrate = fq_calibrate,
      .repack = fq_repack,
      .transpose_codes = fq_transpose_codes,
      .reorder_codes = fq_reorder_codes,
      .join_blocks = fq_join_blocks,
      .read_memory = fq_read_memory,
      .multiply_in_registers = fq_multiply_in_registers,
  };
  return &internals;
}
