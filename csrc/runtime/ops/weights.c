/* Converting weights: from floats, to floats, and between the two layouts. */
#include "runtime/ops/weights.h"

#include <stdatomic.h>
#include <string.h>

#include "runtime/primitives.h"

typedef struct {
  const fq_format_kernels *format;
  const fq_matrix *w;
  const float *x;
  _Atomic int64_t *first_bad_row;
} encoding;

static void encode_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const encoding *job = argument;
  for (int64_t row = begin; row < end; row++)
    if (!job->format->encode_row(job->w, row, job->x + row * job->w->cols)) {
      int64_t known = atomic_load(job->first_bad_row);
      while (row < known && !atomic_compare_exchange_weak(job->first_bad_row, &known, row))
        continue;
      return;
    }
}

fq_status fq_encode(const fq_matrix *w, const float *x, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  _Atomic int64_t first_bad_row = w->rows;
  encoding job = {fq_kernels_for(context->isa->kernels, w), w, x, &first_bad_row};
  fq_parallel(context, (fq_work){encode_rows, &job, w->rows, .item_ns = 10 + (double)w->cols / 2});
  fq_end_call();
  context->fault.value = first_bad_row;
  return first_bad_row < w->rows ? FQ_UNQUANTIZABLE : FQ_OK;
}

typedef struct {
  const fq_format_kernels *format;
  const fq_dequantize *step;
  const int64_t *rows;
} decoding;

static void decode_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const decoding *job = argument;
  const fq_matrix *w = &job->step->w;
  for (int64_t i = begin; i < end; i++) {
    int64_t next = job->rows ? job->rows[fq_min(i + 1, end - 1)] : i + FQ_PANEL_ROWS;
    job->format->decode_row(w, job->rows ? job->rows[i] : i, 0, w->cols, (float)job->step->scale,
                            job->step->y + i * w->cols, fq_row_address(w, next));
  }
}

fq_status fq_run_dequantize(const fq_dequantize *step, fq_context *context) {
  const fq_matrix *w = &step->w;
  if (context->timing)
    fq_profile_step(context, step->scale == 1 ? "dequantize" : "scaled_dequantize", w, step->count,
                    NULL, 4 * step->count * w->cols);
  decoding job = {fq_kernels_for(context->isa->kernels, w), step, NULL};
  if (step->rows) { /* checked in a copy, which no other thread can change afterwards */
    int64_t *rows = fq_thread_memory(FQ_WORKSPACE, 8 * step->count);
    if (!rows)
      return FQ_NO_MEMORY;
    job.rows = memcpy(rows, step->rows, (size_t)step->count * sizeof *rows);
    fq_status status = fq_check_indices(context, "rows", rows, step->count, w->rows);
    if (status != FQ_OK)
      return status;
  }
  fq_parallel(context,
              (fq_work){decode_rows, &job, step->count, .item_ns = 10 + (double)w->cols / 8});
  return FQ_OK;
}

/* One row of one array, in either layout. */
typedef struct {
  uint8_t *start;
  int64_t spread, lane; /* 16 and the row within its panel if packed, else 1 and 0 */
} row_of_fields;

static row_of_fields open_row(const fq_matrix *w, const uint8_t *array, int64_t stride,
                              int64_t row) {
  row += w->first_row;
  int64_t lane = w->packed ? row % FQ_PANEL_ROWS : 0;
  return (row_of_fields){(uint8_t *)array + (row - lane) * stride, w->packed ? FQ_PANEL_ROWS : 1,
                         lane};
}

static inline void move_fields(row_of_fields from, row_of_fields to, int64_t at, int64_t step,
                               int64_t end, int width) {
  for (; at < end; at += step)
    memcpy(to.start + at * to.spread + to.lane * width,
           from.start + at * from.spread + from.lane * width, (size_t)width);
}

/* Moves the field at byte `at` of a row, and at every `step` bytes after it. */
static void move_column(row_of_fields from, row_of_fields to, int64_t at, int64_t step, int64_t end,
                        int width) {
  switch (width) {
  case 1: move_fields(from, to, at, step, end, 1); break;
  case 2: move_fields(from, to, at, step, end, 2); break;
  default: move_fields(from, to, at, step, end, 4);
  }
}

typedef struct {
  const fq_matrix *from, *to;
} repacking;

static void repack_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_matrix *from = ((const repacking *)argument)->from;
  const fq_matrix *to = ((const repacking *)argument)->to;
  const fq_format *format = fq_format_of(from->format);
  const int64_t bytes = from->cols / format->block_weights * format->block_bytes;
  for (int64_t row = begin; row < end; row++) {
    row_of_fields source = open_row(from, from->data, from->row_bytes, row);
    row_of_fields target = open_row(to, to->data, to->row_bytes, row);
    int64_t at = 0;
    for (const fq_run_of_fields *run = format->fields; at < format->block_bytes; run++)
      for (int i = 0; i < run->count; i++, at += run->width)
        move_column(source, target, at, format->block_bytes, bytes, run->width);

    if (format->scaling == FQ_GROUP_SCALES) {
      int width = fq_type_size(from->scale_type);
      int64_t stride = from->cols / from->group_size * width;
      move_column(open_row(from, from->scales, stride, row), open_row(to, to->scales, stride, row),
                  0, width, stride, width);
      move_column(open_row(from, from->biases, stride, row), open_row(to, to->biases, stride, row),
                  0, width, stride, width);
    }
  }
}

fq_status fq_repack(const fq_matrix *from, const fq_matrix *to, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  fq_parallel(context,
              (fq_work){repack_rows, &(repacking){from, to}, from->rows, .grain = FQ_PANEL_ROWS,
                        .item_ns = 10 + (double)to->row_bytes / 3});
  fq_end_call();
  return FQ_OK;
}
