/* The thread's floating-point control register: rounding mode, flush-to-zero and traps. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
static inline uint64_t fq_get_float_mode(void) { return _mm_getcsr(); }
static inline void fq_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline uint64_t fq_kernel_float_mode(uint64_t mode) {
  return (mode | _MM_MASK_MASK) & ~(uint64_t)_MM_ROUND_MASK;
}
#elif defined(__aarch64__)
static inline uint64_t fq_get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void fq_set_float_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
static inline uint64_t fq_kernel_float_mode(uint64_t mode) {
  const uint64_t trap_enables = 0x9f00, rounding = 3 << 22;
  return mode & ~(trap_enables | rounding);
}
#else
static inline uint64_t fq_get_float_mode(void) { return 0; }
static inline void fq_set_float_mode(uint64_t mode) {}
static inline uint64_t fq_kernel_float_mode(uint64_t mode) { return mode; }
#endif

/* The kernels assume rounding to nearest, and they compute with infinity and NaN, which must not
 * trap. This sets both, keeps the caller's choice of flush-to-zero, and returns the previous mode.
 * Writing the register is slow, so nothing is written in the usual case. */
static inline uint64_t fq_enter_float_mode(void) {
  uint64_t previous = fq_get_float_mode();
  if (fq_kernel_float_mode(previous) != previous)
    fq_set_float_mode(fq_kernel_float_mode(previous));
  return previous;
}

static inline void fq_leave_float_mode(uint64_t previous) {
  if (fq_kernel_float_mode(previous) != previous)
    fq_set_float_mode(previous);
}
