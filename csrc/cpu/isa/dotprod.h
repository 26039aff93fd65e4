/* The instruction set `dotprod`: Arm64 with `sdot`, as in Apple's M1 and Graviton 2. */
#pragma once

#include "cpu/isa/arm64_sdot.h"

enum {
  TILE_STRIPS = 4,
  TILE_VECTORS = 3,
  UNPACKED_COLS = 1024,
  STREAM_STRIPS = 4,
  TWO_STREAM_VECTORS = 0,
  PACKED_VECTORS = 2,
  IN_PLACE_VECTORS = 6,
  STREAM_VECTORS = 6,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
};
