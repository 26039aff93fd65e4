/* The instruction set `dotprod`: Arm64 with `sdot`, as in Apple's M1 and Graviton 2. */
#pragma once

#include "cpu/isa/arm64_sdot.h"

enum {
  TILE_STRIPS = 4,
  TILE_VECTORS = 3,
  PACKED_VECTORS = 2,
  IN_PLACE_VECTORS = 6,
  STREAM_VECTORS = 6,
};
