/* Attention for few queries, with lanes along a head. attention.h has the order of its sums.
 *
 *   score_keys                            add_values
 *     for each chunk of keys                for each chunk of keys
 *       for each KV head                      for each KV head
 *         scores = key_tiles(q, keys)           outputs += outer_tile(weights, values)
 *
 * So each reads the cache almost sequentially, and prefetches one chunk ahead. */
#pragma once

#include "cpu/float_tiles.h"

enum { TILE_HEADS = 4 }; /* the most query heads in a tile */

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

/* Adds register `i` of a group to the sums of some heads, for `keys` keys from number `first`. Of
 * the queries and the keys, whichever are fewer stay in registers. */
INLINE void key_step(const fq_float_slice *slice, fq_type type, const uint8_t *k, int heads,
                     int first, int keys, int64_t group, int i, int64_t count,
                     vf sums[TILE_HEADS][DOT_TILE_ROWS]) {
  const int64_t col = group * FQ_GROUP + i * LANES;
  vf queries[TILE_HEADS], loaded[DOT_TILE_ROWS];
  EACH(r, keys)
    EACH(h, heads) {
      const int key = heads < keys ? r : (r * heads + h) % keys;
      const int head = heads < keys ? h : (r * heads + h) / keys;
      if (key == 0) /* the queries are padded with zeros */
        queries[head] = keep_in_register(load(slice->x + head * slice->x_stride + col));
      if (head == 0)
        loaded[key] = load_in_group(type, k + (first + key) * slice->w_row_bytes, slice->cols,
                                    group, i, count);
      sums[head][first + key] = multiply_add(queries[head], loaded[key], sums[head][first + key]);
    }
}

/* Scores four keys at a time, with the sums of `dot_tile`. Where converting all four would need too
 * many registers, it takes them in pairs. With each tile, it prefetches the next run of `ahead`. */
INLINE void key_tiles(fq_float_slice slice, fq_type type, int heads) {
  const int keys = heads + (type == FQ_Q8_HEAD) <= DOT_TILE_VECTORS ? DOT_TILE_ROWS : 2;
  const int64_t groups = slice.cols / FQ_GROUP,
                rest = type == FQ_Q8_HEAD ? 0 : slice.cols & (FQ_GROUP - 1);
  const uint8_t *k = slice.w;
  for (int64_t key = 0; key < slice.rows; key += DOT_TILE_ROWS) {
    for (uintptr_t end = slice.ahead.address + (uintptr_t)slice.ahead.bytes;
         slice.ahead.address < end; slice.ahead.address += 64)
      prefetch_to_l2(slice.ahead.address);
    vf sums[TILE_HEADS][DOT_TILE_ROWS] = {0};
    EACH(part, DOT_TILE_ROWS / keys) {
      KEEP_ROLLED for (int64_t group = 0; group < groups; group++) EACH(i, GROUP_REGISTERS) {
        key_step(&slice, type, k, heads, part * keys, keys, group, i, LANES, sums);
      }
      KEEP_ROLLED for (int i = 0; __builtin_expect(i * LANES < rest, 0); i++)
          key_step(&slice, type, k, heads, part * keys, keys, groups, i,
                   fq_min(rest - i * LANES, LANES), sums);
    }
    EACH(h, heads) {
      const four_floats scores = horizontal_sums(sums[h][0], sums[h][1], sums[h][2], sums[h][3]);
      memcpy(slice.sums + h * slice.sums_stride + key, &scores, sizeof scores);
    }
    k += DOT_TILE_ROWS * slice.w_row_bytes;
  }
}

INLINE void key_tiles_of(fq_type type, const fq_float_slice *slice) {
  WITH_CONSTANT(n, slice->vectors, TILE_HEADS, key_tiles(*slice, type, n))
}

/* Not inlined, so that the caller's variables take none of its registers. */
static __attribute__((noinline)) void score_chunk(fq_type type, const fq_float_slice *slice) {
  FOR_CACHE_TYPE(key_tiles_of, type, slice);
}

static void score_keys(const fq_attention_span *span) {
  const int64_t head_bytes = fq_head_bytes(span->type, span->dim), chunk = chunk_keys(span);
  fq_float_slice slice = {
      .x_stride = span->query_stride, .cols = span->dim, .sums_stride = span->score_stride};
  for (int64_t key = 0; key < span->count; key += slice.rows) {
    /* The last few keys go one at a time, each filling a whole tile. */
    slice.rows = fq_max(fq_min(chunk, span->count - key) / DOT_TILE_ROWS * DOT_TILE_ROWS, 1);
    slice.w_row_bytes = slice.rows > 1 ? span->row_bytes : 0;
    const uintptr_t ahead = row_ahead(span, span->keys, key + chunk, (uintptr_t)span->values);
    for (int64_t kv = 0, head = 0; kv < span->kv_heads; kv++) {
      slice.w = span->keys + key * span->row_bytes + kv * head_bytes;
      slice.ahead = (fq_region){ahead + (uintptr_t)(kv * chunk * head_bytes),
                                .bytes = DOT_TILE_ROWS * head_bytes};
      for (int64_t left = span->group; left > 0; left -= slice.vectors, head += slice.vectors) {
        slice.vectors = next_tile_size(left, TILE_HEADS);
        slice.x = span->queries + head * span->query_stride;
        slice.sums = span->scores + head * span->score_stride + key;
        score_chunk(span->type, &slice);
        slice.ahead.bytes = 0;
      }
    }
  }
}

INLINE void add_head_values(const fq_float_slice *slice, fq_type type, int64_t head, int heads,
                            uintptr_t ahead, int64_t runs) {
  const int widest = heads == 3 && type != FQ_Q8_HEAD ? 4 : outer_width(heads);
  const int width = widest * LANES < 64 ? widest : 64 / LANES;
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
