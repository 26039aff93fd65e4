// y = scale * w, or the rows of that which `ids` lists. One thread stores a quarter of a
// piece, so that a single row is work for many threads.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "arguments.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint has_ids;
  MATRIX;
  float scale;
} a;

#include "formats.glsl"
#include "results.glsl"

INPUT(3, uint, ids);
OUTPUT(4, float, y);

void main() {
  if (thread_id() >= a.items)
    return;
  const uint quarter = thread_id() % 4, piece = thread_id() / 4 % piece_count();
  const uint index = thread_id() / 4 / piece_count();
  const uint row = a.has_ids != 0 ? ids[BASE(3) + 2 * index] - a.first_id : index;
  if (row >= a.id_count)
    return;
  precise const mat4 values = weights_of(decode(locate_row(int(row)), piece)) * a.scale;
  const vec4 four = quarter < 2 ? values[0] : values[2], next = quarter < 2 ? values[1] : values[3];
  const uint col = column_of(piece, quarter);
  STORE4(BASE(4) + index * a.cols, col, quarter % 2 == 0 ? four : next)
}
