/* One format's codes and scales, in the form that the arithmetic of int8_group.h takes. */
#pragma once

#include "cpu/int8_group.h"

enum {
  HAS_HALVES = HAS_SUBSCALES || IS_HALVED,
  /* The widest codes whose centered sum, over a part, fits int16 accumulators. */
  INT16_CODE_BITS = HAS_HALVES ? 6 : 5,
  WIDENS = MULTIPLIES_PAIRS && CODE_BITS == 7 && !HAS_BIAS,
  SPLITS = !DOT_TAKES_BYTES && !WIDENS && (int)CODE_BITS > INT16_CODE_BITS,
  SUBSCALES_AS_FLOATS = HAS_SUBSCALES && (!MULTIPLIES_SUMS || WIDENS),
  KEEPS_SUBSCALES = HAS_SUBSCALES && !SUBSCALES_AS_FLOATS,
  KIND = HAS_BIAS * ADDS_BIAS | (IS_HALVED || SUBSCALES_AS_FLOATS) * FLOAT_HALVES |
      KEEPS_SUBSCALES * INTEGER_HALVES | SPLITS * SPLITS_NIBBLES | WIDENS * WIDENS_PAIRS |
      (HAS_SHORT_SCALES && DOT_TAKES_BYTES && !KEEPS_SUBSCALES) * FOLDS_CONVERSION |
      (MULTIPLIES_PAIRS && HAS_BIAS && CODE_BITS == 4 && !HAS_HALVES) * STARTS_EMPTY,
  PARTS = 1 + HAS_HALVES,
  /* The kind for coarse activations (precision="fastest"), where those are faster. */
  HAS_COARSE_KIND = MULTIPLIES_PAIRS && SPLITS && !HAS_HALVES,
  COARSE_KIND = HAS_COARSE_KIND ? KIND ^ SPLITS_NIBBLES ^ WIDENS_PAIRS : KIND,

  /* Subtracted from 8-bit codes where the dot product instruction takes signed bytes. */
  SIGN_SHIFT = CODE_BITS == 8 && DOT_TAKES_BYTES && DOT_IS_SIGNED ? 128 : 0,
  /* In a format with a bias, this is subtracted from each code, and scale times it is added to
   * the bias. That either makes up for SIGN_SHIFT, or keeps sums of 5-bit codes within int16. */
  CENTERING = !HAS_BIAS                               ? 0
  : CODE_BITS == 5 && !HAS_HALVES && !DOT_TAKES_BYTES ? 16
                                                      : SIGN_SHIFT,
};
_Static_assert(!(HAS_BIAS && HAS_SUBSCALES), "a bias for each half needs HALVED");
_Static_assert(!(HAS_BIAS && IS_HALVED) || CODE_BITS <= 5, "such codes are not centered");
#define OR_IS_KIND(name, kind) || (int)KIND == (kind)
_Static_assert(false EACH_KIND(OR_IS_KIND), "add this format's kind to EACH_KIND");

/* Runs `statement` with `kind` as a compile-time constant. */
#define WITH_KIND(is_coarse, statement)                                                            \
  do {                                                                                             \
    if (HAS_COARSE_KIND && (is_coarse)) {                                                          \
      enum { kind = COARSE_KIND };                                                                 \
      statement;                                                                                   \
    } else {                                                                                       \
      enum { kind = KIND };                                                                        \
      statement;                                                                                   \
    }                                                                                              \
  } while (0)

/* The zero point of the codes as the dot product sees them. The accumulator starts at
 * -zero_point * sum(x). */
INLINE int dot_zero_point(int kind, int group) {
  return (zero_point(group) + CENTERING - SIGN_SHIFT) >> (kind & SPLITS_NIBBLES ? 4 : 0);
}

INLINE vu code_plane(int kind, vu bytes, int plane) {
  if (kind & SPLITS_NIBBLES)
    return plane ? bytes & 0x0f0f0f0f : high_nibbles(bytes);
  return bytes ^ 0x01010101u * SIGN_SHIFT;
}

/* The bytes that the dot product multiplies by the activations, after any table lookup. */
INLINE vu plane_codes(int kind, codes both, int half, int plane) {
  vu code = half ? both.high : both.low;
  return HAS_LEVELS ? shuffle_bytes(code_plane(kind, level_codes(), plane), code)
                    : code_plane(kind, code, plane);
}

#ifndef HAS_GRID /* otherwise formats/grid.h defines these three */
typedef char grid_indices;

INLINE void store_indices(cursor at, int group, grid_indices *to) {}

/* Reads all four words of a group before any is used, so that they share one transposition. */
INLINE void decode_words(cursor at, int group, const grid_indices *indices, codes words[4]) {
  EACH(i, 4) {
    words[i] = decode_codes(at_word(at, i), group);
  }
}
#endif

INLINE part_scales scales_of_part(scaling decoded, int part) {
  part_scales scales = {decoded.scale, decoded.bias};
  if (IS_HALVED && part == 1)
    scales = (part_scales){decoded.second_scale, decoded.second_bias};
  if (SUBSCALES_AS_FLOATS)
    scales.scale *= to_floats(decoded.subscales[part]);
  if (CENTERING != 0)
    scales.bias = multiply_add(scales.scale, splat(CENTERING), scales.bias);
  if (KEEPS_SUBSCALES)
    scales.multipliers = dot_multipliers(decoded.subscales[part]);
  else
    scales.offset = scales.scale * -MAGIC_FLOAT;
  return scales;
}

/* Writes a group's scales to `to[0]`, and those of a second part to `to[stride]`. */
INLINE void decode_part_scales(cursor at, int group, part_scales *to, int stride) {
  const scaling decoded = decode_scaling(at, group);
  EACH(part, PARTS) {
    const part_scales scales = scales_of_part(decoded, part);
    copy_scales(KIND, part, to + part * stride, &scales);
  }
}

/* One part's dot product, for codes that have one row in each segment. The four lanes of a
 * segment still have to be added, by `dot_reduce`. */
INLINE dot dot_in_segments(int kind, codes code, const fq_int8_group *x, int part, int plane) {
  dot sum = dot_begin(0);
  EACH(half, 2) {
    if (covers_half(kind, part, half))
      sum = add_dot(kind, sum, plane_codes(kind, code, half, plane),
                    broadcast_bytes(x->values + 16 * half));
  }
  return sum;
}

/* Adds a group to `total`, whose lane 4s + i belongs to segment s of rows[i]. The scales of its
 * parts are `stride` apart. */
INLINE vf add_rows_in_segments(int kind, const codes rows[4], const part_scales *scales, int stride,
                               const fq_int8_group *x, vf total) {
  dot sums[PARTS][MAX_PLANES][4];
  EACH(i, 4)
    EACH(part, PARTS)
      EACH(plane, planes_of(kind)) {
        sums[part][plane][i] = dot_in_segments(kind, rows[i], x, part, plane);
      }
  vi int_sum = {0};
  EACH(part, PARTS) {
    if (starts_sum(kind, part))
      int_sum = (vi){0};
    EACH(plane, planes_of(kind)) {
      const dot sum = reduce_dots(kind, initial_sum(kind, x, part, plane), sums[part][plane]);
      int_sum += finish_dot(kind, sum, scales + part * stride, plane);
    }
    if (ends_sum(kind, part))
      total =
          add_scaled(kind, total, sum_as_floats(kind, int_sum), scales + part * stride, x, part);
  }
  return total;
}
