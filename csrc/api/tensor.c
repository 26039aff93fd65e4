/* The C API's functions that list formats, and that create, describe and free tensors. */
#include "api/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/float_mode.h"
#include "runtime/ops/weights.h"

enum { TRAILER_BYTES = 32, DEFAULT_GROUP_SIZE = 64 };

static const char *const scale_formats[] = {[FQ_F32] = "f32", [FQ_F16] = "f16", [FQ_BF16] = "bf16"};

/* f64 is not a public format. It lets the Python package multiply by float64 NumPy arrays. */
_Static_assert(FQ_FORMAT_f64 == FQ_FORMAT_COUNT - 1, "the public formats come first");

const char *fastq4_format_name(int index) {
  return index >= 0 && index < FQ_FORMAT_f64 ? fq_format_of((fq_format_id)index)->name : NULL;
}

static fastq4_status find_format(const char *function, const char *name, fq_format_id *id) {
  FQ_REQUIRE(name, "format is null");
  int index = 0;
  while (fastq4_format_name(index) && !fq_name_matches(name, fastq4_format_name(index)))
    index++;
  FQ_REQUIRE(fastq4_format_name(index), "unknown format '%.40s'", name);
  *id = (fq_format_id)index;
  return FASTQ4_OK;
}

fastq4_status fastq4_format_block(const char *format, int *weights, int *bytes) {
  const char *function = __func__;
  fq_format_id id;
  FQ_REQUIRE(weights && bytes, "%s is null", weights ? "bytes" : "weights");
  FQ_TRY(find_format(function, format, &id));
  *weights = fq_format_of(id)->block_weights;
  *bytes = fq_format_of(id)->block_bytes;
  return FASTQ4_OK;
}

static fq_scaling scaling_of(const fastq4_tensor *w) {
  return fq_format_of(w->matrix.format)->scaling;
}

static bool has_biases(const fastq4_tensor *w) {
  return fq_format_of(w->matrix.format)->has_biases;
}

/* Sets data_bytes and scale_bytes from the shape, the layout, and whether there are row factors. */
static void set_sizes(fastq4_tensor *w) {
  const fq_matrix *m = &w->matrix;
  int64_t rows = m->packed ? fq_round_up(m->rows, FQ_PANEL_ROWS) : m->rows;
  int64_t trailer = scaling_of(w) == FQ_TENSOR_SCALE ? TRAILER_BYTES : 0;
  w->data_bytes = (size_t)(rows * m->row_bytes + trailer);
  w->scale_bytes = (size_t)(rows * fq_scale_row_bytes(m));
}

/* Checks the shape and group size, and stores them and the sizes. The format and scale type must
 * be set already. */
static fastq4_status set_shape(const char *function, fastq4_tensor *w, int64_t rows, int64_t cols,
                               int group_size) {
  fq_matrix *m = &w->matrix;
  const fq_format *format = fq_format_of(m->format);
  if (format->scaling == FQ_GROUP_SCALES)
    FQ_REQUIRE(group_size == 32 || group_size == 64 || group_size == 128,
               "group_size must be 32, 64 or 128, not %d", group_size);
  else
    FQ_REQUIRE(group_size == 0, "group_size is for the affine formats, nf4 and fp4, not %s",
               format->name);
  FQ_REQUIRE(rows >= 1 && cols >= 1 && rows <= FQ_MAX_ELEMENTS / cols,
             "a matrix cannot have %" PRId64 " rows of %" PRId64 " columns", rows, cols);
  int multiple = group_size ? group_size : format->block_weights;
  FQ_REQUIRE(cols % multiple == 0, "%s needs a multiple of %d columns, but there are %" PRId64,
             format->name, multiple, cols);
  m->rows = rows;
  m->cols = cols;
  m->row_bytes = cols / format->block_weights * format->block_bytes;
  m->group_size = format->scaling == FQ_UNSCALED ? 0 : multiple;
  set_sizes(w);
  return FASTQ4_OK;
}

static void set_pointers(fastq4_tensor *w, const uint8_t *data, const void *scales,
                         const void *biases) {
  w->matrix.data = data;
  w->matrix.scales = w->scale_bytes ? scales : NULL;
  w->matrix.biases = has_biases(w) ? biases : NULL;
  if (scaling_of(w) == FQ_TENSOR_SCALE)
    w->matrix.scales = data + w->data_bytes - TRAILER_BYTES;
}

/* Allocates zeroed memory for `w`. */
static fq_status allocate(fastq4_tensor *w) {
  size_t data_bytes = (size_t)fq_round_up((int64_t)w->data_bytes, FQ_ALIGNMENT);
  size_t bytes = data_bytes + (1 + has_biases(w)) * w->scale_bytes;
  w->owned = fq_allocate_large_pages(bytes);
  if (!w->owned)
    return FQ_NO_MEMORY;
  uint8_t *data = memset(w->owned, 0, bytes);
  set_pointers(w, data, data + data_bytes, data + data_bytes + w->scale_bytes);
  return FQ_OK;
}

/* If `status` is FQ_OK, sets *tensor to a heap copy of `w`. On any failure, frees w's memory. */
static fastq4_status finish_tensor(const char *function, fq_status status,
                                   const fq_context *context, const fastq4_tensor *w,
                                   fastq4_tensor **tensor) {
  if (status == FQ_OK && !(*tensor = malloc(sizeof *w)))
    status = FQ_NO_MEMORY;
  if (status == FQ_OK)
    **tensor = *w;
  else
    fq_free(w->owned);
  return fq_to_api_status(function, status, context);
}

static fastq4_status read_scale_format(const char *function, const char *name, fq_type *type) {
  FQ_REQUIRE(name, "scale_format is null");
  for (*type = FQ_F32; *type < FQ_BF16 && !fq_name_matches(name, scale_formats[*type]);)
    ++*type;
  FQ_REQUIRE(fq_name_matches(name, scale_formats[*type]),
             "scale_format must be f32, f16 or bf16, not '%.40s'", name);
  return FASTQ4_OK;
}

/* Checks that `storage` has the separate arrays that w's format needs, and sets their type. */
static fastq4_status read_scales(const char *function, const fastq4_storage *storage,
                                 fastq4_tensor *w) {
  const fq_format *format = fq_format_of(w->matrix.format);
  const char *name = format->name;
  if (format->scaling != FQ_GROUP_SCALES && !(format->has_factors && storage->scales)) {
    FQ_REQUIRE(!storage->scales && !storage->biases && !storage->scale_format,
               "scales, biases and scale_format are for the affine formats, not %s", name);
    return FASTQ4_OK;
  }
  FQ_REQUIRE(storage->scales && (storage->biases != NULL) == format->has_biases,
             "%s needs scales and %sbiases", name, format->has_biases ? "" : "no ");
  FQ_TRY(read_scale_format(function, storage->scale_format, &w->matrix.scale_type));
  FQ_REQUIRE(format->has_biases || w->matrix.scale_type == FQ_F32,
             "scale_format must be f32 for %s", name);
  w->matrix.scales = storage->scales;
  return FASTQ4_OK;
}

fastq4_status fastq4_view(const fastq4_storage *storage, fastq4_tensor **tensor) {
  const char *function = __func__;
  FQ_REQUIRE(tensor, "tensor is null");
  *tensor = NULL;
  FQ_REQUIRE(storage, "storage is null");
  for (size_t i = 0; i < sizeof storage->reserved / sizeof *storage->reserved; i++)
    FQ_REQUIRE(storage->reserved[i] == 0, "reserved must be zero");
  fastq4_tensor w = {0};
  FQ_TRY(find_format(function, storage->format, &w.matrix.format));
  const char *name = fq_format_of(w.matrix.format)->name;
  FQ_TRY(read_scales(function, storage, &w));
  FQ_TRY(set_shape(function, &w, storage->rows, storage->cols, storage->group_size));
  FQ_REQUIRE(storage->data, "data is null");
  FQ_REQUIRE(storage->data_bytes == w.data_bytes,
             "data has %zu bytes, but %s of %" PRId64 " x %" PRId64 " has %zu", storage->data_bytes,
             name, storage->rows, storage->cols, w.data_bytes);
  FQ_REQUIRE(storage->scale_bytes == w.scale_bytes, "scale_bytes is %zu, but must be %zu",
             storage->scale_bytes, w.scale_bytes);
  set_pointers(&w, storage->data, storage->scales, storage->biases);
  return finish_tensor(function, FQ_OK, NULL, &w, tensor);
}

/* The scale or factor of a whole tensor. _ops/tensor_scales.py has the same rules, and says why. */
static float choose_tensor_scale(fq_format_id format, const float *values, size_t count) {
  double total = 0;
  float peak = 0, least = INFINITY;
  for (size_t i = 0; i < count; i++) {
    float size = fabsf(values[i]);
    total += size;
    peak = size > peak ? size : peak;
    least = size > 0 && size < least ? size : least;
  }
  const double mean = total / (double)count, largest_nvfp4 = 6 * 448;
  if (format == FQ_FORMAT_i2_s)
    return least >= peak ? peak : (float)mean;
  if (!isfinite(mean) || peak == 0 || (mean >= 0x1p-4 && peak <= largest_nvfp4))
    return 1;
  return (float)exp2(fmax(ceil(log2(peak / largest_nvfp4)), -116));
}

fastq4_status fastq4_quantize(const char *format, int group_size, const float *values, size_t count,
                              int64_t cols, fastq4_tensor **tensor) {
  const char *function = __func__;
  FQ_REQUIRE(tensor, "tensor is null");
  *tensor = NULL;
  fastq4_tensor w = {.matrix.scale_type = FQ_F32};
  fq_context context;
  FQ_TRY(find_format(function, format, &w.matrix.format));
  FQ_REQUIRE(fq_format_of(w.matrix.format)->has_encoder, "%s can be read, but not written",
             fq_format_of(w.matrix.format)->name);
  FQ_TRY(fq_check_floats(function, "values", values, count));
  FQ_REQUIRE(cols >= 1 && (int64_t)count % cols == 0,
             "values has %zu floats, which is not a multiple of the %" PRId64 " columns", count,
             cols);
  if (group_size == 0 && scaling_of(&w) == FQ_GROUP_SCALES)
    group_size = DEFAULT_GROUP_SIZE;
  FQ_TRY(set_shape(function, &w, (int64_t)count / cols, cols, group_size));
  FQ_TRY(fq_default_context(function, &context));

  const bool has_factors = fq_format_of(w.matrix.format)->has_factors;
  fq_row_factor factor = {1, 1};
  if (has_factors || scaling_of(&w) == FQ_TENSOR_SCALE) {
    uint64_t float_mode = fq_enter_float_mode();
    factor.scale = choose_tensor_scale(w.matrix.format, values, count);
    w.matrix.scales = factor.scale == 1 ? NULL : (const uint8_t *)&factor; /* for set_sizes */
    fq_leave_float_mode(float_mode);
    set_sizes(&w);
  }
  fq_status status = allocate(&w);
  if (status == FQ_OK && scaling_of(&w) == FQ_TENSOR_SCALE)
    memcpy((void *)w.matrix.scales, &factor.scale, sizeof(float));
  if (status == FQ_OK && has_factors && w.scale_bytes)
    for (int64_t row = 0; row < w.matrix.rows; row++)
      memcpy((void *)fq_row_factor_at(&w.matrix, row), &factor, sizeof factor);
  if (status == FQ_OK)
    status = fq_encode(&w.matrix, values, &context);
  return finish_tensor(function, status, &context, &w, tensor);
}

fastq4_status fastq4_pack(const fastq4_tensor *w, fastq4_tensor **packed) {
  const char *function = __func__;
  FQ_REQUIRE(packed, "packed is null");
  *packed = NULL;
  FQ_REQUIRE(w, "w is null");
  fq_context context;
  FQ_TRY(fq_default_context(function, &context));

  fastq4_tensor copy = *w;
  copy.is_packed = true;
  copy.matrix.packed = scaling_of(w) != FQ_UNSCALED; /* dense rows gain nothing from it */
  set_sizes(&copy);
  fq_status status = allocate(&copy);
  if (status == FQ_OK && scaling_of(w) == FQ_TENSOR_SCALE)
    memcpy((void *)copy.matrix.scales, w->matrix.scales, sizeof(float));
  if (status == FQ_OK && copy.matrix.packed)
    status = fq_repack(&w->matrix, &copy.matrix, &context);
  else if (status == FQ_OK)
    memcpy(copy.owned, w->matrix.data, w->data_bytes);
  return finish_tensor(function, status, &context, &copy, packed);
}

fastq4_status fastq4_describe(const fastq4_tensor *w, fastq4_storage *storage) {
  const char *function = __func__;
  FQ_REQUIRE(w && storage, "%s is null", w ? "storage" : "w");
  const fq_matrix *m = &w->matrix;
  *storage = (fastq4_storage){
      .format = fq_format_of(m->format)->name,
      .rows = m->rows,
      .cols = m->cols,
      .group_size = scaling_of(w) == FQ_GROUP_SCALES ? (int)m->group_size : 0,
      .scale_format = w->scale_bytes ? scale_formats[m->scale_type] : NULL,
  };
  if (!w->is_packed) {
    storage->data = m->data;
    storage->data_bytes = w->data_bytes;
    storage->scales = w->scale_bytes ? m->scales : NULL;
    storage->biases = m->biases;
    storage->scale_bytes = w->scale_bytes;
  }
  return FASTQ4_OK;
}

void fastq4_free(fastq4_tensor *w) {
  if (w)
    fq_free(w->owned);
  free(w);
}
