/* Int8 products with one or a few vectors. These are limited by memory bandwidth, so weights are
 * decoded in registers, and memory is read at an even pace throughout.
 *
 *   for each two panels, one from each half of the rows (for one vector, maybe from each quarter)
 *     for each range of columns
 *       repack the range, if the weights are in place                        (int8_repack.h)
 *       for each few vectors, prefetching the next range throughout
 *         sums[vector][row] += dot(range, x)                                 (int8_stream_tile.h)
 */
#pragma once

#include "cpu/int8_repack.h"
#include "cpu/int8_stream_tile.h"

enum {
  /* The most vectors that multiply in-place weights without repacking them. A large block's groups
   * share their bytes, which each of them would transpose again. */
  DIRECT_VECTORS = IS_LARGE_BLOCK || IS_UNCOMMON ? 1 : IN_PLACE_VECTORS,
  MAX_PACKED_VECTORS = IS_UNCOMMON ? 1 : PACKED_VECTORS,
  /* Each pass over a few vectors decodes the weights again. Where a code is put together from two
   * fields, the tiled kernel therefore wins sooner. */
  IS_SLOW_TO_DECODE = !HAS_LEVELS && (CODE_BITS == 5 || CODE_BITS == 6),
  MAX_STREAM_VECTORS = IS_SLOW_TO_DECODE && STREAM_VECTORS > 2 * PACKED_VECTORS ? 2 * PACKED_VECTORS
                                                                                : STREAM_VECTORS,
  RANGE_BLOCKS = FQ_REPACKED_COLS / BLOCK_WEIGHTS,
  PANEL_BLOCK_BYTES = FQ_PANEL_ROWS * BLOCK_BYTES,
  /* A large block is prefetched while the one before it is read. */
  PANEL_AHEAD = IS_LARGE_BLOCK ? PANEL_BLOCK_BYTES + BLOCK_AHEAD_BYTES : PANEL_AHEAD_BYTES,
  /* Only codes that are cheap to decode outrun two streams. */
  HAS_FOUR_STREAMS = FOUR_AHEAD_BYTES > 0 &&
      (int)STREAM_ROWS == FQ_PANEL_ROWS &&BLOCK_GROUPS == 1 && SCALING != FQ_GROUP_SCALES &&
      !IS_UNCOMMON && !HAS_LEVELS && CODE_BITS % 4 == 0,
};

/* Each number of vectors gets its own function, since one large function compiles far more
 * slowly. */
typedef void stream_tile(const stream_job *);
typedef struct {
  stream_tile *packed, *in_place;
} stream_tiles;

#define DEFINE_TILES(name, kind, n)                                                                \
  static void name##_packed_##n(const stream_job *job) {                                           \
    if (n <= MAX_PACKED_VECTORS)                                                                   \
      packed_tile(kind, job, n <= TWO_STREAM_VECTORS ? 2 : 1, n);                                  \
  }                                                                                                \
  static void name##_in_place_##n(const stream_job *job) {                                         \
    if (n <= DIRECT_VECTORS)                                                                       \
      in_place_tile(kind, job, n);                                                                 \
  }
#define LIST_TILES(name, kind, n) {name##_packed_##n, name##_in_place_##n},
// clang-format off
#define EACH_SIZE(X, name, kind)                                                                   \
  X(name, kind, 1) X(name, kind, 2) X(name, kind, 3) X(name, kind, 4)                              \
  X(name, kind, 5) X(name, kind, 6) X(name, kind, 7) X(name, kind, 8)
// clang-format on

EACH_SIZE(DEFINE_TILES, fine, KIND)
EACH_SIZE(DEFINE_TILES, coarse, COARSE_KIND)

INLINE stream_tiles tiles_for(const fq_int8_slice *slice, int64_t vectors) {
  static const stream_tiles fine[] = {EACH_SIZE(LIST_TILES, fine, KIND)};
  static const stream_tiles coarse[] = {EACH_SIZE(LIST_TILES, coarse, COARSE_KIND)};
  return (HAS_COARSE_KIND && slice->is_coarse ? coarse : fine)[vectors - 1];
}

/* A job for all the slice's columns, at its first row and vector. */
INLINE stream_job whole_rows(const fq_int8_slice *slice) {
  const int64_t blocks = slice->w->cols / BLOCK_WEIGHTS;
  return (stream_job){slice->w,
                      slice->row,
                      .end_block = blocks,
                      .x = slice->x,
                      .x_stride = blocks * BLOCK_GROUPS,
                      .sums = slice->sums,
                      .sums_stride = slice->sums_stride};
}

INLINE stream_job moved(stream_job job, int64_t rows, int64_t sums, int64_t vectors) {
  job.row += rows;
  job.x += vectors * job.x_stride;
  job.sums += vectors * job.sums_stride + sums;
  return job;
}

/* Each lane goes through its own range of consecutive rows, so that memory is read as LANES long
 * streams. The ranges have an odd number of rows, which keeps the streams in different cache
 * sets. Any rows left over form one last strip of adjacent rows. */
static void stream_in_place(const fq_int8_slice *slice, int max_vectors) {
  const int64_t strips = slice->rows / LANES, rows_per_lane = strips - (strips % 2 == 0);
  for (int64_t i = 0; i < strips; i++)
    for (int64_t v = 0, count; v < slice->vectors; v += count) {
      count = next_tile_size(slice->vectors - v, max_vectors);
      const int64_t row = i < rows_per_lane ? i : i * LANES;
      stream_job job = moved(whole_rows(slice), row, row, v);
      job.distance = i < rows_per_lane ? rows_per_lane : 1;
      tiles_for(slice, count).in_place(&job);
    }
}

/* Multiplies one range of both streams' panels by every vector. */
INLINE void stream_range(const fq_int8_slice *slice, stream_job range, int max_vectors) {
  const int64_t blocks = range.end_block - range.first_block;
  const uintptr_t pass_bytes = range.step * (uintptr_t)(blocks * BLOCK_GROUPS);
  for (int64_t row = 0; row < FQ_PANEL_ROWS; row += STREAM_ROWS)
    for (int64_t v = 0, count; v < slice->vectors; v += count) {
      count = next_tile_size(slice->vectors - v, max_vectors);
      stream_tile *const tile = tiles_for(slice, count).packed;
      stream_job job = moved(range, row, row, v);
      tile(&job);
      if (count > TWO_STREAM_VECTORS && range.distance) {
        job = moved(job, range.distance, range.sums_distance, 0);
        job.ahead[0] = job.ahead[1];
        tile(&job);
      }
      range.ahead[0] += pass_bytes;
      range.ahead[1] += pass_bytes;
    }
}

/* Multiplies the slice's panels at `row` and at `row + distance`, which may be the same one. */
static void stream_panels(const fq_int8_slice *slice, int64_t row, int64_t distance,
                          int max_vectors) {
  const fq_matrix *w = slice->w;
  const int64_t blocks = w->cols / BLOCK_WEIGHTS;
  const int64_t passes = FQ_PANEL_ROWS / STREAM_ROWS * fq_ceil_div(slice->vectors, max_vectors);
  const int64_t range_blocks = w->packed && passes == 1 ? blocks : RANGE_BLOCKS;
  /* What is read in a burst must already be in the cache: a range, or in place a whole panel. */
  const int64_t lead = !w->packed   ? FQ_PANEL_ROWS * w->row_bytes
                       : passes > 1 ? RANGE_BLOCKS * PANEL_BLOCK_BYTES + PANEL_AHEAD
                                    : PANEL_AHEAD;
  for (int64_t block = 0; block < blocks; block += range_blocks) {
    stream_job range = moved(whole_rows(slice), row, row, 0);
    range.first_block = block;
    range.end_block = fq_min(block + range_blocks, blocks);
    range.distance = range.sums_distance = distance;
    range.x += block * BLOCK_GROUPS;
    range.continues = block > 0;
    range.step = (uintptr_t)fq_ceil_div(PANEL_BLOCK_BYTES, BLOCK_GROUPS * passes);
    EACH(stream, 2) {
      const int64_t start = (w->first_row + range.row + stream * distance) * w->row_bytes;
      range.ahead[stream] =
          (uintptr_t)w->data + (uintptr_t)(start + block * PANEL_BLOCK_BYTES + lead);
    }

    const int64_t cols = (range.end_block - block) * BLOCK_WEIGHTS;
    fq_matrix packed;
    if (!w->packed) {
      packed = scratch_matrix(w, cols, slice->repacked);
      for (int64_t r = 0; r < (distance ? 2 : 1) * FQ_PANEL_ROWS; r += LANES)
        repack_strip(w, range.row + r / FQ_PANEL_ROWS * distance + r % FQ_PANEL_ROWS,
                     block * BLOCK_WEIGHTS, &packed, r);
      range.w = &packed;
      range.row = range.first_block = 0;
      range.end_block -= block;
      range.distance = distance ? FQ_PANEL_ROWS : 0;
    }
    stream_range(slice, range, max_vectors);
  }
}

/* One vector times the first `4 * quarter` rows of packed weights. */
static void stream_quarters(const fq_int8_slice *slice, int64_t quarter) {
  for (int64_t row = 0; HAS_FOUR_STREAMS && row < quarter; row += FQ_PANEL_ROWS) {
    stream_job job = moved(whole_rows(slice), row, row, 0);
    job.distance = quarter;
    four_stream_tile(&job);
  }
}

/* Memory delivers two streams faster than one, and on some CPUs four faster than two. */
static void stream(const fq_int8_slice *slice, int max_vectors) {
  if (!slice->w->packed && (max_vectors == 1 || slice->vectors <= DIRECT_VECTORS)) {
    stream_in_place(slice, max_vectors == 1 ? 1 : DIRECT_VECTORS);
    return;
  }
  int64_t first = 0;
  if (HAS_FOUR_STREAMS && slice->w->packed && slice->vectors == 1 &&
      !(HAS_COARSE_KIND && slice->is_coarse)) {
    first = slice->rows - slice->rows % (4 * FQ_PANEL_ROWS);
    stream_quarters(slice, first / 4);
  }
  const int64_t half = (slice->rows - first) / (2 * FQ_PANEL_ROWS) * FQ_PANEL_ROWS;
  for (int64_t row = first; row < first + half; row += FQ_PANEL_ROWS)
    stream_panels(slice, row, half, max_vectors);
  if (first + 2 * half < slice->rows)
    stream_panels(slice, first + 2 * half, 0, max_vectors);
}

static void multiply_activation_parallel(const fq_int8_slice *slice) {
  stream(slice, PACKED_VECTORS);
}

static void multiply_weight_parallel(const fq_int8_slice *slice) { stream(slice, 1); }
