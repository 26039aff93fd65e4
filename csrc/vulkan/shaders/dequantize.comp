// y = scale * w, or the rows of that which `ids` lists. One thread decodes one piece.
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
  const uint piece = thread_id() % piece_count(), index = thread_id() / piece_count();
  const uint row = a.has_ids != 0 ? ids[BASE(3) + 2 * index] - a.first_id : index;
  if (row >= a.id_count)
    return;
  precise const mat4 values = weights_of(decode(locate_row(int(row)), piece)) * a.scale;
  EACH(i, 4) {
    const uint col = column_of(piece, i);
    STORE4(BASE(4) + index * a.cols, col, values[i])
  }
}
