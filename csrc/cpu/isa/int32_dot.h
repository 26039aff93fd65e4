/* Integer dot products for instruction sets that add four byte products directly into an int32
 * (`vpdpbusd`, `sdot`). int16_dot.h documents the interface. */
#pragma once

enum { DOT_TAKES_BYTES = true };

typedef vi dot;

INLINE dot dot_begin(uint32_t initial) { return (vi)(initial + (vu){0}); }

INLINE dot dot_add(dot sum, vu codes, vu x) { return add_products(sum, codes, x); }

INLINE dot dot_add_word(dot sum, vu codes, const int8_t *x, int word) {
  return add_word_products(sum, codes, x, word);
}

INLINE dot dot_reduce(uint32_t initial, const dot rows[4]) {
  return dot_begin(initial) + segment_sums(rows[0], rows[1], rows[2], rows[3]);
}

INLINE uint32_t dot_negated(dot sum) { return (uint32_t)-sum[0]; }

INLINE vu dot_multiplier(int multiplier) { return (vu)splat_int(multiplier); }

INLINE vu dot_multipliers(vi multipliers) { return (vu)multipliers; }

INLINE vi dot_finish(dot sum, vu multipliers) { return sum * (vi)multipliers; }
