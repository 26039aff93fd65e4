/* Converts weights: from floats, to floats, and between the in-place and packed layouts. */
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
  context->fault.value = first_bad_row;
  return fq_end_call(context, first_bad_row < w->rows ? FQ_UNQUANTIZABLE : FQ_OK);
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
    fq_profile_step(context, step->scale == 1 ? "dequantize" : "scaled_dequantize", w,
                    step->row_count, NULL, 4 * step->row_count * w->cols);
  decoding job = {fq_kernels_for(context->isa->kernels, w), step, NULL};
  if (step->rows) { /* check a copy, so that another thread cannot change them after the check */
    int64_t *rows = fq_thread_memory(FQ_WORKSPACE, 8 * step->row_count);
    if (!rows)
      return FQ_NO_MEMORY;
    job.rows = memcpy(rows, step->rows, (size_t)step->row_count * sizeof *rows);
    fq_status status = fq_check_indices(context, "rows", rows, step->row_count, w->rows);
    if (status != FQ_OK)
      return status;
  }
  fq_parallel(context,
              (fq_work){decode_rows, &job, step->row_count, .item_ns = 10 + (double)w->cols / 8});
  return FQ_OK;
}

/* Locates one row in either layout: the field at byte `at` of the row, of `width` bytes, is at
 * start + at * interleave + lane * width. */
typedef struct {
  uint8_t *start;
  int64_t interleave, lane; /* packed: 16, and the row's index in its panel; in place: 1 and 0 */
} row_location;

static row_location locate_row(const fq_matrix *w, const uint8_t *array, int64_t stride,
                               int64_t row) {
  row += w->first_row;
  int64_t lane = w->packed ? row % FQ_PANEL_ROWS : 0;
  return (row_location){(uint8_t *)array + (row - lane) * stride, w->packed ? FQ_PANEL_ROWS : 1,
                        lane};
}

static inline void copy_strided(row_location from, row_location to, int64_t at, int64_t step,
                                int64_t end, int width) {
  for (; at < end; at += step)
    memcpy(to.start + at * to.interleave + to.lane * width,
           from.start + at * from.interleave + from.lane * width, (size_t)width);
}

/* Copies the field at byte `at` of a row, and the same field of each later block, `step` bytes
 * apart. The switch makes `width` a constant, so that memcpy compiles to a load and a store. */
static void copy_field(row_location from, row_location to, int64_t at, int64_t step, int64_t end,
                       int width) {
  switch (width) {
  case 1: copy_strided(from, to, at, step, end, 1); break;
  case 2: copy_strided(from, to, at, step, end, 2); break;
  default: copy_strided(from, to, at, step, end, 4);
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
    row_location source = locate_row(from, from->data, from->row_bytes, row);
    row_location target = locate_row(to, to->data, to->row_bytes, row);
    int64_t at = 0;
    for (const fq_run_of_fields *run = format->fields; at < format->block_bytes; run++)
      for (int i = 0; i < run->count; i++, at += run->width)
        copy_field(source, target, at, format->block_bytes, bytes, run->width);

    const int width = fq_type_size(from->scale_type);
    const int64_t stride = fq_scale_row_bytes(from);
    if (format->scaling == FQ_GROUP_SCALES)
      copy_field(locate_row(from, from->scales, stride, row),
                 locate_row(to, to->scales, stride, row), 0, width, stride, width);
    else if (stride)
      memcpy((void *)fq_row_factor_at(to, row), fq_row_factor_at(from, row), (size_t)stride);
    if (format->has_biases)
      copy_field(locate_row(from, from->biases, stride, row),
                 locate_row(to, to->biases, stride, row), 0, width, stride, width);
  }
}

fq_status fq_repack(const fq_matrix *from, const fq_matrix *to, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  fq_parallel(context,
              (fq_work){repack_rows, &(repacking){from, to}, from->rows, .grain = FQ_PANEL_ROWS,
                        .item_ns = 10 + (double)to->row_bytes / 3});
  return fq_end_call(context, FQ_OK);
}
