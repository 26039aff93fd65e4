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
INLINE dot dot_with_code(int code, const fq_int8_group *x, int part) {
  dot sum = dot_begin(0);
  EACH(half, 2) {
    if (covers_half(KIND, part, half))
      sum = dot_add(sum, 0x01010101 * (uint32_t)code + (vu){0},
                    broadcast_bytes(x->values + 16 * half));
  }
  return dot_reduce(0, (dot[]){sum, sum, sum, sum});
}

/* Codes stay unsigned. The zero point is applied once, by starting the accumulator at
 * -zero_point * sum(x). */
INLINE uint32_t initial_value(int zero_point, const fq_int8_group *x, int part) {
  const uint32_t magic = KIND & FOLDS_CONVERSION ? MAGIC_BITS : 0;
  return zero_point ? magic + dot_negated(dot_with_code(zero_point, x, part)) : magic;
}

INLINE float scaled_sum(const fq_int8_group *x, int part) {
  return x->scale * (float)dot_finish(dot_with_code(1, x, part), dot_multiplier(1))[0];
}

INLINE void finish_group(fq_int8_group *out, float scale, int64_t index) {
  if (CODES_INTERLEAVED) {
    byte_pairs pairs;
    memcpy(&pairs, out->values, sizeof pairs);
    store_low_bytes(out->values, pairs);
    store_low_bytes(out->values + 16, pairs >> 8);
  }
  out->scale = scale;
  const int zero = dot_zero_point((int)(index % BLOCK_GROUPS));
  if (HAS_BIAS && IS_HALVED)
    out->first_scaled_sum = scaled_sum(out, 0);
  else
    out->initial = initial_value(zero, out, 0);
  if (HAS_BIAS)
    out->scaled_sum = scaled_sum(out, PARTS - 1);
  else if (HAS_HALVES)
    out->second_initial = initial_value(zero, out, 1);
}

static void round_activations(const float *x, int64_t groups, fq_int8_group *out) {
  for (int64_t g = 0; g < groups; g++) {
    vi ints[GROUP_REGISTERS];
    float scale = round_group(x + g * FQ_GROUP, ints);
    store_group_bytes(out[g].values, ints);
    finish_group(&out[g], scale, g);
  }
}

static void arrange_activations(const int8_t *values, const float *scales, int64_t groups,
                                fq_int8_group *out) {
  for (int64_t g = 0; g < groups; g++, values += FQ_GROUP) {
    memcpy(out[g].values, values, FQ_GROUP);
    finish_group(&out[g], scales[g], g);
  }
}
