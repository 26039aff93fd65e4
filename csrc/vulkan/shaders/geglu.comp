// y = activation(gate) * up
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint activation;
} a;
INPUT(0, float, gate);
INPUT(1, float, up);
OUTPUT(2, float, y);

#include "gated.glsl"

void main() {
  const uint i = thread_id();
  if (i < a.items)
    y[BASE(2) + i] = gated(gate[BASE(0) + i], up[BASE(1) + i]);
}
