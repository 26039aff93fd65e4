/* The SIMD operations that kernels are written in. This includes the header of the
 * instruction set FQ_ISA, and adds the helpers that can be written once on top of them. */
#pragma once

#define QUOTE_(text) #text
#define QUOTE(text) QUOTE_(text)

// clang-format off
#include QUOTE(cpu/isa/FQ_ISA.h)
// clang-format on

#define F16_OVERFLOW 65520.0f /* the smallest magnitude that rounds to infinity in float16 */

/* ---- Tiles ---- */

/* Turns a run-time `count` into a compile-time constant, so that a tile's loops can be unrolled:
 * runs `statement` with `name` equal to `count`. Requires 1 <= count <= limit <= 8. */
#define WITH_CONSTANT(name, count, limit, statement)                                               \
  switch (count) {                                                                                 \
    CONSTANT_CASE(name, 1, limit, statement);                                                      \
    CONSTANT_CASE(name, 2, limit, statement);                                                      \
    CONSTANT_CASE(name, 3, limit, statement);                                                      \
    CONSTANT_CASE(name, 4, limit, statement);                                                      \
    CONSTANT_CASE(name, 5, limit, statement);                                                      \
    CONSTANT_CASE(name, 6, limit, statement);                                                      \
    CONSTANT_CASE(name, 7, limit, statement);                                                      \
    CONSTANT_CASE(name, 8, limit, statement);                                                      \
  }
#define CONSTANT_CASE(name, value, limit, statement)                                               \
  case value:                                                                                      \
    if (value <= (limit)) {                                                                        \
      enum { name = value };                                                                       \
      statement;                                                                                   \
    }                                                                                              \
    break

/* The size of the next tile, at most `limit`. The last two tiles are made about equal, because a
 * very small tile is inefficient. */
INLINE int next_tile_size(int64_t remaining, int limit) {
  return remaining >= 2 * limit ? limit
                                : (int)(remaining > limit ? (remaining + 1) / 2 : remaining);
}

/* ---- Loads and stores, all unaligned ---- */

INLINE vf load(const void *from) {
  vf values;
  memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(void *to, vf values) { memcpy(to, &values, sizeof values); }

INLINE vh load_shorts(const void *from) {
  vh shorts;
  memcpy(&shorts, from, sizeof shorts);
  return shorts;
}

/* Lane i gets word number `word` of the 16 bytes at `from + i * stride`. Callers ask for all
 * four words, so that the compiler shares the loads and shuffles between the calls. */
INLINE vu transpose_words(const uint8_t *from, int64_t stride, int word) {
  vu rows[4];
  EACH(i, 4) {
    rows[i] = load_segments(from + i * stride, 4 * stride);
  }
  transpose_segments(rows);
  return rows[word];
}

INLINE vf widen_floats(vh shorts, fq_type type) {
  return type == FQ_F16 ? f16_to_floats(shorts) : (vf)(widen_shorts(shorts) << 16);
}

/* Converts to float16 or bfloat16, rounding to nearest with ties to even. */
INLINE vh narrow_floats(vf values, fq_type type) {
  if (type == FQ_F16)
    return floats_to_f16(values);
  vu bits = (vu)blend(values == values, values, splat(NAN));
  return narrow_to_shorts((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE vf load_as(fq_type type, const void *from) {
  return type == FQ_F32 ? load(from) : widen_floats(load_shorts(from), type);
}

INLINE void store_as(fq_type type, void *to, vf values) {
  if (type == FQ_F32) {
    store(to, values);
  } else {
    vh shorts = narrow_floats(values, type);
    memcpy(to, &shorts, sizeof shorts);
  }
}

/* Loads min(count, LANES) elements, and sets the remaining lanes to zero. */
INLINE vf load_part_as(fq_type type, const void *from, int64_t count) {
  if (count >= LANES)
    return load_as(type, from);
  float padded[LANES] = {0};
  memcpy(padded, from, (size_t)(count & (LANES - 1)) * (size_t)fq_type_size(type));
  return load_as(type, padded);
}

INLINE void store_part_as(fq_type type, void *to, vf values, int64_t count) {
  if (count >= LANES) {
    store_as(type, to, values);
  } else {
    float padded[LANES];
    store_as(type, padded, values);
    memcpy(to, padded, (size_t)(count & (LANES - 1)) * (size_t)fq_type_size(type));
  }
}

INLINE vf load_part(const float *from, int64_t count) { return load_part_as(FQ_F32, from, count); }

INLINE void store_part(float *to, vf values, int64_t count) {
  store_part_as(FQ_F32, to, values, count);
}

typedef uint16_t byte_pairs __attribute__((vector_size(FQ_GROUP)));

/* Stores the low byte of each of 16 pairs. */
INLINE void store_low_bytes(void *to, byte_pairs pairs) {
  typedef uint8_t bytes __attribute__((vector_size(FQ_GROUP / 2)));
  bytes low = __builtin_convertvector(pairs, bytes);
  memcpy(to, &low, sizeof low);
}

/* The address is an integer because it may lie outside every array, where a pointer may not. */
INLINE void prefetch(uintptr_t address, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64)
    __builtin_prefetch((const void *)(address + (uintptr_t)line));
}

/* For data that is needed too late to wait in L1. */
INLINE void prefetch_to_l2(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

INLINE void add_four(float *to, four_floats values) {
  four_floats sums;
  memcpy(&sums, to, sizeof sums);
  sums += values;
  memcpy(to, &sums, sizeof sums);
}

/* Where a row's 16 bytes are, if each strip is stored as four registers with a row in each segment,
 * and register i has the strip's rows i, i + 4, ... */
#define UNPACKED_ROW_OFFSET(row)                                                                   \
  ((row) / LANES * LANES * 16 + (row) % 4 * LANES * 4 + (row) % LANES / 4 * 16)

/* Makes the compiler load values again after this point. That is cheaper than keeping earlier
 * loads alive, which spills them to the stack. */
INLINE void compiler_barrier(void) { __asm__ volatile("" ::: "memory"); }

/* For a loop's running total when the 16 registers of AVX2 are too few. Left to spill it, Clang
 * stores and loads it twice in each round. GCC does well without this. */
INLINE void keep_in_memory(vf *total) {
#if defined(__clang__) && LANES == 8
  __asm__("" : "+m"(*total));
#endif
}

/* ---- Across lanes ---- */

/* Builds a lookup table for `shuffle_bytes` from 16 constants, adding `offset` to each. */
INLINE vu byte_table(const int8_t *values, int offset) {
  vu table = {0};
  EACH(lane, LANES)
    EACH(i, 4) {
      table[lane] |= (uint32_t)(uint8_t)(values[lane % 4 * 4 + i] + offset) << 8 * i;
    }
  return table;
}

INLINE float sum_lanes(vf values) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    values += (vf)swap_lanes((vi)values, distance);
  }
  return values[0];
}

INLINE float max_of_lanes(vf values) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    values = max_floats(values, (vf)swap_lanes((vi)values, distance));
  }
  return values[0];
}

INLINE vf abs_floats(vf values) { return (vf)((vi)values & 0x7fffffff); }

/* The largest absolute value, or NaN if any is NaN, because the bits are compared as integers.
 * `count` is a multiple of LANES. */
INLINE float max_abs(const float *x, int64_t count) {
  vi maxima = (vi)abs_floats(load(x));
  for (int64_t i = LANES; i < count; i += LANES)
    maxima = max_ints(maxima, (vi)abs_floats(load(x + i)));
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    maxima = max_ints(maxima, swap_lanes(maxima, distance));
  }
  return ((vf)maxima)[0];
}

/* The index of the first value in a group whose absolute value is `wanted`. There must be one. */
INLINE int index_of_abs(const float *x, float wanted) {
  uint32_t matches = 0;
  UNROLL for (int i = 0; i < FQ_GROUP; i += LANES) {
    matches |= movemask((vi)abs_floats(load(x + i)) == (vi)splat(wanted)) << i;
  }
  return __builtin_ctz(matches);
}

/* ---- Functions ---- */

enum { MAX_EXPS = 4 };

/* Replaces `count` registers of x <= 0 by e^x, within 2 ulp. Gives 0 below -87, where the result
 * would be subnormal, and NaN for NaN. Uses e^x = 2^n * e^rest, with n = round(x / ln 2). Each step
 * waits for the one before, so several registers are interleaved to hide the latency. */
INLINE void exp_each(vf x[], int count) {
  vf shifted[MAX_EXPS], rest[MAX_EXPS], series[MAX_EXPS];
  EACH(i, count) {
    shifted[i] = multiply_add(x[i], splat(1.44269504f), splat(0x1.8p23f)); /* n in the low bits */
  }
  EACH(i, count) {
    vf n = shifted[i] - 0x1.8p23f;
    rest[i] = multiply_add(n, splat(-0x1.62e4p-1f), x[i]); /* ln 2, in two parts */
    rest[i] = multiply_add(n, splat(-0x1.7f7d1cp-20f), rest[i]);
    series[i] = splat(1 / 5040.0f);
  }
  const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  EACH(term, 7)
    EACH(i, count) {
      series[i] = multiply_add(series[i], rest[i], splat(taylor[term]));
      if (count > 1) /* or GCC finishes one register before it starts the next */
        series[i] = force_evaluation(series[i]);
    }
  EACH(i, count) {
    vf power_of_two = (vf)(((vu)shifted[i] + 127) << 23);
    x[i] = (vf)((vi)(series[i] * power_of_two) & ~(x[i] < -87.0f));
  }
}

INLINE vf exp_nonpositive(vf x) {
  exp_each(&x, 1);
  return x;
}

/* A group whose scale is not finite, or is subnormal, rounds to zeros. */
INLINE void round_with_scale(const float *x, float scale, vi ints[GROUP_REGISTERS]) {
  const bool usable = isnormal(scale);
  EACH(i, GROUP_REGISTERS) {
    ints[i] = usable ? round_to_ints(load(x + i * LANES) / scale) : (vi){0};
  }
}

/* Rounds a group to int8 and returns its scale. A NaN or an infinity is kept in the scale, so
 * that it reaches every result. */
INLINE float round_group(const float *x, vi ints[GROUP_REGISTERS]) {
  const float scale = max_abs(x, FQ_GROUP) / 127;
  round_with_scale(x, scale, ints);
  return scale;
}
