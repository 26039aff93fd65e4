/* Splits products into panels of rows, picks a kernel for them, and writes the results. */
#include "runtime/ops/products.h"

#include <string.h>

enum {
  MARGIN = FQ_PANEL_ROWS, /* kernels work in whole panels, which may overhang either end */
  SUM_FLOATS = 20 << 10,
  STREAM_ROWS = 1024,
  BATCH_ROWS = 64, /* rows that share a pass over a batch's activations */
  DECODED_ROWS = 4,
  DECODED_STRIDE = FQ_DOT_COLS + 16, /* rows a power of two apart would share cache sets */
  CACHED_ACTIVATION_BYTES = 256 << 10,
};

typedef struct {
  _Alignas(64) char unpacked[FQ_UNPACKED_BYTES];
  float decoded[DECODED_ROWS * DECODED_STRIDE];
  float sums[2][SUM_FLOATS];
} scratch_space;
_Static_assert(sizeof(scratch_space) <= FQ_SCRATCH_BYTES, "");
_Static_assert(FQ_MAX_STREAM_VECTORS *(STREAM_ROWS + 2 * MARGIN) <= SUM_FLOATS, "");
_Static_assert(FQ_PRODUCT_VECTORS *(BATCH_ROWS + 2 * MARGIN) <= SUM_FLOATS, "");

typedef struct {
  const fq_context *context;
  const fq_product *products;
  int64_t count;
} job;

/* Rows [row, row + rows) of one matrix against a batch: sums[v * stride + r]. */
typedef struct {
  const fq_factors *of;
  int64_t row, rows, vectors;
  float *sums;
  int64_t stride;
} piece;

static bool is_small_batch(const fq_context *context, const fq_matrix *w, int64_t vectors) {
  return vectors <= context->isa->kernels->stream_vectors[w->packed];
}

static fq_strategy choose_strategy(const fq_context *context, const fq_matrix *w, int64_t vectors) {
  if (!w->packed && w->rows < FQ_PANEL_ROWS)
    return FQ_NO_PARALLEL; /* too few rows to fill the lanes */
  if (context->strategy != FQ_AUTO_STRATEGY)
    return context->strategy;
  if (vectors == 1)
    return FQ_WEIGHT_PARALLEL;
  return is_small_batch(context, w, vectors) ? FQ_ACTIVATION_PARALLEL : FQ_TILED;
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

static void multiply_int8(const fq_context *context, piece p, scratch_space *scratch) {
  const fq_matrix *w = &p.of->w;
  fq_strategy strategy = choose_strategy(context, w, p.vectors);
  void (*kernel)(const fq_int8_slice *) =
      fq_kernels_for(context->isa->kernels, w)->multiply[strategy];
  fq_int8_slice slice = {w, p.row, p.rows, p.of->x, p.vectors, p.sums, p.stride, scratch->unpacked};

  if (strategy == FQ_NO_PARALLEL) {
    kernel(&slice);
  } else if (w->packed) { /* out to the edges of the panels */
    int64_t before = (w->first_row + p.row) % FQ_PANEL_ROWS;
    slice.row -= before;
    slice.sums -= before;
    slice.rows = fq_round_up(before + p.rows, FQ_PANEL_ROWS);
    kernel(&slice);
  } else { /* a last, partial panel moves back over rows that exist */
    slice.rows -= p.rows % FQ_PANEL_ROWS;
    if (slice.rows > 0)
      kernel(&slice);
    if (slice.rows < p.rows) {
      slice.row += p.rows - FQ_PANEL_ROWS;
      slice.sums += p.rows - FQ_PANEL_ROWS;
      slice.rows = FQ_PANEL_ROWS;
      kernel(&slice);
    }
  }
}

/* A few rows by at most FQ_DOT_COLS columns, decoded first unless the tile can read them. */
static void add_float_block(const fq_kernels *kernels, piece p, int64_t row, int64_t col,
                            uintptr_t ahead, float *decoded) {
  const fq_matrix *w = &p.of->w;
  fq_float_slice slice = {
      .x = (const float *)p.of->x + col,
      .vectors = p.vectors,
      .x_stride = w->cols,
      .rows = fq_min(DECODED_ROWS, p.rows - row),
      .cols = fq_min(FQ_DOT_COLS, w->cols - col),
      .sums = p.sums + row,
      .sums_stride = p.stride,
  };
  int64_t block_row_bytes = slice.cols * w->row_bytes / w->cols;
  if (w->format == FQ_FORMAT_f32 && w->row_bytes % 4 == 0) {
    slice.w = w->data + (w->first_row + p.row + row) * w->row_bytes + 4 * col;
    slice.w_stride = w->row_bytes / 4;
    slice.ahead = ahead;
  } else {
    slice.w = decoded;
    slice.w_stride = DECODED_STRIDE;
    for (int64_t r = 0; r < slice.rows; r++)
      fq_kernels_for(kernels, w)
          ->decode_row(w, p.row + row + r, col, slice.cols, 1, decoded + r * DECODED_STRIDE,
                       ahead + (uintptr_t)(r * block_row_bytes));
  }
  kernels->dot_tiles(&slice);
}

static void multiply_floats(const fq_context *context, piece p, scratch_space *scratch) {
  const fq_kernels *kernels = context->isa->kernels;
  const fq_matrix *w = &p.of->w;
  for (int64_t v = 0; v < p.vectors; v++)
    memset(p.sums + v * p.stride, 0, (size_t)fq_round_up(p.rows, 4) * sizeof(float));
  if (p.vectors == 1) {
    fq_kernels_for(kernels, w)->dot_rows(w, p.row, p.rows, p.of->x, p.sums);
    return;
  }
  /* Weights are read front to back while the activations stay cached. If those are too many, a
   * band of rows goes over them one stretch of columns at a time. */
  int64_t band = p.vectors * w->cols * 4 <= CACHED_ACTIVATION_BYTES ? DECODED_ROWS : BATCH_ROWS;
  for (int64_t first = 0; first < p.rows; first += band) {
    uintptr_t ahead = fq_row_address(w, p.row + first + fq_max(band, w->packed * FQ_PANEL_ROWS));
    for (int64_t col = 0; col < w->cols; col += FQ_DOT_COLS) {
      int64_t step = DECODED_ROWS * fq_min(FQ_DOT_COLS, w->cols - col) * w->row_bytes / w->cols;
      for (int64_t row = first; row < fq_min(first + band, p.rows); row += DECODED_ROWS) {
        add_float_block(kernels, p, row, col, ahead, scratch->decoded);
        ahead += (uintptr_t)step;
      }
    }
  }
}

static void multiply(const fq_context *context, piece p, scratch_space *scratch) {
  (p.of->rounded ? multiply_int8 : multiply_floats)(context, p, scratch);
}

static void run_rows(const fq_context *context, const fq_product *product, int64_t begin,
                     int64_t end, scratch_space *scratch) {
  const fq_kernels *kernels = context->isa->kernels;
  int64_t vectors = product->vectors;
  int64_t most_rows = is_small_batch(context, &product->main.w, vectors) ? STREAM_ROWS : BATCH_ROWS;
  for (int64_t row = begin; row < end; row += most_rows) {
    int64_t rows = fq_min(most_rows, end - row), stride = most_rows + 2 * MARGIN;
    float *sums = scratch->sums[0] + MARGIN, *ups = scratch->sums[1] + MARGIN;
    multiply(context, (piece){&product->main, row, rows, vectors, sums, stride}, scratch);
    if (product->gate)
      multiply(context, (piece){&product->up, row, rows, vectors, ups, stride}, scratch);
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
    tiled |= !is_small_batch(context, &p->main.w, p->vectors);
    double weights = (double)p->main.w.rows * (double)(p->main.w.cols + 32) * (p->gate ? 2 : 1);
    ns += weights * (double)(p->vectors + 1) * (p->main.rounded ? 0.012 : 0.035);
  }
  if (panels == 0)
    return;
  bool plenty = panels >= 8 * fq_pool_concurrency(context->threads) * BATCH_ROWS / FQ_PANEL_ROWS;
  fq_parallel(context, (fq_work){run_panels, &(job){context, products, count}, panels,
                                 .grain = tiled && plenty ? BATCH_ROWS / FQ_PANEL_ROWS : 1,
                                 .item_ns = ns / (double)panels});
}
