/* Causal attention with an online softmax, as in FlashAttention. The query heads that share a KV
 * head are processed together, so the cache is read once. There are two paths:
 *
 *   few queries    Lanes run along a head's dimension. The keys are cut into spans, which threads
 *                  process separately; the partial results are merged afterwards.
 *   many queries   Each lane is one query, so no step needs a horizontal sum.
 */
#include <math.h>
#include <string.h>

#include "runtime/primitives.h"

enum {
  PADDED_DIM = FQ_MAX_HEAD_DIM + 16, /* rows a power of two apart would share cache sets */
  SPAN_KEYS = 256,
  SPAN_HEADS = 32,
  CHUNK_KEYS = 16,
  BLOCK_KEYS = 96,
  TILE_QUERIES = 96,
};

typedef struct {
  const fq_kernels *kernels;
  fq_attention s; /* with `position` folded into `keys` */
  int64_t group;  /* query heads for each KV head */
  int64_t spans;
  float *partials; /* (queries, heads, spans) of `partial` */
} job;

/* One query head's attention over one span of keys, not yet normalized. */
enum { PEAK, TOTAL, OUTPUT = 16 };
static int64_t partial_floats(const fq_attention *s) {
  return OUTPUT + fq_round_up(s->dim, FQ_GROUP);
}

static int64_t end_key(const fq_attention *s, int64_t query) {
  return s->keys - s->queries + query + 1;
}

static int64_t first_key(const fq_attention *s, int64_t query) {
  return fq_max(end_key(s, query) - s->window, 0);
}

static const char *head_at(const fq_attention *s, const void *cache, int64_t key, int64_t kv_head) {
  return (const char *)cache + (key * s->kv_heads + kv_head) * s->dim * fq_type_size(s->kv_type);
}

/* ---- Few queries ---- */

typedef struct {
  _Alignas(64) float queries[SPAN_HEADS * PADDED_DIM];
  float scores[SPAN_HEADS * (SPAN_KEYS + 16)];
} span_scratch;

/* Heads [head, head + heads) of one query over keys [first, end), into `partials`, which are
 * `stride` apart. A few keys are taken for all the heads before the next few, so that the cache is
 * read in the order in which it lies. */
static void attend_span(const job *in, int64_t query, int64_t head, int64_t heads, int64_t first,
                        int64_t end, float *partials, int64_t stride, span_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t query_stride = fq_round_up(s->dim, 16) + 16, score_stride = SPAN_KEYS + 16;
  const int64_t chunk_bytes = CHUNK_KEYS * s->dim * fq_type_size(s->kv_type);
  for (int64_t h = 0; h < heads; h++) {
    in->kernels->scale(s->q + (query * s->heads + head + h) * s->dim, (float)s->scale,
                       scratch->queries + h * query_stride, s->dim);
    memset(scratch->scores + h * score_stride, 0, (size_t)fq_round_up(end - first, 4) * 4);
    memset(partials + h * stride, 0, (size_t)partial_floats(s) * sizeof(float));
  }
  fq_float_slice slice = {.x_stride = query_stride,
                          .w_type = s->kv_type,
                          .cols = s->dim,
                          .w_stride = s->kv_heads * s->dim,
                          .sums_stride = score_stride};
  for (int64_t key = first; key < end; key += CHUNK_KEYS)
    for (int64_t h = 0; h < heads; h += slice.vectors) {
      int64_t kv_head = (head + h) / in->group;
      slice.vectors = fq_min((kv_head + 1) * in->group - head, heads) - h;
      slice.x = scratch->queries + h * query_stride;
      slice.w = head_at(s, s->k, key, kv_head);
      slice.rows = fq_min(CHUNK_KEYS, end - key);
      slice.sums = scratch->scores + h * score_stride + (key - first);
      slice.ahead =
          (uintptr_t)head_at(s, s->k, key, 0) + (uintptr_t)((s->kv_heads + kv_head) * chunk_bytes);
      in->kernels->dot_tiles(&slice);
    }

  for (int64_t h = 0; h < heads; h++) {
    float *partial = partials + h * stride;
    partial[TOTAL] =
        in->kernels->softmax_row(scratch->scores + h * score_stride, end - first, &partial[PEAK]);
  }

  slice.x_stride = score_stride;
  slice.x_step = 1;
  slice.sums_stride = stride;
  for (int64_t key = first; key < end; key += CHUNK_KEYS)
    for (int64_t h = 0; h < heads; h += slice.vectors) {
      int64_t kv_head = (head + h) / in->group;
      slice.vectors = fq_min((kv_head + 1) * in->group - head, heads) - h;
      slice.x = scratch->scores + h * score_stride + (key - first);
      slice.w = head_at(s, s->v, key, kv_head);
      slice.rows = fq_min(CHUNK_KEYS, end - key);
      slice.sums = partials + h * stride + OUTPUT;
      slice.ahead = (uintptr_t)slice.w + (uintptr_t)(s->kv_heads * chunk_bytes);
      in->kernels->outer_tiles(&slice);
    }
}

/* Folds `part` into `into`. */
static void merge_partials(const job *in, float *into, const float *part) {
  float peak = fmaxf(into[PEAK], part[PEAK]);
  float old_share = expf(into[PEAK] - peak), new_share = expf(part[PEAK] - peak);
  into[PEAK] = peak;
  into[TOTAL] = into[TOTAL] * old_share + part[TOTAL] * new_share;
  for (int64_t d = 0; d < in->s.dim; d++)
    into[OUTPUT + d] = into[OUTPUT + d] * old_share + part[OUTPUT + d] * new_share;
}

static void finish_head(const job *in, const float *partial, int64_t query_head) {
  in->kernels->scale(partial + OUTPUT, 1 / partial[TOTAL], in->s.y + query_head * in->s.dim,
                     in->s.dim);
}

/* An item is (span, query, KV head). Neighbouring heads are done together. */
static void attend_spans(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_attention *s = &in->s;
  const int64_t stride = in->spans * partial_floats(s);
  for (int64_t item = begin, count; item < end; item += count) {
    int64_t kv_head = item % s->kv_heads, query = item / s->kv_heads % s->queries;
    int64_t span = item / s->kv_heads / s->queries;
    count = fq_min(s->kv_heads - kv_head, end - item);
    int64_t first = first_key(s, query) + span * SPAN_KEYS;
    int64_t last = fq_min(first + SPAN_KEYS, end_key(s, query));
    int64_t end_head = (kv_head + count) * in->group;
    for (int64_t head = kv_head * in->group; head < end_head && first < last; head += SPAN_HEADS) {
      float *partials = in->partials + (query * s->heads + head) * stride;
      attend_span(in, query, head, fq_min(SPAN_HEADS, end_head - head), first, last,
                  partials + span * partial_floats(s), stride, scratch);
    }
  }
}

static void merge_spans(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_attention *s = &in->s;
  for (int64_t query_head = begin; query_head < end; query_head++) {
    int64_t query = query_head / s->heads;
    float *partials = in->partials + query_head * in->spans * partial_floats(s);
    for (int64_t span = 1; first_key(s, query) + span * SPAN_KEYS < end_key(s, query); span++)
      merge_partials(in, partials, partials + span * partial_floats(s));
    finish_head(in, partials, query_head);
  }
}

static void attend_alone(const job *in, int64_t query, int64_t head, span_scratch *scratch) {
  const fq_attention *s = &in->s;
  float whole[OUTPUT + FQ_MAX_HEAD_DIM], part[OUTPUT + FQ_MAX_HEAD_DIM];
  int64_t first = first_key(s, query), end = end_key(s, query);
  attend_span(in, query, head, 1, first, fq_min(first + SPAN_KEYS, end), whole, 0, scratch);
  while ((first += SPAN_KEYS) < end) {
    attend_span(in, query, head, 1, first, fq_min(first + SPAN_KEYS, end), part, 0, scratch);
    merge_partials(in, whole, part);
  }
  finish_head(in, whole, query * s->heads + head);
}

/* ---- Many queries ---- */

/* A tile's columns are (query, head of the group) pairs, in strips of `tile_cols`. The transposed
 * arrays are (strips, dim, tile_cols). */
typedef struct {
  _Alignas(64) float queries[TILE_QUERIES * FQ_MAX_HEAD_DIM];
  float outputs[TILE_QUERIES * FQ_MAX_HEAD_DIM];
  float keys[BLOCK_KEYS * PADDED_DIM], values[BLOCK_KEYS * PADDED_DIM];
  float scores[BLOCK_KEYS * TILE_QUERIES];
  float peaks[TILE_QUERIES], totals[TILE_QUERIES];
  int32_t first[TILE_QUERIES], end[TILE_QUERIES];
  span_scratch span;
} tile_scratch;
_Static_assert(sizeof(tile_scratch) <= FQ_SCRATCH_BYTES, "");

static void prefetch_head(const fq_attention *s, int64_t key, int64_t kv_head) {
  for (int64_t at = 0; at < s->dim * fq_type_size(s->kv_type); at += 64) {
    __builtin_prefetch(head_at(s, s->k, key, kv_head) + at);
    __builtin_prefetch(head_at(s, s->v, key, kv_head) + at);
  }
}

/* One strip, whose first column is `column` of the KV head's and `local` of the tile's, against
 * the keys [block, block_end) in the scratch. */
static void attend_strip(const job *in, int64_t column, int64_t local, int64_t block,
                         int64_t block_end, tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t width = in->kernels->tile_cols, stride = s->dim + 16;
  const int64_t last_column = s->queries * in->group - 1;
  int64_t first = fq_max(first_key(s, column / in->group), block);
  int64_t end = fq_min(end_key(s, fq_min(column + width - 1, last_column) / in->group), block_end);
  if (first >= end)
    return;
  for (int64_t c = 0; c < width; c++) {
    int64_t query = fq_min(column + c, last_column) / in->group;
    scratch->first[c] = (int32_t)fq_max(fq_min(first_key(s, query), end) - first, 0);
    scratch->end[c] = (int32_t)fq_max(fq_min(end_key(s, query), end) - first, 0);
  }

  float *outputs = scratch->outputs + local * s->dim;
  memset(scratch->scores, 0, (size_t)((end - first) * width) * sizeof(float));
  in->kernels->outer_tiles(&(fq_float_slice){
      scratch->keys + (first - block) * stride, end - first, .x_stride = stride, .x_step = 1,
      scratch->queries + local * s->dim, FQ_F32, s->dim, width, width, scratch->scores, width});
  in->kernels->softmax_columns(scratch->scores, end - first, scratch->first, scratch->end,
                               scratch->peaks + local, scratch->totals + local, outputs, s->dim);
  in->kernels->outer_tiles(&(fq_float_slice){scratch->values + (first - block) * stride, s->dim,
                                             .x_stride = 1, .x_step = stride, scratch->scores,
                                             FQ_F32, end - first, width, width, outputs, width});
}

static void attend_tile(const job *in, int64_t kv_head, int64_t first_column,
                        tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t dim = s->dim, width = in->kernels->tile_cols;
  const int64_t columns = fq_min(TILE_QUERIES, s->queries * in->group - first_column);
  const int64_t padded = fq_round_up(columns, width);
  int64_t query_heads[TILE_QUERIES];
  for (int64_t c = 0; c < padded; c++) {
    int64_t column = first_column + fq_min(c, columns - 1);
    query_heads[c] = column / in->group * s->heads + kv_head * in->group + column % in->group;
    const float *q = s->q + query_heads[c] * dim, scale = (float)s->scale;
    float *to = scratch->queries + c / width * width * dim + c % width;
    for (int64_t d = 0; d < dim; d++)
      to[d * width] = q[d] * scale;
    scratch->peaks[c] = -INFINITY;
    scratch->totals[c] = 0;
  }
  memset(scratch->outputs, 0, (size_t)(padded * dim) * sizeof(float));

  int64_t end = end_key(s, (first_column + columns - 1) / in->group);
  for (int64_t block = first_key(s, first_column / in->group); block < end; block += BLOCK_KEYS) {
    int64_t block_end = fq_min(block + BLOCK_KEYS, end);
    for (int64_t key = block; key < block_end; key++) {
      int64_t at = (key - block) * (dim + 16);
      prefetch_head(s, fq_min(key + 4, end - 1), kv_head);
      in->kernels->convert(head_at(s, s->k, key, kv_head), s->kv_type, scratch->keys + at, FQ_F32,
                           dim);
      in->kernels->convert(head_at(s, s->v, key, kv_head), s->kv_type, scratch->values + at, FQ_F32,
                           dim);
    }
    for (int64_t c = 0; c < columns; c += width)
      attend_strip(in, first_column + c, c, block, block_end, scratch);
  }

  for (int64_t c = 0; c < columns; c++) {
    const float *from = scratch->outputs + c / width * width * dim + c % width;
    float *y = s->y + query_heads[c] * dim, share = 1 / scratch->totals[c];
    bool finite = true;
    for (int64_t d = 0; d < dim; d++)
      finite &= fabsf(y[d] = from[d * width] * share) < INFINITY;
    if (!finite) /* a NaN that this query must not see can enter as 0 * NaN */
      attend_alone(in, query_heads[c] / s->heads, query_heads[c] % s->heads, &scratch->span);
  }
}

/* An item is (KV head, tile). Within a head the late, long tiles come first. */
static void attend_tiles(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  int64_t tiles = fq_ceil_div(in->s.queries * in->group, TILE_QUERIES);
  for (int64_t item = begin; item < end; item++)
    attend_tile(in, item / tiles, (tiles - 1 - item % tiles) * TILE_QUERIES, scratch);
}

fq_status fq_run_attention(const fq_attention *step, fq_context *context) {
  job in = {context->isa->kernels, *step, .group = step->heads / step->kv_heads};
  fq_attention *s = &in.s;
  s->keys += s->position ? *s->position : 0;
  const int64_t seen = fq_min(s->keys, s->window), columns = s->queries * in.group;
  const bool few = s->queries == 1 || columns < in.kernels->tile_cols;
  if (context->timing) {
    int64_t cached = (s->keys - first_key(s, 0)) * s->kv_heads * fq_type_size(s->kv_type);
    fq_profile_step(context, "attention", NULL, 0, few ? "few-queries" : "many-queries",
                    2 * s->dim * (4 * s->queries * s->heads + cached));
  }
  if (s->queries == 0)
    return FQ_OK;

  if (!few) {
    double products = (double)fq_min(columns, TILE_QUERIES) * (double)(seen * s->dim);
    fq_parallel(context,
                (fq_work){attend_tiles, &in, s->kv_heads * fq_ceil_div(columns, TILE_QUERIES),
                          .item_ns = 500 + 0.05 * products});
    return FQ_OK;
  }
  in.spans = fq_ceil_div(seen, SPAN_KEYS);
  in.partials =
      fq_thread_memory(FQ_WORKSPACE, 4 * s->queries * s->heads * in.spans * partial_floats(s));
  if (!in.partials)
    return FQ_NO_MEMORY;
  double products = (double)((in.group + 1) * fq_min(seen, SPAN_KEYS) * s->dim);
  fq_parallel(
      context,
      (fq_work){attend_spans, &in, in.spans * s->kv_heads * s->queries,
                .grain = in.spans >= 2 * fq_pool_concurrency(context->threads) ? s->kv_heads : 1,
                .item_ns = 200 + 0.1 * products});
  fq_parallel(context, (fq_work){merge_spans, &in, s->queries * s->heads,
                                 .item_ns = (double)in.spans * (10 + 0.2 * (double)s->dim)});
  return FQ_OK;
}
