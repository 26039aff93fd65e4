// Adds a row to each row of x, or multiplies by it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, multiplies;
} a;
INPUT(0, float, x);
INPUT(1, float, row);
OUTPUT(2, float, y);

void main() {
  const uint i = thread_id();
  if (i >= a.items)
    return;
  const float left = x[BASE(0) + i], right = row[BASE(1) + i % a.cols];
  y[BASE(2) + i] = a.multiplies != 0 ? left * right : left + right;
}
