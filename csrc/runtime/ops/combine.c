/* The combine step: add or multiply, with broadcasting.
 *
 *   for each piece of y, at most PIECE_FLOATS elements     in parallel
 *     for each operand: point at its values for the piece, or expand them into the scratch buffer
 *     y[piece] = a[piece] + b[piece]
 *
 * A piece fits the L1 cache, so a broadcast operand is never written out to memory in full. */
#include <string.h>

#include "runtime/primitives.h"

enum {
  PIECE_FLOATS = 2048,
  MIN_ROW_PIECE = 256, /* shorter rows are not worth a kernel call each */
};

typedef struct {
  const float *data;
  int64_t size, strides[FQ_MAX_BROADCAST_AXES]; /* in elements; 0 along a broadcast axis */
} operand;

typedef struct {
  const fq_kernels *kernels;
  const fq_combine *step;
  int64_t size;
  operand a, b;
} job;

static void init_operand(operand *x, const fq_combine *s, const float *data,
                         const bool *is_broadcast) {
  x->data = data;
  x->size = 1;
  for (int64_t axis = s->axes - 1; axis >= 0; axis--) {
    x->strides[axis] = is_broadcast[axis] ? 0 : x->size;
    x->size *= is_broadcast[axis] ? 1 : s->shape[axis];
  }
}

/* Returns an operand's values for elements [begin, begin + count) of y: in the operand itself if
 * they are consecutive there, and otherwise in `buffer`. A row is y's last axis. */
static const float *values_for(const job *in, const operand *x, int64_t begin, int64_t count,
                               float *buffer) {
  if (x->size == in->size)
    return x->data + begin;
  const int64_t *shape = in->step->shape, last = in->step->axes - 1;
  int64_t index[FQ_MAX_BROADCAST_AXES], row_start = 0;
  for (int64_t axis = last; axis >= 0; begin /= shape[axis--]) {
    index[axis] = begin % shape[axis];
    row_start += axis < last ? index[axis] * x->strides[axis] : 0;
  }
  if (x->strides[last] && index[last] + count <= shape[last])
    return x->data + row_start + index[last];

  for (int64_t done = 0, col = index[last], n; done < count; done += n, col = 0) {
    n = fq_min(shape[last] - col, count - done);
    const float *row = x->data + row_start, first = *row;
    if (x->strides[last])
      memcpy(buffer + done, row + col, (size_t)n * sizeof(float));
    else
      for (int64_t i = 0; i < n; i++)
        buffer[done + i] = first;
    for (int64_t axis = last - 1; axis >= 0; axis--) { /* advance to the next row, with carries */
      row_start += x->strides[axis];
      if (++index[axis] < shape[axis])
        break;
      row_start -= shape[axis] * x->strides[axis];
      index[axis] = 0;
    }
  }
  return buffer;
}

/* Whether the operand is one row, or one number, that is repeated all over y. */
static bool repeats_each_row(const fq_combine *s, const operand *x) {
  return x->size == (x->strides[s->axes - 1] ? s->shape[s->axes - 1] : 1);
}

/* A piece is several short rows, or a part of one long row. */
static void combine_pieces(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_combine *s = in->step;
  const int64_t cols = s->shape[s->axes - 1];
  const bool has_short_rows = cols < MIN_ROW_PIECE;
  const int64_t piece = PIECE_FLOATS - (has_short_rows ? PIECE_FLOATS % cols : 0);
  /* Pieces of short rows all start at the same column, so a repeated row is expanded only once. */
  const bool reuses_a = has_short_rows && repeats_each_row(s, &in->a);
  const bool reuses_b = has_short_rows && repeats_each_row(s, &in->b);

  const float *a = NULL, *b = NULL;
  for (int64_t count, col = begin % cols; begin < end; begin += count) {
    count = fq_min(piece, end - begin);
    if (!has_short_rows) { /* stop at the row's end, so that a repeated row needs no copy */
      count = fq_min(count, cols - col);
      col = col + count < cols ? col + count : 0;
    }
    if (!a || !reuses_a)
      a = values_for(in, &in->a, begin, count, scratch);
    if (!b || !reuses_b)
      b = values_for(in, &in->b, begin, count, (float *)scratch + PIECE_FLOATS);
    (s->multiply ? in->kernels->multiply : in->kernels->add)(a, b, s->y + begin, count);
  }
}

fq_status fq_run_combine(const fq_combine *step, fq_context *context) {
  job in; /* not zeroed, since the strides are large and mostly unused */
  in.kernels = context->isa->kernels;
  in.step = step;
  in.size = 1;
  for (int64_t axis = 0; axis < step->axes; axis++)
    in.size *= step->shape[axis];
  init_operand(&in.a, step, step->a, step->a_is_broadcast);
  init_operand(&in.b, step, step->b, step->b_is_broadcast);
  if (context->timing)
    fq_profile_step(context, step->multiply ? "multiply" : "add", NULL, 0, NULL,
                    4 * (in.a.size + in.b.size + in.size));
  fq_parallel(context, (fq_work){combine_pieces, &in, in.size, .grain = 1024, .item_ns = 0.12,
                                 .overwrites_input = step->y == step->a || step->y == step->b});
  return FQ_OK;
}
