/* Helpers for encoders: finding a range, rounding a group to the nearest codes, and storing
 * codes and scales. */
#pragma once

typedef struct {
  float low, high;
} range;

/* The minimum and maximum of `count` finite values. `count` is a multiple of LANES. */
INLINE range find_range(const float *x, int64_t count) {
  vf highs = load(x), lows = highs;
  for (int64_t i = LANES; i < count; i += LANES) {
    highs = max_floats(highs, load(x + i));
    lows = min_floats(lows, load(x + i));
  }
  return (range){-max_of_lanes(-lows), max_of_lanes(highs)};
}

INLINE float inverse_or_zero(float scale) { return isfinite(1 / scale) ? 1 / scale : 0; }

/* Returns false if the value overflows float16. */
INLINE bool store_f16(void *to, float value) {
  store_part_as(FQ_F16, to, splat(value), 1);
  return fabsf(value) < F16_OVERFLOW;
}

INLINE float load_f16(const void *from) { return load_part_as(FQ_F16, from, 1)[0]; }

/* Rounds a group to scale * (code - 2^(bits - 1)). The value with the largest magnitude (the
 * first, if several tie) gets code 0, because the negative side has one more level. Returns
 * false if a value is not finite or the scale overflows. */
INLINE bool round_symmetric(const float *x, int bits, void *scale_to, vi code[GROUP_REGISTERS]) {
  float amax = max_abs(x, FQ_GROUP), middle = (float)(1 << (bits - 1));
  if (!isfinite(amax))
    return false;
  float scale = x[index_of_abs(x, amax)] / -middle, inverse = inverse_or_zero(scale);
  EACH(i, GROUP_REGISTERS) {
    code[i] = min_ints(truncate_to_ints(load(x + i * LANES) * inverse + (middle + 0.5f)),
                       splat_int((1 << bits) - 1));
  }
  return store_f16(scale_to, scale);
}

/* Rounds a group to scale * code + bias, with the minimum at code 0 and the maximum at the
 * highest code. Returns false if a value is not finite, or the scale or bias overflows. */
INLINE bool round_min_max(const float *x, int bits, void *scale_to, void *bias_to,
                          vi code[GROUP_REGISTERS]) {
  if (!isfinite(max_abs(x, FQ_GROUP)))
    return false;
  range ends = find_range(x, FQ_GROUP);
  float scale = (ends.high - ends.low) / (float)((1 << bits) - 1);
  if (!store_f16(scale_to, scale) || !store_f16(bias_to, ends.low))
    return false;
  float inverse = inverse_or_zero(scale);
  EACH(i, GROUP_REGISTERS) {
    code[i] = min_ints(truncate_to_ints((load(x + i * LANES) - ends.low) * inverse + 0.5f),
                       splat_int((1 << bits) - 1));
  }
  return true;
}

/* The low four bits of code j and of code j + 16 go into byte j. */
INLINE void store_nibbles(void *to, const vi code[GROUP_REGISTERS]) {
  const int half = GROUP_REGISTERS / 2;
  vi pairs[GROUP_REGISTERS];
  EACH(i, half) {
    pairs[i] = pairs[i + half] = (code[i] & 15) | code[i + half] << 4;
  }
  uint8_t bytes[FQ_GROUP];
  store_group_bytes(bytes, pairs);
  memcpy(to, bytes, FQ_GROUP / 2);
}

/* The fifth bit of code j goes into bit j. */
INLINE void store_fifth_bits(void *to, const vi code[GROUP_REGISTERS]) {
  uint32_t bits = 0;
  EACH(i, GROUP_REGISTERS) {
    bits |= movemask(code[i] > 15) << i * LANES;
  }
  memcpy(to, &bits, sizeof bits);
}

/* For each code of a group, copies `count` bits, starting at bit `first`, to bit `place` of its
 * byte. */
INLINE void insert_bits(uint8_t *bytes, int place, const int8_t *code, int first, int count) {
  for (int i = 0; i < FQ_GROUP; i++)
    bytes[i] |= (uint8_t)((code[i] >> first & ((1 << count) - 1)) << place);
}
