/* The instruction set `avx512vnni`: AVX-512 F, BW, DQ, VL and VNNI. scalar.h documents the
 * operations. */
#pragma once

#include "cpu/isa/x86_512.h"

enum {
  TILE_STRIPS = 2,
  TILE_VECTORS = 6,
  UNPACKED_COLS = 512,
  STREAM_STRIPS = 1,
  TWO_STREAM_VECTORS = 6,
  PACKED_VECTORS = 6,
  IN_PLACE_VECTORS = 1,
  STREAM_VECTORS = 18,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
  DOT_IS_SIGNED = false,
};

INLINE vi add_products(vi sums, vu codes, vu x) {
  return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}

INLINE vi add_word_products(vi sums, vu codes, const int8_t *x, int word) {
  return add_products(sums, codes, load_u32(x + 4 * word) + (vu){0});
}

#include "cpu/isa/int32_dot.h"
