// Quantizes heads into a q8_0 cache. One thread takes one group of 32.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint y_start, has_position, position_stride, dim;
} a;
INPUT(0, float, x);
INPUT(1, uint, position);
OUTPUT(2, uint, values);

#include "round_group.glsl"

void main() {
  const uint i = thread_id(), head = i / (a.dim / 32), group = i % (a.dim / 32);
  if (i >= a.items)
    return;
  const uint row = a.has_position != 0 ? position[BASE(1)] * a.position_stride : 0;
  const uint first = (BASE_BYTES(2) + a.y_start + row + head * q8_head_bytes(a.dim)) / 4;
  const float scale = round_group(BASE(0) + 32 * i, first + 8 * group);
  values[first + a.dim / 4 + group] = floatBitsToUint(scale);
}
