/* The process-wide settings behind the C API. */
#pragma once

#include "api/errors.h"

/* A context with the process's thread count and instruction set. */
fastq4_status fq_default_context(const char *function, fq_context *context);

/* The next call looks at the environment and the CPUs again. */
void fq_forget_defaults(void);

/* Whether `text` is the lower-case `name` in any letter case, with any spaces around it. */
bool fq_is_name(const char *text, const char *name);
