// RMS norm, alone or fused with the residual add around it.
//
//   for each row:                    one workgroup
//     y = norm(x) + addend           either half may be left out
//     next_y = next_norm(y)          if there is one
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "reductions.glsl"

#include "norm.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, norm, next_norm;
  uint addend_rows; // 0, 1, or one for each row of x
  float sqrt_eps, next_sqrt_eps;
} a;
INPUT(0, float, x);
INPUT(1, float, weight);
INPUT(2, float, addend);
INPUT(3, float, next_weight);
OUTPUT(4, float, y);
OUTPUT(5, float, next_y);

uint first;
bool is_next = false;

// A thread reads only the elements of y that it wrote, so no barrier is needed.
float input_at(uint i) { return is_next ? y[BASE(4) + first + i] : x[BASE(0) + first + i]; }

void main() {
  if (workgroup_id() >= a.items)
    return;
  first = workgroup_id() * a.cols;
  vec2 factors = measure(a.norm, a.cols, a.sqrt_eps);
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE) {
    precise float value =
        normed_at(i, a.norm, factors, a.norm == WEIGHTED_NORM ? weight[BASE(1) + i] : 1);
    if (a.addend_rows != 0)
      value += addend[BASE(2) + (a.addend_rows > 1 ? first : 0) + i];
    y[BASE(4) + first + i] = value;
  }
  if (a.next_norm == NO_NORM)
    return;
  is_next = true;
  factors = measure(a.next_norm, a.cols, a.next_sqrt_eps);
  for (uint i = TID; i < a.cols; i += WORKGROUP_SIZE)
    next_y[BASE(5) + first + i] = normed_at(
        i, a.next_norm, factors, a.next_norm == WEIGHTED_NORM ? next_weight[BASE(3) + i] : 1);
}
