/* The softmax, weighted_sum and concatenate steps. */
#include <string.h>

#include "runtime/primitives.h"

enum { ELEMENT_GRAIN = 1024 };

typedef struct {
  const fq_kernels *kernels;
  const void *step;
  int64_t cols; /* of y */
} job;

static void softmax_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_softmax *s = in->step;
  for (int64_t r = begin; r < end; r++)
    in->kernels->softmax(s->x + r * s->cols, (float)s->scale, s->y + r * s->cols, s->cols);
}

fq_status fq_run_softmax(const fq_softmax *s, fq_context *context) {
  if (context->timing)
    fq_profile_step(context, "softmax", NULL, 0, NULL, 8 * s->rows * s->cols);
  fq_parallel(context,
              (fq_work){softmax_rows, &(job){context->isa->kernels, s}, s->cols ? s->rows : 0,
                        .item_ns = 30 + 0.6 * (double)s->cols, .overwrites_input = s->y == s->x});
  return FQ_OK;
}

/* An item is an element of y. */
static void sum_terms(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_weighted_sum *s = in->step;
  for (int64_t count; begin < end; begin += count) {
    const int64_t first_term = begin / s->cols * s->terms, col = begin % s->cols;
    count = fq_min(s->cols - col, end - begin);
    in->kernels->weighted_sum(s->x + first_term * s->cols + col, s->terms, s->cols,
                              s->weights + first_term, s->y + begin, count);
  }
}

fq_status fq_run_weighted_sum(const fq_weighted_sum *s, fq_context *context) {
  const int64_t size = s->rows * s->cols;
  if (context->timing)
    fq_profile_step(context, "weighted_sum", NULL, 0, NULL, 4 * size * (s->terms + 1));
  fq_parallel(context, (fq_work){sum_terms, &(job){context->isa->kernels, s}, size,
                                 .grain = ELEMENT_GRAIN, .item_ns = 0.1 * (double)s->terms});
  return FQ_OK;
}

/* An item is an element of y, which is in column `col` of row `row` of input `i`. */
static void join_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_concatenate *s = in->step;
  for (int64_t row = begin / in->cols, col = begin % in->cols; begin < end; row++)
    for (int64_t i = 0; i < s->count; i++) {
      const int64_t count = fq_min(s->cols[i] - col, end - begin);
      if (count > 0) {
        memcpy(s->y + begin, s->x[i] + row * s->cols[i] + col, (size_t)count * sizeof(float));
        begin += count;
      }
      col = fq_max(col - s->cols[i], 0);
    }
}

fq_status fq_run_concatenate(const fq_concatenate *s, fq_context *context) {
  job in = {.step = s};
  for (int64_t i = 0; i < s->count; i++)
    in.cols += s->cols[i];
  if (context->timing)
    fq_profile_step(context, "concatenate", NULL, 0, NULL, 8 * s->rows * in.cols);
  if (in.cols > 0)
    fq_parallel(context, (fq_work){join_rows, &in, s->rows * in.cols, .grain = ELEMENT_GRAIN,
                                   .item_ns = 0.1 + 4 * (double)s->count / (double)in.cols});
  return FQ_OK;
}
