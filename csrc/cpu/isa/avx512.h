/* The instruction set `avx512`: AVX-512 F, BW, DQ and VL without VNNI, as on Skylake servers.
 * scalar.h documents the operations. */
#pragma once

#include "cpu/isa/x86_512.h"

enum {
  TILE_STRIPS = 2,
  TILE_VECTORS = 6,
  UNPACKED_COLS = 512,
  STREAM_STRIPS = 1,
  TWO_STREAM_VECTORS = 4,
  PACKED_VECTORS = 4,
  IN_PLACE_VECTORS = 1,
  STREAM_VECTORS = 12,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
};

#define HAS_PAIR_PRODUCTS
INLINE vu pair_products(vu codes, vu x) {
  return (vu)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
}

INLINE vu in_order(vu sums) {
#ifdef __AVX512F__ /* not when emulated */
  __asm__("" : "+v"(sums));
#endif
  return sums;
}

INLINE vu add_segment_sums(vu sums, vu a, vu b, vu c, vu d) {
  return (vu)((vs)sums + ADD_SEGMENTS(vs, a, b, c, d));
}

INLINE vu duplicate_low_shorts(vu words) {
  return shuffle_bytes(words, lane_numbers() % 4 * 0x04040404 + 0x01000100);
}

INLINE vi add_short_pairs(vu sums, vu multipliers) {
  return (vi)_mm512_madd_epi16((__m512i)sums, (__m512i)multipliers);
}

#include "cpu/isa/int16_dot.h"
