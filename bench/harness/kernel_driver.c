/* One int8 kernel of one format, as a library of its own, for kernel_variants.py. It is the tiled
 * kernel if TILED is 1, and otherwise the streaming kernel. */
#include "cpu/cursor.h"
#include "cpu/kernels.h"

// clang-format off
#include QUOTE(formats/FQ_FORMAT_NAME.h)
// clang-format on

#include "cpu/block_rows.h"
#include "cpu/int8_activations.h"

#if TILED
#include "cpu/int8_tiled.h"
#include "cpu/int8_unpack.h"

enum { SLICE_ROWS = 64 }; /* as the runtime cuts a product */

static void multiply_kind(const unpacked_product *p, fq_prefetcher *ahead) {
  multiply_unpacked(KIND, p, ahead);
}

static void multiply_slice(const fq_int8_slice *slice) {
  multiply_bands(slice, &(fq_format_kernels){.unpack = unpack, .int8_kinds = {KIND}},
                 multiply_kind);
}
#else
#include "cpu/int8_streaming.h"

enum { SLICE_ROWS = 1024 };

static void multiply_slice(const fq_int8_slice *slice) { multiply_activation_parallel(slice); }
#endif

/* y = x @ w.T on the calling thread. `rows` is a multiple of SLICE_ROWS, and `scratch` has room for
 * the kernel's buffers, a slice of y, and twice as many bytes as x has values. */
void multiply(const uint8_t *data, int64_t is_packed, int64_t rows, int64_t cols, const float *x,
              int64_t vectors, float *y, char *scratch) {
  const fq_matrix w = {.packed = is_packed,
                       .rows = rows,
                       .cols = cols,
                       .row_bytes = cols / BLOCK_WEIGHTS * BLOCK_BYTES,
                       .data = data};
  const int64_t stride = SLICE_ROWS + FQ_PANEL_ROWS;
  char *unpacked = scratch + -(uintptr_t)scratch % 64, *repacked = unpacked + FQ_UNPACKED_BYTES;
  float *sums = (float *)(repacked + FQ_REPACKED_BYTES);
  fq_int8_group *rounded = (fq_int8_group *)(sums + vectors * stride);
  round_activations(x, vectors * cols / FQ_GROUP, false, rounded);
  for (int64_t row = 0; row < rows; row += SLICE_ROWS) {
    multiply_slice(
        &(fq_int8_slice){&w, row, SLICE_ROWS, rounded, vectors, sums, stride, unpacked, repacked});
    for (int64_t v = 0; v < vectors; v++)
      memcpy(y + v * rows + row, sums + v * stride, SLICE_ROWS * sizeof(float));
  }
}
