// Products with many vectors: y = x @ w.T, or x @ w. A workgroup computes 32 vectors by 64 outputs,
// and each of its threads decodes one piece of every tile of weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "arguments.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  PRODUCT_FIELDS;
} a;

#include "activations.glsl"
#include "formats.glsl"
#include "tiles.glsl"

OUTPUT(4, float, y);

const bool IS_VECMAT = VARIANT == 1;

// In x @ w.T the depth runs along two pieces, in their own order of columns.
void stage_vectors(uint first_vector, uint first) {
  const uint quad = WORKER % 8, stride = IS_VECMAT ? a.all_rows : a.cols;
  const uint index = IS_VECMAT ? first + 4 * quad : column_of(first / 16 + quad / 4, quad % 4);
  EACH(i, 2) {
    const uint vector = WORKER / 8 + 16 * i;
    const vec4 values = load_quad(min(first_vector + vector, a.vectors - 1) * stride, index,
                                  IS_VECMAT ? a.rows : a.cols);
    EACH(k, 4) {
      LEFT(4 * quad + k, vector) = values[k];
    }
  }
}

// A row that these vectors all skip is not read.
bool is_needed(uint depth) {
  bool found = a.skips_zeros == 0;
  for (uint vector = 0; vector < LEFTS && !found; vector++)
    found = LEFT(depth, vector) != 0;
  return found;
}

void stage_weights(uint first_output, uint first) {
  const uint pieces = IS_VECMAT ? 4 : 2, own_row = WORKER / pieces, own_piece = WORKER % pieces;
  const uint row = (IS_VECMAT ? first : first_output) + own_row;
  const uint piece = (IS_VECMAT ? first_output : first) / 16 + own_piece;
  bool is_read = row < a.rows && piece < piece_count();
  if (IS_VECMAT) {
    barrier();
    is_read = is_read && is_needed(own_row);
  }
  mat4 weights = mat4(0);
  if (is_read)
    weights = weights_of(decode(open_row(int(row)), piece));
  EACH(i, 16) {
    if (IS_VECMAT)
      RIGHT(own_row, 16 * own_piece + i) = weights[i / 4][i % 4];
    else
      RIGHT(16 * own_piece + i, own_row) = weights[i / 4][i % 4];
  }
}

void main() {
  if (group_id() >= a.items)
    return;
  const uint across = ceil_div(a.vectors, LEFTS); // neighbours share their weights
  const uint first_vector = group_id() % across * LEFTS, first_output = group_id() / across * RIGHTS;

  mat4 sums = mat4(0);
  for (uint first = 0; first < (IS_VECMAT ? a.rows : a.cols); first += DEPTH) {
    stage_vectors(first_vector, first);
    stage_weights(first_output, first);
    multiply_tiles(sums, false);
  }

  const uint own = first_output + OWN_RIGHT;
  const uint first = IS_VECMAT ? column_of(own / 16, own / 4 % 4) : own;
  const uint end = IS_VECMAT ? a.cols : a.rows, stride = IS_VECMAT ? a.cols : a.all_rows;
  EACH(v, 4) {
    const uint vector = first_vector + OWN_LEFT + v;
    EACH(i, 4) {
      if (vector < a.vectors && first + i < end)
        y[BASE(4) + vector * stride + first + i] = sums[i][v];
    }
  }
}
