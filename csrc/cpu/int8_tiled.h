/* Int8 products with many vectors. These are limited by arithmetic, so weights are unpacked once
 * into a scratch buffer in L1, and every vector uses them from there. Only the unpacking
 * (int8_unpack.h) is compiled for each format.
 *
 *   for each band of rows, prefetching the next band throughout
 *     for each UNPACKED_COLS columns
 *       for each TILE_ROWS rows
 *         unpack their codes to one byte each, and their scales to floats
 *         for each TILE_VECTORS vectors
 *           for each group: sums[vector][row] += scaled dot(codes, x)        (int8_tile.h)
 */
#pragma once

#include <stdlib.h>

#include "cpu/int8_group.h"

enum {
  TILE_ROWS = TILE_STRIPS * LANES,
  MAX_STRIPS = TILE_STRIPS,
  MAX_VECTORS = TILE_VECTORS,
  TOTALS_IN_REGISTERS = 6,
  /* Activations up to this size stay in L2 however often they are read. */
  CACHED_ACTIVATION_BYTES = 128 << 10,
  MAX_STEP_BYTES = 512, /* of prefetching; rows that lie far apart would ask for more */
};
_Static_assert((int)TILE_ROWS <= (int)FQ_MAX_TILE_ROWS, "raise FQ_MAX_TILE_ROWS");
_Static_assert((int)UNPACKED_COLS <= (int)FQ_REPACKED_COLS, "raise FQ_REPACKED_COLS");
_Static_assert(UNPACKED_COLS % (MAX_PLANES * FQ_MAX_BLOCK) == 0, "ranges hold whole blocks");
_Static_assert(UNPACKED_COLS / FQ_GROUP * sizeof(unpacked_group) <= FQ_UNPACKED_BYTES,
               "the unpacked groups must fit the scratch buffer");

#ifdef HAS_LANE_PRODUCTS
#include "cpu/int8_arm_tile.h"
#else
typedef const unpacked_group *tile_weights;

INLINE vu strip_codes(tile_weights w, int strip, int group, int word, int half, int plane) {
  return (vu)keep_in_register((vf)w->codes[plane % MAX_PLANES][word][half][strip]);
}

INLINE const part_scales *strip_scales(tile_weights w, int strip, int group, int part) {
  return &w->scales[part][strip];
}

INLINE bool reloads_between_parts(tile_weights w) { return true; }

#include "cpu/int8_tile.h"

INLINE void add_unpacked_group(int kind, const unpacked_group *w, const fq_int8_group *x,
                               int64_t x_stride, int vectors, vf totals[][MAX_STRIPS]) {
  add_groups((tile){kind, TILE_STRIPS, vectors, 1, 1}, w, x, x_stride, totals);
}
#endif

/* TILE_ROWS unpacked rows, and what they are multiplied by. */
typedef struct {
  const unpacked_group *unpacked;
  int64_t groups;
  const fq_int8_group *x;
  int64_t x_stride, vectors;
  float *sums;
  int64_t sums_stride;
  bool is_first; /* whether the sums start from zero */
} unpacked_product;

INLINE void unpacked_tile(int kind, const unpacked_product *p, int64_t first, int vectors,
                          fq_prefetcher *ahead) {
  const int64_t x_stride = p->x_stride, sums_stride = p->sums_stride;
  const fq_int8_group *x = p->x + first * x_stride;
  float *sums = p->sums + first * sums_stride;
  vf totals[MAX_VECTORS][MAX_STRIPS];
  EACH(v, vectors)
    EACH(s, TILE_STRIPS) {
      totals[v][s] = p->is_first ? (vf){0} : load(sums + v * sums_stride + s * LANES);
    }
  const unpacked_group *w = p->unpacked, *end = w + p->groups;
  do {
    prefetch_step(ahead);
    add_unpacked_group(kind, w, x++, x_stride, vectors, totals);
  } while (++w < end);
  EACH(v, vectors)
    EACH(s, TILE_STRIPS) {
      store(sums + v * sums_stride + s * LANES, totals[v][s]);
    }
}

INLINE void multiply_unpacked(int kind, const unpacked_product *p, fq_prefetcher *prefetcher) {
  fq_prefetcher ahead = *prefetcher;
  for (int64_t v = 0, count; v < p->vectors; v += count) {
    count = next_tile_size(p->vectors - v, TILE_VECTORS);
    WITH_CONSTANT(n, count, TILE_VECTORS, unpacked_tile(kind, p, v, n, &ahead))
  }
  prefetcher->address = ahead.address;
}

typedef void unpacked_kernel(const unpacked_product *, fq_prefetcher *);

/* Spreads the prefetching of `rows` rows evenly over the work on as many. */
INLINE fq_prefetcher plan_prefetching(const fq_int8_slice *slice, int64_t row, int64_t rows) {
  const fq_matrix *w = slice->w;
  const int64_t steps_per_group = TILE_STRIPS + fq_ceil_div(slice->vectors, TILE_VECTORS);
  const int64_t steps = fq_ceil_div(rows, TILE_ROWS) * (w->cols / FQ_GROUP) * steps_per_group;
  return (fq_prefetcher){
      (uintptr_t)w->data + (uintptr_t)((w->first_row + row) * w->row_bytes),
      (uintptr_t)fq_min(fq_ceil_div(rows * llabs(w->row_bytes), steps), MAX_STEP_BYTES)};
}

static void multiply_bands(const fq_int8_slice *slice, const fq_format_kernels *format,
                           unpacked_kernel *kernel) {
  const int64_t cols = slice->w->cols, x_stride = cols / FQ_GROUP;
  const int64_t range_cols = UNPACKED_COLS / planes_of(format->int8_kinds[slice->is_coarse]);
  /* A tall band reuses each range of the activations. A short one reads the weights in order. */
  const bool is_cached =
      slice->vectors * x_stride * (int64_t)sizeof *slice->x <= CACHED_ACTIVATION_BYTES;
  const int64_t band_rows = is_cached ? fq_max(TILE_ROWS, FQ_PANEL_ROWS) : slice->rows;
  for (int64_t band = 0, end; band < slice->rows; band = end) {
    end = fq_min(band + band_rows, slice->rows);
    fq_prefetcher ahead = plan_prefetching(slice, slice->row + end, end - band);
    for (int64_t col = 0; col < cols; col += range_cols) {
      const int64_t end_col = fq_min(col + range_cols, cols);
      for (int64_t row = band; row < end; row += TILE_ROWS) {
        format->unpack(&(fq_unpacking){slice, slice->row + row, slice->row + end, col, end_col},
                       &ahead);
        kernel(&(unpacked_product){slice->unpacked, (end_col - col) / FQ_GROUP,
                                   slice->x + col / FQ_GROUP, x_stride, slice->vectors,
                                   slice->sums + row, slice->sums_stride, col == 0},
               &ahead);
      }
    }
  }
}
