/* The top_k step.
 *
 *   for each row                                      in parallel
 *     keep the k largest keys so far in a heap, with the smallest at its root
 *     sort the heap
 *
 * A key holds an element's value and its index, so no two are equal. */
#include <string.h>

#include "runtime/primitives.h"

/* Larger for a larger value, and among equal values for a lower index. */
static uint64_t key_of(const float *x, int64_t index) {
  uint32_t bits;
  memcpy(&bits, x + index, sizeof bits);
  const uint32_t zero = 0x80000000, infinity = 0x7f800000, size = bits & ~zero;
  const uint32_t order = size > infinity ? UINT32_MAX : bits & zero ? zero - size : zero + size;
  return (uint64_t)order << 32 | (uint32_t)~index;
}

/* Puts `key` in place of heap[at], and moves it down until its children are larger. */
static void sift_down(uint64_t *heap, int64_t size, int64_t at, uint64_t key) {
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (heap[child] > key)
      break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

/* Writes the k largest keys to `heap`, largest first. */
static void select_keys(const float *x, int64_t cols, int64_t k, uint64_t *heap) {
  for (int64_t i = k - 1; i >= 0; i--)
    sift_down(heap, k, i, key_of(x, i));
  for (int64_t i = k; i < cols; i++) {
    const uint64_t key = key_of(x, i);
    if (key > heap[0])
      sift_down(heap, k, 0, key);
  }
  for (int64_t size = k - 1; size > 0; size--) {
    const uint64_t smallest = heap[0];
    sift_down(heap, size, 0, heap[size]);
    heap[size] = smallest;
  }
}

static void select_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_top_k *s = argument;
  for (int64_t r = begin; r < end; r++) {
    const float *x = s->x + r * s->cols;
    uint64_t *keys = (uint64_t *)s->indices + r * s->k; /* each becomes its index */
    select_keys(x, s->cols, s->k, keys);
    for (int64_t i = 0; i < s->k; i++) {
      const uint32_t index = ~(uint32_t)keys[i];
      keys[i] = index;
      s->values[r * s->k + i] = x[index];
    }
  }
}

fq_status fq_run_top_k(const fq_top_k *s, fq_context *context) {
  if (context->timing)
    fq_profile_step(context, "top_k", NULL, 0, NULL, s->rows * (4 * s->cols + 12 * s->k));
  fq_parallel(context, (fq_work){select_rows, s, s->k ? s->rows : 0,
                                 .item_ns = 2 * (double)s->cols + 80 * (double)s->k});
  return FQ_OK;
}
