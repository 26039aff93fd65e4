/* Prepares int8 activations for one format's kernels.
 *
 *   for each group of 32 activations
 *     round to int8 with one scale, unless the caller already has
 *     reorder the values to match the order of the format's codes
 *     precompute sum(values), times the zero point or for the bias
 */
#pragma once

#include "cpu/int8_codes.h"

/* code * sum(x), over the activations that `part` covers. */
INLINE dot dot_with_code(int kind, int code, const fq_int8_group *x, int part) {
  dot sum = dot_begin(0);
  EACH(half, 2) {
    if (covers_half(KIND, part, half))
      sum = add_dot(kind, sum, 0x01010101 * (uint32_t)code + (vu){0},
                    broadcast_bytes(x->values + 16 * half));
  }
  return reduce_dots(kind, 0, (dot[]){sum, sum, sum, sum});
}

/* Codes stay unsigned. The zero point is applied once, by starting the accumulator at
 * -zero_point * sum(x). */
INLINE uint32_t initial_value(int kind, int zero_point, const fq_int8_group *x, int part) {
  const uint32_t magic = KIND & FOLDS_CONVERSION ? MAGIC_BITS : 0;
  if (zero_point == 0)
    return magic;
  const dot sum = dot_with_code(kind, zero_point, x, part);
  return magic + IF_FLAG(WIDENS_PAIRS, kind, -sum[0], dot_negated(sum));
}

INLINE float scaled_sum(const fq_int8_group *x, int part) {
  return x->scale *
         (float)dot_finish(dot_with_code(KIND & ~STARTS_EMPTY, 1, x, part), dot_multiplier(1))[0];
}

INLINE void finish_group(int kind, fq_int8_group *out, float scale, int64_t index) {
  if (CODES_INTERLEAVED) {
    byte_pairs pairs;
    memcpy(&pairs, out->values, sizeof pairs);
    store_low_bytes(out->values, pairs);
    store_low_bytes(out->values + 16, pairs >> 8);
  }
  out->scale = scale;
  const int zero = dot_zero_point(kind, (int)(index % BLOCK_GROUPS));
  if (HAS_BIAS && IS_HALVED)
    out->first_scaled_sum = scaled_sum(out, 0);
  else
    out->initial = initial_value(kind, zero, out, 0);
  if (HAS_BIAS)
    out->scaled_sum = scaled_sum(out, PARTS - 1);
  else if (HAS_HALVES)
    out->second_initial = initial_value(kind, zero, out, 1);
}

/* The scale rounds the largest magnitude to 127. For COARSE_KIND that includes the sum of each two
 * values that the dot product pairs, which is then at most 128 after rounding. */
INLINE float group_scale(int kind, const float *x) {
  if (kind == KIND)
    return max_abs(x, FQ_GROUP) / 127;
  float bounds[FQ_GROUP]; /* halved, so that finite values stay finite */
  EACH(i, GROUP_REGISTERS) {
    const vf half = load(x + i * LANES) / 2;
    const vf pair = half + (vf)swap_lanes((vi)half, CODES_INTERLEAVED ? 2 : 1);
    store(bounds + i * LANES, (vf)max_ints((vi)abs_floats(half), (vi)abs_floats(pair)));
  }
  return max_abs(bounds, FQ_GROUP) / 63.5f;
}

INLINE void round_groups(int kind, const float *x, int64_t groups, fq_int8_group *out) {
  for (int64_t g = 0; g < groups; g++, x += FQ_GROUP) {
    vi ints[GROUP_REGISTERS];
    const float scale = group_scale(kind, x);
    round_with_scale(x, scale, ints);
    store_group_bytes(out[g].values, ints);
    finish_group(kind, &out[g], scale, g);
  }
}

static void round_activations(const float *x, int64_t groups, bool is_coarse, fq_int8_group *out) {
  WITH_KIND(is_coarse, round_groups(kind, x, groups, out));
}

static void arrange_activations(const int8_t *values, const float *scales, int64_t groups,
                                fq_int8_group *out) {
  for (int64_t g = 0; g < groups; g++, values += FQ_GROUP) {
    memcpy(out[g].values, values, FQ_GROUP);
    finish_group(KIND, &out[g], scales[g], g);
  }
}
