/* The products of one vector and a dense format, which convert weights to floats in registers.
 *
 *   dot_rows (w @ x)                             add_rows (a @ w)
 *     for each 4 rows                              for each 4 listed rows
 *       for each FQ_DOT_COLS columns                 for each group
 *         for each group                               for each of the 4 rows
 *           partial[row] += x * decode(row)              sums += a[row] * decode(row)
 *         sums[row] += sum of partial[row]'s lanes
 */
#pragma once

enum { DOT_ROWS = 4, ADD_ROWS = 4 };

INLINE void decode_dense(cursor at, int64_t group, int64_t count, vf values[GROUP_REGISTERS]) {
  at.block = group;
  decode_group(at, 0, count, true, values);
}

INLINE void add_group(const cursor *rows, const float *factors, int row_count, int64_t group,
                      int64_t count, float *sums) {
  vf accumulators[GROUP_REGISTERS], values[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    accumulators[i] = load(sums + i * LANES);
  }
  EACH(r, row_count) {
    decode_dense(rows[r], group, count, values);
    EACH(i, GROUP_REGISTERS) {
      accumulators[i] = multiply_add(splat(factors[r]), values[i], accumulators[i]);
    }
  }
  EACH(i, GROUP_REGISTERS) {
    store(sums + i * LANES, accumulators[i]);
  }
}

/* Adds `row_count` rows, and prefetches the same columns of the rows listed in `next`. */
INLINE void add_some_rows(const fq_matrix *w, const int64_t *rows, const int64_t *next,
                          const float *factors, int row_count, int64_t col, int64_t cols,
                          float *sums) {
  cursor at[ADD_ROWS];
  uintptr_t ahead[ADD_ROWS];
  float factor[ADD_ROWS];
  EACH(r, row_count) {
    at[r] = open_rows(w, rows[r], IN_PLACE, ALONG_ROW);
    factor[r] = factors[r];
    ahead[r] = (uintptr_t)open_rows(w, next[r], IN_PLACE, ALONG_ROW).data.start;
  }
  int64_t group = col / FQ_GROUP;
  for (; cols >= FQ_GROUP; group++, cols -= FQ_GROUP, sums += FQ_GROUP) {
    EACH(r, row_count) {
      prefetch(ahead[r] + (uintptr_t)(group * BLOCK_BYTES), BLOCK_BYTES);
    }
    add_group(at, factor, row_count, group, FQ_GROUP, sums);
  }
  if (cols > 0)
    add_group(at, factor, row_count, group, cols, sums);
}

static void add_rows(const fq_matrix *w, const int64_t *rows, const float *factors, int64_t count,
                     int64_t col, int64_t cols, float *sums) {
  int64_t i = 0;
  for (; i + ADD_ROWS <= count; i += ADD_ROWS) {
    const int64_t *next = rows + fq_min(i + ADD_ROWS, count - ADD_ROWS);
    add_some_rows(w, rows + i, next, factors + i, ADD_ROWS, col, cols, sums);
  }
  for (; i < count; i++)
    add_some_rows(w, rows + i, rows + i, factors + i, 1, col, cols, sums);
}

INLINE void dot_group(const cursor *rows, int64_t group, int64_t count, const float *x,
                      vf accumulators[DOT_ROWS]) {
  x += group * FQ_GROUP;
  EACH(r, DOT_ROWS) {
    vf values[GROUP_REGISTERS];
    decode_dense(rows[r], group, count, values);
    EACH(i, GROUP_REGISTERS) {
      if (i * LANES < count)
        accumulators[r] =
            multiply_add(load_part(x + i * LANES, count - i * LANES), values[i], accumulators[r]);
    }
  }
}

static void dot_rows(const fq_matrix *w, int64_t row, int64_t rows, const float *x, float *sums) {
  const int64_t cols = w->cols;
  for (int64_t done = 0; done < rows; done += DOT_ROWS) {
    cursor at[DOT_ROWS];
    EACH(r, DOT_ROWS) {
      at[r] = open_rows(w, row + fq_min(done + r, rows - 1), IN_PLACE, ALONG_ROW);
    }
    uintptr_t ahead = (uintptr_t)at[0].data.start + (uintptr_t)(DOT_ROWS * w->row_bytes);
    for (int64_t first = 0; first < cols; first += FQ_DOT_COLS) {
      vf partial[DOT_ROWS] = {0};
      int64_t end = fq_min(first + FQ_DOT_COLS, cols), group = first / FQ_GROUP;
      for (; group < end / FQ_GROUP; group++, ahead += DOT_ROWS * BLOCK_BYTES) {
        prefetch(ahead, DOT_ROWS * BLOCK_BYTES);
        dot_group(at, group, FQ_GROUP, x, partial);
      }
      if (end % FQ_GROUP)
        dot_group(at, group, end % FQ_GROUP, x, partial);
      add_four(sums + done, horizontal_sums(partial[0], partial[1], partial[2], partial[3]));
    }
  }
}
