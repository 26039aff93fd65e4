/* The register tile that multiplies quantized weights by int8 activations. For one group:
 *
 *   sums[vector][strip] = -zero_point * sum(x[vector])
 *   for each of the group's 8 words of 4 codes
 *     codes[strip] = that word of each row, one row in each lane
 *     for each vector: sums[vector][strip] += dot4(codes[strip], broadcast(word of x[vector]))
 *   totals[vector][strip] += sums * w_scale * x_scale
 *
 * Each lane has its own row, so no horizontal sum is needed. A group's integer sum is exact, and
 * groups are added in column order. That is why every tile size and layout gives the same bits. */
#pragma once

#include "cpu/int8_group.h"

enum {
  TILE_ROWS = TILE_STRIPS * LANES,
  MAX_STRIPS = STREAMS * TILE_STRIPS,
  MAX_VECTORS = 8,
};
_Static_assert(FQ_PANEL_ROWS % TILE_ROWS == 0, "slices come in whole panels");

/* Returns a cursor for one strip of the tile that starts at `row` of the slice. */
INLINE cursor open_strip(const fq_int8_slice *slice, layout layout, int64_t row, int strip) {
  if (layout == IN_PLACE || TILE_STRIPS * LANES < FQ_PANEL_ROWS)
    return open_rows(slice->w, slice->row + row + strip * LANES, layout, ACROSS_ROWS);
  cursor at = open_rows(slice->w, slice->row + row, layout, ACROSS_ROWS);
  at.row_in_panel = strip * LANES; /* a constant, so that the strips can share one base pointer */
  return at;
}

/* One group of each of a tile's strips, already decoded into the scratch buffer. */
typedef struct {
  vu codes[PLANES][4][2][TILE_STRIPS]; /* [plane][word][half][strip] */
  group_scales scales[TILE_STRIPS];
} unpacked_group;

/* The tile's size: how many strips, vectors, groups and parts it accumulates at once. All four
 * are compile-time constants. */
typedef struct {
  int64_t strips, vectors, groups, parts; /* with int fields, Clang for Arm loses the constants */
} tile;

/* The source of a tile's weights: the cursors `at`, or `unpacked` if `at` is null. */
typedef struct {
  const unpacked_group *unpacked;
  const cursor *at;
  layout layout;
  int first_group;
  const group_scales *scales[2];
} tile_weights;

INLINE vu strip_codes(tile_weights w, int strip, int group, int word, int half, int part) {
  if (!w.at)
    return w.unpacked->codes[part % PLANES][word][half][strip % TILE_STRIPS];
  cursor at = at_word(with_constants(w.at[strip], w.layout, ACROSS_ROWS), word);
  return part_codes(decode_codes(at, w.first_group + group), half, part);
}

/* Adds the products of one word of codes to sums[part][group][vector][strip]. */
INLINE void add_word(tile size, tile_weights w, int first_part, int word, int half,
                     const fq_int8_group *x, int64_t x_stride,
                     dot sums[][2][MAX_VECTORS][MAX_STRIPS]) {
  EACH(g, size.groups)
    EACH(p, size.parts) {
      const int part = first_part + p;
      vu code[MAX_STRIPS];
      EACH(s, size.strips) {
        code[s] = strip_codes(w, s, g, word, half, part);
      }
      EACH(v, size.vectors) {
        const int8_t *values = x[v * x_stride + g].values + 16 * half;
        EACH(s, size.strips) {
          sums[p][g][v][s] = dot_add_word(sums[p][g][v][s], code[s], values, word);
        }
      }
    }
}

#define EACH_SUM(size)                                                                             \
  EACH(g, size.groups)                                                                             \
    EACH(v, size.vectors)                                                                          \
      EACH(s, size.strips)

/* Adds `size.groups` groups to totals[vector][strip]. */
INLINE void add_groups(tile size, tile_weights w, const fq_int8_group *x, int64_t x_stride,
                       vf totals[][MAX_STRIPS]) {
  const int rounds = PARTS / size.parts;
  vi int_sums[2][MAX_VECTORS][MAX_STRIPS];
  EACH(part, rounds) {
    dot sums[PARTS][2][MAX_VECTORS][MAX_STRIPS];
    EACH(p, size.parts)
      EACH_SUM(size) {
        sums[p][g][v][s] = dot_begin(initial_sum(&x[v * x_stride + g], part + p));
      }
    EACH(word, 4)
      EACH(half, 2) {
        if (covers_half(part, half))
          add_word(size, w, part, word, half, x, x_stride, sums);
      }
    EACH_SUM(size) {
      EACH(p, size.parts) {
        vi sum = finish_part(sums[p][g][v][s], &w.scales[g][s], part + p);
        int_sums[g][v][s] = part + p == 0 ? sum : int_sums[g][v][s] + sum;
      }
      if (part == rounds - 1)
        totals[v][s] = add_scaled(totals[v][s], to_floats(int_sums[g][v][s]), &w.scales[g][s],
                                  &x[v * x_stride + g]);
    }
    if (part < rounds - 1 && w.layout == PACKED)
      compiler_barrier();
  }
}

/* `add_groups` for one in-place strip and one vector. Here it is cheaper to multiply each row's
 * bytes as they are stored and transpose the sums, than to transpose the bytes first. */
INLINE vf add_group_untransposed(cursor at, int group, const group_scales *scales,
                                 const fq_int8_group *x, vf total) {
  at = with_constants(at, IN_PLACE, ROW_IN_SEGMENT);
  dot rows[PARTS][4];
  EACH(i, 4)
    EACH(part, PARTS) {
      rows[part][i] = dot_in_segments(decode_codes(at_word(at, i), group), x, part);
    }
  vi int_sums = {0};
  EACH(part, PARTS) {
    int_sums += finish_part(dot_reduce(initial_sum(x, part), rows[part]), scales, part);
  }
  return add_scaled(total, to_floats(int_sums), scales, x);
}
