/* The descriptions of a weight format and of a weight matrix, which all the native code shares. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum {
  FQ_GROUP = 32,      /* weights that are decoded together; activations that share one int8 scale */
  FQ_PANEL_ROWS = 16, /* rows that the packed layout interleaves */
  FQ_MAX_BLOCK = 256, /* a multiple of every format's block size and `group_size` */
  FQ_MAX_RUNS = 4,    /* the most entries in a format's FIELDS */
  FQ_NOT_IN_GGUF = -1,
};

typedef enum {
#define FQ_FORMAT(name) FQ_FORMAT_##name,
#include "formats/formats.def"
#undef FQ_FORMAT
  FQ_FORMAT_COUNT
} fq_format_id;

typedef enum {
  FQ_F32,
  FQ_F16,
  FQ_BF16,
  FQ_Q8_HEAD, /* KV caches only: a head is its int8 values, then a float32 scale for each 32 */
} fq_type;

/* Where a format keeps its scales. */
typedef enum {
  FQ_UNSCALED,     /* dense floats */
  FQ_BLOCK_SCALES, /* inside each block */
  FQ_GROUP_SCALES, /* in separate arrays: a scale, and perhaps a bias, for each `group_size` */
  FQ_TENSOR_SCALE, /* one float32 for the whole tensor */
} fq_scaling;

/* `count` consecutive fields of a block, each of `width` bytes: 1, 2 or 4. */
typedef struct {
  int count, width;
} fq_run_of_fields;

typedef struct {
  const char *name;
  fq_scaling scaling;
  int block_weights, block_bytes;
  fq_run_of_fields fields[FQ_MAX_RUNS]; /* the block's fields in order; packing interleaves them */
  int ggml_type;                        /* its type id in GGUF files, or FQ_NOT_IN_GGUF */
  bool has_encoder;                     /* false if it can only be read */
  bool has_biases;                      /* whether FQ_GROUP_SCALES come with biases */
  bool has_factors;                     /* whether a matrix may have row factors */
  bool has_int8_kernels;
} fq_format;

/* Multiplies and then divides each scale in a row. Checkpoints have one for a tensor or an expert;
 * repeating it for each row lets matrices be sliced and stacked. Libraries differ in whether they
 * multiply or divide, and a reciprocal would not give their exact values. */
typedef struct {
  float scale, divisor;
} fq_row_factor;

/* A matrix: rows [first_row, first_row + rows) of its arrays. No pointer needs any alignment.
 *
 * In place, row r starts at data + r * row_bytes. Packed, each panel of 16 rows still takes 16 *
 * row_bytes, but its rows are interleaved field by field. The field of `width` bytes at byte
 * `offset` of row r is then at
 *
 *     panel + 16 * offset + (r % 16) * width
 *
 * so that one SIMD load gives each lane the same field of a different row. The last panel is
 * padded with zeros. Separate arrays of scales and biases are packed in the same way.
 *
 * In a format that has factors, `scales` is null or holds an fq_row_factor for each row. */
typedef struct {
  fq_format_id format;
  bool packed;
  int64_t first_row, rows, cols, row_bytes;
  int64_t group_size;
  fq_type scale_type;
  const uint8_t *data, *scales, *biases;
} fq_matrix;

/* The address of a row's factor, in either layout. */
static inline const uint8_t *fq_row_factor_at(const fq_matrix *w, int64_t row) {
  return w->scales + (w->first_row + row) * (int64_t)sizeof(fq_row_factor);
}

static inline fq_row_factor fq_row_factor_of(const fq_matrix *w, int64_t row) {
  fq_row_factor factor = {1, 1};
  if (w->scales)
    memcpy(&factor, fq_row_factor_at(w, row), sizeof factor);
  return factor;
}

static inline int fq_type_size(fq_type type) { return type == FQ_F32 ? 4 : 2; }
static inline int64_t fq_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t fq_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t fq_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t fq_round_up(int64_t a, int64_t b) { return fq_ceil_div(a, b) * b; }
