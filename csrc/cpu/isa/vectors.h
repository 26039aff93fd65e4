/* The SIMD register types, with LANES 32-bit lanes. An instruction set's header defines LANES
 * and then includes this file. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#include "formats/format.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "fastq4 needs a little-endian CPU"
#endif

/* Kernels are written like C++ templates: their constant arguments disappear after inlining and
 * unrolling. They are static, so that the linker cannot substitute a copy that was compiled for
 * another instruction set. */
#define INLINE static inline __attribute__((always_inline, unused))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
/* EACH is a fully unrolled loop. `count` must be a compile-time constant after inlining. */
#ifndef FQ_SANITIZED
#define KEEP_ROLLED _Pragma("GCC unroll 1")
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)
#else /* GCC warns of a pragma on a loop whose condition it has to check */
#define KEEP_ROLLED
#define EACH(index, count) UNROLL for (int index = 0, end_ = (int)(count); index < end_; index++)
#endif

/* LANES values of float, int32 and uint32; a register of bytes, and one of uint16; LANES values of
 * uint16 and double. */
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint8_t vb __attribute__((vector_size(4 * LANES)));
typedef uint16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef double vd __attribute__((vector_size(8 * LANES)));
typedef float four_floats __attribute__((vector_size(16)));

enum { GROUP_REGISTERS = FQ_GROUP / LANES }; /* registers that hold one group as floats */

INLINE uint16_t load_u16(const void *from) {
  uint16_t value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE uint32_t load_u32(const void *from) {
  uint32_t value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE vu lane_numbers(void) {
  vu numbers = {0};
  EACH(lane, LANES) {
    numbers[lane] = (uint32_t)lane;
  }
  return numbers;
}

INLINE vf splat(float value) { return value - (vf){0}; }
INLINE vi splat_int(int32_t value) { return value + (vi){0}; }
INLINE vf blend(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf to_floats(vi ints) { return __builtin_convertvector(ints, vf); }
INLINE vi truncate_to_ints(vf values) { return __builtin_convertvector(values, vi); }
