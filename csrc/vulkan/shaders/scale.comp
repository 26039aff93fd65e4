// y = x * factor
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  float factor;
} a;
INPUT(0, float, x);
OUTPUT(1, float, y);

void main() {
  const uint i = thread_id();
  if (i < a.items)
    y[BASE(1) + i] = x[BASE(0) + i] * a.factor;
}
