/* The default thread count, and the workers' CPU affinity. */
#pragma once

/* Counts the CPUs in the affinity mask that are not efficiency cores, up to the container's CPU
 * quota. `root` is a prefix for the paths /proc and /sys: "" except in tests. */
int fq_usable_cpus(const char *root);

/* Lets the calling thread run on all of the process's CPUs. A new worker needs this because it
 * inherits the affinity mask of its creator, which may be pinned to one CPU. */
void fq_use_process_cpus(void);
