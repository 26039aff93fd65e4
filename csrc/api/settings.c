/* Chooses the thread count and instruction set: as set, or from the environment, or detected. */
#include "api/settings.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "system/system.h"

static atomic_int chosen_threads, default_threads; /* 0 while unknown */
static const fq_isa *_Atomic default_isa;

void fq_forget_defaults(void) {
  atomic_store(&default_threads, 0);
  atomic_store(&default_isa, NULL);
}

/* A forked child often gets its own affinity mask or environment, so it must look again. */
__attribute__((constructor)) static void on_load(void) { fq_after_fork(fq_forget_defaults); }

static const char *skip_spaces(const char *text) { return text + strspn(text, " \t\r\n"); }

/* strcasecmp depends on the locale: in Turkish, "I" is not the upper case of "i". */
bool fq_name_matches(const char *text, const char *name) {
  for (text = skip_spaces(text); *name; text++, name++)
    if (*text != *name && !(*text >= 'A' && *text <= 'Z' && *text - 'A' + 'a' == *name))
      return false;
  return !*skip_spaces(text);
}

/* Returns null if the variable is unset or blank. */
static const char *read_variable(const char *name) {
  const char *text = getenv(name);
  return text && *skip_spaces(text) ? text : NULL;
}

static fastq4_status find_threads(const char *function, int *threads) {
  int known = atomic_load(&chosen_threads);
  known = known ? known : atomic_load(&default_threads);
  if (!known) {
    const char *text = read_variable("FASTQ4_THREADS");
    char *end = NULL;
    long count = text ? strtol(text, &end, 10) : (long)fq_min(fq_usable_cpus(""), FQ_MAX_THREADS);
    FQ_REQUIRE(!text || (!*skip_spaces(end) && count >= 1 && count <= FQ_MAX_THREADS),
               "FASTQ4_THREADS must be an integer from 1 to %d, not '%.40s'", FQ_MAX_THREADS, text);
    atomic_store(&default_threads, known = (int)count);
  }
  *threads = known;
  return FASTQ4_OK;
}

static fastq4_status find_isa(const char *function, const fq_isa **isa) {
  const fq_isa *known = atomic_load(&default_isa);
  if (!known) {
    const char *text = read_variable("FASTQ4_ISA");
    known = text ? NULL : fq_fastest_isa();
    for (const fq_isa *each = fq_isas; text && each < fq_isas + fq_isa_count; each++)
      if (each->kernels && each->cpu_has() && fq_name_matches(text, each->name))
        known = each;
    FQ_REQUIRE(known, "FASTQ4_ISA is '%.40s', which this CPU and build cannot run",
               text ? text : "");
    atomic_store(&default_isa, known);
  }
  *isa = known;
  return FASTQ4_OK;
}

fastq4_status fq_default_context(const char *function, fq_context *context) {
  *context = (fq_context){.strategy = FQ_AUTO_STRATEGY};
  FQ_TRY(find_threads(function, &context->threads));
  return find_isa(function, &context->isa);
}

fastq4_status fastq4_set_threads(int threads) {
  const char *function = __func__;
  FQ_REQUIRE(threads >= 0 && threads <= FQ_MAX_THREADS, "threads must be 0 to %d, not %d",
             FQ_MAX_THREADS, threads);
  fq_forget_defaults();
  atomic_store(&chosen_threads, threads);
  return FASTQ4_OK;
}

fastq4_status fastq4_get_threads(int *threads) {
  const char *function = __func__;
  FQ_REQUIRE(threads, "threads is null");
  return find_threads(function, threads);
}

fastq4_status fastq4_get_isa(const char **name) {
  const char *function = __func__;
  const fq_isa *isa;
  FQ_REQUIRE(name, "name is null");
  FQ_TRY(find_isa(function, &isa));
  *name = isa->name;
  return FASTQ4_OK;
}
