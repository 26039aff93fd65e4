/* Chooses the kernels of a float product. Every choice gives the same bits.
 *
 *                 one vector                               a batch
 *   dense         the format's dot_rows, add_rows          decode_row, then the tiles
 *   quantized     dot_panel, add_panel; or unpack_rows,    unpack_rows, decode_unpacked, the tiles
 *                 then dot_unpacked, add_unpacked
 *   RARE          decode_row, then the tiles               the same
 */
#include "runtime/ops/float_rows.h"

#include <string.h>

enum {
  RARE_ROWS = 4, /* rows that one vector decodes at once, so they stay in L1 */
  CACHED_ACTIVATION_BYTES = 256 << 10, /* activations that stay in L2 beside the weights */
};

/* The bytes that `cols` columns take in one row. */
static int64_t bytes_of(const fq_matrix *w, int64_t cols) {
  const fq_format *format = fq_format_of(w->format);
  return cols * format->block_bytes >> __builtin_ctz((unsigned)format->block_weights);
}

static int64_t lane_of(const fq_matrix *w, int64_t row) {
  return (w->first_row + row) % FQ_PANEL_ROWS;
}

fq_region fq_region_of(const fq_matrix *w, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  const int64_t height = w->packed ? FQ_PANEL_ROWS : 1, lane = w->packed ? lane_of(w, row) : 0;
  return (fq_region){fq_row_address(w, row - lane) + (uintptr_t)(height * bytes_of(w, col)),
                     .runs = fq_ceil_div(lane + rows, height), .bytes = height * bytes_of(w, cols),
                     .stride = height * w->row_bytes};
}

/* ---- Unpacking ---- */

/* How many of the first rows can be unpacked together: one panel's, or in place any 16. */
static int64_t rows_together(fq_listed_rows part) {
  const int64_t most = fq_min(part.count, FQ_PANEL_ROWS);
  if (!part.w->packed)
    return most;
  const int64_t end = part.rows[0] - lane_of(part.w, part.rows[0]) + FQ_PANEL_ROWS;
  int64_t count = most;
  while (part.rows[count - 1] >= end)
    count--;
  return count;
}

static void copy_rows(uint8_t *to, const uint8_t *array, int64_t stride, int64_t offset,
                      int64_t bytes, fq_listed_rows part) {
  for (int64_t i = 0; i < part.count; i++)
    memcpy(to + i * bytes, array + (part.w->first_row + part.rows[i]) * stride + offset,
           (size_t)bytes);
}

/* Copies up to 16 rows in place, and returns them as a matrix. Its other rows hold stale bytes. */
static fq_matrix gather_rows(fq_listed_rows part, fq_float_scratch *scratch) {
  const fq_matrix *w = part.w;
  fq_matrix copy = *w;
  copy.first_row = 0, copy.cols = part.cols, copy.row_bytes = bytes_of(w, part.cols);
  copy.data = scratch->data;
  copy_rows(scratch->data, w->data, w->row_bytes, bytes_of(w, part.col), copy.row_bytes, part);
  if (fq_format_of(w->format)->scaling == FQ_GROUP_SCALES) {
    const int64_t per_byte = w->group_size / fq_type_size(w->scale_type); /* columns */
    for (int i = 0; i < 2; i++)
      copy_rows(scratch->scales[i], i ? w->biases : w->scales, w->cols / per_byte,
                part.col / per_byte, part.cols / per_byte, part);
    copy.scales = scratch->scales[0], copy.biases = scratch->scales[1];
  }
  return copy;
}

/* Finds 16 rows that hold the first `count`, which belong together, or gathers such rows. Sets the
 * scratch buffer's `unpacked` up for them. `part` has at most FQ_DOT_COLS columns. */
static fq_float_panel find_panel(fq_listed_rows part, int64_t count, fq_float_scratch *scratch) {
  const fq_matrix *w = part.w;
  fq_unpacked_rows *to = &scratch->unpacked;
  to->group_count = part.cols / FQ_GROUP;
  to->group_bytes = (uintptr_t)bytes_of(w, FQ_GROUP);
  to->count = count = fq_min(count, FQ_PANEL_ROWS); /* tells GCC the bound */
  const int64_t offset = bytes_of(w, part.col), first = part.rows[0];
  fq_float_panel panel = {w, first, part.col, part.cols, .ahead = to->ahead};
  if (w->packed) {
    panel.row -= lane_of(w, first);
    const int64_t later = count < part.count ? part.rows[count] : first + FQ_PANEL_ROWS;
    const int64_t bytes = bytes_of(w, part.cols);
    const uintptr_t next =
        fq_row_address(w, later - lane_of(w, later)) + (uintptr_t)(FQ_PANEL_ROWS * offset);
    for (int64_t i = 0; i < count; i++) {
      to->lanes[i] = (uint8_t)(part.rows[i] - panel.row);
      to->ahead[i] = next + (uintptr_t)(i * bytes);
    }
    return panel;
  }
  for (int64_t i = 0; i < count; i++) {
    const int64_t next = count + i < part.count ? part.rows[count + i] : part.rows[i] + count;
    to->lanes[i] = (uint8_t)i;
    to->ahead[i] = fq_row_address(w, next) + (uintptr_t)offset;
  }
  if (part.rows[count - 1] - first != count - 1 || first + FQ_PANEL_ROWS > w->rows) {
    part.count = count;
    scratch->gathered = gather_rows(part, scratch);
    panel.w = &scratch->gathered, panel.row = panel.col = 0;
  }
  return panel;
}

static void unpack(const fq_kernels *kernels, fq_float_panel panel, fq_float_scratch *scratch) {
  fq_kernels_for(kernels, panel.w)->unpack_rows(panel.w, panel.row, panel.col, &scratch->unpacked);
}

/* Decodes the first `count` rows one at a time, prefetching as many later ones. */
static void decode_each(const fq_kernels *kernels, fq_listed_rows part, int64_t count, float *y,
                        int64_t stride) {
  const fq_matrix *w = part.w;
  const int64_t offset = bytes_of(w, part.col), bytes = bytes_of(w, part.cols);
  for (int64_t i = 0; i < count; i++) {
    const int64_t row = part.rows[i], lane = lane_of(w, row);
    const int64_t next = i + RARE_ROWS < part.count ? part.rows[i + RARE_ROWS] : row + RARE_ROWS;
    const uintptr_t ahead = w->packed ? fq_row_address(w, row - lane + FQ_PANEL_ROWS) +
                                            (uintptr_t)(FQ_PANEL_ROWS * offset + lane * bytes)
                                      : fq_row_address(w, next) + (uintptr_t)offset;
    fq_kernels_for(kernels, w)->decode_row(w, row, part.col, part.cols, 1, y + i * stride, ahead);
  }
}

void fq_decode_rows(const fq_kernels *kernels, fq_listed_rows part, float *y, int64_t stride,
                    fq_float_scratch *scratch) {
  if (!fq_kernels_for(kernels, part.w)->unpack_rows) {
    decode_each(kernels, part, part.count, y, stride);
    return;
  }
  for (int64_t count; part.count > 0; part.rows += count, part.count -= count) {
    count = rows_together(part);
    unpack(kernels, find_panel(part, count, scratch), scratch);
    kernels->decode_unpacked(&scratch->unpacked, y, stride);
    y += count * stride;
  }
}

/* ---- a @ w ---- */

void fq_add_rows(const fq_kernels *kernels, fq_listed_rows part, const float *factors, float *sums,
                 fq_float_scratch *scratch) {
  const fq_format_kernels *format = fq_kernels_for(kernels, part.w);
  if (format->add_rows) {
    format->add_rows(part.w, part.rows, factors, part.count, part.col, part.cols, sums);
    return;
  }
  for (int64_t count; part.count > 0; part.rows += count, part.count -= count, factors += count) {
    count = format->unpack_rows ? rows_together(part) : fq_min(part.count, RARE_ROWS);
    for (int64_t c = 0; c < part.cols; c += FQ_DOT_COLS) {
      fq_listed_rows piece = part;
      piece.col += c, piece.cols = fq_min(FQ_DOT_COLS, part.cols - c);
      if (format->add_panel && count == FQ_PANEL_ROWS) {
        fq_float_panel panel = find_panel(piece, count, scratch);
        panel.x = factors, panel.sums = sums + c;
        format->add_panel(&panel);
      } else if (format->unpack_rows) {
        unpack(kernels, find_panel(piece, count, scratch), scratch);
        kernels->add_unpacked(&scratch->unpacked, factors, sums + c);
      } else {
        decode_each(kernels, piece, count, scratch->decoded, FQ_DECODED_STRIDE);
        kernels->outer_tiles(
            &(fq_float_slice){factors, 1, .w = scratch->decoded, .rows = count, .cols = piece.cols,
                              .w_row_bytes = 4 * FQ_DECODED_STRIDE, .sums = sums + c});
      }
    }
  }
}

/* ---- w @ x ---- */

static void list_consecutive(int64_t *rows, int64_t first, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    rows[i] = first + i;
}

static void dot_unpacking(const fq_kernels *kernels, const fq_matrix *w, int64_t row, int64_t end,
                          const float *x, float *sums, fq_float_scratch *scratch) {
  const fq_format_kernels *format = fq_kernels_for(kernels, w);
  int64_t rows[FQ_PANEL_ROWS];
  for (int64_t count; row < end; row += count, sums += count) {
    const int64_t lane = w->packed ? lane_of(w, row) : 0;
    count = fq_min(FQ_PANEL_ROWS - lane, end - row);
    list_consecutive(rows, row, count);
    const uintptr_t next = fq_row_address(w, row - lane + FQ_PANEL_ROWS);
    float totals[FQ_PANEL_ROWS] = {0};
    for (int64_t col = 0; col < w->cols; col += FQ_DOT_COLS) {
      const int64_t cols = fq_min(FQ_DOT_COLS, w->cols - col);
      fq_float_panel panel =
          find_panel((fq_listed_rows){w, rows, count, col, cols}, count, scratch);
      if (format->dot_panel && count == FQ_PANEL_ROWS) {
        panel.x = x + col, panel.sums = totals;
        format->dot_panel(&panel);
      } else {
        unpack(kernels, panel, scratch);
        kernels->dot_unpacked(&scratch->unpacked, x + col, totals,
                              next + (uintptr_t)(FQ_PANEL_ROWS * bytes_of(w, col)));
      }
    }
    memcpy(sums, totals + lane, (size_t)count * sizeof(float));
  }
}

/* Adds the product of at most FQ_DECODED_ROWS rows to `slice.sums`, FQ_DOT_COLS columns at a time.
 * A short band prefetches the whole of the next one, and a tall one its own next columns. */
static void dot_band(const fq_kernels *kernels, const fq_matrix *w, int64_t row,
                     fq_float_slice slice, bool is_tall, fq_float_scratch *scratch) {
  int64_t rows[FQ_DECODED_ROWS];
  list_consecutive(rows, row, slice.rows);
  for (int64_t col = 0; col < w->cols; col += slice.cols, slice.x += slice.cols) {
    slice.cols = fq_min(FQ_DOT_COLS, w->cols - col);
    if (fq_is_plain_float32(w)) {
      slice.w = w->data + (w->first_row + row) * w->row_bytes + 4 * col;
      slice.w_row_bytes = w->row_bytes;
      slice.ahead =
          (fq_region){fq_row_address(w, row + slice.rows) + (uintptr_t)(4 * slice.rows * col),
                      .runs = 1, .bytes = 4 * slice.rows * slice.cols};
    } else {
      slice.w = scratch->decoded, slice.w_row_bytes = 4 * FQ_DECODED_STRIDE;
      fq_decode_rows(kernels, (fq_listed_rows){w, rows, slice.rows, col, slice.cols},
                     scratch->decoded, FQ_DECODED_STRIDE, scratch);
    }
    if (is_tall) {
      const bool is_last = col + slice.cols == w->cols;
      slice.ahead = fq_region_of(w, is_last ? row + slice.rows : row, slice.rows,
                                 is_last ? 0 : col + slice.cols, FQ_DOT_COLS);
    }
    kernels->dot_tiles(&slice);
  }
}

void fq_dot_rows(const fq_kernels *kernels, const fq_matrix *w, int64_t row, int64_t rows,
                 const float *x, int64_t vectors, float *sums, int64_t stride,
                 fq_float_scratch *scratch) {
  const fq_format_kernels *format = fq_kernels_for(kernels, w);
  for (int64_t v = 0; v < vectors; v++)
    memset(sums + v * stride, 0, (size_t)fq_round_up(rows, 4) * sizeof(float));
  if (vectors == 1 && format->dot_rows) {
    format->dot_rows(w, row, rows, x, sums);
    return;
  }
  if (vectors == 1 && format->unpack_rows) {
    dot_unpacking(kernels, w, row, row + rows, x, sums, scratch);
    return;
  }
  /* If the activations fit the cache, read the weights sequentially. Otherwise take many rows at
   * once, so that each piece of the activations is used many times. */
  const bool is_tall = vectors > 16 && 4 * vectors * w->cols > CACHED_ACTIVATION_BYTES;
  const int64_t band = is_tall ? FQ_DECODED_ROWS : format->unpack_rows ? FQ_PANEL_ROWS : RARE_ROWS;
  for (int64_t r = 0; r < rows; r += band)
    dot_band(kernels, w, row + r,
             (fq_float_slice){x, vectors, w->cols, .rows = fq_min(band, rows - r), .sums = sums + r,
                              .sums_stride = stride},
             is_tall, scratch);
}
