// Adds up the partial sums of a split reduction, which are (parts, items).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint parts;
} a;
INPUT(0, float, parts);
OUTPUT(1, float, y);

void main() {
  const uint i = thread_id();
  if (i >= a.items)
    return;
  float sum = 0;
  for (uint part = 0; part < a.parts; part++)
    sum += parts[BASE(0) + part * a.items + i];
  y[BASE(1) + i] = sum;
}
