/* system.h's questions about the CPUs, for Linux and macOS. */
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "system/system.h"

static int online_cpus(void) {
  long count = sysconf(_SC_NPROCESSORS_ONLN);
  return count > 0 ? (int)count : 1;
}

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>

enum { MAX_CPUS = 8192, MAX_LINE = 4096 };

static FILE *open_in(const char *folder, const char *name) {
  char path[2 * MAX_LINE];
  int length = snprintf(path, sizeof path, "%s/%s", folder, name);
  return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

static bool read_line(const char *folder, const char *name, char line[MAX_LINE]) {
  FILE *file = open_in(folder, name);
  if (!file)
    return false;
  bool found = fgets(line, MAX_LINE, file);
  fclose(file);
  return found;
}

static long read_number(const char *folder, const char *name) {
  char line[MAX_LINE];
  return read_line(folder, name, line) ? atol(line) : 0;
}

/* Whether a CPU list such as "0-7,16" contains `cpu`. */
static bool list_contains(const char *list, int cpu) {
  for (char *end;; list = end + 1) {
    long first = strtol(list, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
    if (end != list && first <= cpu && cpu <= last)
      return true;
    if (*end != ',')
      return false;
  }
}

static long capacity_of(const char *root, int cpu) {
  char name[64];
  snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/cpu_capacity", cpu);
  return read_number(root, name);
}

enum { MASK_SETS = MAX_CPUS / CPU_SETSIZE, MASK_BYTES = MASK_SETS * sizeof(cpu_set_t) };

/* Linux keeps an affinity mask for each thread, not for the process. Take the union of the
 * caller's and the main thread's, so that one pinned caller does not restrict the whole pool. */
static bool process_mask(cpu_set_t mask[MASK_SETS]) {
  cpu_set_t main_mask[MASK_SETS];
  if (sched_getaffinity(0, MASK_BYTES, mask) != 0)
    return false;
  if (sched_getaffinity(getpid(), MASK_BYTES, main_mask) == 0)
    CPU_OR_S(MASK_BYTES, mask, mask, main_mask);
  return true;
}

void fq_place_worker(int index) {
  cpu_set_t mask[MASK_SETS];
  if (process_mask(mask))
    sched_setaffinity(0, MASK_BYTES, mask);
}

/* Counts the allowed CPUs that are not efficiency cores, or all of them if none is. Linux lists
 * Intel's efficiency cores under cpu_atom. Arm's have under half the highest cpu_capacity. */
static int allowed_fast_cpus(const char *root) {
  cpu_set_t mask[MASK_SETS];
  if (!process_mask(mask))
    return online_cpus();
  char atoms[MAX_LINE];
  bool has_atoms = read_line(root, "sys/devices/cpu_atom/cpus", atoms);

  long greatest = 0;
  for (int cpu = 0; cpu < MAX_CPUS; cpu++)
    if (CPU_ISSET_S(cpu, sizeof mask, mask)) {
      long capacity = capacity_of(root, cpu);
      greatest = capacity > greatest ? capacity : greatest;
    }
  int fast = 0;
  for (int cpu = 0; cpu < MAX_CPUS; cpu++)
    if (CPU_ISSET_S(cpu, sizeof mask, mask))
      fast += has_atoms ? !list_contains(atoms, cpu) : capacity_of(root, cpu) >= greatest / 2;
  return fast ? fast : CPU_COUNT_S(sizeof mask, mask);
}

/* The CPU quota of one cgroup (v1 or v2), rounded up to whole CPUs; LONG_MAX if it has none. */
static long cgroup_quota(const char *folder) {
  char line[MAX_LINE];
  long quota = 0, period = 0;
  if (!read_line(folder, "cpu.max", line) || sscanf(line, "%ld %ld", &quota, &period) != 2) {
    quota = read_number(folder, "cpu.cfs_quota_us");
    period = read_number(folder, "cpu.cfs_period_us");
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : LONG_MAX;
}

/* The smallest quota of a cgroup and its ancestors. That includes the mount point itself, which
 * inside a container is the container's own cgroup. Overwrites `group`. */
static long tightest_quota(const char *root, const char *mount, char *group) {
  long tightest = LONG_MAX;
  for (;;) {
    char folder[2 * MAX_LINE];
    snprintf(folder, sizeof folder, "%s%s%s", root, mount, group);
    long quota = cgroup_quota(folder);
    tightest = quota < tightest ? quota : tightest;
    char *last = strrchr(group, '/');
    if (!last)
      return tightest;
    *last = '\0';
  }
}

static long container_quota(const char *root) {
  FILE *groups = open_in(root, "proc/self/cgroup");
  if (!groups)
    return LONG_MAX;
  long tightest = LONG_MAX;
  for (char line[MAX_LINE]; fgets(line, sizeof line, groups);) { /* "id:controllers:/group" */
    line[strcspn(line, "\n")] = '\0';
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : 0;
    if (!group)
      continue;
    bool unified = group == controllers + 1;
    *controllers = *group = ',';
    char *cpu = strstr(controllers, ",cpu,");
    if (unified || (cpu && cpu < group)) {
      long quota = tightest_quota(root, unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", ++group);
      tightest = quota < tightest ? quota : tightest;
    }
  }
  fclose(groups);
  return tightest;
}

int fq_usable_cpus(const char *root) {
  int cancel_state; /* file reads are cancellation points, and the C API promises to have none */
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  long quota = container_quota(root);
  int cpus = allowed_fast_cpus(root);
  pthread_setcancelstate(cancel_state, &cancel_state);
  return quota < cpus ? (int)quota : cpus;
}

#if defined(__aarch64__)
/* Bits of AT_HWCAP and AT_HWCAP2, as numbers because older C libraries do not define them. */
enum { HAS_CPUID = 1 << 11, HAS_ASIMDDP = 1 << 20, HAS2_I8MM = 1 << 13, APPLE_IMPLEMENTER = 0x61 };

static bool is_apple_core(void) {
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & HAS_CPUID) /* the kernel emulates this instruction */
    __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xff) == APPLE_IMPLEMENTER;
}
#endif

bool fq_cpu_has(fq_cpu_feature feature) {
  switch (feature) {
#if defined(__aarch64__)
  case FQ_ARM_DOTPROD: return getauxval(AT_HWCAP) & HAS_ASIMDDP;
  case FQ_ARM_I8MM: return getauxval(AT_HWCAP2) & HAS2_I8MM;
  case FQ_APPLE_CORE: return is_apple_core();
#endif
  default: return false;
  }
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

/* Returns 0 for a name that this system lacks. */
static int read_sysctl(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

int fq_usable_cpus(const char *root) {
  const int performance_cores = read_sysctl("hw.perflevel0.logicalcpu");
  return performance_cores > 0 ? performance_cores : online_cpus();
}

bool fq_cpu_has(fq_cpu_feature feature) {
  switch (feature) {
  case FQ_AVX512_ON_DEMAND: return read_sysctl("hw.optional.avx512f");
  case FQ_ARM_I8MM: return read_sysctl("hw.optional.arm.FEAT_I8MM");
  case FQ_ARM_DOTPROD: /* all Apple silicon has it, and macOS 11 has no name for it */
  case FQ_APPLE_CORE: return read_sysctl("hw.optional.arm64");
  }
  return false;
}

#else
int fq_usable_cpus(const char *root) { return online_cpus(); }

bool fq_cpu_has(fq_cpu_feature feature) { return false; }
#endif

#ifndef __linux__
void fq_place_worker(int index) {}
#endif
