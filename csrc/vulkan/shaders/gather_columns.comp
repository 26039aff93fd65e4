// y[r][j] = x[r][columns[j]], or 0 if that is outside the row. One thread copies one element.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint x_cols, y_cols;
} a;
INPUT(0, uint, x);
INPUT(1, uint, columns);
OUTPUT(2, uint, y);

void main() {
  const uint i = thread_id();
  if (i >= a.items)
    return;
  const uint column = columns[BASE(1) + i % a.y_cols];
  y[BASE(2) + i] = column < a.x_cols ? x[BASE(0) + i / a.y_cols * a.x_cols + column] : 0;
}
