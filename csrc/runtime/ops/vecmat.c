/* The vecmat step, y = a @ w, as a split-K product.
 *
 *   for each pass (some of the vectors x some of the columns)
 *     for each split (a range of rows) and column band      in parallel    accumulate_splits
 *       partials[split] = sum of a[:, r] * w[r], in order of r
 *     y = sum of partials[split], in order of split         in parallel    reduce_splits
 *
 * A large batch with enough bands for the threads keeps its partial sums in the cache instead:
 *
 *   for each pass (some of the vectors x some of the splits)
 *     for each column band                                  in parallel    accumulate_bands
 *       for each split: y += its partial sums
 *
 * The splits depend only on the number of rows, so the result has the same bits for any thread
 * count and batch. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "runtime/ops/float_rows.h"
#include "runtime/primitives.h"

enum {
  MAX_SPLITS = 16,
  MIN_SPLIT_ROWS = 256,
  LISTED_ROWS = 640,
  PASS_VECTORS = 132,    /* a multiple of the number of vectors in a tile */
  PASS_FLOATS = 1 << 19, /* limits the partial sums of one pass, which are kept in the workspace */
  BAND_COLS = FQ_MAX_BLOCK,
  PADDING = 16, /* a power-of-two stride causes cache set conflicts */
  BAND_STRIDE = BAND_COLS + PADDING,
  PASS_ROWS = 8192, /* keeps a band's work short, so that a call can be interrupted */
  SMALL_BATCH = 12,
  SMALL_BATCH_ROWS = 16, /* rows in one kernel call */
  WIDE_TILE_ROWS = 128,  /* the same for a large batch; a tile's columns of them fit L1 */
  NARROW_TILE_ROWS = 320,
};

typedef struct {
  fq_float_scratch floats;
  _Alignas(64) float decoded[NARROW_TILE_ROWS * BAND_STRIDE];
  float sums[PASS_VECTORS * BAND_STRIDE];
  float factors[(NARROW_TILE_ROWS + PADDING) * PASS_VECTORS];
  int64_t rows[LISTED_ROWS];
} scratch_space;
_Static_assert(BAND_COLS % FQ_MAX_TILE_COLS == 0, "the partial sums are padded to whole tiles");
_Static_assert(sizeof(scratch_space) <= FQ_SCRATCH_BYTES, "");

/* One pass: vectors [vector, vector + vectors) and columns [col, col + cols) of y. */
typedef struct {
  const fq_kernels *kernels;
  const fq_vecmat *step;
  int64_t splits, split_rows, first_split, end_split;
  int64_t vector, vectors, col, cols, bands;
  float *partials; /* (splits, vectors, stride) */
  int64_t stride;
  atomic_bool *needs_redo; /* set if a result may have come from 0 * infinity */
} pass;

static bool any_nonzero(const float *a, int64_t vectors, int64_t stride) {
  int64_t v = 0;
  while (v < vectors && a[v * stride] == 0)
    v++;
  return v < vectors;
}

/* Lists the next rows that must be read, at most LISTED_ROWS, from [*row, end). Advances *row, and
 * returns their number. */
static int64_t list_rows(const pass *in, int64_t *row, int64_t end, int64_t *rows) {
  const int64_t stride = in->step->w.rows;
  const float *a = in->step->a + in->vector * stride;
  const bool keep_all = !in->step->skip_zeros;
  int64_t count = 0, r = *row;
  for (; r < end && count < LISTED_ROWS; r++) {
    rows[count] = r; /* no branch for a single vector: its zeros would cause mispredictions */
    count += keep_all | (in->vectors == 1 ? a[r] != 0 : any_nonzero(a + r, in->vectors, stride));
  }
  *row = r;
  return count;
}

static void prefetch_floats(const float *x, int64_t count) {
  for (int64_t i = 0; i < count; i += 16)
    __builtin_prefetch(x + i);
}

/* Gathers a[v][rows[i]] for this pass's vectors into `factors`, which is (vectors, count +
 * PADDING). */
static void gather_factors(const pass *in, const int64_t *rows, int64_t count, float *factors) {
  for (int64_t v = 0; v < in->vectors; v++, factors += count + PADDING) {
    const float *a = in->step->a + (in->vector + v) * in->step->w.rows;
    if (count > 0 && rows[count - 1] - rows[0] == count - 1) {
      if (v + 4 < in->vectors)
        prefetch_floats(a + 4 * in->step->w.rows + rows[0], count);
      memcpy(factors, a + rows[0], (size_t)count * sizeof(float));
    } else {
      for (int64_t i = 0; i < count; i++)
        factors[i] = a[rows[i]];
    }
  }
}

/* Consecutive float32 rows need no decoding, so the kernel reads them directly. */
static void add_float32_rows(const pass *in, fq_float_slice slice, int64_t row, int64_t col) {
  const fq_matrix *w = &in->step->w;
  slice.w = w->data + (w->first_row + row) * w->row_bytes + 4 * col;
  slice.w_row_bytes = w->row_bytes;
  slice.ahead = fq_region_of(w, row + slice.rows, slice.rows, col, slice.cols);
  in->kernels->outer_tiles(&slice);
}

/* Decodes `rows` one band at a time. The tiles prefetch the next band, or after the last one, the
 * first band of the following rows. The last tile is padded with zeros, since a partial one is
 * slow. */
static void add_decoded_rows(const pass *in, fq_float_slice slice, const int64_t *rows, int64_t col,
                             scratch_space *scratch) {
  const fq_matrix *w = &in->step->w;
  const int64_t end = col + slice.cols, stride = BAND_STRIDE;
  slice.w = scratch->decoded, slice.w_row_bytes = 4 * stride;
  for (int64_t c = col; c < end; c += BAND_COLS, slice.sums += BAND_COLS) {
    const int64_t cols = fq_min(BAND_COLS, end - c);
    fq_decode_rows(in->kernels, (fq_listed_rows){w, rows, slice.rows, c, cols}, scratch->decoded,
                   stride, &scratch->floats);
    slice.cols = fq_round_up(cols, in->kernels->tile_cols);
    for (int64_t r = 0; r < slice.rows && cols < slice.cols; r++)
      memset(scratch->decoded + r * stride + cols, 0, (size_t)(slice.cols - cols) * sizeof(float));
    if (slice.vectors > SMALL_BATCH) {
      const bool is_last = c + cols == end;
      slice.ahead = fq_region_of(w, is_last ? rows[slice.rows - 1] + 1 : rows[0], slice.rows,
                                 is_last ? col : c + cols, BAND_COLS);
    }
    in->kernels->outer_tiles(&slice);
  }
}

/* A small batch is limited by memory, so it reads few rows at once, which prefetch well. A large
 * batch takes many rows at once, so that the tile loads and stores its accumulators less often. */
static void add_listed_rows(const pass *in, int64_t count, int64_t col, int64_t cols, float *sums,
                            scratch_space *scratch) {
  const fq_matrix *w = &in->step->w;
  const int64_t *rows = scratch->rows;
  if (in->vectors == 1) {
    gather_factors(in, rows, count, scratch->factors);
    fq_add_rows(in->kernels, (fq_listed_rows){w, rows, count, col, cols}, scratch->factors, sums,
                &scratch->floats);
    return;
  }
  const bool is_small_batch = in->vectors <= SMALL_BATCH;
  const int64_t most_rows = in->kernels->tile_cols > 16 ? WIDE_TILE_ROWS : NARROW_TILE_ROWS;
  for (int64_t first = 0, depth; first < count; first += depth) {
    depth = fq_min(is_small_batch ? SMALL_BATCH_ROWS : most_rows, count - first);
    gather_factors(in, rows + first, depth, scratch->factors);
    fq_float_slice slice = {
        .x = scratch->factors,
        .vectors = in->vectors,
        .x_stride = depth + PADDING,
        .rows = depth,
        .cols = cols,
        .sums = sums,
        .sums_stride = in->stride,
    };
    bool are_consecutive = rows[first + depth - 1] - rows[first] == depth - 1;
    if (is_small_batch && are_consecutive && fq_is_plain_float32(w))
      add_float32_rows(in, slice, rows[first], col);
    else
      add_decoded_rows(in, slice, rows + first, col, scratch);
  }
}

/* Computes one split's partial sums for columns [col, col + cols) of the pass. */
static void accumulate(const pass *in, int64_t split, int64_t col, int64_t cols, float *sums,
                       scratch_space *scratch) {
  for (int64_t v = 0; v < in->vectors; v++)
    memset(sums + v * in->stride, 0, (size_t)fq_round_up(cols, FQ_MAX_TILE_COLS) * sizeof(float));
  int64_t row = split * in->split_rows, end_row = fq_min(row + in->split_rows, in->step->w.rows);
  while (row < end_row) {
    int64_t count = list_rows(in, &row, end_row, scratch->rows);
    add_listed_rows(in, count, in->col + col, cols, sums, scratch);
  }
}

static void accumulate_splits(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const pass *in = argument;
  for (int64_t split = begin / in->bands; split * in->bands < end; split++) {
    int64_t col = fq_max(begin - split * in->bands, 0) * BAND_COLS;
    int64_t cols = fq_min((end - split * in->bands) * BAND_COLS, in->cols) - col;
    accumulate(in, split, col, cols, in->partials + split * in->vectors * in->stride + col,
               scratch);
  }
}

static bool all_finite(const float *y, int64_t count) {
  int finite = 1;
  for (int64_t i = 0; i < count; i++)
    finite &= fabsf(y[i]) < INFINITY;
  return finite;
}

/* Adds a split's partial sums to one band of one vector of y. */
static void add_split(const pass *in, int64_t split, int64_t v, int64_t col, const float *sums) {
  const int64_t cols = fq_min(BAND_COLS, in->cols - col);
  float *y = in->step->y + (in->vector + v) * in->step->w.cols + in->col + col;
  /* Starting from +0 turns -0 into +0. A row that only other vectors need could do that too. */
  static const float zeros[BAND_COLS];
  in->kernels->add(split ? y : zeros, sums, y, cols);
  if (split == in->splits - 1 && in->step->skip_zeros && in->vectors > 1 && !all_finite(y, cols))
    atomic_store(in->needs_redo, true);
}

static void reduce_splits(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const pass *in = argument;
  for (int64_t item = begin; item < end; item++) {
    int64_t v = item / in->bands, col = item % in->bands * BAND_COLS;
    for (int64_t split = 0; split < in->splits; split++)
      add_split(in, split, v, col, in->partials + (split * in->vectors + v) * in->stride + col);
  }
}

static void accumulate_bands(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const pass *in = argument;
  float *sums = ((scratch_space *)scratch)->sums;
  for (int64_t col = begin * BAND_COLS; col < end * BAND_COLS; col += BAND_COLS)
    for (int64_t split = in->first_split; split < in->end_split; split++) {
      accumulate(in, split, col, fq_min(BAND_COLS, in->cols - col), sums, scratch);
      for (int64_t v = 0; v < in->vectors; v++) {
        const float *next = in->step->y + (in->vector + fq_min(v + 2, in->vectors - 1)) * in->cols;
        prefetch_floats(next + col, fq_min(BAND_COLS, in->cols - col));
        add_split(in, split, v, col, sums + v * in->stride);
      }
    }
}

static void run_by_bands(pass in, int64_t max_vectors, fq_context *context) {
  const int64_t pass_splits = fq_max(PASS_ROWS / in.split_rows, 1);
  in.cols = in.step->w.cols, in.bands = fq_ceil_div(in.cols, BAND_COLS), in.stride = BAND_STRIDE;
  for (in.vector = 0; in.vector < in.step->vectors; in.vector += max_vectors)
    for (in.first_split = 0; in.first_split < in.splits; in.first_split = in.end_split) {
      in.vectors = fq_min(max_vectors, in.step->vectors - in.vector);
      in.end_split = fq_min(in.first_split + pass_splits, in.splits);
      const int64_t rows = fq_min((in.end_split - in.first_split) * in.split_rows, in.step->w.rows);
      fq_parallel(context,
                  (fq_work){accumulate_bands, &in, in.bands,
                            .item_ns = 0.03 * (double)((rows + 1) * BAND_COLS * in.vectors)});
    }
}

static int64_t rows_read(const fq_vecmat *step) {
  int64_t count = 0;
  for (int64_t r = 0; r < step->w.rows; r++)
    count += !step->skip_zeros || any_nonzero(step->a + r, step->vectors, step->w.rows);
  return count;
}

static fq_status run_passes(const fq_vecmat *step, fq_context *context, atomic_bool *needs_redo) {
  const int64_t rows = step->w.rows, cols = step->w.cols;
  pass in = {.kernels = context->isa->kernels, .step = step, .needs_redo = needs_redo};
  in.split_rows = fq_max(fq_round_up(fq_ceil_div(rows, MAX_SPLITS), 64), MIN_SPLIT_ROWS);
  in.splits = fq_max(fq_ceil_div(rows, in.split_rows), 1);
  int64_t max_vectors = fq_ceil_div(step->vectors, fq_ceil_div(step->vectors, PASS_VECTORS));
  if (max_vectors > SMALL_BATCH && cols >= 4 * BAND_COLS * fq_pool_concurrency(context->threads)) {
    run_by_bands(in, max_vectors, context);
    return FQ_OK;
  }
  int64_t max_cols = BAND_COLS * fq_max(PASS_FLOATS / (in.splits * max_vectors * BAND_COLS), 1);
  max_cols = fq_min(max_cols, fq_round_up(cols, BAND_COLS));
  in.stride = max_cols + PADDING;
  in.partials = fq_thread_memory(FQ_WORKSPACE, 4 * in.splits * max_vectors * in.stride);
  if (!in.partials)
    return FQ_NO_MEMORY;

  for (in.vector = 0; in.vector < step->vectors; in.vector += max_vectors)
    for (in.col = 0; in.col < cols; in.col += max_cols) {
      in.vectors = fq_min(max_vectors, step->vectors - in.vector);
      in.cols = fq_min(max_cols, cols - in.col);
      in.bands = fq_ceil_div(in.cols, BAND_COLS);
      double weights = (double)(fq_min(in.split_rows, rows) + 1) * (double)fq_min(BAND_COLS, cols);
      bool whole_rows =
          in.splits >= 4 * fq_pool_concurrency(context->threads); /* for longer sequential reads */
      fq_parallel(context, (fq_work){accumulate_splits, &in, in.splits * in.bands,
                                     .grain = whole_rows ? in.bands : 1,
                                     .item_ns = weights * 0.03 * (double)(in.vectors + 1)});
      fq_parallel(context, (fq_work){reduce_splits, &in, in.vectors * in.bands,
                                     .item_ns = 40 * (double)in.splits});
    }
  return FQ_OK;
}

fq_status fq_run_vecmat(const fq_vecmat *step, fq_context *context) {
  const int64_t rows = step->w.rows, cols = step->w.cols;
  if (context->timing)
    fq_profile_step(context, "vecmat", &step->w, rows_read(step), NULL,
                    4 * step->vectors * (rows + cols));
  if (step->vectors == 0 || cols == 0)
    return FQ_OK;

  atomic_bool needs_redo = false;
  fq_status status = run_passes(step, context, &needs_redo);

  /* A batch multiplies a vector's zeros by the rows that other vectors need. If such a row has a
   * NaN or an infinity, that gives NaN, which the vector alone would not get. */
  for (int64_t v = 0; needs_redo && status == FQ_OK && v < step->vectors; v++) {
    fq_vecmat alone = *step;
    alone.a += v * rows;
    alone.y += v * cols;
    alone.vectors = 1;
    if (!all_finite(alone.y, cols))
      status = run_passes(&alone, context, &needs_redo);
  }
  return status;
}
