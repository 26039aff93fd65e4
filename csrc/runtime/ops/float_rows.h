/* Float products of some rows of a matrix in any format. They run on the calling thread. */
#pragma once

#include "runtime/context.h"

enum {
  FQ_DECODED_ROWS = 64,
  FQ_DECODED_STRIDE = FQ_DOT_COLS + 16, /* a power-of-two stride causes cache set conflicts */
};

typedef struct {
  fq_unpacked_rows unpacked;
  /* Rows that are not consecutive are copied here first, at up to 16 bits for each weight. */
  fq_matrix gathered;
  uint8_t data[FQ_PANEL_ROWS * FQ_DOT_COLS * 2];
  uint8_t scales[2][FQ_PANEL_ROWS * FQ_DOT_COLS / FQ_GROUP * sizeof(float)];
  _Alignas(64) float decoded[FQ_DECODED_ROWS * FQ_DECODED_STRIDE];
} fq_float_scratch;

/* Columns [col, col + cols) of the `count` listed rows, which are in increasing order. `col` is a
 * multiple of FQ_MAX_BLOCK, and so is `cols` unless the range reaches the end of the rows. */
typedef struct {
  const fq_matrix *w;
  const int64_t *rows;
  int64_t count, col, cols;
} fq_listed_rows;

/* y[i * stride + c] = w[rows[i]][col + c], for at most FQ_DOT_COLS columns. */
void fq_decode_rows(const fq_kernels *, fq_listed_rows, float *y, int64_t stride,
                    fq_float_scratch *);

/* sums[c] += factors[i] * w[rows[i]][col + c], in order of i. `sums` is padded to FQ_GROUP. */
void fq_add_rows(const fq_kernels *, fq_listed_rows, const float *factors, float *sums,
                 fq_float_scratch *);

/* sums[v * stride + r] = dot(w[row + r], x[v]). Each row of `sums` is padded to a multiple of 4. */
void fq_dot_rows(const fq_kernels *, const fq_matrix *w, int64_t row, int64_t rows, const float *x,
                 int64_t vectors, float *sums, int64_t stride, fq_float_scratch *);

/* The memory that holds a submatrix, for prefetching. Its rows may be past the matrix's end. */
fq_region fq_region_of(const fq_matrix *w, int64_t row, int64_t rows, int64_t col, int64_t cols);

/* Whether the float tiles can read the matrix as it is. */
static inline bool fq_is_plain_float32(const fq_matrix *w) {
  return w->format == FQ_FORMAT_f32 && w->row_bytes % 4 == 0;
}
