/* Splits matrix products between threads, chooses their kernels, and writes the results.
 *
 *   for each chunk of panels, over all the products     in parallel      run_panels
 *     for each range of rows in the chunk                                run_rows
 *       sums = w[range] @ x, for all the vectors        in the scratch   multiply
 *       y[:, range] = sums, or gate(sums) * up's sums */
#include "runtime/ops/products.h"

#include <string.h>

#include "runtime/ops/float_rows.h"

enum {
  /* Kernels write whole panels and tiles, which may overhang a range at both ends. */
  MARGIN = FQ_PANEL_ROWS,
  MARGINS = MARGIN + FQ_MAX_TILE_ROWS,
  SUM_FLOATS = 20 << 10,
  STREAM_ROWS = 1024, /* the rows in a range, for a small batch */
  BATCH_ROWS = 64,    /* the same for a large batch, which is read once for each range */
};

typedef struct {
  union {
    struct {
      _Alignas(64) char unpacked[FQ_UNPACKED_BYTES], repacked[FQ_REPACKED_BYTES];
    };
    fq_float_scratch floats;
  };
  float sums[2][SUM_FLOATS];
} scratch_space;
_Static_assert(sizeof(scratch_space) <= FQ_SCRATCH_BYTES, "");
_Static_assert(FQ_MAX_STREAM_VECTORS *(STREAM_ROWS + MARGINS) <= SUM_FLOATS, "");
_Static_assert(FQ_PRODUCT_VECTORS *(BATCH_ROWS + MARGINS) <= SUM_FLOATS, "");

typedef struct {
  const fq_context *context;
  const fq_product *products;
  int64_t count;
} job;

/* Rows [row, row + rows) of one matrix times a batch. The results go to sums[v * stride + r]. */
typedef struct {
  const fq_operands *operands;
  int64_t row, rows, vectors;
  float *sums;
  int64_t stride;
} row_range;

static bool is_small_batch(const fq_context *context, int64_t vectors) {
  return vectors <= context->isa->kernels->stream_vectors;
}

static fq_strategy choose_strategy(const fq_context *context, const fq_matrix *w, int64_t vectors) {
  if (!w->packed && w->rows < FQ_PANEL_ROWS)
    return FQ_NO_PARALLEL; /* the other kernels need a whole panel */
  if (context->strategy != FQ_AUTO_STRATEGY)
    return context->strategy;
  if (vectors == 1)
    return FQ_WEIGHT_PARALLEL;
  return vectors <= fq_kernels_for(context->isa->kernels, w)->stream_vectors
             ? FQ_ACTIVATION_PARALLEL
             : FQ_TILED;
}

const char *fq_product_variant(const fq_context *context, const fq_matrix *w, bool rounded,
                               int64_t vectors) {
  static const char *const names[] = {
      [FQ_TILED] = "tiled",
      [FQ_ACTIVATION_PARALLEL] = "activation-parallel",
      [FQ_WEIGHT_PARALLEL] = "weight-parallel",
      [FQ_NO_PARALLEL] = "no-parallel",
  };
  return rounded ? names[choose_strategy(context, w, vectors)] : "float32";
}

static void run_kernel(const fq_kernels *kernels, fq_strategy strategy,
                       const fq_int8_slice *slice) {
  const fq_format_kernels *format = fq_kernels_for(kernels, slice->w);
  if (format->multiply[strategy])
    format->multiply[strategy](slice);
  else
    kernels->multiply_tiled(slice, format);
}

/* The int8 kernels leave out the rows' factors, so that their scales stay short. */
static void apply_row_factors(row_range p) {
  float factors[STREAM_ROWS];
  for (int64_t r = 0; r < p.rows; r++) {
    const fq_row_factor factor = fq_row_factor_of(&p.operands->w, p.row + r);
    factors[r] = factor.scale / factor.divisor;
  }
  for (int64_t v = 0; v < p.vectors; v++)
    for (int64_t r = 0; r < p.rows; r++)
      p.sums[v * p.stride + r] *= factors[r];
}

static void multiply_int8(const fq_context *context, row_range p, scratch_space *scratch) {
  const fq_matrix *w = &p.operands->w;
  fq_strategy strategy = choose_strategy(context, w, p.vectors);
  const fq_kernels *kernels = context->isa->kernels;
  fq_int8_slice slice = {w,
                         p.row,
                         p.rows,
                         p.operands->x,
                         p.vectors,
                         p.sums,
                         p.stride,
                         scratch->unpacked,
                         scratch->repacked,
                         p.operands->is_coarse};

  if (w->cols == 0) {
    for (int64_t v = 0; v < p.vectors; v++)
      memset(p.sums + v * p.stride, 0, (size_t)p.rows * sizeof(float));
  } else if (strategy == FQ_NO_PARALLEL) {
    run_kernel(kernels, strategy, &slice);
  } else if (w->packed) { /* widen the range to whole panels */
    int64_t before = (w->first_row + p.row) % FQ_PANEL_ROWS;
    slice.row -= before;
    slice.sums -= before;
    slice.rows = fq_round_up(before + p.rows, FQ_PANEL_ROWS);
    run_kernel(kernels, strategy, &slice);
  } else { /* compute a partial last panel as the 16 rows that end with it, to stay in bounds */
    slice.rows -= p.rows % FQ_PANEL_ROWS;
    if (slice.rows > 0)
      run_kernel(kernels, strategy, &slice);
    if (slice.rows < p.rows) {
      slice.row += p.rows - FQ_PANEL_ROWS;
      slice.sums += p.rows - FQ_PANEL_ROWS;
      slice.rows = FQ_PANEL_ROWS;
      run_kernel(kernels, strategy, &slice);
    }
  }
  if (w->scales && fq_format_of(w->format)->has_factors)
    apply_row_factors(p);
}

static void multiply_floats(const fq_context *context, row_range p, scratch_space *scratch) {
  fq_dot_rows(context->isa->kernels, &p.operands->w, p.row, p.rows, p.operands->x, p.vectors,
              p.sums, p.stride, &scratch->floats);
}

static void multiply(const fq_context *context, row_range p, scratch_space *scratch) {
  (p.operands->rounded ? multiply_int8 : multiply_floats)(context, p, scratch);
}

static void run_rows(const fq_context *context, const fq_product *product, int64_t begin,
                     int64_t end, scratch_space *scratch) {
  const fq_kernels *kernels = context->isa->kernels;
  int64_t vectors = product->vectors;
  int64_t max_rows = is_small_batch(context, vectors) ? STREAM_ROWS : BATCH_ROWS;
  for (int64_t row = begin; row < end; row += max_rows) {
    int64_t rows = fq_min(max_rows, end - row), stride = max_rows + MARGINS;
    float *sums = scratch->sums[0] + MARGIN, *ups = scratch->sums[1] + MARGIN;
    multiply(context, (row_range){&product->main, row, rows, vectors, sums, stride}, scratch);
    if (product->gate)
      multiply(context, (row_range){&product->up, row, rows, vectors, ups, stride}, scratch);
    for (int64_t v = 0; v < vectors; v++) {
      float *y = product->y + (product->slots ? product->slots[v] : v) * product->main.w.rows + row;
      if (product->gate)
        kernels->gate(product->gate, sums + v * stride, ups + v * stride, y, rows);
      else
        memcpy(y, sums + v * stride, (size_t)rows * sizeof(float));
    }
  }
}

static void run_panels(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *all = argument;
  for (const fq_product *p = all->products; p < all->products + all->count; p++) {
    if (p->first_panel >= end)
      break;
    int64_t first_row = fq_max(begin - p->first_panel, 0) * FQ_PANEL_ROWS;
    int64_t end_row = fq_min((end - p->first_panel) * FQ_PANEL_ROWS, p->main.w.rows);
    run_rows(all->context, p, first_row, end_row, scratch);
  }
}

void fq_run_products(const fq_context *context, fq_product *products, int64_t count) {
  int64_t panels = 0;
  bool tiled = false;
  double ns = 0;
  for (fq_product *p = products; p < products + count; p++) {
    p->first_panel = panels;
    panels += fq_ceil_div(p->main.w.rows, FQ_PANEL_ROWS);
    tiled |= !is_small_batch(context, p->vectors);
    double weights = (double)p->main.w.rows * (double)(p->main.w.cols + 32) * (p->gate ? 2 : 1);
    ns += weights * (double)(p->vectors + 1) * (p->main.rounded ? 0.012 : 0.035);
  }
  if (panels == 0)
    return;
  bool has_many_panels =
      panels >= 8 * fq_pool_concurrency(context->threads) * BATCH_ROWS / FQ_PANEL_ROWS;
  fq_parallel(context, (fq_work){run_panels, &(job){context, products, count}, panels,
                                 .grain = tiled && has_many_panels ? BATCH_ROWS / FQ_PANEL_ROWS : 2,
                                 .item_ns = ns / (double)panels});
}
