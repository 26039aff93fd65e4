/* The arithmetic of one group in an int8 product: an exact integer dot product, which is then
 * scaled.
 *
 *   for each part
 *     acc = -zero_point * sum(x)
 *     acc += dot(codes, x)
 *     int_sum += acc * multiplier
 *   total += int_sum * (w_scale * x_scale) + bias * (x_scale * sum(x))
 *
 * Most formats have one part, with a multiplier of 1. There are two parts in two cases. If the
 * format has subscales (Q6_K), each half of the group is a part, multiplied by its subscale. If
 * the codes have 8 bits and the instruction set accumulates in int16, the high nibbles are one
 * part, multiplied by 16, and the low nibbles are the other. */
#pragma once

enum {
  SPLITS_BYTES = CODE_BITS == 8 && !DOT_TAKES_BYTES,
  /* Copies of a group's codes that an unpacked panel stores: whole codes, or both nibbles. */
  PLANES = 1 + SPLITS_BYTES,
  PARTS = 1 + (SPLITS_BYTES || HAS_SUBSCALES),
  /* Subtracted from 8-bit codes where the dot product instruction takes signed bytes. */
  SIGN_SHIFT = CODE_BITS == 8 && DOT_TAKES_BYTES && DOT_IS_SIGNED ? 128 : 0,
  /* In a format with a bias, this is subtracted from each code, and scale times it is added to
   * the bias. That either makes up for SIGN_SHIFT, or keeps sums of 5-bit codes within int16. */
  CENTERING = !HAS_BIAS                ? 0
  : CODE_BITS == 5 && !DOT_TAKES_BYTES ? 16
                                       : SIGN_SHIFT,
  /* Whether the accumulator starts from a value other than zero. */
  HAS_INITIAL_SUM = SIGN_SHIFT == 0 && (!HAS_BIAS || CENTERING != 0),
};

/* The zero point of the codes as the dot product sees them. The accumulator starts at
 * -zero_point * sum(x). */
INLINE int dot_zero_point(int group) {
  return (zero_point(group) + CENTERING - SIGN_SHIFT) >> (SPLITS_BYTES ? 4 : 0);
}

INLINE bool covers_half(int part, int half) { return !HAS_SUBSCALES || part == half; }

INLINE vu code_plane(vu bytes, int part) {
  if (SPLITS_BYTES)
    return part ? bytes & 0x0f0f0f0f : high_nibbles(bytes);
  return bytes ^ 0x01010101u * SIGN_SHIFT;
}

/* The bytes that the dot product multiplies by the activations, after any table lookup. */
INLINE vu part_codes(codes both, int half, int part) {
  vu code = half ? both.high : both.low;
  return HAS_LEVELS ? shuffle_bytes(code_plane(level_codes(), part), code) : code_plane(code, part);
}

INLINE uint32_t initial_sum(const fq_int8_group *x, int part) {
  return part == 0 ? (HAS_INITIAL_SUM ? x->initial : 0) : (HAS_SUBSCALES ? x->second_initial : 0);
}

/* A group's scales, ready for the int8 kernels. The arrays have length 0 if the format has no
 * bias or no subscales, so that they use no registers or scratch space. */
typedef struct {
  vf scale;
  vf bias[HAS_BIAS];
  vu multipliers[2 * HAS_SUBSCALES];
} group_scales;

INLINE group_scales decode_group_scales(cursor at, int group) {
  scaling decoded = decode_scaling(at, group);
  group_scales scales = {decoded.scale};
  EACH(i, HAS_BIAS)
    scales.bias[i] =
        CENTERING != 0 ? multiply_add(decoded.scale, splat(CENTERING), decoded.bias) : decoded.bias;
  EACH(half, 2 * HAS_SUBSCALES) {
    scales.multipliers[half] = dot_multipliers(decoded.subscales[half]);
  }
  return scales;
}

INLINE vi finish_part(dot sum, const group_scales *scales, int part) {
  vu multipliers = dot_multiplier(SPLITS_BYTES && part == 0 ? 16 : 1);
  EACH(half, 2 * HAS_SUBSCALES) {
    multipliers = half == part ? scales->multipliers[half] : multipliers;
  }
  return dot_finish(sum, multipliers);
}

INLINE vf add_scaled(vf total, vf sum, const group_scales *scales, const fq_int8_group *x) {
  total = multiply_add(sum, scales->scale * x->scale, total);
  EACH(i, HAS_BIAS) {
    total = multiply_add(scales->bias[i], splat(x->scaled_sum), total);
  }
  return total;
}

/* One part's dot product, for codes that have one row in each segment. The four lanes of a
 * segment still have to be added, by `dot_reduce`. */
INLINE dot dot_in_segments(codes code, const fq_int8_group *x, int part) {
  dot sum = dot_begin(0);
  EACH(half, 2) {
    if (covers_half(part, half))
      sum = dot_add(sum, part_codes(code, half, part), broadcast_bytes(x->values + 16 * half));
  }
  return sum;
}

INLINE dot reduce_one_row(uint32_t initial, dot row) {
  return dot_reduce(initial, (dot[]){row, row, row, row});
}
