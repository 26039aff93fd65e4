/* The table of instruction sets: which ones were built, and which ones this CPU can run. */
#pragma once

#include "cpu/kernels.h"

typedef struct {
  const char *name;
  const fq_kernels *kernels; /* null if this build does not include it */
  bool (*cpu_has)(void);
} fq_isa;

/* Every entry of isas.def, in order, including those of other architectures. The first one is
 * portable C, and runs on any CPU. */
extern const fq_isa fq_isas[];
extern const int fq_isa_count;

/* The set to use unless the user names one: normally the last that was built and can run. */
const fq_isa *fq_fastest_isa(void);

/* A format's description, which is the same in every instruction set's table. */
const fq_format *fq_format_of(fq_format_id id);
