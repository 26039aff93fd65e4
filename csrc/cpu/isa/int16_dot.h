/* Integer dot products for instruction sets that accumulate in int16, as `pmaddubsw` does. This
 * file also documents the `dot` interface, which int32_dot.h and neon.h implement too.
 *
 * In each step, every lane multiplies 4 unsigned codes by 4 activations and adds them into two
 * int16 accumulators. These start at -zero_point * sum(x) and may wrap around in between: only
 * the final value has to fit. After 8 steps of 5-bit codes or 4 steps of 6-bit codes, that value
 * lies in [-32512, 32768], so the accumulators hold the negated sum, which fits an int16.
 *
 * 8-bit codes are summed as two nibbles. That costs the same as moving the weights' signs to the
 * activations with `psignb`, and unlike that method it is exact for -128. */
#pragma once

enum {
  DOT_TAKES_BYTES = false, /* whether `dot_add` accepts 8-bit codes */
  DOT_IS_SIGNED = false,   /* whether `dot_add` treats codes as signed */
};

typedef vu dot; /* the accumulator of LANES dot products */

/* x86 defines `pair_products`, which is `pmaddubsw`, and `in_order`, which stops GCC from
 * reassociating a chain of sums. That would spill. */
#ifdef HAS_PAIR_PRODUCTS
INLINE vu subtract_products(vu sums, vu codes, vu x) {
  return in_order((vu)((vs)sums - (vs)pair_products(codes, x)));
}
#endif

INLINE dot dot_begin(uint32_t initial) { return initial + (vu){0}; }

/* Each lane adds the dot product of its 4 codes and its 4 activations. */
INLINE dot dot_add(dot sum, vu codes, vu x) { return subtract_products(sum, codes, x); }

/* The same, but every lane uses the same word of the 16 activations at `x`. */
INLINE dot dot_add_word(dot sum, vu codes, const int8_t *x, int word) {
  return dot_add(sum, codes, load_u32(x + 4 * word) + (vu){0});
}

/* Horizontal sums: lane 4s + i of the result is `initial` plus the sum of segment s of rows[i]. */
INLINE dot dot_reduce(uint32_t initial, const dot rows[4]) {
  return add_segment_sums(dot_begin(initial), rows[0], rows[1], rows[2], rows[3]);
}

/* The value for `dot_begin` that equals minus the first lane of `sum`. */
INLINE uint32_t dot_negated(dot sum) { return (-sum[0] & 0xffff) | -(sum[0] >> 16) << 16; }

/* Converts a small constant, or one for each lane, to the form that `dot_finish` multiplies by. */
INLINE vu dot_multiplier(int multiplier) { return (uint16_t)-multiplier * 0x10001u + (vu){0}; }
INLINE vu dot_multipliers(vi multipliers) { return duplicate_low_shorts((vu)-multipliers); }

/* Returns each lane's sum as an int32, times its multiplier. */
INLINE vi dot_finish(dot sum, vu multipliers) { return add_short_pairs(sum, multipliers); }

#ifdef HAS_PAIR_PRODUCTS
/* `dot_add` for a sum that is not negated. From zero, its first step needs no addition. */
INLINE dot positive_dot_add(dot sum, vu codes, vu x) {
  return in_order((vu)((vs)sum + (vs)pair_products(codes, x)));
}

/* These accumulators hold one int32 in each lane. They take 8-bit codes, but the two products of
 * each pair must fit an int16 together. */
INLINE dot wide_dot_add(dot sum, vu codes, vu x) {
  return in_order(sum + (vu)add_short_pairs(pair_products(codes, x), 0x10001 + (vu){0}));
}

INLINE dot wide_dot_reduce(uint32_t initial, const dot rows[4]) {
  return initial + (vu)segment_sums((vi)rows[0], (vi)rows[1], (vi)rows[2], (vi)rows[3]);
}
#endif
