// Matrix products for large batches: y = x @ w.T, or (VARIANT 1) y = x @ w.
//
//   for each tile of 32 vectors x 64 outputs:     one workgroup
//     for each 32 steps along the reduction axis (the "depth"):
//       copy the activations, and decode the weights (a piece for each thread), into shared memory
//       accumulate their product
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

// For x @ w.T, 32 steps of depth are two pieces, so x is gathered in the pieces' order of columns.
void load_activation_tile(uint first_vector, uint first) {
  const uint quad = TID % 8, stride = IS_VECMAT ? a.total_rows : a.cols;
  const uint index = IS_VECMAT ? first + 4 * quad : column_of(first / 16 + quad / 4, quad % 4);
  EACH(i, 2) {
    const uint vector = TID / 8 + 16 * i;
    const vec4 values = load_x4(min(first_vector + vector, a.vectors - 1) * stride, index,
                                IS_VECMAT ? a.rows : a.cols);
    EACH(k, 4) {
      LEFT(4 * quad + k, vector) = values[k];
    }
  }
}

// With `skips_zeros`, a row is not read if all the tile's vectors multiply it by zero.
bool is_needed(uint depth) {
  bool found = a.skips_zeros == 0;
  for (uint vector = 0; vector < TILE_LEFT && !found; vector++)
    found = LEFT(depth, vector) != 0;
  return found;
}

void decode_weight_tile(uint first_output, uint first) {
  const uint pieces = IS_VECMAT ? 4 : 2, tile_row = TID / pieces, tile_piece = TID % pieces;
  const uint row = (IS_VECMAT ? first : first_output) + tile_row;
  const uint piece = (IS_VECMAT ? first_output : first) / 16 + tile_piece;
  bool is_read = row < a.rows && piece < piece_count();
  if (IS_VECMAT) {
    barrier();
    is_read = is_read && is_needed(tile_row);
  }
  mat4 weights = mat4(0);
  if (is_read)
    weights = weights_of(decode(locate_row(int(row)), piece));
  EACH(i, 16) {
    if (IS_VECMAT)
      RIGHT(tile_row, 16 * tile_piece + i) = weights[i / 4][i % 4];
    else
      RIGHT(16 * tile_piece + i, tile_row) = weights[i / 4][i % 4];
  }
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  // Consecutive workgroups read the same weights, which are then likely to be in cache.
  const uint vector_tiles = ceil_div(a.vectors, TILE_LEFT);
  const uint first_vector = workgroup_id() % vector_tiles * TILE_LEFT;
  const uint first_output = workgroup_id() / vector_tiles * TILE_RIGHT;

  mat4 sums = mat4(0);
  for (uint first = 0; first < (IS_VECMAT ? a.rows : a.cols); first += TILE_DEPTH) {
    load_activation_tile(first_vector, first);
    decode_weight_tile(first_output, first);
    multiply_tiles(sums, false);
  }

  const uint thread_output = first_output + THREAD_RIGHT;
  const uint first =
      IS_VECMAT ? column_of(thread_output / 16, thread_output / 4 % 4) : thread_output;
  const uint end = IS_VECMAT ? a.cols : a.rows, stride = IS_VECMAT ? a.cols : a.total_rows;
  EACH(v, 4) {
    const uint vector = first_vector + THREAD_LEFT + v;
    EACH(i, 4) {
      if (vector < a.vectors && first + i < end)
        y[BASE(4) + vector * stride + first + i] = sums[i][v];
    }
  }
}
