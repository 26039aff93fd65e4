/* The tables of CPU kernels: one for each instruction set, and one for each set and format.
 *
 * A kernel computes a slice. It has no threads, allocation or globals, needs no alignment beyond
 * its types', and reads nothing outside its arrays. A result's bits never depend on the slice that
 * it was part of. Rows count from a matrix's `first_row`. */
#pragma once

#include "formats/format.h"

enum {
  FQ_DOT_COLS = 512, /* float dot products add up partial sums of this many columns */
  FQ_ADD_ROWS = 4,   /* rows that `add_rows` takes at once */
  FQ_MAX_STREAM_VECTORS = 18,
  FQ_UNPACKED_BYTES = 24 << 10, /* scratch of the tiled int8 kernel; most of an L1 cache */
};

typedef enum {
  FQ_TILED, /* a panel is unpacked once, then met by a tile of several strips by several vectors */
  FQ_ACTIVATION_PARALLEL,
  FQ_WEIGHT_PARALLEL,
  FQ_NO_PARALLEL,
  FQ_STRATEGY_COUNT,
  FQ_AUTO_STRATEGY = FQ_STRATEGY_COUNT,
} fq_strategy;

typedef enum { FQ_NO_GATE, FQ_SILU, FQ_GELU_TANH, FQ_RELU2 } fq_activation;

/* 32 activations in int8, arranged for one format. */
typedef struct {
  int8_t values[FQ_GROUP];
  float scale;
  uint32_t start; /* takes the format's code offset out of the integer sum */
  union {
    uint32_t second_start; /* the same for the second half, if that is scaled apart */
    float sum;             /* meets the format's bias */
  };
} fq_int8_group;

/* sums[v][r] = w[row + r] . x[v]. Except for FQ_NO_PARALLEL, `rows` is a multiple of 16, and
 * whole panels if packed. Every strategy gives the same bits. */
typedef struct {
  const fq_matrix *w;
  int64_t row, rows;
  const fq_int8_group *x; /* (vectors, cols / 32) */
  int64_t vectors;
  float *sums;
  int64_t sums_stride;
  void *unpacked; /* FQ_UNPACKED_BYTES, aligned to 64 */
} fq_int8_slice;

typedef struct {
  fq_format format;

  /* Writes a row, not packed. False if a value is not finite or does not fit the format. */
  bool (*encode_row)(const fq_matrix *w, int64_t row, const float *x);

  /* In these three, `col` is a multiple of FQ_MAX_BLOCK, and so is `cols` unless it ends the row.
   */
  void (*decode_row)(const fq_matrix *w, int64_t row, int64_t col, int64_t cols, float scale,
                     float *y, uintptr_t ahead);
  /* sums[c] += factors[i] * w[rows[i]][col + c], in order, for `count` rows; `sums` is padded to
   * whole groups. */
  void (*add_rows)(const fq_matrix *w, const int64_t *rows, const float *factors, int64_t count,
                   int64_t col, int64_t cols, float *sums);
  /* sums[r] += w[row + r] . x, with the bits of `dot_tiles`; `sums` is padded to fours. */
  void (*dot_rows)(const fq_matrix *w, int64_t row, int64_t rows, const float *x, float *sums);

  /* Null for dense formats. */
  void (*round_activations)(const float *x, int64_t groups, fq_int8_group *out);
  void (*arrange_activations)(const int8_t *values, const float *scales, int64_t groups,
                              fq_int8_group *out);
  void (*multiply[FQ_STRATEGY_COUNT])(const fq_int8_slice *);
} fq_format_kernels;

/* A product of float32 `x` and float32 or float16 `w`, added to `sums`. Strides count elements. */
typedef struct {
  const float *x;
  int64_t vectors, x_stride;
  int64_t x_step; /* between a vector's elements; `outer_tiles` only */
  const void *w;
  fq_type w_type;
  int64_t rows, cols, w_stride;
  float *sums;
  int64_t sums_stride;
  uintptr_t ahead; /* if not 0, memory to prefetch meanwhile, about as much as `w` takes */
} fq_float_slice;

typedef struct {
  const fq_format_kernels *formats[FQ_FORMAT_COUNT];
  int stream_vectors[2]; /* by `packed`: up to here FQ_ACTIVATION_PARALLEL beats FQ_TILED */
  int tile_cols;         /* the width of the tallest tile of `outer_tiles` */

  /* sums[v][r] += x[v] . w[r], for at most FQ_DOT_COLS columns; `sums` is padded to fours. */
  void (*dot_tiles)(const fq_float_slice *);
  /* sums[v][c] += x[v][r] * w[r][c], in order of r; `sums` is padded to whole groups. */
  void (*outer_tiles)(const fq_float_slice *);

  /* For the benchmarks: does only int8 multiply-adds in registers, and returns how many. */
  int64_t (*int8_peak)(int64_t rounds);

  /* Element-wise kernels. `y` may be exactly one of the inputs. */
  void (*gate)(fq_activation, const float *gate, const float *up, float *y, int64_t count);
  void (*add)(const float *a, const float *b, float *y, int64_t count);
  void (*multiply)(const float *a, const float *b, float *y, int64_t count);
  void (*scale)(const float *x, float factor, float *y, int64_t count);
  void (*rms_norm)(const float *x, const float *weight, double eps, float *y, int64_t count);
  /* Turns each of `heads` vectors' pairs (i, i + pairs), or (2i, 2i + 1) if interleaved. */
  void (*rotate)(const float *x, const float *cosines, const float *sines, bool interleaved,
                 float *y, int64_t heads, int64_t pairs);
  void (*cosines_and_sines)(const float *turns, float *cosines, float *sines, int64_t count);

  void (*convert)(const void *x, fq_type from, void *y, fq_type to, int64_t count);
  void (*quantize_q8)(const float *x, int8_t *values, float *scales, int64_t groups);
  void (*dequantize_q8)(const int8_t *values, const float *scales, float *y, int64_t groups);

  /* scores = exp(scores - peak); returns their sum. `scores` is padded to whole groups. */
  float (*softmax_row)(float *scores, int64_t count, float *peak);
  /* One step of an online softmax, with a query in each of `tile_cols` columns. Column c sees the
   * keys in [first[c], end[c]). Updates `peaks` and `totals`, and shrinks `outputs` to match. */
  void (*softmax_columns)(float *scores, int64_t keys, const int32_t *first, const int32_t *end,
                          float *peaks, float *totals, float *outputs, int64_t dim);
} fq_kernels;

#define FQ_JOIN_(a, b, c) a##b##_##c
#define FQ_JOIN(a, b, c) FQ_JOIN_(a, b, c)
#define FQ_KERNELS(isa, of) FQ_JOIN(fq_kernels_, isa, of)
