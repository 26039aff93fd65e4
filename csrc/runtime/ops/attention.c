/* Causal attention, in which a query's result has the same bits in any batch.
 *
 * Floating-point sums depend on their order, so one order is fixed for every query. The keys are
 * cut into spans at the multiples of SPAN_KEYS, counted from the first position of the cache:
 *
 *   for each span that has keys which the query sees, in order
 *     scores = dot(q, keys), summed as `dot_tiles` sums
 *     weights = exp(scores - the span's maximum), and their total
 *     output = sum of weights * values, in order of key
 *     merge the maximum, total and output into those of the earlier spans
 *   y = output / total
 *
 * Two paths follow this order. In both, the query heads that share a KV head are processed
 * together, so that the cache is read once.
 *
 *   few queries    Lanes run along a head's dimension. Threads take different spans, as in
 *                  Flash-Decoding, and the spans are merged afterwards.
 *   many queries   Each lane is one query, as in FlashAttention. A key that a query cannot see
 *                  gets a weight of 0, and adding that changes no sum. */
#include <string.h>

#include "runtime/primitives.h"

enum {
  SPAN_KEYS = 128, /* changing this changes the last bits of results */
  SPAN_HEADS = 32, /* query heads that go through a span together */
  TILE_COLUMNS = 96,
  PADDING = 16, /* floats after each row: a power-of-two stride causes cache set conflicts */
  PADDED_DIM = FQ_MAX_HEAD_DIM + PADDING,
  PASS_ELEMENTS = 1 << 19, /* keys times `dim` in one pass of a tile: a few milliseconds */
};

/* The running maximum and total of one query head, between passes. */
typedef struct {
  float maximum, total;
} softmax_state;

typedef struct {
  const fq_kernels *kernels;
  fq_attention s; /* `keys` includes `position` */
  int64_t group;  /* query heads for each KV head */

  int64_t spans;        /* the most that one query sees */
  fq_partial *partials; /* (queries, spans, heads), so that threads write far apart */

  int64_t pass, pass_keys;
  softmax_state *states; /* (queries, heads) */
} job;

/* A query sees the keys in [first_key, end_key). */
static int64_t end_key(const fq_attention *s, int64_t query) {
  return s->keys - s->queries + query + 1;
}

static int64_t first_key(const fq_attention *s, int64_t query) {
  return fq_max(end_key(s, query) - s->window, 0);
}

static int64_t span_start(int64_t key) { return key / SPAN_KEYS * SPAN_KEYS; }

static int64_t span_count(const fq_attention *s, int64_t query) {
  return fq_ceil_div(end_key(s, query) - span_start(first_key(s, query)), SPAN_KEYS);
}

static const char *head_at(const fq_attention *s, const void *cache, int64_t key, int64_t kv_head) {
  return (const char *)cache + (key * s->kv_heads + kv_head) * s->dim * fq_type_size(s->kv_type);
}

/* ---- Few queries ---- */

typedef struct {
  _Alignas(64) float queries[SPAN_HEADS * PADDED_DIM];
  float scores[SPAN_HEADS * (SPAN_KEYS + PADDING)];
} span_scratch;

/* The keys in one kernel call. More keys mean fewer calls, but the next chunk is prefetched during
 * this one, which stops helping when chunks are much larger than L1. */
static int64_t chunk_keys(const fq_attention *s) {
  return s->kv_heads * s->dim * fq_type_size(s->kv_type) <= 1024 ? 32 : 16;
}

/* Computes the partial results of heads [head, head + heads) of a query, for its span number
 * `span`. Every head takes a chunk of keys before any takes the next, so that the cache is read
 * sequentially. */
static void attend_span(const job *in, int64_t query, int64_t span, int64_t head, int64_t heads,
                        span_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t start = span_start(first_key(s, query)) + span * SPAN_KEYS;
  const int64_t first = fq_max(first_key(s, query), start);
  const int64_t end = fq_min(end_key(s, query), start + SPAN_KEYS);
  const int64_t query_stride = fq_round_up(s->dim, 16) + PADDING;
  const int64_t score_stride = SPAN_KEYS + PADDING;
  const int64_t chunk = chunk_keys(s);
  const int64_t chunk_bytes = chunk * s->dim * fq_type_size(s->kv_type);
  fq_partial *partials =
      fq_partial_at(in->partials, (query * in->spans + span) * s->heads + head, s->dim);
  for (int64_t h = 0; h < heads; h++) {
    in->kernels->scale(s->q + (query * s->heads + head + h) * s->dim, (float)s->scale,
                       scratch->queries + h * query_stride, s->dim);
    memset(scratch->scores + h * score_stride + (first - start), 0,
           (size_t)fq_round_up(end - first, 4) * sizeof(float));
    memset(fq_partial_at(partials, h, s->dim), 0, (size_t)fq_partial_bytes(s->dim));
  }

  /* Each call prefetches its share of the next chunk. The last keys are followed by the first
   * values, and the last values by the next span's keys. */
  fq_float_slice slice = {.x_stride = query_stride,
                          .w_type = s->kv_type,
                          .cols = s->dim,
                          .w_stride = s->kv_heads * s->dim,
                          .sums_stride = score_stride};
  for (int64_t key = first; key < end; key += chunk) {
    const char *next =
        key + chunk < end ? head_at(s, s->k, key + chunk, 0) : head_at(s, s->v, first, 0);
    for (int64_t h = 0; h < heads; h += slice.vectors) {
      int64_t kv_head = (head + h) / in->group;
      slice.vectors = fq_min((kv_head + 1) * in->group - head, heads) - h;
      slice.x = scratch->queries + h * query_stride;
      slice.w = head_at(s, s->k, key, kv_head);
      slice.rows = fq_min(chunk, end - key);
      slice.sums = scratch->scores + h * score_stride + (key - start);
      slice.ahead = (uintptr_t)next + (uintptr_t)(kv_head * chunk_bytes);
      in->kernels->dot_tiles(&slice);
    }
  }

  for (int64_t h = 0; h < heads; h++)
    in->kernels->softmax_row(scratch->scores + h * score_stride, first - start, end - start,
                             fq_partial_at(partials, h, s->dim));

  slice.x_stride = score_stride;
  slice.x_step = 1;
  slice.sums_stride = fq_partial_bytes(s->dim) / (int64_t)sizeof(float);
  for (int64_t key = first; key < end; key += chunk)
    for (int64_t h = 0; h < heads; h += slice.vectors) {
      int64_t kv_head = (head + h) / in->group;
      slice.vectors = fq_min((kv_head + 1) * in->group - head, heads) - h;
      slice.x = scratch->scores + h * score_stride + (key - start);
      slice.w = head_at(s, s->v, key, kv_head);
      slice.rows = fq_min(chunk, end - key);
      slice.sums = fq_partial_at(partials, h, s->dim)->output;
      slice.ahead = key + chunk < end ? (uintptr_t)slice.w + (uintptr_t)(s->kv_heads * chunk_bytes)
                                      : (uintptr_t)head_at(s, s->k, end, 0) +
                                            (uintptr_t)(kv_head * chunk_bytes / chunk);
      in->kernels->outer_tiles(&slice);
    }
}

/* An item is (span, query, KV head). Consecutive KV heads are processed together. */
static void attend_spans(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_attention *s = &in->s;
  for (int64_t item = begin, count; item < end; item += count) {
    int64_t kv_head = item % s->kv_heads, query = item / s->kv_heads % s->queries;
    int64_t span = item / s->kv_heads / s->queries;
    count = fq_min(s->kv_heads - kv_head, end - item);
    if (span >= span_count(s, query))
      continue;
    int64_t end_head = (kv_head + count) * in->group;
    for (int64_t head = kv_head * in->group; head < end_head; head += SPAN_HEADS)
      attend_span(in, query, span, head, fq_min(SPAN_HEADS, end_head - head), scratch);
  }
}

/* An item is (query, head). */
static void merge_heads(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_attention *s = &in->s;
  for (int64_t item = begin; item < end; item++) {
    const int64_t query = item / s->heads, first = query * in->spans * s->heads + item % s->heads;
    in->kernels->merge_spans(fq_partial_at(in->partials, first, s->dim), span_count(s, query),
                             s->heads, s->dim, s->y + item * s->dim);
  }
}

static fq_status attend_few(job *in, fq_context *context) {
  const fq_attention *s = &in->s;
  for (int64_t query = 0; query < s->queries; query++)
    in->spans = fq_max(in->spans, span_count(s, query));
  in->partials =
      fq_thread_memory(FQ_WORKSPACE, s->queries * s->heads * in->spans * fq_partial_bytes(s->dim));
  if (!in->partials)
    return FQ_NO_MEMORY;
  const double span_keys = (double)fq_min(s->keys, s->window) / (double)in->spans;
  const bool has_many_spans = in->spans >= 2 * fq_pool_concurrency(context->threads);
  fq_parallel(context,
              (fq_work){attend_spans, in, in->spans * s->kv_heads * s->queries,
                        .grain = has_many_spans ? s->kv_heads : 1,
                        .item_ns = 200 + 0.1 * span_keys * (double)((in->group + 1) * s->dim)});
  fq_parallel(context, (fq_work){merge_heads, in, s->queries * s->heads,
                                 .item_ns = (double)in->spans * (10 + 0.1 * (double)s->dim)});
  return FQ_OK;
}

/* ---- Many queries ---- */

/* A column is one query head: a (query, head) pair. A tile is up to TILE_COLUMNS columns of one KV
 * head, and is cut into strips of `tile_cols` columns, which is what the kernel takes. */
typedef struct {
  _Alignas(64) float queries[TILE_COLUMNS * FQ_MAX_HEAD_DIM]; /* (strips, dim, tile_cols) */
  float outputs[TILE_COLUMNS * FQ_MAX_HEAD_DIM];              /* the same */
  float keys[SPAN_KEYS * PADDED_DIM], values[SPAN_KEYS * PADDED_DIM];
  float scores[SPAN_KEYS * FQ_MAX_TILE_COLS];
  float maxima[TILE_COLUMNS], totals[TILE_COLUMNS];
  int64_t query[TILE_COLUMNS], row[TILE_COLUMNS]; /* `row` is the column's row of q and y */
} tile_scratch;
_Static_assert(sizeof(tile_scratch) <= FQ_SCRATCH_BYTES, "");

/* The offset of a column's first element in `queries` or `outputs`. */
static int64_t column_offset(const job *in, int64_t column) {
  const int64_t lane = column & (in->kernels->tile_cols - 1);
  return (column - lane) * in->s.dim + lane;
}

/* Transposes the queries into the scratch buffer, with what an earlier pass left for them. */
static void load_columns(const job *in, int64_t columns, tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t dim = s->dim, width = in->kernels->tile_cols;
  const float scale = (float)s->scale;
  memset(scratch->outputs, 0, (size_t)(columns * dim) * sizeof(float));
  for (int64_t c = 0; c < columns; c++) {
    const int64_t row = scratch->row[c], offset = column_offset(in, c);
    for (int64_t d = 0; d < dim; d++)
      scratch->queries[offset + d * width] = s->q[row * dim + d] * scale;
    softmax_state state = {FQ_NO_MAXIMUM, 0};
    if (in->pass > 0) {
      state = in->states[row];
      for (int64_t d = 0; d < dim; d++)
        scratch->outputs[offset + d * width] = s->y[row * dim + d];
    }
    scratch->maxima[c] = state.maximum;
    scratch->totals[c] = state.total;
  }
}

/* Writes the results. Before the tile's last pass, y holds the outputs without normalizing. */
static void store_columns(const job *in, int64_t columns, bool is_last, tile_scratch *scratch) {
  const int64_t dim = in->s.dim, width = in->kernels->tile_cols;
  for (int64_t c = 0; c < columns; c++) {
    const float *output = scratch->outputs + column_offset(in, c);
    float *y = in->s.y + scratch->row[c] * dim, inverse = is_last ? 1 / scratch->totals[c] : 1;
    for (int64_t d = 0; d < dim; d++)
      y[d] = FQ_NORMALIZE(output[d * width], inverse);
    if (!is_last)
      in->states[scratch->row[c]] = (softmax_state){scratch->maxima[c], scratch->totals[c]};
  }
}

/* Copies keys and values [first, end) of one span to the scratch buffer, as float32. */
static void load_span(const job *in, int64_t kv_head, int64_t first, int64_t end,
                      tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  for (int64_t key = first; key < end; key++) {
    const int64_t ahead = fq_min(key + 4, s->keys - 1), to = key % SPAN_KEYS * (s->dim + PADDING);
    for (int64_t byte = 0; byte < s->dim * fq_type_size(s->kv_type); byte += 64) {
      __builtin_prefetch(head_at(s, s->k, ahead, kv_head) + byte);
      __builtin_prefetch(head_at(s, s->v, ahead, kv_head) + byte);
    }
    in->kernels->convert(head_at(s, s->k, key, kv_head), s->kv_type, scratch->keys + to, FQ_F32,
                         s->dim);
    in->kernels->convert(head_at(s, s->v, key, kv_head), s->kv_type, scratch->values + to, FQ_F32,
                         s->dim);
  }
}

static int32_t clamp_to_span(int64_t key, int64_t start) {
  return (int32_t)fq_max(fq_min(key - start, SPAN_KEYS), 0);
}

/* Adds the span that begins at key `start` to the strip that begins at `column`. */
static void add_span(const job *in, int64_t column, int64_t start, tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t width = in->kernels->tile_cols;
  int32_t first[FQ_MAX_TILE_COLS], end[FQ_MAX_TILE_COLS];
  for (int64_t c = 0; c < width; c++) {
    first[c] = clamp_to_span(first_key(s, scratch->query[column + c]), start);
    end[c] = clamp_to_span(end_key(s, scratch->query[column + c]), start);
  }
  if (first[0] < end[width - 1])
    in->kernels->attend_strip(&(fq_attention_strip){
        .queries = scratch->queries + column * s->dim,
        .keys = scratch->keys,
        .values = scratch->values,
        .dim = s->dim,
        .stride = s->dim + PADDING,
        .first = first,
        .end = end,
        .scores = scratch->scores,
        .maxima = scratch->maxima + column,
        .totals = scratch->totals + column,
        .outputs = scratch->outputs + column * s->dim,
    });
}

/* One pass of one tile: the next `pass_keys` of the keys that its queries see. */
static void attend_tile(const job *in, int64_t kv_head, int64_t first_column,
                        tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t columns = fq_min(TILE_COLUMNS, s->queries * in->group - first_column);
  const int64_t first = first_key(s, first_column / in->group);
  const int64_t end = end_key(s, (first_column + columns - 1) / in->group);
  const int64_t pass_start = span_start(first) + in->pass * in->pass_keys;
  const int64_t pass_end = fq_min(pass_start + in->pass_keys, end);
  if (pass_start >= end)
    return;

  const int64_t padded = fq_round_up(columns, in->kernels->tile_cols);
  for (int64_t c = 0; c < padded; c++) { /* the padding repeats the last column */
    int64_t column = first_column + fq_min(c, columns - 1);
    scratch->query[c] = column / in->group;
    scratch->row[c] = scratch->query[c] * s->heads + kv_head * in->group + column % in->group;
  }
  load_columns(in, padded, scratch);
  for (int64_t start = pass_start; start < pass_end; start += SPAN_KEYS) {
    load_span(in, kv_head, fq_max(start, first), fq_min(start + SPAN_KEYS, end), scratch);
    for (int64_t column = 0; column < columns; column += in->kernels->tile_cols)
      add_span(in, column, start, scratch);
  }
  store_columns(in, columns, pass_end == end, scratch);
}

/* An item is (KV head, tile). The last tiles of a head see the most keys, so they are taken first.
 */
static void attend_tiles(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  int64_t tiles = fq_ceil_div(in->s.queries * in->group, TILE_COLUMNS);
  for (int64_t item = begin; item < end; item++)
    attend_tile(in, item / tiles, (tiles - 1 - item % tiles) * TILE_COLUMNS, scratch);
}

/* A call can be interrupted only between items, so a long context is taken in several passes. */
static fq_status attend_many(job *in, fq_context *context) {
  const fq_attention *s = &in->s;
  const int64_t columns = s->queries * in->group, seen = fq_min(s->keys, s->window);
  const int64_t most_keys = fq_min(s->keys, seen + TILE_COLUMNS + SPAN_KEYS); /* of one tile */
  in->pass_keys = fq_round_up(PASS_ELEMENTS / fq_max(s->dim, 64), SPAN_KEYS);
  if (most_keys > in->pass_keys) {
    in->states =
        fq_thread_memory(FQ_WORKSPACE, s->queries * s->heads * (int64_t)sizeof(softmax_state));
    if (!in->states)
      return FQ_NO_MEMORY;
  }
  const int64_t products = fq_min(columns, TILE_COLUMNS) * fq_min(seen, in->pass_keys) * s->dim;
  for (in->pass = 0; in->pass * in->pass_keys < most_keys; in->pass++)
    fq_parallel(context,
                (fq_work){attend_tiles, in, s->kv_heads * fq_ceil_div(columns, TILE_COLUMNS),
                          .item_ns = 500 + 0.05 * (double)products});
  return FQ_OK;
}

fq_status fq_run_attention(const fq_attention *step, fq_context *context) {
  job in = {context->isa->kernels, *step, .group = step->heads / step->kv_heads};
  fq_attention *s = &in.s;
  s->keys += s->position ? *s->position : 0;
  const bool few = s->queries == 1 || s->queries * in.group < in.kernels->tile_cols;
  if (context->timing) {
    int64_t cached = (s->keys - first_key(s, 0)) * s->kv_heads * fq_type_size(s->kv_type);
    fq_profile_step(context, "attention", NULL, 0, few ? "few-queries" : "many-queries",
                    2 * s->dim * (4 * s->queries * s->heads + cached));
  }
  if (s->queries == 0)
    return FQ_OK;
  return few ? attend_few(&in, context) : attend_many(&in, context);
}
