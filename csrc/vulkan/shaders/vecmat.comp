// y = x @ w for a few vectors. The rows are split into parts, and one thread sums one piece's
// columns over one part, so neighbouring threads read neighbouring bytes. y is (parts, vectors,
// cols), for sum_parts.comp.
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
OUTPUT(5, float, y);

void main() {
  if (thread_id() >= a.items)
    return;
  const uint piece = thread_id() % piece_count(), result = thread_id() / piece_count();
  const uint first = result / a.vectors * a.rows_per_part,
             end = min(first + a.rows_per_part, a.rows);
  const uint first_x = BASE(3) + result % a.vectors * a.total_rows;

  mat4 sums = mat4(0);
  for (uint row = first; row < end; row++) {
    const float factor = x[first_x + row];
    if (a.skips_zeros == 0 || factor != 0)
      sums += factor * weights_of(decode(locate_row(int(row)), piece));
  }
  EACH(i, 4) {
    const uint col = column_of(piece, i);
    STORE4(BASE(5) + result * a.cols, col, sums[i])
  }
}
