/* The function tables of the CPU kernels: one for each instruction set, and one for each pair of
 * an instruction set and a format.
 *
 * A kernel computes one slice of an operation. It starts no threads, allocates nothing and uses no
 * globals. Unless stated, it needs only the natural alignment of its types. It reads nothing
 * outside its arrays. The bits of a result do not depend on how the operation was cut into slices.
 * Row numbers are relative to the matrix's `first_row`. */
#pragma once

#include <math.h>
#include <stdalign.h>

#include "formats/format.h"

enum {
  FQ_DOT_COLS = 512,            /* float dot products are summed in pieces of this many columns */
  FQ_SPAN_KEYS = 128,           /* in attention; changing it changes the last bits of results */
  FQ_MAX_TILE_COLS = 64,        /* a multiple of every `tile_cols` */
  FQ_MAX_STRIP_QUERIES = 48,    /* upper bound on `strip_queries` */
  FQ_MAX_STREAM_VECTORS = 18,   /* upper bound on every instruction set's STREAM_VECTORS */
  FQ_MAX_TILE_ROWS = 32,        /* upper bound on the rows in an int8 tile */
  FQ_UNPACKED_BYTES = 64 << 10, /* the tiled int8 kernel's scratch; the part in use fits L1 */
  FQ_REPACKED_COLS = 1024,      /* the most columns of in-place weights that are packed at once */
  FQ_REPACKED_BYTES = 44 << 10, /* the scratch for two panels of them */
};

typedef enum {
  FQ_TILED,               /* unpack a panel once, then multiply it by every vector */
  FQ_ACTIVATION_PARALLEL, /* decode weights in registers, and use them for several vectors */
  FQ_WEIGHT_PARALLEL,     /* one vector at a time against many rows */
  FQ_NO_PARALLEL,         /* one row and one vector at a time */
  FQ_STRATEGY_COUNT,
  FQ_AUTO_STRATEGY = FQ_STRATEGY_COUNT,
} fq_strategy;

/* How activations may be rounded to int8: not at all, as `quantize_q8` does, or more coarsely. */
typedef enum { FQ_UNROUNDED, FQ_ROUND_FINELY, FQ_ROUND_COARSELY } fq_rounding;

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
  void *unpacked, *repacked; /* FQ_UNPACKED_BYTES and FQ_REPACKED_BYTES, aligned to 64 */
  bool is_coarse;            /* as given to `round_activations` */
} fq_int8_slice;

/* The arguments of `unpack`: one tile's rows from `row`, and columns [col, end_col). Strips that
 * would pass `end_row` repeat the last one. */
typedef struct {
  const fq_int8_slice *slice;
  int64_t row, end_row, col, end_col;
} fq_unpacking;

/* A position in memory that a loop prefetches from, and the bytes that it moves in each step. */
typedef struct {
  uintptr_t address, step;
} fq_prefetcher;

/* How `unpack_rows` stores a row's 32 weights. */
typedef enum {
  FQ_SIGNED_BYTES,   /* weight = byte * scale */
  FQ_UNSIGNED_BYTES, /* weight = byte * scale + bias */
  FQ_NIBBLE_PAIRS,   /* levels[nibble] * scale + bias; the first half's bytes hold both halves */
} fq_level_coding;

/* One group of 16 rows. The first index is the half of the group. */
typedef struct {
  alignas(64) uint8_t bytes[2][FQ_PANEL_ROWS * FQ_GROUP / 2]; /* see UNPACKED_ROW_OFFSET */
  float scales[2][FQ_PANEL_ROWS], biases[2][FQ_PANEL_ROWS];
} fq_unpacked_group;

/* 16 rows of weights in the one form that the float kernels read for all quantized formats. */
typedef struct {
  fq_unpacked_group groups[FQ_DOT_COLS / FQ_GROUP];
  float levels[16];
  fq_level_coding coding;

  /* The caller of `unpack_rows` sets the rest. Rows lanes[0] to lanes[count - 1] are used. With
   * each group of row lanes[i], a kernel prefetches the next `group_bytes` from ahead[i]. */
  int64_t group_count, count;
  uint8_t lanes[FQ_PANEL_ROWS];
  uintptr_t ahead[FQ_PANEL_ROWS], group_bytes;
} fq_unpacked_rows;

/* The arguments of one vector's product with the 16 rows from `row`, and at most FQ_DOT_COLS
 * columns from `col`. It prefetches as many bytes as row i has from ahead[i]. */
typedef struct {
  const fq_matrix *w;
  int64_t row, col, cols;
  const float *x;
  float *sums;
  const uintptr_t *ahead;
} fq_float_panel;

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
  /* Unpacks the 16 rows from `row`, and `group_count` groups from `col`. If they are packed, they
   * must be one panel. Null for dense and RARE formats. */
  void (*unpack_rows)(const fq_matrix *w, int64_t row, int64_t col, fq_unpacked_rows *);
  /* `unpack_rows` fused with `dot_unpacked`, and with `add_unpacked` of all 16 rows. May be null.
   */
  void (*dot_panel)(const fq_float_panel *), (*add_panel)(const fq_float_panel *);

  /* These two are for dense formats only.
   * sums[c] += factors[i] * w[rows[i]][col + c], for i from 0 to count - 1 in that order. `sums`
   * is padded to a multiple of FQ_GROUP. */
  void (*add_rows)(const fq_matrix *w, const int64_t *rows, const float *factors, int64_t count,
                   int64_t col, int64_t cols, float *sums);
  /* sums[r] += dot(w[row + r], x), with the same bits as `dot_tiles` gives. `sums` is padded to
   * a multiple of 4. */
  void (*dot_rows)(const fq_matrix *w, int64_t row, int64_t rows, const float *x, float *sums);

  /* The int8 kernels, null for dense formats. The first two prepare activations: from floats, or
   * from values that are already int8. `is_coarse` allows a coarser rounding where that is faster.
   */
  void (*round_activations)(const float *x, int64_t groups, bool is_coarse, fq_int8_group *out);
  void (*arrange_activations)(const int8_t *values, const float *scales, int64_t groups,
                              fq_int8_group *out);
  /* A strategy whose entry is null runs as `multiply_tiled`, which uses the next two fields. */
  void (*multiply[FQ_STRATEGY_COUNT])(const fq_int8_slice *);
  void (*unpack)(const fq_unpacking *, fq_prefetcher *);
  int stream_vectors; /* the largest batch that does not use FQ_TILED */
  int int8_kinds[2];  /* flags from int8_group.h, indexed by `is_coarse` */
} fq_format_kernels;

/* Memory to prefetch: `runs` ranges of `bytes` bytes, which start `stride` bytes apart. */
typedef struct {
  uintptr_t address;
  int64_t runs, bytes, stride;
} fq_region;

/* The arguments of a product of float32 `x` and `w`, which is added to `sums`. */
typedef struct {
  const float *x;
  int64_t vectors, x_stride;
  const void *w;
  int64_t rows, cols, w_row_bytes;
  float *sums;
  int64_t sums_stride;
  fq_region ahead; /* prefetched during the product */
} fq_float_slice;

static inline int64_t fq_head_bytes(fq_type type, int64_t dim) {
  return type == FQ_Q8_HEAD ? dim + dim / 8 : dim * fq_type_size(type);
}

/* `count` consecutive keys and values of `kv_heads` heads, and for each of those, `group` heads of
 * one query. Each of the last three arrays has a row for each query head. */
typedef struct {
  fq_type type;
  const uint8_t *keys, *values;
  int64_t count, row_bytes, kv_heads, group, dim;
  const float *queries; /* already scaled, and padded with zeros to whole registers */
  float *scores;        /* followed by 3 spare floats */
  float *outputs;       /* padded to a multiple of FQ_GROUP */
  int64_t query_stride, score_stride, output_stride;
} fq_attention_span;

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

/* 1 / the softmax's denominator. A sink is one more score, with no value; -infinity means none. */
static inline float fq_inverse_total(float maximum, float total, float sink) {
  return 1 / (sink == -INFINITY ? total : total + expf(sink - maximum));
}

/* The last step of attention. A key with a weight of 0 can change a sum in only one way, from -0
 * to +0, so this turns every -0 into +0. */
#define FQ_NORMALIZE(output, inverse_total) ((output) * (inverse_total) + 0.0f)

/* The size in floats of a span's keys or values, as `load_span` arranges them. */
#define FQ_SPAN_FLOATS(padded_dim) ((padded_dim) * (FQ_SPAN_KEYS + 1))

/* The arguments of `attend_strip`, which adds one span of keys to the attention of `strip_queries`
 * queries. Query c sees keys [first[c], end[c]) of the span, and neither array may decrease. The
 * float arrays must be aligned to a SIMD register. `dim` is padded with zeros to whole registers.
 */
typedef struct {
  const float *queries;       /* (dim, strip_queries), already scaled */
  const float *keys, *values; /* from `load_span` */
  int64_t dim;
  const int32_t *first, *end;
  float *scores;          /* scratch: (FQ_SPAN_KEYS, strip_queries) */
  float *maxima, *totals; /* (strip_queries), over the spans so far */
  float *outputs;         /* (dim, strip_queries), likewise */
} fq_attention_strip;

typedef struct {
  const fq_format_kernels *formats[FQ_FORMAT_COUNT];
  int stream_vectors; /* the largest batch that counts as small */
  int tile_cols;      /* columns in the tile that `outer_tiles` uses for 3 or more vectors */
  int lanes, strip_queries;

  void (*multiply_tiled)(const fq_int8_slice *, const fq_format_kernels *);

  /* sums[v][r] += dot(x[v], w[r]), for at most FQ_DOT_COLS columns. Each row of `sums` is padded
   * to a multiple of 4. */
  void (*dot_tiles)(const fq_float_slice *);
  /* sums[v][c] += x[v][r] * w[r][c], in order of r. Each row of `sums` is padded to a multiple
   * of FQ_GROUP. */
  void (*outer_tiles)(const fq_float_slice *);

  /* sums[r] += dot(row r, x) for all 16 rows. It prefetches as many bytes as they had from `ahead`.
   */
  void (*dot_unpacked)(const fq_unpacked_rows *, const float *x, float *sums, uintptr_t ahead);
  /* sums[c] += factors[i] * row lanes[i], in order of i. */
  void (*add_unpacked)(const fq_unpacked_rows *, const float *factors, float *sums);
  /* y[i * stride + c] = row lanes[i] */
  void (*decode_unpacked)(const fq_unpacked_rows *, float *y, int64_t stride);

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

  void (*score_keys)(const fq_attention_span *); /* scores = queries @ keys.T */
  void (*add_values)(const fq_attention_span *); /* outputs += scores @ values */
  /* Replaces scores [first, end) of a span by exp(score - maximum), and sets the partial's maximum
   * and total. It may overwrite the span's other scores. */
  void (*softmax_row)(float *scores, int64_t first, int64_t end, fq_partial *partial);
  /* Merges partials 0, stride, 2 * stride, ... into the first, and writes the result to `y`. */
  void (*merge_spans)(fq_partial *partials, int64_t count, int64_t stride, int64_t dim, float sink,
                      float *y);
  /* Converts one head of `count` rows to floats, as rows [first, first + count) of the span `to`.
   */
  void (*load_span)(fq_type, const uint8_t *rows, int64_t row_bytes, int64_t dim, int64_t first,
                    int64_t count, float *to);
  /* y = x.T, where x is (rows, cols), and both are multiples of `lanes`. */
  void (*transpose)(const float *x, int64_t rows, int64_t cols, float *y);
  void (*attend_strip)(const fq_attention_strip *);
} fq_kernels;

/* FQ_KERNELS(avx2, q4_0) is the name of a table: fq_kernels_avx2_q4_0. */
#define FQ_JOIN_(a, b, c) a##b##_##c
#define FQ_JOIN(a, b, c) FQ_JOIN_(a, b, c)
#define FQ_KERNELS(isa, of) FQ_JOIN(fq_kernels_, isa, of)
