// y[r] = weights[r] @ x[r]. One thread computes one element of y.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint terms, cols;
} a;
INPUT(0, float, x);
INPUT(1, float, weights);
OUTPUT(2, float, y);

void main() {
  const uint i = thread_id(), first = i / a.cols * a.terms;
  if (i >= a.items)
    return;
  float sum = 0;
  for (uint term = first; term < first + a.terms; term++)
    sum += x[BASE(0) + term * a.cols + i % a.cols] * weights[BASE(1) + term];
  y[BASE(2) + i] = sum;
}
