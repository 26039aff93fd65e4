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
  PREFETCH_LEVEL = 1,
};

/* Stops GCC from reassociating a chain of sums, which spills. */
INLINE vu in_order(vu sums) {
#ifdef __AVX512F__ /* not when emulated */
  __asm__("" : "+v"(sums));
#endif
  return sums;
}

INLINE vu subtract_products(vu sums, vu codes, vu x) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
  return in_order((vu)_mm512_sub_epi16((__m512i)sums, pairs));
}

#define HAS_WIDE_DOT
INLINE vu add_wide_products(vu sums, vu codes, vu x) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
  return in_order(sums + (vu)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

INLINE vu add_segment_sums(vu sums, vu a, vu b, vu c, vu d) {
  typedef uint16_t shorts __attribute__((vector_size(64)));
  return (vu)((shorts)sums + ADD_SEGMENTS(shorts, a, b, c, d));
}

INLINE vu duplicate_low_shorts(vu words) {
  return shuffle_bytes(words, lane_numbers() % 4 * 0x04040404 + 0x01000100);
}

INLINE vi add_short_pairs(vu sums, vu multipliers) {
  return (vi)_mm512_madd_epi16((__m512i)sums, (__m512i)multipliers);
}

#include "cpu/isa/int16_dot.h"
