/* Int8 products with many vectors. These are limited by arithmetic, so weights are unpacked once
 * into a scratch buffer in L1, and every vector uses them from there.
 *
 *   for each range of UNPACKED_BLOCKS blocks (512 or 1024 columns)
 *     for each TILE_ROWS rows
 *       unpack their codes to one byte each, and their scales to floats
 *       for each TILE_VECTORS vectors
 *         for each group: sums[vector][row] += scaled dot(codes, x)          (int8_tile.h)
 */
#pragma once

#include "cpu/int8_tile.h"

#ifdef HAS_LANE_PRODUCTS
#include "cpu/int8_arm_tile.h"
#else
INLINE void arrange_words(vu words[4], int group) {}

INLINE void add_unpacked_group(const unpacked_group *w, const fq_int8_group *x, int64_t x_stride,
                               int vectors, vf totals[][MAX_STRIPS]) {
  add_groups((tile){TILE_STRIPS, vectors, 1, 1},
             (tile_weights){w, .layout = PACKED, .scales = {w->scales}}, x, x_stride, totals);
}
#endif

enum { UNPACKED_BLOCKS = 1024 / PLANES / BLOCK_WEIGHTS };
_Static_assert(UNPACKED_BLOCKS * BLOCK_GROUPS * sizeof(unpacked_group) <= FQ_UNPACKED_BYTES,
               "the unpacked groups must fit the scratch buffer");

INLINE void unpack(const fq_int8_slice *slice, layout layout, int64_t row, int64_t first,
                   int64_t end) {
  for (int s = 0; s < TILE_STRIPS; s++) {
    unpacked_group *restrict to = slice->unpacked;
    cursor at = open_strip(slice, layout, row, s);
    group_scales scales = {0};
    for (at.block = first; at.block < end; at.block++, to += BLOCK_GROUPS) {
      EACH(group, BLOCK_GROUPS) {
        if (starts_scale(at))
          scales = decode_group_scales(at, group);
        to[group].scales[s] = scales;
      }
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
        codes words[4]; /* read all four before storing any, so that they share one transposition */
        EACH(i, 4) {
          words[i] = decode_codes(at_word(at, i), group);
        }
        EACH(half, 2)
          EACH(plane, PLANES) {
            vu arranged[4];
            EACH(i, 4) {
              arranged[i] = part_codes(words[i], half, plane);
            }
            arrange_words(arranged, group);
            EACH(i, 4) {
              to[group].codes[plane][i][half][s] = arranged[i];
            }
          }
      }
    }
  }
}

/* Prefetches the next slice's weights during the arithmetic, at most two cache lines for each
 * group. */
typedef struct {
  uintptr_t address, step;
} prefetch_stream;

INLINE void unpacked_tile(const unpacked_group *unpacked, int64_t groups, const fq_int8_group *x,
                          int64_t x_stride, int vectors, float *sums, int64_t sums_stride,
                          prefetch_stream *ahead) {
  vf totals[MAX_VECTORS][MAX_STRIPS];
  EACH(v, vectors) {
    EACH(s, TILE_STRIPS) {
      totals[v][s] = load(sums + v * sums_stride + s * LANES);
    }
  }
  for (const unpacked_group *end = unpacked + groups; unpacked < end; unpacked++, x++) {
    prefetch(ahead->address, 128);
    ahead->address += ahead->step;
    add_unpacked_group(unpacked, x, x_stride, vectors, totals);
  }
  EACH(v, vectors) {
    EACH(s, TILE_STRIPS) {
      store(sums + v * sums_stride + s * LANES, totals[v][s]);
    }
  }
}

static void multiply_tiled(const fq_int8_slice *slice) {
  const fq_matrix *w = slice->w;
  const int64_t blocks = w->cols / BLOCK_WEIGHTS, x_stride = blocks * BLOCK_GROUPS;
  const int64_t tiles = fq_ceil_div(slice->vectors, TILE_VECTORS);
  prefetch_stream ahead = {
      (uintptr_t)w->data + (uintptr_t)((w->first_row + slice->row + slice->rows) * w->row_bytes),
      (uintptr_t)fq_min(128, fq_ceil_div(TILE_ROWS * BLOCK_BYTES, BLOCK_GROUPS * tiles))};

  for (int64_t v = 0; v < slice->vectors; v++)
    memset(slice->sums + v * slice->sums_stride, 0, (size_t)slice->rows * sizeof(float));
  for (int64_t first = 0; first < blocks; first += UNPACKED_BLOCKS) {
    int64_t end = fq_min(first + UNPACKED_BLOCKS, blocks);
    for (int64_t row = 0; row < slice->rows; row += TILE_ROWS) {
      if (w->packed)
        unpack(slice, PACKED, row, first, end);
      else
        unpack(slice, IN_PLACE, row, first, end);
      for (int64_t v = 0, count; v < slice->vectors; v += count) {
        count = next_tile_size(slice->vectors - v, TILE_VECTORS);
        WITH_CONSTANT(n, count, TILE_VECTORS,
                      unpacked_tile(slice->unpacked, (end - first) * BLOCK_GROUPS,
                                    slice->x + v * x_stride + first * BLOCK_GROUPS, x_stride, n,
                                    slice->sums + v * slice->sums_stride + row, slice->sums_stride,
                                    &ahead))
      }
    }
  }
}
