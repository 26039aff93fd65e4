// RMS norm. One workgroup normalizes one row. It first scales the largest magnitude to about 1, so
// that the squares can neither overflow nor all underflow.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "reductions.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, has_weight;
  float sqrt_eps;
} a;
INPUT(0, float, x);
INPUT(1, float, weight);
OUTPUT(2, float, y);

void main() {
  if (workgroup_id() >= a.items)
    return;
  const uint from = BASE(0) + workgroup_id() * a.cols, to = BASE(2) + workgroup_id() * a.cols;
  float max_abs = a.sqrt_eps;
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE)
    max_abs = max(max_abs, abs(x[from + i]));
  const uint exponent = floatBitsToUint(workgroup_max(vec4(max_abs)).x) >> 23 & 255;
  const float prescale = uintBitsToFloat(254 - min(exponent, 253) << 23); // 2^-exponent: exact

  float squares = 0;
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE) {
    precise const float value = x[from + i] * prescale;
    squares += value * value;
  }
  precise const float scaled_eps = a.sqrt_eps * prescale;
  const float mean = workgroup_sum(vec4(squares)).x / float(a.cols) + scaled_eps * scaled_eps;
  const float factor = mean == 0 ? 0 : inversesqrt(mean);
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE) {
    precise const float value = x[from + i] * prescale * factor;
    y[to + i] = a.has_weight != 0 ? value * weight[BASE(1) + i] : value;
  }
}
