// A thread for each piece of each vector's result, over one part of the rows, so that neighbours
// read neighbouring bytes. y is (parts, vectors, cols).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "arguments.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  PRODUCT_FIELDS;
} a;

#include "formats.glsl"
#include "results.glsl"

INPUT(3, float, x);
OUTPUT(4, float, y);

void main() {
  if (thread_id() >= a.items)
    return;
  const uint piece = thread_id() % piece_count(), result = thread_id() / piece_count();
  const uint first = result / a.vectors * a.rows_in_part, end = min(first + a.rows_in_part, a.rows);
  const uint first_x = BASE(3) + result % a.vectors * a.all_rows;

  mat4 sums = mat4(0);
  for (uint row = first; row < end; row++) {
    const float factor = x[first_x + row];
    if (a.skips_zeros == 0 || factor != 0)
      sums += factor * weights_of(decode(open_row(int(row)), piece));
  }
  EACH(i, 4) {
    const uint col = column_of(piece, i);
    STORE_QUAD(BASE(4) + result * a.cols, col, sums[i])
  }
}
