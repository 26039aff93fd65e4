/* Detects the CPU's instruction sets. This file gets no -m flags, so it runs on any CPU. */
#include "runtime/isa.h"

#include <stddef.h>
#include <string.h>

static bool has_scalar(void) { return true; }

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool sysctl_flag(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
#endif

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
#ifdef __APPLE__ /* macOS sets the XCR0 bits only after a thread's first AVX-512 instruction */
  bool is_saved = sysctl_flag("hw.optional.avx512f");
#else
  bool is_saved = has_all(read_xcr0(), SAVES_ZMM);
#endif
  const unsigned wanted = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return is_saved && has_avx2() && has_all(cpuid(7, 0).ebx, wanted);
}

static bool has_avx512vnni(void) { return has_avx512() && (cpuid(7, 0).ecx & HAS_AVX512_VNNI); }

#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dotprod(void) { return true; } /* all Apple silicon; macOS 11 has no sysctl */
static bool has_i8mm(void) { return sysctl_flag("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

/* HWCAP_ASIMDDP and HWCAP2_I8MM, as numbers because older C libraries do not define them. */
static bool has_dotprod(void) { return getauxval(AT_HWCAP) & 1 << 20; }
static bool has_i8mm(void) { return has_dotprod() && (getauxval(AT_HWCAP2) & 1 << 13); }

#elif defined(__aarch64__)
static bool has_dotprod(void) { return false; }
static bool has_i8mm(void) { return false; }
#endif

#if defined(__aarch64__)
static bool has_neon(void) { return true; }
#endif

/* Apple's cores are reported to multiply no faster with smmla than with sdot, so there the i8mm
 * kernels only add their shuffles. */
static bool is_apple_core(void) {
#if defined(__aarch64__) && defined(__APPLE__)
  return true;
#elif defined(__aarch64__) && defined(__linux__)
  unsigned long id = 0;
  if (getauxval(AT_HWCAP) & 1 << 11) /* HWCAP_CPUID: the kernel emulates this instruction */
    __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xff) == 0x61;
#else
  return false;
#endif
}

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
    const bool is_slower = fastest && !strcmp(fastest->name, "dotprod") &&
                           !strcmp(isa->name, "i8mm") && is_apple_core();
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
