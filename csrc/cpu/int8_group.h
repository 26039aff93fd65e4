/* The arithmetic of one group in an int8 product: an exact integer dot product, which is then
 * scaled.
 *
 *   for each part
 *     acc = -zero_point * sum(x)
 *     acc += dot(codes, x)
 *     int_sum += acc * multiplier
 *   total += int_sum * w_scale * x_scale + bias * (x_scale * sum(x))
 *
 * Most formats have one part, with a multiplier of 1. The flags below give the exceptions. Together
 * they are a format's *kind*, which is all that this arithmetic knows of it. So formats of one kind
 * share the tiled kernel. Every `kind` argument is a compile-time constant after inlining. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

enum {
  ADDS_BIAS = 1,
  /* Each half of the group is a part, which is scaled by its own floats. */
  FLOAT_HALVES = 2,
  /* Each half is a part, which is multiplied by its integer subscale. */
  INTEGER_HALVES = 4,
  /* The codes would overflow int16 accumulators. So their high nibbles are one part, multiplied by
   * 16, and their low nibbles are another. */
  SPLITS_NIBBLES = 8,
  /* The accumulators also start from the bits of MAGIC_FLOAT, and are then read as floats. One
   * multiply-add, acc * w_scale - MAGIC_FLOAT * w_scale, replaces a conversion and a multiply.
   * It is exact only for SHORT_SCALES. */
  FOLDS_CONVERSION = 16,
  /* Replaces SPLITS_NIBBLES for coarse activations, which are rounded so that no two neighbours add
   * up to more than 128. Each pair of products then fits an int16, and is widened at once. That
   * takes three instructions where two nibbles take four. Codes of 7 bits need no such rounding. */
  WIDENS_PAIRS = 32,
  /* There is no zero point, so the int16 accumulators start from the first products. */
  STARTS_EMPTY = 64,
};

/* A float whose ulp is 1. Adding an integer below 2^22 to its bits adds that to its value. */
#define MAGIC_FLOAT 0x1.8p23f
enum { MAGIC_BITS = 0x4b400000 };

enum {
  MAX_PLANES = DOT_TAKES_BYTES ? 1 : 2,
  /* Whether subscales are applied as integers. With VNNI, an int32 multiply would cost as much as
   * the two float operations that it saves. */
  MULTIPLIES_SUMS = !DOT_TAKES_BYTES || DOT_IS_SIGNED,
};

/* Copies of a group's codes that are multiplied: the whole codes, or both nibbles. */
INLINE int planes_of(int kind) { return kind & SPLITS_NIBBLES ? 2 : 1; }
INLINE int halves_of(int kind) { return kind & (FLOAT_HALVES | INTEGER_HALVES) ? 2 : 1; }

/* Whether part number `part` of `halves_of(kind)` includes this half of the group. */
INLINE bool covers_half(int kind, int part, int half) {
  return halves_of(kind) == 1 || part == half;
}

/* A format with a bias for each half has no zero point, so both halves start alike. */
INLINE uint32_t initial_sum(int kind, const fq_int8_group *x, int part, int plane) {
  if (plane > 0 || (kind & STARTS_EMPTY))
    return 0;
  if ((kind & ADDS_BIAS) && (kind & FLOAT_HALVES))
    return kind & FOLDS_CONVERSION ? MAGIC_BITS : 0;
  return part ? x->second_initial : x->initial;
}

/* What one part of a group is multiplied by. Only the fields that its kind needs are ever read. */
typedef struct {
  vf scale, bias;
  union {
    vf offset;      /* FOLDS_CONVERSION: -MAGIC_FLOAT * scale */
    vu multipliers; /* INTEGER_HALVES */
  };
} part_scales;

INLINE void copy_scales(int kind, int part, part_scales *to, const part_scales *from) {
  if (!(kind & INTEGER_HALVES) || part == 1)
    to->scale = from->scale;
  if (kind & ADDS_BIAS)
    to->bias = from->bias;
  if (kind & (FOLDS_CONVERSION | INTEGER_HALVES))
    to->offset = from->offset;
}

/* `special` if the kind has this flag, which only some instruction sets allow. */
#ifdef HAS_PAIR_PRODUCTS
enum { MULTIPLIES_PAIRS = true };
#define IF_FLAG(flag, kind, special, otherwise) ((kind) & (flag) ? (special) : (otherwise))
#else
enum { MULTIPLIES_PAIRS = false };
#define IF_FLAG(flag, kind, special, otherwise) (otherwise)
#endif

/* The `dot` interface of int16_dot.h, on the accumulators that this kind uses. */
INLINE dot add_dot(int kind, dot sum, vu codes, vu x) {
  return IF_FLAG(
      WIDENS_PAIRS, kind, wide_dot_add(sum, codes, x),
      IF_FLAG(STARTS_EMPTY, kind, positive_dot_add(sum, codes, x), dot_add(sum, codes, x)));
}

INLINE dot add_dot_word(int kind, dot sum, vu codes, const int8_t *x, int word) {
  return MULTIPLIES_PAIRS ? add_dot(kind, sum, codes, load_u32(x + 4 * word) + (vu){0})
                          : dot_add_word(sum, codes, x, word);
}

INLINE dot reduce_dots(int kind, uint32_t initial, const dot rows[4]) {
  return IF_FLAG(WIDENS_PAIRS, kind, wide_dot_reduce(initial, rows), dot_reduce(initial, rows));
}

/* An accumulator as an int32, times its multiplier. */
INLINE vi finish_dot(int kind, dot sum, const part_scales *scales, int plane) {
  const int shift = (kind & SPLITS_NIBBLES) && plane == 0 ? 16 : kind & STARTS_EMPTY ? -1 : 1;
  return kind & INTEGER_HALVES
             ? dot_finish(sum, scales->multipliers) * shift
             : IF_FLAG(WIDENS_PAIRS, kind, (vi)sum, dot_finish(sum, dot_multiplier(shift)));
}

/* Whether the integer sum is scaled after this part, or carried over to the next. */
INLINE bool ends_sum(int kind, int part) { return !(kind & INTEGER_HALVES) || part == 1; }
INLINE bool starts_sum(int kind, int part) { return !(kind & INTEGER_HALVES) || part == 0; }

INLINE vf sum_as_floats(int kind, vi int_sum) {
  return kind & FOLDS_CONVERSION ? (vf)int_sum : to_floats(int_sum);
}

INLINE vf add_scaled(int kind, vf total, vf sum, const part_scales *scales, const fq_int8_group *x,
                     int part) {
  if (kind & FOLDS_CONVERSION)
    total = multiply_add(multiply_add(sum, scales->scale, scales->offset), splat(x->scale), total);
  else
    total = multiply_add(sum, scales->scale * x->scale, total);
  if (kind & ADDS_BIAS) {
    const bool is_first_half = (kind & FLOAT_HALVES) && part == 0;
    total = multiply_add(scales->bias, splat(is_first_half ? x->first_scaled_sum : x->scaled_sum),
                         total);
  }
  return total;
}

/* One group of each of a tile's strips, decoded for the tiled kernel. */
typedef struct {
  vu codes[MAX_PLANES][4][2][TILE_STRIPS]; /* [plane][word][half][strip] */
  part_scales scales[2][TILE_STRIPS];      /* [part][strip] */
} unpacked_group;

#ifndef HAS_LANE_PRODUCTS
/* Puts four words of a strip's codes in the form that the tiled kernel reads. */
INLINE void arrange_words(vu words[4], int zero_point) {}
#endif

/* Prefetches the next few bytes into L2. */
INLINE void prefetch_step(fq_prefetcher *ahead) {
  const uintptr_t end = ahead->address + ahead->step;
  uintptr_t line = ahead->address;
  KEEP_ROLLED do { __builtin_prefetch((const void *)line, 0, 2); }
  while ((line += 64) < end)
    ;
  ahead->address = end;
}

/* X(name, kind) for each kind that the tiled kernel is compiled for. */
#define EACH_KIND(X)                                                                               \
  X(plain, 0)                                                                                      \
  X(biased, ADDS_BIAS)                                                                             \
  X(empty_biased, STARTS_EMPTY | ADDS_BIAS)                                                        \
  X(halved, FLOAT_HALVES)                                                                          \
  X(subscaled, INTEGER_HALVES)                                                                     \
  X(folded, FOLDS_CONVERSION)                                                                      \
  X(folded_biased, FOLDS_CONVERSION | ADDS_BIAS)                                                   \
  X(folded_halved, FOLDS_CONVERSION | FLOAT_HALVES)                                                \
  X(halved_biased, (DOT_TAKES_BYTES ? FOLDS_CONVERSION : 0) | FLOAT_HALVES | ADDS_BIAS)            \
  X(split, SPLITS_NIBBLES)                                                                         \
  X(split_biased, SPLITS_NIBBLES | ADDS_BIAS)                                                      \
  X(split_subscaled, SPLITS_NIBBLES | INTEGER_HALVES)                                              \
  X(wide, WIDENS_PAIRS)                                                                            \
  X(wide_halved, WIDENS_PAIRS | FLOAT_HALVES)                                                      \
  X(wide_biased, WIDENS_PAIRS | ADDS_BIAS)

/* The flags that no format has on this instruction set. */
enum {
  UNUSED_FLAGS = (DOT_TAKES_BYTES ? SPLITS_NIBBLES : FOLDS_CONVERSION) |
      (MULTIPLIES_SUMS ? 0 : INTEGER_HALVES) | (MULTIPLIES_PAIRS ? 0 : WIDENS_PAIRS | STARTS_EMPTY),
};
