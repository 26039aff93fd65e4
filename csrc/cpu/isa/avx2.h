/* The instruction set `avx2`: AVX2, FMA and F16C. scalar.h documents the operations. */
#pragma once

#include "cpu/isa/x86_256.h"

enum {
  TILE_STRIPS = 2,
  TILE_VECTORS = 4,
  UNPACKED_COLS = 1024,
  STREAM_STRIPS = 2,
  TWO_STREAM_VECTORS = 2,
  PACKED_VECTORS = 4,
  IN_PLACE_VECTORS = 2,
  STREAM_VECTORS = 12,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 384,
  PREFETCH_LEVEL = 1,
};

#define HAS_PAIR_PRODUCTS
INLINE vu pair_products(vu codes, vu x) {
  return (vu)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
}

INLINE vu in_order(vu sums) {
  __asm__("" : "+x"(sums));
  return sums;
}

INLINE __m256i add_word_halves(vu a, vu b) {
  return _mm256_add_epi16(_mm256_unpacklo_epi32((__m256i)a, (__m256i)b),
                          _mm256_unpackhi_epi32((__m256i)a, (__m256i)b));
}

INLINE vu add_segment_sums(vu sums, vu a, vu b, vu c, vu d) {
  __m256i ab = add_word_halves(a, b), cd = add_word_halves(c, d);
  __m256i all = _mm256_add_epi16(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
  return (vu)_mm256_add_epi16((__m256i)sums, all);
}

INLINE vu duplicate_low_shorts(vu words) {
  return shuffle_bytes(words, (vu){0, 1, 2, 3, 0, 1, 2, 3} * 0x04040404 + 0x01000100);
}

INLINE vi add_short_pairs(vu sums, vu multipliers) {
  return (vi)_mm256_madd_epi16((__m256i)sums, (__m256i)multipliers);
}

#include "cpu/isa/int16_dot.h"
