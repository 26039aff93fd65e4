/* Integer dot products with Arm's `sdot`, which multiplies signed bytes. */
#pragma once

#include "cpu/isa/arm64.h"

INLINE vi add_products(vi sums, vu codes, vu x) {
  return (vi)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x);
}

#define HAS_LANE_PRODUCTS

/* Multiplies every lane of `codes` by the same word of `x`. */
INLINE vi add_lane_products(vi sums, vu codes, vu x, int word) {
  int32x4_t from = (int32x4_t)sums;
  int8x16_t weights = (int8x16_t)codes, words = (int8x16_t)x;
  return (vi)(word == 0   ? vdotq_laneq_s32(from, weights, words, 0)
              : word == 1 ? vdotq_laneq_s32(from, weights, words, 1)
              : word == 2 ? vdotq_laneq_s32(from, weights, words, 2)
                          : vdotq_laneq_s32(from, weights, words, 3));
}

/* Subtracts the zero point while unpacking. The codes are then signed, and the accumulators need
 * no correction. For `smmla`, words[2k] then becomes 8 bytes from each of the strip's first two
 * rows, and words[2k + 1] the same from its last two rows. */
INLINE void arrange_words(vu words[4], int zero_point) {
  EACH(i, 4) {
    words[i] = (vu)((vb)words[i] - (uint8_t)zero_point);
  }
#ifdef HAS_MATRIX_PRODUCT
  EACH(k, 2) {
    vu first = zip_words(words[2 * k], words[2 * k + 1], 0);
    words[2 * k + 1] = zip_words(words[2 * k], words[2 * k + 1], 1);
    words[2 * k] = first;
  }
#endif
}

INLINE vi add_word_products(vi sums, vu codes, const int8_t *x, int word) {
  return add_lane_products(sums, codes, broadcast_bytes(x), word);
}

#include "cpu/isa/int32_dot.h"
