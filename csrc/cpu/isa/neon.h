/* The instruction set `neon`: baseline Arm64, which has no dot product instruction. int16_dot.h
 * documents the `dot` interface.
 *
 * Each of a lane's four bytes has its own int16 accumulator. That is enough for 8 steps of 5-bit
 * codes, or 4 steps of 6-bit codes. */
#pragma once

#include "cpu/isa/arm64.h"

enum {
  TILE_STRIPS = 2,
  TILE_VECTORS = 2,
  UNPACKED_COLS = 1024,
  STREAM_STRIPS = 2,
  TWO_STREAM_VECTORS = 0,
  PACKED_VECTORS = 2,
  IN_PLACE_VECTORS = 4,
  STREAM_VECTORS = 4,
  PANEL_AHEAD_BYTES = 1024,
  BLOCK_AHEAD_BYTES = 512,
  ROW_AHEAD_BYTES = 384,
  FOUR_AHEAD_BYTES = 0,
  PREFETCH_LEVEL = 1,
  DOT_TAKES_BYTES = false,
};

typedef struct {
  int16x8_t first, second; /* the int16 accumulators of lanes 0-1 and lanes 2-3 */
  vi wide;
} dot;

INLINE dot dot_begin(uint32_t initial) { return (dot){.wide = (vi)(initial + (vu){0})}; }

INLINE dot dot_add(dot sum, vu codes, vu x) {
  sum.first = vmlal_s8(sum.first, vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
  sum.second = vmlal_high_s8(sum.second, (int8x16_t)codes, (int8x16_t)x);
  return sum;
}

INLINE dot dot_add_word(dot sum, vu codes, const int8_t *x, int word) {
  return dot_add(sum, codes, load_u32(x + 4 * word) + (vu){0});
}

INLINE vi total_of(dot sum) {
  return sum.wide + (vi)vpaddq_s32(vpaddlq_s16(sum.first), vpaddlq_s16(sum.second));
}

/* A cheaper `total_of` for callers that add up all four lanes. It leaves out `sum.wide`. */
INLINE vi unordered_total_of(dot sum) {
  return (vi)vpadalq_s16(vpaddlq_s16(sum.first), sum.second);
}

/* The accumulators in `rows` must have started at zero. */
INLINE dot dot_reduce(uint32_t initial, const dot rows[4]) {
  dot sum = dot_begin(initial);
  sum.wide += segment_sums(unordered_total_of(rows[0]), unordered_total_of(rows[1]),
                           unordered_total_of(rows[2]), unordered_total_of(rows[3]));
  return sum;
}

INLINE uint32_t dot_negated(dot sum) { return (uint32_t)-total_of(sum)[0]; }

INLINE vu dot_multiplier(int multiplier) { return (vu)splat_int(multiplier); }

INLINE vu dot_multipliers(vi multipliers) { return (vu)multipliers; }

INLINE vi dot_finish(dot sum, vu multipliers) { return total_of(sum) * (vi)multipliers; }
