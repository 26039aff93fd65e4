/* The function tables of the CPU kernels: one for each instruction set, and one for each pair of
 * an instruction set and a format.
 *
 * A kernel computes one slice of an operation. It starts no threads, allocates nothing and uses no
 * globals. Unless stated, it needs only the natural alignment of its types. It reads nothing
 * outside its arrays. The bits of a result do not depend on how the operation was cut into slices.
 * Row numbers are relative to the matrix's `first_row`. */
#pragma once

#include "formats/format.h"

enum {
  FQ_DOT_COLS = 512,            /* float dot products are summed in pieces of this many columns */
  FQ_ADD_ROWS = 4,              /* rows that `add_rows` processes in one pass */
  FQ_MAX_TILE_COLS = 32,        /* upper bound on `tile_cols`, which is a power of two */
  FQ_MAX_STREAM_VECTORS = 18,   /* upper bound on every instruction set's STREAM_VECTORS */
  FQ_MAX_TILE_ROWS = 32,        /* upper bound on the rows in an int8 tile */
  FQ_UNPACKED_BYTES = 64 << 10, /* the tiled int8 kernel's scratch; the part in use fits L1 */
};

typedef enum {
  FQ_TILED,               /* unpack a panel once, then multiply it by every vector */
  FQ_ACTIVATION_PARALLEL, /* decode weights in registers, and use them for several vectors */
  FQ_WEIGHT_PARALLEL,     /* one vector at a time against many rows */
  FQ_NO_PARALLEL,         /* one row and one vector at a time */
  FQ_STRATEGY_COUNT,
  FQ_AUTO_STRATEGY = FQ_STRATEGY_COUNT,
} fq_strategy;

typedef enum { FQ_NO_GATE, FQ_SILU, FQ_GELU_TANH, FQ_RELU2, FQ_CLAMPED_SWIGLU } fq_activation;

/* A group of 32 activations rounded to int8, with the sums that one format's kernels need. */
typedef struct {
  int8_t values[FQ_GROUP];
  float scale;
  union {
    uint32_t initial;       /* the accumulator's initial value: -zero_point * sum(values) */
    float first_scaled_sum; /* `scaled_sum` for the first 16 values, if they have their own bias */
  };
  union {
    uint32_t second_initial; /* `initial` for the last 16 values, if they have their own scale */
    float scaled_sum;        /* scale * sum(values), to be multiplied by the format's bias */
  };
} fq_int8_group;

/* The arguments of an int8 product: sums[v][r] = dot(w[row + r], x[v]). Except for
 * FQ_NO_PARALLEL, `rows` is a multiple of 16, and packed weights must start at a panel boundary.
 * FQ_TILED may write sums up to the next multiple of FQ_MAX_TILE_ROWS. Every strategy gives the
 * same bits. */
typedef struct {
  const fq_matrix *w;
  int64_t row, rows;
  const fq_int8_group *x; /* (vectors, cols / 32) */
  int64_t vectors;
  float *sums;
  int64_t sums_stride;
  void *unpacked; /* FQ_UNPACKED_BYTES, aligned to 64 */
} fq_int8_slice;

/* The arguments of `unpack`: one tile's rows from `row`, and columns [col, end_col). Strips that
 * would pass `end_row` repeat the last one. */
typedef struct {
  const fq_matrix *w;
  int64_t row, end_row, col, end_col;
  void *unpacked;
} fq_unpacking;

/* A position in memory that a loop prefetches from, and the bytes that it moves in each step. */
typedef struct {
  uintptr_t address, step;
} fq_prefetcher;

typedef struct {
  fq_format format;

  /* Quantizes `x` into one row of the in-place layout. Returns false if a value is not finite or
   * is too large for the format. Null unless `format.has_encoder`. */
  bool (*encode_row)(const fq_matrix *w, int64_t row, const float *x);

  /* y[c] = scale * w[row][col + c]. Prefetches as many bytes as it reads, from address `ahead`.
   * Here and in `add_rows`, `col` is a multiple of FQ_MAX_BLOCK, and so is `cols` unless the
   * range reaches the end of the row. */
  void (*decode_row)(const fq_matrix *w, int64_t row, int64_t col, int64_t cols, float scale,
                     float *y, uintptr_t ahead);
  /* sums[c] += factors[i] * w[rows[i]][col + c], for i from 0 to count - 1 in that order. `sums`
   * is padded to a multiple of FQ_GROUP. */
  void (*add_rows)(const fq_matrix *w, const int64_t *rows, const float *factors, int64_t count,
                   int64_t col, int64_t cols, float *sums);
  /* sums[r] += dot(w[row + r], x), with the same bits as `dot_tiles` gives. `sums` is padded to
   * a multiple of 4. */
  void (*dot_rows)(const fq_matrix *w, int64_t row, int64_t rows, const float *x, float *sums);

  /* The int8 kernels, null for dense formats. The first two prepare activations: from floats, or
   * from values that are already int8. */
  void (*round_activations)(const float *x, int64_t groups, fq_int8_group *out);
  void (*arrange_activations)(const int8_t *values, const float *scales, int64_t groups,
                              fq_int8_group *out);
  /* A strategy whose entry is null runs as `multiply_tiled`, which uses the next two fields. */
  void (*multiply[FQ_STRATEGY_COUNT])(const fq_int8_slice *);
  void (*unpack)(const fq_unpacking *, fq_prefetcher *);
  int int8_kind; /* flags from int8_group.h */
} fq_format_kernels;

/* The arguments of a product of float32 `x` and float32 or float16 `w`, which is added to
 * `sums`. Strides are in elements. */
typedef struct {
  const float *x;
  int64_t vectors, x_stride;
  int64_t x_step; /* stride between the elements of one vector; `outer_tiles` only */
  const void *w;
  fq_type w_type;
  int64_t rows, cols, w_stride;
  float *sums;
  int64_t sums_stride;
  uintptr_t ahead; /* if not 0, an address from which to prefetch about as many bytes as `w` has */
} fq_float_slice;

/* One query head's attention over one span of keys, before it is divided by `total`. */
typedef struct {
  float maximum, total;
  float padding[14]; /* aligns `output` to a cache line */
  float output[];    /* `dim` floats, padded to a multiple of FQ_GROUP */
} fq_partial;

static inline int64_t fq_partial_bytes(int64_t dim) {
  return (int64_t)sizeof(fq_partial) + 4 * fq_round_up(dim, FQ_GROUP);
}

static inline fq_partial *fq_partial_at(fq_partial *partials, int64_t index, int64_t dim) {
  return (fq_partial *)((char *)partials + index * fq_partial_bytes(dim));
}

/* The maximum of no scores. -infinity would give NaN when subtracted from itself. */
#define FQ_NO_MAXIMUM (-3.4028235e38f)

/* The last step of attention. A key with a weight of 0 can change a sum in only one way, from -0
 * to +0, so this turns every -0 into +0. */
#define FQ_NORMALIZE(output, inverse_total) ((output) * (inverse_total) + 0.0f)

/* The arguments of `attend_strip`, which adds one span of keys to the attention of `tile_cols`
 * queries. Query c sees keys [first[c], end[c]) of the span, and neither array may decrease.
 * `queries` and the last four arrays must be aligned to a SIMD register. */
typedef struct {
  const float *queries;       /* (dim, tile_cols), already scaled */
  const float *keys, *values; /* (keys of the span, stride) */
  int64_t dim, stride;
  const int32_t *first, *end;
  float *scores;          /* scratch: (keys of the span, tile_cols) */
  float *maxima, *totals; /* (tile_cols), over the spans so far */
  float *outputs;         /* (dim, tile_cols), likewise */
} fq_attention_strip;

typedef struct {
  const fq_format_kernels *formats[FQ_FORMAT_COUNT];
  int stream_vectors[2]; /* the largest batch that does not use FQ_TILED: {in place, packed} */
  int tile_cols;         /* columns in the tile that `outer_tiles` uses for 3 or more vectors */

  void (*multiply_tiled)(const fq_int8_slice *, const fq_format_kernels *);

  /* sums[v][r] += dot(x[v], w[r]), for at most FQ_DOT_COLS columns. Each row of `sums` is padded
   * to a multiple of 4. */
  void (*dot_tiles)(const fq_float_slice *);
  /* sums[v][c] += x[v][r] * w[r][c], in order of r. Each row of `sums` is padded to a multiple
   * of FQ_GROUP. */
  void (*outer_tiles)(const fq_float_slice *);

  /* For the benchmarks: does only int8 multiply-adds in registers, and returns how many. */
  int64_t (*int8_peak)(int64_t rounds);

  /* Element-wise kernels. `y` may be the same array as an input, but may not partly overlap one. */
  void (*gate)(fq_activation, const float *gate, const float *up, float *y, int64_t count);
  void (*add)(const float *a, const float *b, float *y, int64_t count);
  void (*multiply)(const float *a, const float *b, float *y, int64_t count);
  void (*scale)(const float *x, float factor, float *y, int64_t count);
  void (*rms_norm)(const float *x, const float *weight, double eps, float *y, int64_t count);
  void (*softmax)(const float *x, float factor, float *y, int64_t count);
  /* y = the sum of weights[r] * x[r * stride :], in order of r. */
  void (*weighted_sum)(const float *x, int64_t rows, int64_t stride, const float *weights, float *y,
                       int64_t count);
  /* RoPE: rotates the pairs (i, i + pairs) of each head, or (2i, 2i + 1) if interleaved. */
  void (*rotate)(const float *x, const float *cosines, const float *sines, bool interleaved,
                 float *y, int64_t heads, int64_t pairs);
  void (*cosines_and_sines)(const float *turns, float *cosines, float *sines, int64_t count);

  void (*convert)(const void *x, fq_type from, void *y, fq_type to, int64_t count);
  void (*quantize_q8)(const float *x, int8_t *values, float *scales, int64_t groups);
  void (*dequantize_q8)(const int8_t *values, const float *scales, float *y, int64_t groups);

  /* Replaces scores [first, end) of a span by exp(score - maximum), and sets the partial's maximum
   * and total. It may overwrite the span's other scores. */
  void (*softmax_row)(float *scores, int64_t first, int64_t end, fq_partial *partial);
  /* Merges partials 0, stride, 2 * stride, ... into the first, and writes the result to `y`. */
  void (*merge_spans)(fq_partial *partials, int64_t count, int64_t stride, int64_t dim, float *y);
  void (*attend_strip)(const fq_attention_strip *);
} fq_kernels;

/* FQ_KERNELS(avx2, q4_0) is the name of a table: fq_kernels_avx2_q4_0. */
#define FQ_JOIN_(a, b, c) a##b##_##c
#define FQ_JOIN(a, b, c) FQ_JOIN_(a, b, c)
#define FQ_KERNELS(isa, of) FQ_JOIN(fq_kernels_, isa, of)
