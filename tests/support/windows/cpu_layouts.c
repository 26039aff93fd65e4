/* Checks system/windows_cpus.c on imagined machines, by replacing the Windows functions that it
 * calls. .ci/windows.sh builds and runs it. */
#define WIN32_LEAN_AND_MEAN
#include <stdio.h>
#include <windows.h>

typedef struct {
  int group, cores, threads_per_core, efficiency_class;
} cluster;

typedef struct {
  const char *name;
  cluster clusters[3];
  KAFFINITY limit; /* the process's mask, or 0 */
  int own_group, job_rate;
  int usable;   /* the expected answers: the count, */
  int moved[2]; /* the first worker that leaves the caller's group, and its new group */
} machine;

static const machine *current;
static GROUP_AFFINITY placed;

static BOOL list_cores(LOGICAL_PROCESSOR_RELATIONSHIP kind,
                       SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *records, DWORD *bytes) {
  int count = 0, used[3] = {0};
  for (const cluster *c = current->clusters; c < current->clusters + 3; c++)
    for (int core = 0; core < c->cores; core++, count++, used[c->group] += c->threads_per_core)
      if (records) {
        const KAFFINITY mask = (((KAFFINITY)1 << c->threads_per_core) - 1) << used[c->group];
        records[count].Size = sizeof *records;
        records[count].Processor.EfficiencyClass = (BYTE)c->efficiency_class;
        records[count].Processor.GroupMask[0] = (GROUP_AFFINITY){mask, (WORD)c->group};
      }
  *bytes = count * sizeof *records;
  return records != NULL;
}

static DWORD count_cpus(void) {
  DWORD count = 0;
  for (const cluster *c = current->clusters; c < current->clusters + 3; c++)
    count += c->cores * c->threads_per_core;
  return count;
}

static BOOL get_masks(DWORD_PTR *process, DWORD_PTR *system) {
  *system = ~(DWORD_PTR)0;
  *process = current->limit ? current->limit : *system;
  return TRUE;
}

static void get_job(JOBOBJECT_CPU_RATE_CONTROL_INFORMATION *job) {
  if (current->job_rate) {
    job->ControlFlags = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    job->CpuRate = current->job_rate;
  }
}

#define GetLogicalProcessorInformationEx list_cores
#define GetActiveProcessorCount(group) count_cpus()
#define GetProcessAffinityMask(handle, process, system) get_masks(process, system)
#define QueryInformationJobObject(handle, kind, job, size, used) get_job(job)
#define GetThreadGroupAffinity(thread, own) ((own)->Group = (WORD)current->own_group)
#define SetThreadGroupAffinity(thread, affinity, before) (placed = *(affinity))
#include "system/windows_cpus.c"

enum { NEVER = -1 };

static const machine MACHINES[] = {
    {"a desktop", {{0, 8, 2, 0}}, 0, 0, 0, 16, {NEVER}},
    {"efficiency cores last", {{0, 6, 2, 1}, {0, 8, 1, 0}}, 0, 0, 0, 12, {NEVER}},
    {"efficiency cores first", {{0, 2, 1, 0}, {0, 8, 1, 1}, {0, 4, 2, 2}}, 0, 0, 0, 8, {NEVER}},
    {"limited to efficiency cores", {{0, 6, 2, 1}, {0, 8, 1, 0}}, 0x7000, 0, 0, 3, {NEVER}},
    {"two full groups", {{0, 32, 2, 0}, {1, 32, 2, 0}}, 0, 0, 0, 128, {63, 1}},
    {"started in the last group", {{0, 24, 2, 0}, {1, 20, 2, 0}}, 0, 1, 0, 88, {39, 0}},
    {"limited to a part of a group",
     {{0, 32, 2, 0}, {1, 32, 2, 0}},
     0xffull << 40,
     1,
     0,
     8,
     {NEVER}},
    {"a container with 2.4 CPUs", {{0, 8, 2, 0}}, 0, 0, 1500, 3, {NEVER}},
};

int main(void) {
  int failures = 0;
  for (current = MACHINES; current < MACHINES + ARRAYSIZE(MACHINES); current++) {
    int moved = NEVER;
    placed = (GROUP_AFFINITY){0};
    for (int worker = 0; worker < 200 && moved == NEVER; worker++) {
      fq_place_worker(worker);
      moved = placed.Mask ? worker : NEVER;
    }
    const int usable = fq_usable_cpus("");
    const bool is_right = usable == current->usable && moved == current->moved[0] &&
                          placed.Group == current->moved[1];
    printf("%s: %s, %d CPUs\n", is_right ? "ok" : "WRONG", current->name, usable);
    failures += !is_right;
  }
  return failures;
}
