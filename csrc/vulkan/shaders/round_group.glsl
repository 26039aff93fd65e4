// Rounds 32 floats to int8. The including file declares the arrays `x` and `values`.
#include "exact_math.glsl"

// Reads from x[first], writes 8 words from values[to], and returns their scale. A NaN or an
// infinity makes the scale non-finite.
float round_group(uint first, uint to) {
  uint max_abs = 0; // compared as integers, so that a NaN is the maximum
  for (uint i = 0; i < 32; i++)
    max_abs = max(max_abs, floatBitsToUint(x[first + i]) & 0x7fffffffu);
  const float step = divide(uintBitsToFloat(max_abs), 127);

  const bool is_normal = is_finite(step) && floatBitsToUint(step) >= 0x00800000u;
  [[dont_unroll]] for (uint i = 0; i < 8; i++) {
    uint word = 0;
    EACH(k, 4) {
      word |= (uint(int(roundEven(divide(x[first + 4 * i + k], step)))) & 255) << 8 * k;
    }
    values[to + i] = is_normal ? word : 0;
  }
  return step;
}
