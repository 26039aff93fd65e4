/* The C API's process-wide settings. */
#pragma once

#include "api/errors.h"

/* Initializes a context with the process's thread count and instruction set. */
fastq4_status fq_default_context(const char *function, fq_context *context);

/* Clears the cached defaults: the next call reads the environment and counts the CPUs again. */
void fq_forget_defaults(void);

/* Compares `text` with the lower-case `name`, ignoring letter case and surrounding white space. */
bool fq_name_matches(const char *text, const char *name);
