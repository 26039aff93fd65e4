/* system.h's questions about the CPUs, for Windows.
 *
 * Windows divides a machine's CPUs into processor groups of at most 64. Before Windows 11, a thread
 * runs in only one group, and a new thread joins that of its creator. */
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>

#include "system/system.h"

enum { MAX_GROUPS = 64, WHOLE_MACHINE_RATE = 10000 };

typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX core_record;

typedef struct {
  KAFFINITY allowed[MAX_GROUPS]; /* the CPUs of each group that the process may use */
  int fast[MAX_GROUPS];          /* how many of those are not efficiency cores */
  int total_fast;
  int own_group; /* the calling thread's */
} cpu_layout;

/* The mask that limits the process to some CPUs of its group, as `start /affinity` does, or 0. */
static KAFFINITY process_limit(void) {
  DWORD_PTR process, system;
  bool is_known = GetProcessAffinityMask(GetCurrentProcess(), &process, &system);
  return is_known && process != system ? process : 0;
}

/* Windows ranks the cores by EfficiencyClass, in which higher is faster. */
static void add_cores(cpu_layout *layout, const char *records, DWORD bytes) {
  const KAFFINITY limit = process_limit();
  int fastest_class = 0;
  for (const char *next = records; next < records + bytes; next += ((core_record *)next)->Size) {
    const PROCESSOR_RELATIONSHIP *core = &((core_record *)next)->Processor;
    const int group = core->GroupMask[0].Group;
    KAFFINITY cpus = core->GroupMask[0].Mask;
    if (limit)
      cpus &= group == layout->own_group ? limit : 0;
    if (!cpus || group >= MAX_GROUPS)
      continue;
    layout->allowed[group] |= cpus;
    if (core->EfficiencyClass > fastest_class) {
      fastest_class = core->EfficiencyClass;
      ZeroMemory(layout->fast, sizeof layout->fast);
    }
    if (core->EfficiencyClass == fastest_class)
      layout->fast[group] += __builtin_popcountll(cpus);
  }
  for (int group = 0; group < MAX_GROUPS; group++)
    layout->total_fast += layout->fast[group];
}

/* The layout has no CPUs if Windows does not answer. */
static cpu_layout read_layout(void) {
  GROUP_AFFINITY own = {0};
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  cpu_layout layout = {.own_group = own.Group};
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
  void *records = malloc(bytes);
  if (records && GetLogicalProcessorInformationEx(RelationProcessorCore, records, &bytes))
    add_cores(&layout, records, bytes);
  free(records);
  return layout;
}

/* A container's quota is a share of the whole machine's time. It is rounded up to whole CPUs. */
static int job_quota(int machine_cpus) {
  const DWORD capped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job = {0};
  QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &job, sizeof job, NULL);
  if ((job.ControlFlags & capped) != capped)
    return machine_cpus;
  return ((int)job.CpuRate * machine_cpus - 1) / WHOLE_MACHINE_RATE + 1;
}

int fq_usable_cpus(const char *root) {
  const int quota = job_quota((int)max(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 1));
  const int fast = read_layout().total_fast;
  return fast ? min(fast, quota) : quota;
}

/* The caller and the first workers fill the caller's group, and later workers fill the others. */
void fq_place_worker(int index) {
  const cpu_layout layout = read_layout();
  if (!layout.total_fast)
    return;
  int group = layout.own_group % MAX_GROUPS, place = (index + 1) % layout.total_fast;
  for (; place >= layout.fast[group]; group = (group + 1) % MAX_GROUPS)
    place -= layout.fast[group];
  if (group != layout.own_group) {
    const GROUP_AFFINITY affinity = {.Mask = layout.allowed[group], .Group = (WORD)group};
    SetThreadGroupAffinity(GetCurrentThread(), &affinity, NULL);
  }
}

bool fq_cpu_has(fq_cpu_feature feature) { return false; } /* none of them applies to x86 Windows */
