/* The instruction set `avxvnni`: AVX2 with `vpdpbusd`. scalar.h documents the operations. */
#pragma once

#include "cpu/isa/x86_256.h"

enum {
  TILE_STRIPS = 2,
  TILE_VECTORS = 3, /* with more, the float accumulators would not fit in 16 registers */
  UNPACKED_COLS = 1024,
  STREAM_STRIPS = 2,
  TWO_STREAM_VECTORS = 1,
  PACKED_VECTORS = 4,
  IN_PLACE_VECTORS = 2,
  STREAM_VECTORS = 12,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
  DOT_IS_SIGNED = false,
};

INLINE vi add_products(vi sums, vu codes, vu x) {
  return (vi)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}

INLINE vi add_word_products(vi sums, vu codes, const int8_t *x, int word) {
  return add_products(sums, codes, (vu)broadcast_u32((const uint8_t *)x + 4 * word));
}

#include "cpu/isa/int32_dot.h"
