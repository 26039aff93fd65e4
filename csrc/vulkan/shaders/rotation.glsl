// The arithmetic of RoPE. Late positions need more precision than a float has, so angles are
// measured in turns, and each frequency arrives as the sum of two floats.
//
// The including file declares the arguments, and defines POSITION_WORD, FREQUENCY and FACTOR.
#include "exact_math.glsl"

// x * y minus the nearest integer, without losing the low bits of the product.
float fraction_of_product(float x, float y) {
  const vec4 parts = product_parts(x, y);
  precise const vec4 fractions = parts - roundEven(parts);
  precise const float sum = sum4(fractions), fraction = sum - roundEven(sum);
  return fraction;
}

// Vulkan's sin and cos may be off by 2^-11. This uses Taylor series around the nearest quarter
// turn.
vec2 cosine_and_sine(float turn) {
  const float quarters = roundEven(4 * turn), t = (turn - quarters / 4) * 6.28318531, s = t * t;
  const vec2 near =
      vec2(1 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320)))),
           t + t * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880)))));
  const vec2 turned = (int(quarters) & 1) != 0 ? vec2(-near.y, near.x) : near;
  return (int(quarters) & 2) != 0 ? -turned : turned;
}

vec2 frequency_of(uint pair) {
  const vec2 plain = vec2(FREQUENCY(2 * pair), FREQUENCY(2 * pair + 1));
  if (a.has_factors == 0)
    return plain;
  const float factor = FACTOR(pair);
  precise const float high = plain.x / factor;
  const float rest = remainder_of(plain.x, factor, high) + plain.y;
  return vec2(high, is_finite(factor) ? rest / factor : 0);
}

float turn_at(uint row, vec2 frequency) {
  const uint at = a.position_per_row != 0 ? 2 * row : 0;
  uint carry, low = uaddCarry(POSITION_WORD(at), a.position_per_row != 0 ? 0 : row, carry);
  uint high = POSITION_WORD(at + 1) + carry;
  const bool is_negative = int(high) < 0;
  if (is_negative) {
    low = -low;
    high = ~high + uint(low == 0);
  }
  // The position in three 22-bit digits, each exact as a float.
  const vec3 digits = vec3(uvec3(low, low >> 22 | high << 10, high >> 12) & 0x3fffff) *
                      vec3(1, 4194304.0, 17592186044416.0);
  float turn = 0;
  EACH(i, 3) {
    turn +=
        fraction_of_product(digits[i], frequency.x) + fraction_of_product(digits[i], frequency.y);
  }
  return is_negative ? -turn : turn;
}

// The place in a head of a pair's first (`side` 0) or second element.
uint place_of(uint pair, uint side) {
  return a.interleaved != 0 ? 2 * pair + side : pair + side * a.pairs;
}

vec2 rotate_pair(vec2 values, uint row, uint pair) {
  const vec2 turn = cosine_and_sine(turn_at(row, frequency_of(pair)));
  precise const vec2 rotated = values * turn.x + vec2(-values.y, values.x) * turn.y;
  return rotated;
}
