/* Kernels for one vector of float activations, in any format. They decode weights to floats in
 * registers. `decode_row` only stores those floats; the other two are:
 *
 *   dot_rows (w @ x)                             add_rows (a @ w)
 *     for each 4 rows                              for each 4 listed rows
 *       for each FQ_DOT_COLS columns                 for each block, and each group in it
 *         for each block, and each group in it         for each of the 4 rows
 *           partial[row] += x * decode(row)              sums += a[row] * decode(row)
 *         sums[row] += sum of partial[row]'s lanes
 */
#pragma once

enum { DOT_ROWS = 4 };

/* Compiles a kernel once for each layout, so that the layout is a constant in its loops. */
#define FOR_LAYOUT(kernel, w, ...)                                                                 \
  (is_packed(w) ? kernel(PACKED, w, __VA_ARGS__) : kernel(IN_PLACE, w, __VA_ARGS__))

INLINE void decode_block(cursor at, int64_t count, float scale, float *y) {
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
    vf values[GROUP_REGISTERS];
    decode_group(at, group, count, true, values);
    EACH(i, GROUP_REGISTERS) {
      int col = group * FQ_GROUP + i * LANES;
      if (col < count)
        store_part(y + col, values[i] * scale, count - col);
    }
  }
}

INLINE void decode_row_as(layout layout, const fq_matrix *w, int64_t row, int64_t col, int64_t cols,
                          float scale, float *y, uintptr_t ahead) {
  cursor at = open_rows(w, row, layout, ALONG_ROW);
  for (at.block = col / BLOCK_WEIGHTS; cols >= BLOCK_WEIGHTS; at.block++, cols -= BLOCK_WEIGHTS, y += BLOCK_WEIGHTS) {
    prefetch(ahead, BLOCK_BYTES);
    ahead += BLOCK_BYTES;
    decode_block(at, BLOCK_WEIGHTS, scale, y);
  }
  if (HAS_PARTIAL_BLOCKS && cols > 0)
    decode_block(at, cols, scale, y);
}

static void decode_row(const fq_matrix *w, int64_t row, int64_t col, int64_t cols, float scale,
                       float *y, uintptr_t ahead) {
  if (scale == 1)
    FOR_LAYOUT(decode_row_as, w, row, col, cols, 1, y, ahead);
  else
    FOR_LAYOUT(decode_row_as, w, row, col, cols, scale, y, ahead);
}

INLINE void add_block(layout layout, const cursor *rows, const float *factors, int row_count, int64_t block,
                      int64_t count, float *sums) {
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++, sums += FQ_GROUP) {
    vf accumulators[GROUP_REGISTERS], values[GROUP_REGISTERS];
    EACH(i, GROUP_REGISTERS) { accumulators[i] = load(sums + i * LANES); }
    EACH(r, row_count) {
      cursor at = with_constants(rows[r], layout, ALONG_ROW);
      at.block = block;
      decode_group(at, group, count, false, values);
      EACH(i, GROUP_REGISTERS) {
        accumulators[i] = multiply_add(splat(factors[r]), values[i], accumulators[i]);
      }
    }
    EACH(i, GROUP_REGISTERS) { store(sums + i * LANES, accumulators[i]); }
  }
}

/* Adds `row_count` rows, and prefetches the same columns of the rows listed in `next`. */
INLINE void add_some_rows(layout layout, const fq_matrix *w, const int64_t *rows,
                          const int64_t *next, const float *factors, int row_count, int64_t col,
                          int64_t cols, float *sums) {
  cursor at[FQ_ADD_ROWS];
  uintptr_t ahead[FQ_ADD_ROWS];
  float factor[FQ_ADD_ROWS];
  EACH(r, row_count) {
    at[r] = open_rows(w, rows[r], layout, ALONG_ROW);
    factor[r] = factors[r];
    cursor upcoming = open_rows(w, next[r], layout, ALONG_ROW);
    ahead[r] = (uintptr_t)upcoming.data.start;
    if (layout == PACKED) /* a panel's rows share cache lines, so each prefetches part of the next panel */
      ahead[r] += (uintptr_t)(FQ_PANEL_ROWS * w->row_bytes + upcoming.row_in_panel * BLOCK_BYTES);
  }
  int64_t block = col / BLOCK_WEIGHTS, step = BLOCK_BYTES * (layout == PACKED ? FQ_PANEL_ROWS : 1);
  for (; cols >= BLOCK_WEIGHTS; block++, cols -= BLOCK_WEIGHTS, sums += BLOCK_WEIGHTS) {
    EACH(r, row_count) {
      prefetch(ahead[r] + (uintptr_t)(block * step), BLOCK_BYTES);
    }
    add_block(layout, at, factor, row_count, block, BLOCK_WEIGHTS, sums);
  }
  if (HAS_PARTIAL_BLOCKS && cols > 0)
    add_block(layout, at, factor, row_count, block, cols, sums);
}

INLINE void add_rows_as(layout layout, const fq_matrix *w, const int64_t *rows,
                        const float *factors, int64_t count, int64_t col, int64_t cols,
                        float *sums) {
  int64_t i = 0;
  for (; i + FQ_ADD_ROWS <= count; i += FQ_ADD_ROWS) {
    const int64_t *next = rows + fq_min(i + FQ_ADD_ROWS, count - FQ_ADD_ROWS);
    add_some_rows(layout, w, rows + i, next, factors + i, FQ_ADD_ROWS, col, cols, sums);
  }
  for (; i < count; i++)
    add_some_rows(layout, w, rows + i, rows + i, factors + i, 1, col, cols, sums);
}

static void add_rows(const fq_matrix *w, const int64_t *rows, const float *factors, int64_t count,
                     int64_t col, int64_t cols, float *sums) {
  FOR_LAYOUT(add_rows_as, w, rows, factors, count, col, cols, sums);
}

INLINE void dot_block(layout layout, const cursor *rows, int64_t block, int64_t count, const float *x,
                      vf accumulators[DOT_ROWS]) {
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
    EACH(r, DOT_ROWS) {
      cursor at = with_constants(rows[r], layout, ALONG_ROW);
      at.block = block;
      vf values[GROUP_REGISTERS];
      decode_group(at, group, count, false, values);
      EACH(i, GROUP_REGISTERS) {
        int col = group * FQ_GROUP + i * LANES;
        if (col < count)
          accumulators[r] = multiply_add(load_part(x + col, count - col), values[i], accumulators[r]);
      }
    }
  }
}

INLINE void dot_rows_as(layout layout, const fq_matrix *w, int64_t row, int64_t rows,
                        const float *x, float *sums) {
  const int64_t cols = w->cols, rows_ahead = layout == PACKED ? FQ_PANEL_ROWS : DOT_ROWS;
  for (int64_t done = 0; done < rows; done += DOT_ROWS) {
    cursor at[DOT_ROWS];
    EACH(r, DOT_ROWS) {
      at[r] = open_rows(w, row + fq_min(done + r, rows - 1), layout, ALONG_ROW);
    }
    uintptr_t ahead =
        (uintptr_t)w->data + (uintptr_t)((w->first_row + row + done + rows_ahead) * w->row_bytes);
    four_floats total;
    memcpy(&total, sums + done, sizeof total);
    for (int64_t first = 0; first < cols; first += FQ_DOT_COLS) {
      vf partial[DOT_ROWS] = {0};
      int64_t end = fq_min(first + FQ_DOT_COLS, cols), block = first / BLOCK_WEIGHTS;
      for (; block < end / BLOCK_WEIGHTS; block++, ahead += DOT_ROWS * BLOCK_BYTES) {
        prefetch(ahead, DOT_ROWS * BLOCK_BYTES);
        dot_block(layout, at, block, BLOCK_WEIGHTS, x + block * BLOCK_WEIGHTS, partial);
      }
      if (HAS_PARTIAL_BLOCKS && end % BLOCK_WEIGHTS)
        dot_block(layout, at, block, end % BLOCK_WEIGHTS, x + block * BLOCK_WEIGHTS, partial);
      total += horizontal_sums(partial[0], partial[1], partial[2], partial[3]);
    }
    memcpy(sums + done, &total, sizeof total);
  }
}

static void dot_rows(const fq_matrix *w, int64_t row, int64_t rows, const float *x, float *sums) {
  FOR_LAYOUT(dot_rows_as, w, row, rows, x, sums);
}
