/* Attention for few queries, with lanes along a head. attention.h has the order of its sums.
 *
 *   score_keys                            add_values
 *     for each 4 keys                       for each chunk of keys
 *       for each KV head                      for each KV head
 *         scores = dot_tile(q, keys)            outputs += outer_tile(weights, values)
 *
 * So each reads the cache almost sequentially, and prefetches one chunk ahead. */
#pragma once

#include "cpu/float_tiles.h"

enum { TILE_HEADS = DOT_TILE_VECTORS < 4 ? DOT_TILE_VECTORS : 4 }; /* query heads in a tile */

/* Runs `kernel` with the cache's type as a constant. */
#define FOR_CACHE_TYPE(kernel, type, ...)                                                          \
  (type == FQ_F16   ? kernel(FQ_F16, __VA_ARGS__)                                                  \
   : type == FQ_F32 ? kernel(FQ_F32, __VA_ARGS__)                                                  \
                    : kernel(FQ_Q8_HEAD, __VA_ARGS__))

/* A larger chunk loads and stores the outputs less often, but must stay in the cache. */
INLINE int64_t chunk_keys(const fq_attention_span *span) {
  return span->row_bytes <= 1024 ? 32 : 16;
}

/* The address of row `key` of a span's keys or values. Past their end, the rows of `next` follow.
 */
INLINE uintptr_t row_ahead(const fq_attention_span *span, const void *rows, int64_t key,
                           uintptr_t next) {
  return key < span->count ? (uintptr_t)rows + (uintptr_t)(key * span->row_bytes)
                           : next + (uintptr_t)((key - span->count) * span->row_bytes);
}

INLINE void score_keys_of(fq_type type, fq_attention_span span) {
  const int64_t head_bytes = fq_head_bytes(type, span.dim), share = DOT_TILE_ROWS * head_bytes;
  fq_float_slice slice = {span.queries,
                          .x_stride = span.query_stride,
                          .rows = span.count,
                          .cols = span.dim,
                          .sums = span.scores,
                          .w_row_bytes = span.row_bytes,
                          .sums_stride = span.score_stride};
  for (int64_t key = 0; key < span.count; key += DOT_TILE_ROWS) {
    uintptr_t ahead = row_ahead(&span, span.keys, key + chunk_keys(&span), (uintptr_t)span.values);
    for (int64_t kv = 0, head = 0; kv < span.kv_heads; kv++, ahead += (uintptr_t)share) {
      for (int64_t byte = 0; byte < share; byte += 64)
        prefetch_to_l2(ahead + (uintptr_t)byte);
      slice.w = span.keys + kv * head_bytes;
      for (int64_t left = span.group, count; left > 0; left -= count, head += count) {
        count = next_tile_size(left, TILE_HEADS);
        WITH_CONSTANT(n, count, TILE_HEADS, dot_tile(&slice, type, key, head, n, NULL))
      }
    }
  }
}

static void score_keys(const fq_attention_span *span) {
  FOR_CACHE_TYPE(score_keys_of, span->type, *span);
}

INLINE void add_head_values(const fq_float_slice *slice, fq_type type, int64_t head, int heads,
                            uintptr_t ahead, int64_t runs) {
  const int width = outer_width(heads) * LANES < 64 ? outer_width(heads) : 64 / LANES;
  const int64_t bytes = fq_head_bytes(type, width * LANES);
  int64_t col = 0;
  for (; col + width * LANES <= slice->cols;
       col += width * LANES, ahead += (uintptr_t)(bytes * runs))
    outer_tile(slice, type, head, heads, col, width, LANES, (fq_region){ahead, runs, bytes, bytes});
  for (; col < slice->cols; col += LANES)
    outer_tile(slice, type, head, heads, col, 1, fq_min(slice->cols - col, LANES), (fq_region){0});
}

INLINE void add_values_of(fq_type type, fq_attention_span span) {
  const int64_t head_bytes = fq_head_bytes(type, span.dim), chunk = chunk_keys(&span);
  fq_float_slice slice = {.x_stride = span.score_stride,
                          .cols = span.dim,
                          .sums = span.outputs,
                          .w_row_bytes = span.row_bytes,
                          .sums_stride = span.output_stride};
  for (int64_t key = 0; key < span.count; key += chunk) {
    slice.x = span.scores + key, slice.rows = fq_min(chunk, span.count - key);
    uintptr_t ahead = row_ahead(&span, span.values, key + chunk,
                                (uintptr_t)span.keys + (uintptr_t)(span.count * span.row_bytes));
    for (int64_t kv = 0, head = 0; kv < span.kv_heads;
         kv++, ahead += (uintptr_t)(chunk * head_bytes)) {
      slice.w = span.values + key * span.row_bytes + kv * head_bytes;
      for (int64_t left = span.group, count; left > 0; left -= count, head += count) {
        count = next_tile_size(left, TILE_HEADS);
        WITH_CONSTANT(n, count, TILE_HEADS,
                      add_head_values(&slice, type, head, n, ahead, left == span.group ? chunk : 0))
      }
    }
  }
}

static void add_values(const fq_attention_span *span) {
  FOR_CACHE_TYPE(add_values_of, span->type, *span);
}
