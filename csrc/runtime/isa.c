/* Detects the CPU's instruction sets. This file gets no -m flags, so it runs on any CPU. */
#include "runtime/isa.h"

#include <stddef.h>
#include <string.h>

#include "system/system.h"

static bool has_scalar(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

/* Bits of XCR0, which tells which registers the OS saves, and of CPUID leaf 7. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, HAS_AVX512_VNNI = 1 << 11, HAS_AVX_VNNI = 1 << 4 };

typedef struct {
  unsigned eax, ebx, ecx, edx;
} cpuid_result;

/* Returns zeros for a leaf that the CPU does not have. */
static cpuid_result cpuid(unsigned leaf, unsigned subleaf) {
  cpuid_result r = {0};
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned read_xcr0(void) {
  unsigned low = 0, high;
  if (cpuid(1, 0).ecx & bit_OSXSAVE)
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool has_avx2(void) {
  return has_all(read_xcr0(), SAVES_YMM) &&
         has_all(cpuid(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) && (cpuid(7, 0).ebx & bit_AVX2);
}

static bool has_avxvnni(void) {
  return has_avx2() && cpuid(7, 0).eax >= 1 && (cpuid(7, 1).eax & HAS_AVX_VNNI);
}

static bool has_avx512(void) {
  const bool is_saved = has_all(read_xcr0(), SAVES_ZMM) || fq_cpu_has(FQ_AVX512_ON_DEMAND);
  const unsigned wanted = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return is_saved && has_avx2() && has_all(cpuid(7, 0).ebx, wanted);
}

static bool has_avx512vnni(void) { return has_avx512() && (cpuid(7, 0).ecx & HAS_AVX512_VNNI); }

#elif defined(__aarch64__)
static bool has_neon(void) { return true; }
static bool has_dotprod(void) { return fq_cpu_has(FQ_ARM_DOTPROD); }
static bool has_i8mm(void) { return has_dotprod() && fq_cpu_has(FQ_ARM_I8MM); }
#endif

/* ON_<architecture>(a, b) is `a` when compiling for that architecture, and `b` otherwise. */
#define ON_any(native, foreign) native
#if defined(__x86_64__)
#define ON_x86_64(native, foreign) native
#else
#define ON_x86_64(native, foreign) foreign
#endif
#if defined(__aarch64__)
#define ON_aarch64(native, foreign) native
#else
#define ON_aarch64(native, foreign) foreign
#endif

static bool never(void) { return false; }

#define FQ_INSTRUCTION_SET(name, architecture, flags)                                              \
  extern const fq_kernels FQ_KERNELS(name, common);
#include "runtime/isas.def"
#undef FQ_INSTRUCTION_SET

/* The build defines FQ_KERNELS_OF_<name> as the address of the kernel table, or as NULL. */
const fq_isa fq_isas[] = {
#define FQ_INSTRUCTION_SET(name, architecture, flags)                                              \
  {#name, ON_##architecture(FQ_KERNELS_OF_##name, NULL), ON_##architecture(has_##name, never)},
#include "runtime/isas.def"
#undef FQ_INSTRUCTION_SET
};
const int fq_isa_count = sizeof fq_isas / sizeof *fq_isas;

const fq_isa *fq_fastest_isa(void) {
  const fq_isa *fastest = NULL;
  for (const fq_isa *isa = fq_isas; isa < fq_isas + fq_isa_count; isa++) {
    /* Apple's cores are reported to multiply no faster with smmla than with sdot, so there the i8mm
     * kernels only add their shuffles. */
    const bool is_slower = fastest && !strcmp(fastest->name, "dotprod") &&
                           !strcmp(isa->name, "i8mm") && fq_cpu_has(FQ_APPLE_CORE);
    if (isa->kernels && isa->cpu_has() && !is_slower)
      fastest = isa;
  }
  return fastest;
}

const fq_format *fq_format_of(fq_format_id id) {
  const fq_isa *isa = fq_isas;
  while (!isa->kernels)
    isa++;
  return &isa->kernels->formats[id]->format;
}
