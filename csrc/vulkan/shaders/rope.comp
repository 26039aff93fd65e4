// RoPE. One thread rotates one pair. Late positions need more precision than a float has, so angles
// are measured in turns, and each frequency arrives as the sum of two floats.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "exact_math.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint heads, pairs, position_per_row, has_factors, interleaved;
} a;
INPUT(0, float, x);
INPUT(1, uint, positions);
INPUT(2, float, frequencies);
INPUT(3, float, factors);
OUTPUT(4, float, y);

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
  const vec2 plain = vec2(frequencies[BASE(2) + 2 * pair], frequencies[BASE(2) + 2 * pair + 1]);
  if (a.has_factors == 0)
    return plain;
  const float factor = factors[BASE(3) + pair];
  precise const float high = plain.x / factor;
  const float rest = remainder_of(plain.x, factor, high) + plain.y;
  return vec2(high, is_finite(factor) ? rest / factor : 0);
}

float turn_at(uint row, vec2 frequency) {
  const uint at = BASE(1) + (a.position_per_row != 0 ? 2 * row : 0);
  uint carry, low = uaddCarry(positions[at], a.position_per_row != 0 ? 0 : row, carry);
  uint high = positions[at + 1] + carry;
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

void main() {
  if (thread_id() >= a.items)
    return;
  const uint pair = thread_id() % a.pairs, head = thread_id() / a.pairs;
  const vec2 turn = cosine_and_sine(turn_at(head / a.heads, frequency_of(pair)));
  const uint first = head * 2 * a.pairs + (a.interleaved != 0 ? 2 * pair : pair);
  const uint second = first + (a.interleaved != 0 ? 1 : a.pairs);
  const float u = x[BASE(0) + first], v = x[BASE(0) + second];
  y[BASE(4) + first] = u * turn.x - v * turn.y;
  y[BASE(4) + second] = v * turn.x + u * turn.y;
}
