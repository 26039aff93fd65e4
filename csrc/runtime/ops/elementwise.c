/* The element-wise and row-wise steps. Each splits its elements or rows between threads. */
#include <math.h>

#include "runtime/primitives.h"

enum { ELEMENT_GRAIN = 1024 };
_Static_assert(FQ_MAX_ROPE_DIM / 2 * (8 + 3 * 4) <= FQ_SCRATCH_BYTES,
               "rope's tables must fit the scratch buffer");

typedef struct {
  const fq_kernels *kernels;
  const void *step;
} job;

/* `name` and `bytes` are for the profiler. */
static fq_status run_parallel(fq_context *context, const char *name, int64_t bytes, fq_task *task,
                              const void *step, bool overwrites_input, fq_work work) {
  if (context->timing)
    fq_profile_step(context, name, NULL, 0, NULL, bytes);
  work.task = task;
  work.job = &(job){context->isa->kernels, step};
  work.overwrites_input = overwrites_input;
  fq_parallel(context, work);
  return FQ_OK;
}

static fq_work elements(int64_t count, double ns_each) {
  return (fq_work){.items = count, .grain = ELEMENT_GRAIN, .item_ns = ns_each};
}

static fq_work rows_of(int64_t count, int64_t size, double ns_each) {
  return (fq_work){.items = count, .item_ns = 1 + (double)size * ns_each};
}

static void gather_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_gather_columns *s = ((const job *)argument)->step;
  for (int64_t r = begin; r < end; r++) {
    const float *x = s->x + r * s->x_cols;
    float *y = s->y + r * s->y_cols;
    for (int64_t j = 0; j < s->y_cols; j++) {
      const uint32_t column = (uint32_t)s->columns[j];
      y[j] = column < s->x_cols ? x[column] : 0;
    }
  }
}

fq_status fq_run_gather_columns(const fq_gather_columns *s, fq_context *context) {
  return run_parallel(context, "gather_columns",
                      4 * (s->rows * (s->x_cols + s->y_cols) + s->y_cols), gather_rows, s, false,
                      rows_of(s->rows, s->y_cols, 0.6));
}

static void quantize_groups(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_quantize_q8 *s = in->step;
  in->kernels->quantize_q8(s->x + begin * FQ_GROUP, s->values + begin * FQ_GROUP, s->scales + begin,
                           end - begin);
}

fq_status fq_run_quantize_q8(const fq_quantize_q8 *s, fq_context *context) {
  return run_parallel(context, "quantize_q8", s->groups * (5 * FQ_GROUP + 4), quantize_groups, s,
                      false, rows_of(s->groups, FQ_GROUP, 0.2));
}

static void gate_elements(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_geglu *s = in->step;
  in->kernels->gate(s->activation, s->gate + begin, s->up + begin, s->y + begin, end - begin);
}

fq_status fq_run_geglu(const fq_geglu *s, fq_context *context) {
  return run_parallel(context, "geglu", 12 * s->size, gate_elements, s,
                      s->y == s->gate || s->y == s->up, elements(s->size, 0.4));
}

static void scale_elements(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_scale *s = in->step;
  in->kernels->scale(s->x + begin, (float)s->factor, s->y + begin, end - begin);
}

fq_status fq_run_scale(const fq_scale *s, fq_context *context) {
  return run_parallel(context, "scale", 8 * s->size, scale_elements, s, s->y == s->x,
                      elements(s->size, 0.1));
}

static void normalize_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_rms_norm *s = in->step;
  for (int64_t r = begin; r < end; r++)
    in->kernels->rms_norm(s->x + r * s->cols, s->weight, s->eps, s->y + r * s->cols, s->cols);
}

fq_status fq_run_rms_norm(const fq_rms_norm *s, fq_context *context) {
  return run_parallel(context, "rms_norm", 4 * (2 * s->rows + (s->weight != NULL)) * s->cols,
                      normalize_rows, s, s->y == s->x, rows_of(s->rows, s->cols, 0.25));
}

/* Angles are in turns (1 turn = 2 pi). Whole turns are removed in double precision, so large
 * positions are as accurate as small ones. */
static void rotate_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_rope *s = in->step;
  const int64_t pairs = s->dim / 2, padded = fq_round_up(pairs, FQ_GROUP);
  double *turns_per_position = scratch;
  float *turns = (float *)(turns_per_position + padded);
  float *cosines = turns + padded, *sines = cosines + padded;

  double ratio = pow(s->base, -1.0 / (double)pairs), frequency = 0.15915494309189535; /* 1/2pi */
  for (int64_t i = 0; i < pairs; i++, frequency *= ratio)
    turns_per_position[i] = s->freq_factors ? frequency / s->freq_factors[i] : frequency;
  for (int64_t r = begin; r < end; r++) {
    double position =
        s->one_for_each_row ? (double)s->positions[r] : (double)s->positions[0] + (double)r;
    for (int64_t i = 0; i < pairs; i++) {
      double angle = position * turns_per_position[i];
      turns[i] = (float)(angle - (angle + 0x1.8p52 - 0x1.8p52)); /* angle - round(angle) */
    }
    in->kernels->cosines_and_sines(turns, cosines, sines, pairs);
    int64_t at = r * s->heads * s->dim;
    in->kernels->rotate(s->x + at, cosines, sines, s->interleaved, s->y + at, s->heads, pairs);
  }
}

fq_status fq_run_rope(const fq_rope *s, fq_context *context) {
  return run_parallel(context, "rope", 8 * s->rows * s->heads * s->dim, rotate_rows, s,
                      s->y == s->x, rows_of(s->rows, (s->heads + 4) * s->dim, 0.2));
}

/* The number of consecutive elements of y that are also consecutive in x. */
static int64_t copy_run_length(const fq_copy *s) {
  return s->axes > 0 && s->strides[s->axes - 1] == 1 ? s->shape[s->axes - 1] : 1;
}

static bool overflows_float16(const float *x, int64_t count) {
  int found = 0;
  for (int64_t i = 0; i < count; i++) /* 65520 is the least value that rounds to infinity */
    found |= (fabsf(x[i]) >= 65520.0f) & (fabsf(x[i]) < INFINITY);
  return found;
}

static void copy_elements(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_copy *s = in->step;
  const int64_t run = copy_run_length(s);
  char *y = (char *)s->y +
            (s->position ? *s->position * s->position_stride : 0) * fq_type_size(s->to_type);
  for (int64_t count; begin < end; begin += count) {
    int64_t from = 0;
    for (int64_t axis = s->axes - 1, rest = begin; axis >= 0; rest /= s->shape[axis--])
      from += rest % s->shape[axis] * s->strides[axis];
    count = fq_min(run - begin % run, end - begin);
    in->kernels->convert((const char *)s->x + from * fq_type_size(s->from_type), s->from_type,
                         y + begin * fq_type_size(s->to_type), s->to_type, count);
    if (s->overflowed && overflows_float16((const float *)s->x + from, count))
      __atomic_store_n(s->overflowed, 1, __ATOMIC_RELAXED);
  }
}

static void quantize_heads(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_copy *s = in->step;
  const int64_t dim = s->shape[1], head_bytes = fq_head_bytes(FQ_Q8_HEAD, dim);
  int8_t *y = (int8_t *)s->y + *s->position * s->position_stride + begin * head_bytes;
  for (int64_t head = begin; head < end; head++, y += head_bytes)
    in->kernels->quantize_q8((const float *)s->x + head * dim, y, (void *)(y + dim),
                             dim / FQ_GROUP);
}

fq_status fq_run_copy(const fq_copy *s, fq_context *context) {
  if (s->to_type == FQ_Q8_HEAD) {
    const int64_t heads = s->shape[0], dim = s->shape[1];
    return run_parallel(context, "append_q8", heads * (4 * dim + fq_head_bytes(FQ_Q8_HEAD, dim)),
                        quantize_heads, s, false, rows_of(heads, dim, 0.2));
  }
  int64_t count = 1;
  for (int64_t axis = 0; axis < s->axes; axis++)
    count *= s->shape[axis];
  return run_parallel(context, "copy",
                      count * (fq_type_size(s->from_type) + fq_type_size(s->to_type)),
                      copy_elements, s, false, elements(count, copy_run_length(s) > 1 ? 0.1 : 8));
}
