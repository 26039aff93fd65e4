/* The C API's operations. Each one checks its arguments, and then runs one step. */
#include <inttypes.h>

#include "api/tensor.h"
#include "runtime/program.h"

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
  return a_bytes && b_bytes &&
         ((uintptr_t)a - (uintptr_t)b < b_bytes || (uintptr_t)b - (uintptr_t)a < a_bytes);
}

static fastq4_status check_result(const char *function, const fastq4_tensor *w, const float *y,
                                  size_t count) {
  FQ_REQUIRE(w, "w is null");
  FQ_TRY(fq_check_floats(function, "y", y, count));
  const fq_matrix *m = &w->matrix;
  size_t bytes = count * sizeof *y;
  FQ_REQUIRE(!overlap(y, bytes, m->data, w->data_bytes) &&
                 !overlap(y, bytes, m->scales, w->scale_bytes) &&
                 !overlap(y, bytes, m->biases, w->scale_bytes),
             "y overlaps w");
  return FASTQ4_OK;
}

/* An array argument that must hold a whole number of vectors of `length` floats. */
typedef struct {
  const char *name;
  const float *floats;
  size_t count;
  int64_t length;
} batch;

/* Checks that x and y hold the same number of vectors and do not overlap, and gets that number. */
static fastq4_status count_vectors(const char *function, batch x, batch y, int64_t *vectors) {
  FQ_TRY(fq_check_floats(function, x.name, x.floats, x.count));
  FQ_REQUIRE((int64_t)x.count % x.length == 0,
             "%s has %zu floats, but w needs a multiple of %" PRId64, x.name, x.count, x.length);
  *vectors = (int64_t)x.count / x.length;
  FQ_REQUIRE((int64_t)y.count % y.length == 0 && (int64_t)y.count / y.length == *vectors,
             "y has %zu floats, but the result has %" PRId64 " x %" PRId64, y.count, *vectors,
             y.length);
  FQ_REQUIRE(!overlap(y.floats, y.count * sizeof(float), x.floats, x.count * sizeof(float)),
             "y overlaps %s", x.name);
  return FASTQ4_OK;
}

static fastq4_status run(const char *function, const fq_step *step) {
  fq_context context;
  FQ_TRY(fq_default_context(function, &context));
  return fq_to_api_status(function, fq_run_step(step, &context), &context);
}

fastq4_status fastq4_matvec(const fastq4_tensor *w, const float *x, size_t x_count, float *y,
                            size_t y_count, fastq4_precision precision) {
  const char *function = __func__;
  FQ_TRY(check_result(function, w, y, y_count));
  static const fq_rounding roundings[] = {[FASTQ4_FAST] = FQ_ROUND_FINELY,
                                          [FASTQ4_FLOAT32] = FQ_UNROUNDED,
                                          [FASTQ4_FASTEST] = FQ_ROUND_COARSELY};
  FQ_REQUIRE((unsigned)precision <= FASTQ4_FASTEST, "unknown precision %d", (int)precision);
  fq_step step = {
      FQ_STEP_matvec,
      .matvec = {
          .count = 1, .w = {w->matrix}, .y = {y}, .x.floats = x, .rounding = roundings[precision]}};
  FQ_TRY(count_vectors(function, (batch){"x", x, x_count, w->matrix.cols},
                       (batch){"y", y, y_count, w->matrix.rows}, &step.matvec.vectors));
  return run(function, &step);
}

fastq4_status fastq4_vecmat(const fastq4_tensor *w, const float *a, size_t a_count, float *y,
                            size_t y_count) {
  const char *function = __func__;
  FQ_TRY(check_result(function, w, y, y_count));
  fq_step step = {FQ_STEP_vecmat, .vecmat = {w->matrix, a, y, .skip_zeros = true}};
  FQ_TRY(count_vectors(function, (batch){"a", a, a_count, w->matrix.rows},
                       (batch){"y", y, y_count, w->matrix.cols}, &step.vecmat.vectors));
  return run(function, &step);
}

fastq4_status fastq4_dequantize(const fastq4_tensor *w, int64_t first_row, float *y,
                                size_t y_count) {
  const char *function = __func__;
  FQ_TRY(check_result(function, w, y, y_count));
  fq_matrix part = w->matrix;
  FQ_REQUIRE((int64_t)y_count % part.cols == 0,
             "y has %zu floats, which is not a multiple of the %" PRId64 " columns", y_count,
             part.cols);
  part.first_row = first_row;
  part.rows = (int64_t)y_count / part.cols;
  FQ_REQUIRE(first_row >= 0 && first_row <= w->matrix.rows - part.rows,
             "y takes %" PRId64 " rows from row %" PRId64 ", but w has %" PRId64 " rows", part.rows,
             first_row, w->matrix.rows);
  return run(function, &(fq_step){FQ_STEP_dequantize, .dequantize = {part, .row_count = part.rows,
                                                                     .scale = 1, .y = y}});
}
