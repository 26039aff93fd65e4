// Combines the parts of a split attention. One thread computes one element of y.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint dim, parts, heads, has_sinks;
} a;
INPUT(0, float, parts);
OUTPUT(1, float, y);
INPUT(2, float, sinks);

void main() {
  const uint i = thread_id(), stride = a.dim + 2;
  if (i >= a.items)
    return;
  const uint first = BASE(0) + i / a.dim * a.parts * stride, end = first + a.parts * stride;
  float max_score = parts[first + a.dim], sum = 0, denominator = 0;
  for (uint at = first; at < end; at += stride)
    max_score = max(max_score, parts[at + a.dim]);
  for (uint at = first; at < end; at += stride) {
    if (parts[at + a.dim + 1] == 0) // the part has no keys
      continue;
    const float weight = exp(parts[at + a.dim] - max_score);
    sum += weight * parts[at + i % a.dim];
    denominator += weight * parts[at + a.dim + 1];
  }
  if (a.has_sinks != 0)
    denominator += exp(sinks[BASE(2) + i / a.dim % a.heads] - max_score);
  y[BASE(1) + i] = sum / denominator;
}
