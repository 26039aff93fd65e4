// RoPE. One thread rotates one pair.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint heads, first_row; // x holds the rows from `first_row` on
  uint pairs, position_per_row, has_factors, interleaved;
} a;
INPUT(0, float, x);
INPUT(1, uint, positions);
INPUT(2, float, frequencies);
INPUT(3, float, factors);
OUTPUT(4, float, y);

#define POSITION_WORD(i) positions[BASE(1) + (i)]
#define FREQUENCY(i) frequencies[BASE(2) + (i)]
#define FACTOR(i) factors[BASE(3) + (i)]

#include "rotation.glsl"

void main() {
  if (thread_id() >= a.items)
    return;
  const uint pair = thread_id() % a.pairs, head = thread_id() / a.pairs;
  const uvec2 at = head * 2 * a.pairs + uvec2(place_of(pair, 0), place_of(pair, 1));
  const uint row = a.first_row + head / a.heads;
  const vec2 values = rotate_pair(vec2(x[BASE(0) + at.x], x[BASE(0) + at.y]), row, pair);
  y[BASE(4) + at.x] = values.x;
  y[BASE(4) + at.y] = values.y;
}
