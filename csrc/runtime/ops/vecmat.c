/* y = a @ w. Rows are cut into slabs by the shape alone; each slab is summed in order, and then the
 * slabs are. So the bits depend neither on the threads nor on the batch. */
#include <string.h>

#include "runtime/primitives.h"

enum {
  MAX_SLABS = 16,
  MIN_SLAB_ROWS = 256,
  LISTED_ROWS = 256,
  WAVE_VECTORS = 132,    /* a multiple of the tile's height */
  WAVE_FLOATS = 1 << 19, /* bounds the slabs' partial sums, which wait in the workspace */
  STRIP = FQ_MAX_BLOCK,
  FEW_VECTORS = 12,
  SHALLOW_ROWS = 16,
  DEEP_ROWS = 128,
};

typedef struct {
  _Alignas(64) float decoded[DEEP_ROWS * (STRIP + 16)];
  float factors[DEEP_ROWS * WAVE_VECTORS];
  int64_t rows[LISTED_ROWS];
} scratch_space;
_Static_assert(sizeof(scratch_space) <= FQ_SCRATCH_BYTES, "");

/* Some of the vectors by some of the columns. An item is one strip of columns of one slab. */
typedef struct {
  const fq_kernels *kernels;
  const fq_vecmat *step;
  int64_t slabs, slab_rows;
  int64_t vector, vectors, col, cols, strips;
  float *partials; /* (slabs, vectors, stride) */
  int64_t stride;
} wave;

static bool row_matters(const float *a, int64_t vectors, int64_t stride) {
  int64_t v = 0;
  while (v < vectors && a[v * stride] == 0)
    v++;
  return v < vectors;
}

/* Lists up to LISTED_ROWS rows that must be read, from *row on. */
static int64_t list_rows(const wave *in, int64_t *row, int64_t end, int64_t *rows) {
  const int64_t stride = in->step->w.rows;
  const float *a = in->step->a + in->vector * stride;
  const bool keep_all = !in->step->skip_zeros;
  int64_t count = 0, r = *row;
  for (; r < end && count < LISTED_ROWS; r++) {
    rows[count] = r; /* one vector's zeros are counted without a branch, which would mispredict */
    count += keep_all | (in->vectors == 1 ? a[r] != 0 : row_matters(a + r, in->vectors, stride));
  }
  *row = r;
  return count;
}

/* The wave's elements of `a` for some rows, as (vectors, count). */
static void gather_factors(const wave *in, const int64_t *rows, int64_t count, float *factors) {
  for (int64_t v = 0; v < in->vectors; v++, factors += count) {
    const float *a = in->step->a + (in->vector + v) * in->step->w.rows;
    if (count > 0 && rows[count - 1] - rows[0] == count - 1)
      memcpy(factors, a + rows[0], (size_t)count * sizeof(float));
    else
      for (int64_t i = 0; i < count; i++)
        factors[i] = a[rows[i]];
  }
}

/* The tile reads neighbouring float32 rows where they lie, as long streams. */
static void add_rows_in_place(const wave *in, fq_float_slice slice, int64_t row, int64_t col) {
  const fq_matrix *w = &in->step->w;
  slice.w = w->data + (w->first_row + row) * w->row_bytes + 4 * col;
  slice.w_stride = w->row_bytes / 4;
  slice.ahead = (uintptr_t)slice.w + 256;
  in->kernels->outer_tiles(&slice);
}

/* Decodes `rows` a strip at a time, while prefetching the next strip, or that of `next_rows`. */
static void add_decoded_rows(const wave *in, fq_float_slice slice, const int64_t *rows,
                             const int64_t *next_rows, int64_t col, float *decoded) {
  const fq_matrix *w = &in->step->w;
  const int64_t cols = slice.cols, strip_bytes = STRIP * w->row_bytes / w->cols;
  slice.w = decoded;
  slice.w_stride = STRIP + 16;
  for (int64_t c = 0; c < cols; c += STRIP, slice.sums += STRIP) {
    bool is_last = c + STRIP >= cols;
    uintptr_t offset = (uintptr_t)((col + (is_last ? 0 : c + STRIP)) / STRIP * strip_bytes);
    slice.cols = fq_min(STRIP, cols - c);
    for (int64_t r = 0; r < slice.rows; r++)
      fq_kernels_for(in->kernels, w)
          ->decode_row(w, rows[r], col + c, slice.cols, 1, decoded + r * slice.w_stride,
                       fq_row_address(w, is_last ? next_rows[r] : rows[r]) + offset);
    in->kernels->outer_tiles(&slice);
  }
}

/* A few vectors take a few rows at a time, which stream well from memory. Many vectors take deep
 * blocks, which spare the tile from reloading its sums. */
static void add_listed_rows(const wave *in, int64_t count, int64_t col, int64_t cols, float *sums,
                            scratch_space *scratch) {
  const fq_matrix *w = &in->step->w;
  const int64_t *rows = scratch->rows;
  if (in->vectors == 1) {
    gather_factors(in, rows, count, scratch->factors);
    fq_kernels_for(in->kernels, w)->add_rows(w, rows, scratch->factors, count, col, cols, sums);
    return;
  }
  const bool few = in->vectors <= FEW_VECTORS;
  for (int64_t first = 0, depth; first < count; first += depth) {
    depth = fq_min(few ? SHALLOW_ROWS : DEEP_ROWS, count - first);
    gather_factors(in, rows + first, depth, scratch->factors);
    fq_float_slice slice = {
        .x = scratch->factors,
        .vectors = in->vectors,
        .x_stride = depth,
        .x_step = 1,
        .rows = depth,
        .cols = cols,
        .sums = sums,
        .sums_stride = in->stride,
    };
    bool are_neighbours = rows[first + depth - 1] - rows[first] == depth - 1;
    if (few && are_neighbours && w->format == FQ_FORMAT_f32 && w->row_bytes % 4 == 0)
      add_rows_in_place(in, slice, rows[first], col);
    else
      add_decoded_rows(in, slice, rows + first, rows + fq_min(first + depth, count - depth), col,
                       scratch->decoded);
  }
}

static void sum_slabs(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const wave *in = argument;
  for (int64_t slab = begin / in->strips; slab * in->strips < end; slab++) {
    int64_t col = fq_max(begin - slab * in->strips, 0) * STRIP;
    int64_t cols = fq_min((end - slab * in->strips) * STRIP, in->cols) - col;
    float *sums = in->partials + slab * in->vectors * in->stride + col;
    for (int64_t v = 0; v < in->vectors; v++)
      memset(sums + v * in->stride, 0, (size_t)fq_round_up(cols, FQ_GROUP) * sizeof(float));
    int64_t row = slab * in->slab_rows, end_row = fq_min(row + in->slab_rows, in->step->w.rows);
    while (row < end_row) {
      int64_t count = list_rows(in, &row, end_row, ((scratch_space *)scratch)->rows);
      add_listed_rows(in, count, in->col + col, cols, sums, scratch);
    }
  }
}

static void add_slabs(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const wave *in = argument;
  for (int64_t item = begin; item < end; item++) {
    int64_t v = item / in->strips, col = item % in->strips * STRIP;
    int64_t cols = fq_min(STRIP, in->cols - col);
    float *y = in->step->y + (in->vector + v) * in->step->w.cols + in->col + col;
    memcpy(y, in->partials + v * in->stride + col, (size_t)cols * sizeof(float));
    for (int64_t slab = 1; slab < in->slabs; slab++)
      in->kernels->add(y, in->partials + (slab * in->vectors + v) * in->stride + col, y, cols);
  }
}

static int64_t rows_read(const fq_vecmat *step) {
  int64_t count = 0;
  for (int64_t r = 0; r < step->w.rows; r++)
    count += !step->skip_zeros || row_matters(step->a + r, step->vectors, step->w.rows);
  return count;
}

fq_status fq_run_vecmat(const fq_vecmat *step, fq_context *context) {
  const int64_t rows = step->w.rows, cols = step->w.cols;
  if (context->timing)
    fq_profile_step(context, "vecmat", &step->w, rows_read(step), NULL,
                    4 * step->vectors * (rows + cols));
  if (step->vectors == 0 || cols == 0)
    return FQ_OK;

  wave in = {.kernels = context->isa->kernels, .step = step};
  in.slab_rows = fq_max(fq_round_up(fq_ceil_div(rows, MAX_SLABS), 64), MIN_SLAB_ROWS);
  in.slabs = fq_max(fq_ceil_div(rows, in.slab_rows), 1);
  int64_t most_vectors = fq_ceil_div(step->vectors, fq_ceil_div(step->vectors, WAVE_VECTORS));
  int64_t most_cols = STRIP * fq_max(WAVE_FLOATS / (in.slabs * most_vectors * STRIP), 1);
  most_cols = fq_min(most_cols, fq_round_up(cols, STRIP));
  in.stride = most_cols + 16;
  in.partials = fq_thread_memory(FQ_WORKSPACE, 4 * in.slabs * most_vectors * in.stride);
  if (!in.partials)
    return FQ_NO_MEMORY;

  for (in.vector = 0; in.vector < step->vectors; in.vector += most_vectors)
    for (in.col = 0; in.col < cols; in.col += most_cols) {
      in.vectors = fq_min(most_vectors, step->vectors - in.vector);
      in.cols = fq_min(most_cols, cols - in.col);
      in.strips = fq_ceil_div(in.cols, STRIP);
      double weights = (double)(fq_min(in.slab_rows, rows) + 1) * (double)fq_min(STRIP, cols);
      bool whole_rows =
          in.slabs >= 4 * fq_pool_concurrency(context->threads); /* they stream best */
      fq_parallel(context, (fq_work){sum_slabs, &in, in.slabs * in.strips,
                                     .grain = whole_rows ? in.strips : 1,
                                     .item_ns = weights * 0.03 * (double)(in.vectors + 1)});
      fq_parallel(context, (fq_work){add_slabs, &in, in.vectors * in.strips,
                                     .item_ns = 40 * (double)in.slabs});
    }
  return FQ_OK;
}
