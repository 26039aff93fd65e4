/* The shared library's version, and its table of internal entry points. */
#include "api/internals.h"
#include "api/settings.h"
#include "runtime/machine_limits.h"
#include "runtime/ops/weights.h"

/* dlclose and FreeLibrary must not unmap the library, because the workers are asleep inside it. */
__attribute__((constructor)) static void on_load(void) { fq_keep_loaded(); }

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
