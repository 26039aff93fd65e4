// Rounds activations to int8. One thread quantizes one group of 32. A NaN or an infinity makes the
// group's scale non-finite.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "exact_math.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint values_start;
} a;
INPUT(0, float, x);
OUTPUT(1, uint, values);
OUTPUT(2, float, scales);

void main() {
  const uint group = thread_id(), first = BASE(0) + 32 * group;
  if (group >= a.items)
    return;
  uint max_abs = 0; // compared as integers, so that a NaN is the maximum
  for (uint i = 0; i < 32; i++)
    max_abs = max(max_abs, floatBitsToUint(x[first + i]) & 0x7fffffffu);
  const float step = divide(uintBitsToFloat(max_abs), 127);
  scales[BASE(2) + group] = step;

  const bool is_normal = is_finite(step) && floatBitsToUint(step) >= 0x00800000u;
  [[dont_unroll]] for (uint i = 0; i < 8; i++) {
    uint word = 0;
    EACH(k, 4) {
      word |= (uint(int(roundEven(divide(x[first + 4 * i + k], step)))) & 255) << 8 * k;
    }
    values[BASE(1) + 8 * group + i] = is_normal ? word : 0; // results are word-aligned
  }
}
