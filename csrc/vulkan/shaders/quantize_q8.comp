// Rounds activations to int8. One thread quantizes one group of 32.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint values_start;
} a;
INPUT(0, float, x);
OUTPUT(1, uint, values);
OUTPUT(2, float, scales);

#include "round_group.glsl"

void main() {
  const uint group = thread_id();
  if (group < a.items) // results are word-aligned
    scales[BASE(2) + group] = round_group(BASE(0) + 32 * group, BASE(1) + 8 * group);
}
