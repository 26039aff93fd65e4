/* The two register tiles that compute every batched float product. Attention uses the second too.
 *
 *   dot_tiles (x @ w.T)                       outer_tiles (x @ w)
 *     for each few vectors                      for each few registers of columns
 *       for each 4 rows of w                      for each few vectors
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

/* Loads `count` elements, at most LANES, from `col` on in a row of `cols`, and sets the other lanes
 * to zero. If the row has a register's worth before its end, this loads that and shifts it down,
 * which is faster than copying part of one. */
INLINE vf load_row_part(fq_type type, const void *row, int64_t cols, int64_t col, int64_t count) {
  const uint8_t *bytes = row;
  if (count == LANES || col < LANES)
    return load_part_as(type, bytes + col * fq_type_size(type), count);
  float lanes[2 * LANES];
  store(lanes, load_as(type, bytes + (col + count - LANES) * fq_type_size(type)));
  store(lanes + LANES, (vf){0});
  return load(lanes + LANES - count);
}

/* Register `i` of a group of 32. The row may also be a head of a q8_0 cache. */
INLINE vf load_in_group(fq_type type, const uint8_t *row, int64_t cols, int64_t group, int i,
                        int64_t count) {
  if (type != FQ_Q8_HEAD)
    return load_row_part(type, row, cols, group * FQ_GROUP + i * LANES, count);
  return to_floats(load_signed_bytes(row + group * FQ_GROUP + i * LANES)) *
         (vf)(load_u32(row + cols + 4 * group) + (vu){0});
}

INLINE void dot_step(const fq_float_slice *slice, const uint8_t *const *w, const float *x,
                     int vectors, int64_t col, int64_t count,
                     vf accumulators[DOT_TILE_VECTORS][DOT_TILE_ROWS]) {
  vf activations[DOT_TILE_VECTORS];
  EACH(v, vectors) {
    activations[v] = load_row_part(FQ_F32, x + v * slice->x_stride, slice->cols, col, count);
  }
  EACH(r, DOT_TILE_ROWS) {
    vf weights = keep_in_register(load_row_part(FQ_F32, w[r], slice->cols, col, count));
    EACH(v, vectors) {
      accumulators[v][r] = multiply_add(activations[v], weights, accumulators[v][r]);
    }
  }
}

/* What a dot tile prefetches in each step: a line of weights, and one of later activations. */
typedef struct {
  uintptr_t w, w_step, x;
} dot_lookahead;

INLINE void dot_tile(const fq_float_slice *slice, int64_t row, int64_t vector, int vectors,
                     dot_lookahead *ahead) {
  const float *x = slice->x + vector * slice->x_stride;
  const uint8_t *w[DOT_TILE_ROWS];
  EACH(r, DOT_TILE_ROWS) {
    w[r] = (const uint8_t *)slice->w + fq_min(row + r, slice->rows - 1) * slice->w_row_bytes;
  }
  vf accumulators[DOT_TILE_VECTORS][DOT_TILE_ROWS] = {0};
  int64_t col = 0;
  for (; col + LANES <= slice->cols; col += LANES) {
    prefetch_to_l2(ahead->w), prefetch_to_l2(ahead->x + 4 * (uintptr_t)col);
    ahead->w += ahead->w_step;
    dot_step(slice, w, x, vectors, col, LANES, accumulators);
  }
  if (col < slice->cols)
    dot_step(slice, w, x, vectors, col, slice->cols - col, accumulators);
  EACH(v, vectors) {
    const vf *own = accumulators[v];
    add_four(slice->sums + (vector + v) * slice->sums_stride + row,
             horizontal_sums(own[0], own[1], own[2], own[3]));
  }
}

static void dot_tiles(const fq_float_slice *arguments) {
  const fq_float_slice slice = *arguments;
  /* Each run of the region is spread over the same number of tiles. */
  const int64_t tiles =
      fq_ceil_div(slice.rows, DOT_TILE_ROWS) * fq_ceil_div(slice.vectors, DOT_TILE_VECTORS);
  const int64_t tiles_per_run = fq_max(tiles / fq_max(slice.ahead.runs, 1), 1);
  const int64_t step =
      fq_ceil_div(slice.ahead.bytes, tiles_per_run * fq_max(slice.cols / LANES, 1));
  dot_lookahead ahead = {(uintptr_t)slice.x};
  int64_t run = 0, tiles_left = 0;
  for (int64_t v = 0, count; v < slice.vectors; v += count) {
    count = next_tile_size(slice.vectors - v, DOT_TILE_VECTORS);
    for (int64_t row = 0; row < slice.rows; row += DOT_TILE_ROWS) {
      if (tiles_left-- == 0) {
        tiles_left = tiles_per_run - 1;
        ahead.w_step = run < slice.ahead.runs ? (uintptr_t)step : 0;
        if (ahead.w_step)
          ahead.w = slice.ahead.address + (uintptr_t)(run++ * slice.ahead.stride);
      }
      const int64_t next = v + count + fq_min(row / DOT_TILE_ROWS, DOT_TILE_VECTORS - 1);
      ahead.x = (uintptr_t)(slice.x + fq_min(next, slice.vectors - 1) * slice.x_stride);
      WITH_CONSTANT(n, count, DOT_TILE_VECTORS, dot_tile(&slice, row, v, n, &ahead))
    }
  }
}

/* Adds one row. Of the factors and the weights, whichever are fewer stay in registers. */
INLINE void outer_step(const fq_float_slice *slice, fq_type type, const float *x, int vectors,
                       const uint8_t *w, int64_t col, int width, int64_t count,
                       vf accumulators[OUTER_TILE_VECTORS][OUTER_MAX_WIDTH]) {
  const int first = width < GROUP_REGISTERS ? (int)(col & (FQ_GROUP - 1)) / LANES : 0;
  vf weights[OUTER_MAX_WIDTH];
  EACH(i, width) {
    weights[i] = load_in_group(type, w, slice->cols, (col >> 5) + i / GROUP_REGISTERS,
                               first + i % GROUP_REGISTERS, count);
    if (vectors < width)
      EACH(v, vectors) {
        accumulators[v][i] =
            multiply_add(splat(x[v * slice->x_stride]), weights[i], accumulators[v][i]);
      }
  }
  if (vectors >= width)
    EACH(v, vectors)
      EACH(i, width) {
        accumulators[v][i] =
            multiply_add(splat(x[v * slice->x_stride]), weights[i], accumulators[v][i]);
      }
}

/* A tile of `vectors` by `width` registers. `count` is less than LANES only in a last, partial
 * register, which is a tile of width 1. With each row, it prefetches one run of `ahead`. */
INLINE void outer_tile(const fq_float_slice *slice, fq_type type, int64_t vector, int vectors,
                       int64_t col, int width, int64_t count, fq_region ahead) {
  float *sums = slice->sums + vector * slice->sums_stride + col;
  vf accumulators[OUTER_TILE_VECTORS][OUTER_MAX_WIDTH];
  EACH(v, vectors) {
    EACH(i, width) {
      accumulators[v][i] = load(sums + v * slice->sums_stride + i * LANES);
    }
  }
  const float *x = slice->x + vector * slice->x_stride, *end = x + slice->rows;
  const uint8_t *w = slice->w;
  for (const float *stop = x + fq_min(ahead.runs, slice->rows); x < stop;
       x++, w += slice->w_row_bytes) {
    for (int64_t byte = 0; byte < ahead.bytes; byte += 64)
      prefetch_to_l2(ahead.address + (uintptr_t)byte);
    ahead.address += (uintptr_t)ahead.stride;
    outer_step(slice, type, x, vectors, w, col, width, count, accumulators);
  }
  for (; x < end; x++, w += slice->w_row_bytes)
    outer_step(slice, type, x, vectors, w, col, width, count, accumulators);
  EACH(v, vectors) {
    EACH(i, width) {
      store(sums + v * slice->sums_stride + i * LANES, accumulators[v][i]);
    }
  }
}

INLINE int outer_width(int64_t vectors) {
  return vectors == 1 ? OUTER_MAX_WIDTH : vectors == 2 ? 4 : OUTER_TILE_WIDTH;
}

/* A tile cannot start until it has loaded its sums, so the one before prefetches them. */
INLINE void prefetch_sums(const fq_float_slice *slice, int64_t vector, int64_t col) {
  EACH(v, OUTER_TILE_VECTORS) {
    prefetch((uintptr_t)slice->sums + 4 * (uintptr_t)((vector + v) * slice->sums_stride + col),
             4 * OUTER_TILE_WIDTH * LANES);
  }
}

static void outer_tiles(const fq_float_slice *arguments) {
  const fq_float_slice slice = *arguments;
  const int64_t tile_cols = outer_width(slice.vectors) * LANES;
  /* Each tile prefetches a patch of the region: a few lines of some runs. A burst would stall. */
  const int64_t tiles =
      fq_max(slice.cols / tile_cols, 1) * fq_ceil_div(slice.vectors, OUTER_TILE_VECTORS);
  fq_region patch = slice.ahead;
  patch.bytes = fq_round_up(fq_ceil_div(patch.bytes, tiles), 64);
  const int64_t patch_runs =
      fq_ceil_div(patch.runs, fq_max(tiles / (slice.ahead.bytes / 64 + 1), 1));
  int64_t run = 0, byte = 0;
  int64_t col = 0;
  for (; col + tile_cols <= slice.cols; col += tile_cols)
    for (int64_t v = 0, count; v < slice.vectors; v += count) {
      count = next_tile_size(slice.vectors - v, OUTER_TILE_VECTORS); /* 1 or 2 only if in all */
      patch.address = slice.ahead.address + (uintptr_t)(run * patch.stride + byte);
      patch.runs = fq_max(fq_min(patch_runs, slice.ahead.runs - run), 0);
      prefetch_sums(&slice, v + count < slice.vectors ? v + count : 0,
                    v + count < slice.vectors ? col : col + tile_cols);
      WITH_CONSTANT(n, count, OUTER_TILE_VECTORS,
                    outer_tile(&slice, FQ_F32, v, n, col, outer_width(n), LANES, patch))
      if ((byte += patch.bytes) >= slice.ahead.bytes)
        run += patch_runs, byte = 0;
    }
  for (; col < slice.cols; col += LANES)
    for (int64_t v = 0, count; v < slice.vectors; v += count) {
      count = next_tile_size(slice.vectors - v, OUTER_TILE_VECTORS);
      WITH_CONSTANT(
          n, count, OUTER_TILE_VECTORS,
          outer_tile(&slice, FQ_F32, v, n, col, 1, fq_min(slice.cols - col, LANES), (fq_region){0}))
    }
}
