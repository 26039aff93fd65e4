/* Int8 products with one or a few vectors. These are limited by memory bandwidth, so weights are
 * decoded in registers as they are loaded, and are never stored again.
 *
 *   for each tile of rows (a few strips)
 *     for each few vectors
 *       for each block of the rows
 *         prefetch; decode the scales of the block's groups
 *         for each group: totals[vector][strip] += scaled dot(codes, x)      (int8_tile.h)
 *       store totals
 */
#pragma once

#include "cpu/int8_codes.h"

enum {
  STREAM_ROWS = STREAM_STRIPS * LANES,
  MAX_STRIPS = 2 * STREAM_STRIPS,
  MAX_VECTORS = 8,
  IS_LARGE_BLOCK = BLOCK_BYTES >= 64, /* the K-quants and IQ4_XS */
  /* Prefetch distances. A large block is prefetched while the one before it is read. */
  PANEL_AHEAD = IS_LARGE_BLOCK ? FQ_PANEL_ROWS * BLOCK_BYTES + BLOCK_AHEAD_BYTES
                               : PANEL_AHEAD_BYTES,
  ROW_AHEAD = ROW_AHEAD_BYTES + (IS_LARGE_BLOCK ? 128 : 0),
  SCALES_AHEAD = 128,
};
_Static_assert(FQ_PANEL_ROWS % STREAM_ROWS == 0, "slices come in whole panels");

/* The tile reads its weights through one cursor for each strip. */
typedef struct {
  const cursor *at;
  layout layout;
  int first_group;
  const part_scales (*scales)[PARTS][MAX_STRIPS]; /* for each group, from `first_group` */
} tile_weights;

INLINE vu strip_codes(tile_weights w, int strip, int group, int word, int half, int plane) {
  cursor at = at_word(with_constants(w.at[strip], w.layout, ACROSS_ROWS), word);
  return plane_codes(decode_codes(at, w.first_group + group), half, plane);
}

INLINE const part_scales *strip_scales(tile_weights w, int strip, int group, int part) {
  return &w.scales[group][part][strip];
}

INLINE bool reloads_between_parts(tile_weights w) { return w.layout == PACKED; }

#include "cpu/int8_tile.h"

/* Returns a cursor for one strip of the tile that starts at `row` of the slice. */
INLINE cursor open_strip(const fq_int8_slice *slice, layout layout, int64_t row, int strip) {
  if (layout == IN_PLACE || (int)STREAM_ROWS < (int)FQ_PANEL_ROWS)
    return open_rows(slice->w, slice->row + row + strip * LANES, layout, ACROSS_ROWS);
  cursor at = open_rows(slice->w, slice->row + row, layout, ACROSS_ROWS);
  at.row_in_panel = strip * LANES; /* a constant, so that the strips can share one base pointer */
  return at;
}

/* `add_groups` for one in-place strip and one vector. Here it is cheaper to multiply each row's
 * bytes as they are stored and transpose the sums, than to transpose the bytes first. */
INLINE vf add_group_untransposed(cursor at, int group, const part_scales *scales,
                                 const fq_int8_group *x, vf total) {
  at = with_constants(at, IN_PLACE, ROW_IN_SEGMENT);
  codes rows[4];
  EACH(i, 4) {
    rows[i] = decode_codes(at_word(at, i), group);
  }
  return add_rows_in_segments(rows, scales, MAX_STRIPS, x, total);
}

INLINE void prefetch_weights(uintptr_t address, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64)
    __builtin_prefetch((const void *)(address + (uintptr_t)line), 0, 4 - PREFETCH_LEVEL);
}

/* Prefetches ahead of a strip that is about to read field number `step` of each of its rows. In
 * place, each row is prefetched only once for each cache line. */
INLINE void prefetch_array(cursor at, row_pointer array, int64_t step, int field_bytes,
                           int row_ahead) {
  uintptr_t start = (uintptr_t)array.start;
  if (at.layout == PACKED) {
    int64_t offset = (step * FQ_PANEL_ROWS + at.row_in_panel) * field_bytes;
    prefetch_weights(start + (uintptr_t)offset + PANEL_AHEAD, LANES * field_bytes);
  } else if ((uint32_t)step % (uint32_t)(64 / field_bytes) == 0) {
    EACH(lane, LANES) {
      prefetch_weights(start + (uintptr_t)(lane * array.stride + step * field_bytes + row_ahead),
                       field_bytes);
    }
  }
}

INLINE void prefetch_small_block(cursor at) {
  prefetch_array(at, at.data, at.block, BLOCK_BYTES, ROW_AHEAD);
  if (SCALING == FQ_GROUP_SCALES && starts_scale(at)) {
    int64_t group = at.block >> at.blocks_per_scale_log2;
    int64_t words = at.scale_type == FQ_F32 ? group : group / 2;
    if (at.scale_type == FQ_F32 || group % 2 == 0) {
      prefetch_array(at, at.scales, words, 4, SCALES_AHEAD);
      if (HAS_BIAS)
        prefetch_array(at, at.biases, words, 4, SCALES_AHEAD);
    }
  }
}

/* How many pieces are prefetched while a block's scales are decoded, so that memory is not idle
 * during that time. */
INLINE int early_pieces(layout layout) { return IS_LARGE_BLOCK && layout == PACKED ? 2 : 0; }

/* A large block is prefetched in pieces, one in each pass, because a burst of prefetches would
 * stall the loads. A panel's pieces go in address order, so that the hardware prefetcher helps. */
INLINE void prefetch_piece(cursor at, int pass) {
  const int passes = early_pieces(at.layout) + BLOCK_GROUPS;
  uintptr_t start = (uintptr_t)at.data.start;
  if (at.layout == PACKED) {
    const int piece_bytes = (int)fq_ceil_div(LANES * BLOCK_BYTES, passes);
    int64_t piece = pass * (FQ_PANEL_ROWS / LANES) + at.row_in_panel / LANES;
    int64_t offset = at.block * FQ_PANEL_ROWS * BLOCK_BYTES + piece * piece_bytes;
    prefetch_weights(start + (uintptr_t)offset + PANEL_AHEAD, piece_bytes);
  } else {
    for (int lane = pass; lane < LANES; lane += passes)
      prefetch_weights(start +
                           (uintptr_t)(lane * at.data.stride + at.block * BLOCK_BYTES + ROW_AHEAD),
                       BLOCK_BYTES);
  }
}

/* One pass over a block: adds `size.groups` of its groups to `totals`. */
INLINE void stream_pass(tile size, layout layout, const cursor *at, int pass,
                        part_scales scales[][PARTS][MAX_STRIPS], const fq_int8_group *x,
                        int64_t x_stride, vf totals[][MAX_STRIPS]) {
  const int first = pass * size.groups;
  EACH(s, IS_LARGE_BLOCK * size.strips) {
    prefetch_piece(with_constants(at[s], layout, ACROSS_ROWS), early_pieces(layout) + pass);
  }
  if (layout == IN_PLACE && size.vectors == 1)
    totals[0][0] = add_group_untransposed(*at, first, scales[first][0], x + first, totals[0][0]);
  else
    add_groups(size, (tile_weights){at, layout, first, scales + first}, x + first, x_stride,
               totals);
  if (size.groups < BLOCK_GROUPS && layout == PACKED) {
    EACH(s, (size.vectors == 1) * size.strips) {
      totals[0][s] = force_evaluation(totals[0][s]);
    }
    compiler_barrier();
  }
}

/* Computes one tile: all the columns of the strips at `at`, times `vectors` vectors starting at
 * `vector`. */
INLINE void stream_tile(const fq_int8_slice *slice, layout layout, cursor *at, int strips,
                        int64_t vector, int vectors, vf totals[][MAX_STRIPS]) {
  const int64_t blocks = slice->w->cols / BLOCK_WEIGHTS, x_stride = blocks * BLOCK_GROUPS;
  const fq_int8_group *x = slice->x + vector * x_stride;
  /* Whether to unroll the loop over a block's groups. Larger tiles would spill registers, which
   * costs more than computing a group's offsets at run time. */
  const bool unrolls = UNROLLS_BLOCKS && vectors == 1 && (layout == IN_PLACE || !IS_LARGE_BLOCK);
  /* Two groups or planes that are stored in the same bytes are decoded together, if there are
   * enough registers. */
  const tile size = {
      KIND, strips, vectors,
      .groups = unrolls && layout == PACKED && BLOCK_GROUPS > 1 && !(KIND & FLOAT_HALVES) ? 2 : 1,
      .planes = SPLITS && strips * vectors <= 4 ? 2 : 1};
  const int passes = BLOCK_GROUPS / size.groups;

  part_scales scales[BLOCK_GROUPS][PARTS][MAX_STRIPS];
  EACH(s, strips) {
    EACH(part, (SCALING == FQ_GROUP_SCALES) * PARTS) {
      scales[0][part][s] = (part_scales){0};
    }
    EACH(v, vectors) {
      totals[v][s] = (vf){0};
    }
  }
  for (int64_t block = 0; block < blocks; block++, x += BLOCK_GROUPS) {
    EACH(s, strips) {
      at[s].block = block;
      if (!IS_LARGE_BLOCK)
        prefetch_small_block(at[s]);
    }
    if (starts_scale(at[0])) {
      const int stages = early_pieces(layout) ? early_pieces(layout) : 1,
                groups = BLOCK_GROUPS / stages;
      EACH(stage, stages)
        EACH(s, strips) {
          cursor strip = with_constants(at[s], layout, ACROSS_ROWS);
          if (early_pieces(layout))
            prefetch_piece(strip, stage);
          EACH(i, groups) {
            decode_part_scales(strip, stage * groups + i, &scales[stage * groups + i][0][s],
                               MAX_STRIPS);
          }
        }
    }
    if (unrolls || passes == 1) {
      EACH(pass, passes) {
        stream_pass(size, layout, at, pass, scales, x, x_stride, totals);
      }
    } else {
  KEEP_ROLLED for (int pass = 0; pass < passes; pass++) {
        stream_pass(size, layout, at, pass, scales, x, x_stride, totals);
      }
    }
  }
}

/* A tile of packed weights. Its first STREAM_STRIPS strips start at `row`, and any others at `row
 * + distance`. */
INLINE void packed_tile(const fq_int8_slice *slice, int64_t row, int64_t distance, int strips,
                        int64_t vector, int vectors) {
  cursor at[MAX_STRIPS];
  vf totals[MAX_VECTORS][MAX_STRIPS];
  EACH(s, strips) {
    at[s] = open_strip(slice, PACKED, row + s / STREAM_STRIPS * distance, s % STREAM_STRIPS);
  }
  stream_tile(slice, PACKED, at, strips, vector, vectors, totals);
  EACH(v, vectors)
    EACH(s, strips) {
      int64_t first = row + s / STREAM_STRIPS * distance + s % STREAM_STRIPS * LANES;
      store(slice->sums + (vector + v) * slice->sums_stride + first, totals[v][s]);
    }
}

/* A tile of in-place weights, whose lanes are `spacing` rows apart. It has only one strip,
 * because transposing the rows uses the other registers. */
INLINE void in_place_tile(const fq_int8_slice *slice, int64_t row, int64_t spacing, int64_t vector,
                          int vectors) {
  cursor at = open_strip(slice, IN_PLACE, row, 0);
  at.data.stride *= spacing;
  at.scales.stride *= spacing;
  at.biases.stride *= spacing;
  vf totals[MAX_VECTORS][MAX_STRIPS];
  stream_tile(slice, IN_PLACE, &at, 1, vector, vectors, totals);
  EACH(v, vectors) {
    float lanes[LANES], *sums = slice->sums + (vector + v) * slice->sums_stride + row;
    store(lanes, totals[v][0]);
    for (int lane = 0; lane < LANES; lane++)
      sums[lane * spacing] = lanes[lane];
  }
}

/* Each number of vectors gets its own function, since one large function compiles far more
 * slowly. */
typedef void streaming_tile(const fq_int8_slice *, int64_t row, int64_t spacing, int64_t vector);

#define DEFINE_TILES(n)                                                                            \
  static void packed_##n(const fq_int8_slice *slice, int64_t row, int64_t distance, int64_t vector) {   \
    if (n <= (IS_UNCOMMON ? 1 : PACKED_VECTORS))                                                     \
      packed_tile(slice, row, distance, n <= TWO_STREAM_VECTORS ? MAX_STRIPS : STREAM_STRIPS, vector, n);                                    \
  }                                                                                                \
  static void in_place_##n(const fq_int8_slice *slice, int64_t row, int64_t spacing, int64_t vector) { \
    if (n <= (IS_UNCOMMON ? 1 : IN_PLACE_VECTORS))                                                   \
      in_place_tile(slice, row, spacing, vector, n);                                               \
  }
#define PACKED_TILE(n) packed_##n,
#define IN_PLACE_TILE(n) in_place_##n,
#define EACH_SIZE(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)

EACH_SIZE(DEFINE_TILES)
static streaming_tile *const packed_tiles[MAX_VECTORS] = {EACH_SIZE(PACKED_TILE)};
static streaming_tile *const in_place_tiles[MAX_VECTORS] = {EACH_SIZE(IN_PLACE_TILE)};

/* Each lane goes through its own range of consecutive rows, so that memory is read as LANES long
 * streams. The ranges have an odd number of rows, which keeps the streams in different cache
 * sets. Any rows left over form one last strip of adjacent rows. */
static void stream_in_place(const fq_int8_slice *slice, int max_vectors) {
  const int64_t strips = slice->rows / LANES, rows_per_lane = strips - (strips % 2 == 0);
  for (int64_t i = 0; i < strips; i++)
    for (int64_t v = 0, count; v < slice->vectors; v += count) {
      count = next_tile_size(slice->vectors - v, max_vectors);
      in_place_tiles[count - 1](slice, i < rows_per_lane ? i : i * LANES, i < rows_per_lane ? rows_per_lane : 1, v);
    }
}

/* If the registers allow, packed weights are read as two streams, one from each half of the
 * slice. Memory delivers two streams faster than one. With an odd number of panels, the two
 * halves share the middle one. */
static void stream_packed(const fq_int8_slice *slice, int max_vectors) {
  const int64_t half = fq_round_up(slice->rows / 2, FQ_PANEL_ROWS), distance = slice->rows - half;
  for (int64_t row = 0; row < slice->rows; row += STREAM_ROWS)
    for (int64_t v = 0, count; v < slice->vectors; v += count) {
      count = next_tile_size(slice->vectors - v, max_vectors);
      if (count > TWO_STREAM_VECTORS || row < half)
        packed_tiles[count - 1](slice, row, distance, v);
    }
}

static void multiply_activation_parallel(const fq_int8_slice *slice) {
  if (slice->w->packed)
    stream_packed(slice, PACKED_VECTORS);
  else
    stream_in_place(slice, IN_PLACE_VECTORS);
}

static void multiply_weight_parallel(const fq_int8_slice *slice) {
  (slice->w->packed ? stream_packed : stream_in_place)(slice, 1);
}
