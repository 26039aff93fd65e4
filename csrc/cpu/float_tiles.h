/* The two register tiles that compute every batched float product, and attention for few queries.
 *
 *   dot_tiles (x @ w.T)                       outer_tiles (x @ w)
 *     for each 4 rows of w                      for each few vectors
 *       for each few vectors                      for each few registers of columns
 *         for each LANES columns                    acc = sums
 *           acc[v][r] += x[v] * w[r]                for each row r of w
 *         sums[v][r] += sum of acc's lanes            acc[v] += broadcast(x[v][r]) * w[r]
 *                                                   sums = acc
 */
#pragma once

enum {
  DOT_TILE_ROWS = 4,
  OUTER_TILE_VECTORS = 6,
  OUTER_MAX_WIDTH = 8, /* in registers; a tile with fewer vectors is wider */
};

INLINE const uint8_t *element_at(const void *array, fq_type type, int64_t index) {
  return (const uint8_t *)array + index * fq_type_size(type);
}

/* Like `load_part_as`, for `count` elements of a row from `col` on. If the row has a register's
 * worth before its end, this loads that and shifts it down, which is faster than copying part of
 * one. */
INLINE vf load_row_part(fq_type type, const void *row, int64_t col, int64_t count) {
  if (count == LANES || col < LANES)
    return load_part_as(type, element_at(row, type, col), count);
  float lanes[2 * LANES];
  store(lanes, load_as(type, element_at(row, type, col + count - LANES)));
  store(lanes + LANES, (vf){0});
  return load(lanes + LANES - count);
}

INLINE void dot_step(fq_type type, const uint8_t *const *w, const float *x, int64_t x_stride,
                     int vectors, int64_t col, int64_t count,
                     vf accumulators[DOT_TILE_VECTORS][DOT_TILE_ROWS]) {
  vf activations[DOT_TILE_VECTORS];
  EACH(v, vectors) {
    activations[v] = load_row_part(FQ_F32, x + v * x_stride, col, count);
  }
  EACH(r, DOT_TILE_ROWS) {
    vf weights = keep_in_register(load_row_part(type, w[r], col, count));
    EACH(v, vectors) {
      accumulators[v][r] = multiply_add(activations[v], weights, accumulators[v][r]);
    }
  }
}

INLINE void dot_tile(const fq_float_slice *slice, fq_type type, int64_t row, int64_t vector,
                     int vectors, uintptr_t *ahead, uintptr_t ahead_step) {
  const float *x = slice->x + vector * slice->x_stride;
  const uint8_t *w[DOT_TILE_ROWS];
  EACH(r, DOT_TILE_ROWS) {
    w[r] = element_at(slice->w, type, fq_min(row + r, slice->rows - 1) * slice->w_stride);
  }
  vf accumulators[DOT_TILE_VECTORS][DOT_TILE_ROWS] = {0};
  int64_t col = 0;
  for (; col + LANES <= slice->cols; col += LANES, *ahead += ahead_step) {
    prefetch(*ahead, 1);
    dot_step(type, w, x, slice->x_stride, vectors, col, LANES, accumulators);
  }
  if (col < slice->cols)
    dot_step(type, w, x, slice->x_stride, vectors, col, slice->cols - col, accumulators);
  EACH(v, vectors) {
    float *to = slice->sums + (vector + v) * slice->sums_stride + row;
    four_floats sums;
    memcpy(&sums, to, sizeof sums);
    sums += horizontal_sums(accumulators[v][0], accumulators[v][1], accumulators[v][2],
                            accumulators[v][3]);
    memcpy(to, &sums, sizeof sums);
  }
}

INLINE void dot_tiles_of(fq_float_slice slice, fq_type type) {
  uintptr_t ahead = slice.ahead ? slice.ahead : (uintptr_t)slice.x, step = 0;
  if (slice.ahead)
    step = (uintptr_t)fq_ceil_div(DOT_TILE_ROWS * LANES * fq_type_size(type),
                                  fq_ceil_div(slice.vectors, DOT_TILE_VECTORS));
  for (int64_t row = 0; row < slice.rows; row += DOT_TILE_ROWS)
    for (int64_t v = 0, count; v < slice.vectors; v += count) {
      count = next_tile_size(slice.vectors - v, DOT_TILE_VECTORS);
      WITH_CONSTANT(n, count, DOT_TILE_VECTORS, dot_tile(&slice, type, row, v, n, &ahead, step))
    }
}

static void dot_tiles(const fq_float_slice *slice) {
  if (slice->w_type == FQ_F16)
    dot_tiles_of(*slice, FQ_F16);
  else
    dot_tiles_of(*slice, FQ_F32);
}

/* A tile of `vectors` by `width` registers. `count` is less than LANES only in a last, partial
 * register, which is a tile of width 1. */
INLINE void outer_tile(const fq_float_slice *slice, fq_type type, int64_t vector, int vectors,
                       int64_t col, int width, int64_t count) {
  float *sums = slice->sums + vector * slice->sums_stride + col;
  vf accumulators[OUTER_TILE_VECTORS][OUTER_MAX_WIDTH];
  EACH(v, vectors) {
    EACH(i, width) {
      accumulators[v][i] = load(sums + v * slice->sums_stride + i * LANES);
    }
  }
  const float *x = slice->x + vector * slice->x_stride;
  for (int64_t r = 0; r < slice->rows; r++) {
    const uint8_t *w = element_at(slice->w, type, r * slice->w_stride + col);
    if (slice->ahead)
      prefetch(slice->ahead + (uintptr_t)(w - (const uint8_t *)slice->w),
               width * LANES * fq_type_size(type));
    vf weights[OUTER_MAX_WIDTH];
    EACH(i, width) {
      weights[i] = load_part_as(type, element_at(w, type, i * LANES), count);
    }
    EACH(v, vectors) {
      vf factor = splat(x[v * slice->x_stride + r * slice->x_step]);
      EACH(i, width) {
        accumulators[v][i] = multiply_add(factor, weights[i], accumulators[v][i]);
      }
    }
  }
  EACH(v, vectors) {
    EACH(i, width) {
      store(sums + v * slice->sums_stride + i * LANES, accumulators[v][i]);
    }
  }
}

INLINE void outer_band(const fq_float_slice *slice, fq_type type, int64_t vector, int vectors) {
  const int width = vectors == 1 ? OUTER_MAX_WIDTH : vectors == 2 ? 4 : OUTER_TILE_WIDTH;
  int64_t col = 0;
  for (; col + width * LANES <= slice->cols; col += width * LANES)
    outer_tile(slice, type, vector, vectors, col, width, LANES);
  for (; col < slice->cols; col += LANES)
    outer_tile(slice, type, vector, vectors, col, 1, slice->cols - col);
}

INLINE void outer_tiles_of(fq_float_slice slice, fq_type type) {
  for (int64_t v = 0, count; v < slice.vectors; v += count, slice.ahead = 0) {
    count = next_tile_size(slice.vectors - v, OUTER_TILE_VECTORS);
    WITH_CONSTANT(n, count, OUTER_TILE_VECTORS, outer_band(&slice, type, v, n))
  }
}

static void outer_tiles(const fq_float_slice *slice) {
  if (slice->w_type == FQ_F16)
    outer_tiles_of(*slice, FQ_F16);
  else
    outer_tiles_of(*slice, FQ_F32);
}
