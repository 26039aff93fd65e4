// A workgroup for each row. Values are first brought near 1, so that no square overflows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "team.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, has_weight;
  float root_eps;
} a;
INPUT(0, float, x);
INPUT(1, float, weight);
OUTPUT(2, float, y);

void main() {
  if (group_id() >= a.items)
    return;
  const uint from = BASE(0) + group_id() * a.cols, to = BASE(2) + group_id() * a.cols;
  float peak = a.root_eps;
  for (uint i = WORKER; i < a.cols; i += THREADS)
    peak = max(peak, abs(x[from + i]));
  const uint exponent = floatBitsToUint(team_max(vec4(peak)).x) >> 23 & 255;
  const float unit = uintBitsToFloat(254 - min(exponent, 253) << 23); // a power of two

  float squares = 0;
  for (uint i = WORKER; i < a.cols; i += THREADS) {
    precise const float value = x[from + i] * unit;
    squares += value * value;
  }
  precise const float least = a.root_eps * unit;
  const float mean = team_sum(vec4(squares)).x / float(a.cols) + least * least;
  const float factor = mean == 0 ? 0 : inversesqrt(mean);
  for (uint i = WORKER; i < a.cols; i += THREADS) {
    precise const float value = x[from + i] * unit * factor;
    y[to + i] = a.has_weight != 0 ? value * weight[BASE(1) + i] : value;
  }
}
