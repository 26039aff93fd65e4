// Matrix products for large batches: y = x @ w.T, or (VARIANT 1) y = x @ w.
//
//   for each tile of TILE_VECTORS x TILE_OUTPUTS:     one workgroup
//     for each 32 steps along the reduction axis (the "depth"):
//       copy the activations, and decode the weights (a piece for each thread), into shared memory
//       accumulate their product
//
// With expert ids, the slots are sorted, so that a tile's all have the same expert.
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
#include "slots.glsl"
#include "tiles.glsl"

OUTPUT(5, float, y);

const bool IS_VECMAT = VARIANT == 1;

const uint X_LOADS = TILE_LEFT * TILE_DEPTH / 4 / WORKGROUP_SIZE; // by each thread, for each tile
uint first_x[X_LOADS];

// An unused place in the batch repeats the first.
void locate_vectors(uint first_place, uint first_slot) {
  EACH(i, X_LOADS) {
    const uint slot = slot_at(first_place + (TID + i * WORKGROUP_SIZE) / 8, a.has_ids != 0);
    first_x[i] = (slot == NO_SLOT ? first_slot : slot) / a.slots_per_vector *
                 (IS_VECMAT ? a.total_rows : a.cols);
  }
}

// For x @ w.T, 32 steps of depth are two pieces, so x is gathered in the pieces' order of columns.
void load_activation_tile(uint first) {
  const uint quad = TID % 8;
  const uint index = IS_VECMAT ? first + 4 * quad : column_of(first / 16 + quad / 4, quad % 4);
  EACH(i, X_LOADS) {
    const vec4 values = load_x4(first_x[i], index, IS_VECMAT ? a.rows : a.cols);
    EACH(k, 4) {
      LEFT(4 * quad + k, (TID + i * WORKGROUP_SIZE) / 8) = values[k];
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

// Decodes piece number `index` of the tile.
void decode_into_tile(int expert_row, uint first_output, uint first, uint index) {
  const uint pieces = IS_VECMAT ? TILE_RIGHT / 16 : 2;
  const uint tile_row = index / pieces, tile_piece = index % pieces;
  const uint row = (IS_VECMAT ? first : first_output) + tile_row;
  const uint piece = (IS_VECMAT ? first_output : first) / 16 + tile_piece;
  const bool is_read = row < a.rows && piece < piece_count() && (!IS_VECMAT || is_needed(tile_row));
  mat4 weights = mat4(0);
  if (is_read)
    weights = weights_of(decode(locate_row(expert_row + int(row)), piece));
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
  const uint vector_tiles = a.items / ceil_div(IS_VECMAT ? a.cols : a.rows, TILE_RIGHT);
  const uint first_place = workgroup_id() % vector_tiles * TILE_LEFT;
  const uint first_output = workgroup_id() / vector_tiles * TILE_RIGHT;
  const uint first_slot = slot_at(first_place, a.has_ids != 0), expert = expert_of(first_slot);
  if (expert >= a.id_count)
    return;
  locate_vectors(first_place, first_slot);

  mat4 sums = mat4(0);
  for (uint first = 0; first < (IS_VECMAT ? a.rows : a.cols); first += TILE_DEPTH) {
    load_activation_tile(first);
    if (IS_VECMAT)
      barrier();
    [[dont_unroll]] for (uint i = TID; i < TILE_RIGHT * TILE_DEPTH / 16; i += WORKGROUP_SIZE)
      decode_into_tile(int(expert) * a.expert_step, first_output, first, i);
    multiply_tiles(sums, false);
  }

  const uint thread_output = first_output + THREAD_RIGHT;
  const uint first =
      IS_VECMAT ? column_of(thread_output / 16, thread_output / 4 % 4) : thread_output;
  const uint end = IS_VECMAT ? a.cols : a.rows, stride = IS_VECMAT ? a.cols : a.total_rows;
  EACH(v, 4) {
    const uint slot = slot_at(first_place + THREAD_LEFT + v, a.has_ids != 0);
    EACH(i, 4) {
      if (slot != NO_SLOT && first + i < end)
        y[BASE(5) + slot * stride + first + i] = sums[i][v];
    }
  }
}
