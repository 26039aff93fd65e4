/* The instruction set `i8mm`: Arm64 with `smmla`, as in Apple's M2 and Graviton 3. Only the
 * tiled kernel uses `smmla`; the others use `sdot`. */
#pragma once

#define HAS_MATRIX_PRODUCT
#include "cpu/isa/arm64_sdot.h"

enum {
  TILE_STRIPS = 4,
  TILE_VECTORS = 4,
  UNPACKED_COLS = 1024,
  STREAM_STRIPS = 4,
  TWO_STREAM_VECTORS = 0,
  PACKED_VECTORS = 2,
  IN_PLACE_VECTORS = 4,
  STREAM_VECTORS = 4,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
};

/* Each operand is a 2 x 8 matrix of bytes. Lane 2i + j gains dot(row i of x, row j of codes). */
INLINE vi add_matrix_product(vi sums, vu x, vu codes) {
  return (vi)vmmlaq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)codes);
}
