// Converts int8 activations and their scales to floats. One thread converts one value.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint values_start;
} a;
INPUT(0, int, values);
INPUT(1, float, scales);
OUTPUT(2, float, y);

void main() {
  const uint i = thread_id(), at = BASE_BYTES(0) + a.values_start + i;
  if (i < a.items)
    y[BASE(2) + i] = float(values[at / 4] << 8 * (~at & 3) >> 24) * scales[BASE(1) + i / 32];
}
