// Copies one input of a concatenation into its columns of y. One thread copies one element.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, y_cols;
} a;
INPUT(0, uint, x);
OUTPUT(1, uint, y);

void main() {
  const uint i = thread_id();
  if (i < a.items)
    y[BASE(1) + i / a.cols * a.y_cols + i % a.cols] = x[BASE(0) + i];
}
