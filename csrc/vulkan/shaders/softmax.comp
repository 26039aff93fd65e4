// Softmax. One workgroup computes one row. The maximum is subtracted before the factor is applied,
// so that the product cannot overflow.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "reductions.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols;
  float factor;
} a;
INPUT(0, float, x);
OUTPUT(1, float, y);

float weight(uint at, float peak) {
  precise const float exponent = (x[at] - peak) * a.factor;
  return exp(exponent);
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  const uint from = BASE(0) + workgroup_id() * a.cols, to = BASE(1) + workgroup_id() * a.cols;
  const float direction = a.factor < 0 ? -1 : 1;
  float peak = x[from] * direction, total = 0;
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE)
    peak = max(peak, x[from + i] * direction);
  peak = workgroup_max(vec4(peak)).x * direction;
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE)
    total += weight(from + i, peak);
  total = workgroup_sum(vec4(total)).x;
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE)
    y[to + i] = weight(from + i, peak) / total;
}
