/* Causal attention, in which a query's result has the same bits in any batch.
 *
 * Floating-point sums depend on their order, so one order is fixed for every query. The keys are
 * cut into spans at the multiples of SPAN_KEYS, counted from the first position of the cache:
 *
 *   for each span that has keys which the query sees, in order
 *     scores = dot(q, keys), summed as a dot tile sums
 *     weights = exp(scores - the span's maximum), and their total
 *     output = sum of weights * values, in order of key
 *     merge the maximum, total and output into those of the earlier spans
 *   y = output / total, where a sink adds exp(sink - maximum) to the total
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
  SPAN_KEYS = FQ_SPAN_KEYS,
  SPAN_HEADS = 32, /* query heads that go through a span together */
  MAX_TILE_COLUMNS = 192,
  TILE_FLOATS = 96 * FQ_MAX_HEAD_DIM, /* the most that a tile's queries take */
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

  int64_t tile_columns, padded_dim, pass, pass_keys;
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

static int64_t row_bytes(const fq_attention *s) {
  return s->kv_heads * fq_head_bytes(s->kv_type, s->dim);
}

static const uint8_t *head_at(const fq_attention *s, const void *cache, int64_t key,
                              int64_t kv_head) {
  return (const uint8_t *)cache + (key * s->kv_heads + kv_head) * fq_head_bytes(s->kv_type, s->dim);
}

/* `row` counts the (query, head) pairs. */
static float sink_of(const fq_attention *s, int64_t row) {
  return s->sinks ? s->sinks[row % s->heads] : -INFINITY;
}

/* ---- Few queries ---- */

typedef struct {
  _Alignas(64) float queries[SPAN_HEADS * PADDED_DIM];
  float scores[SPAN_HEADS * (SPAN_KEYS + PADDING)];
} span_scratch;

/* Computes the partial results of heads [head, head + heads) of a query, for its span number
 * `span`. They are all the heads of some KV heads, or some of the heads of one. */
static void attend_span(const job *in, int64_t query, int64_t span, int64_t head, int64_t heads,
                        span_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t start = span_start(first_key(s, query)) + span * SPAN_KEYS;
  const int64_t first = fq_max(first_key(s, query), start);
  const int64_t end = fq_min(end_key(s, query), start + SPAN_KEYS);
  fq_partial *partials =
      fq_partial_at(in->partials, (query * in->spans + span) * s->heads + head, s->dim);
  const fq_attention_span part = {
      .type = s->kv_type,
      .keys = head_at(s, s->k, first, head / in->group),
      .values = head_at(s, s->v, first, head / in->group),
      .count = end - first,
      .row_bytes = row_bytes(s),
      .kv_heads = fq_ceil_div(heads, in->group),
      .group = fq_min(heads, in->group),
      .dim = s->dim,
      .queries = scratch->queries,
      .scores = scratch->scores + (first - start),
      .outputs = partials->output,
      .query_stride = fq_round_up(s->dim, 16) + PADDING,
      .score_stride = SPAN_KEYS + PADDING,
      .output_stride = fq_partial_bytes(s->dim) / (int64_t)sizeof(float),
  };
  if (s->dim % FQ_GROUP)
    memset(scratch->queries, 0, (size_t)(heads * part.query_stride) * sizeof(float));
  for (int64_t h = 0; h < heads; h++)
    in->kernels->scale(s->q + (query * s->heads + head + h) * s->dim, (float)s->scale,
                       scratch->queries + h * part.query_stride, s->dim);
  memset(partials, 0, (size_t)(heads * fq_partial_bytes(s->dim)));
  in->kernels->score_keys(&part);
  for (int64_t h = 0; h < heads; h++)
    in->kernels->softmax_row(scratch->scores + h * part.score_stride, first - start, end - start,
                             fq_partial_at(partials, h, s->dim));
  in->kernels->add_values(&part);
}

/* An item is (span, query, KV head). Consecutive KV heads are processed together. */
static void attend_spans(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  const fq_attention *s = &in->s;
  for (int64_t item = begin, count; item < end; item += count) {
    int64_t kv_head = item % s->kv_heads, query = item / s->kv_heads % s->queries;
    int64_t span = item / s->kv_heads / s->queries;
    count = fq_min(fq_min(s->kv_heads - kv_head, end - item), fq_max(SPAN_HEADS / in->group, 1));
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
                             s->heads, s->dim, sink_of(s, item), s->y + item * s->dim);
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

/* A column is one query head: a (query, head) pair. A tile is up to `tile_columns` columns of one
 * KV head, and is cut into strips of `strip_queries` columns, which is what the kernel takes. */
typedef struct {
  _Alignas(64) float queries[TILE_FLOATS]; /* (strips, padded_dim, strip_queries) */
  float outputs[TILE_FLOATS];              /* the same */
  float keys[FQ_SPAN_FLOATS(FQ_MAX_HEAD_DIM)], values[FQ_SPAN_FLOATS(FQ_MAX_HEAD_DIM)];
  float scores[SPAN_KEYS * FQ_MAX_STRIP_QUERIES];
  float maxima[MAX_TILE_COLUMNS], totals[MAX_TILE_COLUMNS];
  int64_t query[MAX_TILE_COLUMNS], row[MAX_TILE_COLUMNS]; /* `row` is the column's row of q and y */
} tile_scratch;
_Static_assert(sizeof(tile_scratch) <= FQ_SCRATCH_BYTES, "");

/* Multiplies the tile's rows of `x` by `factor`, and transposes each strip of them into `to`. */
static void load_strips(const job *in, const float *x, float factor, int64_t columns, float *to,
                        tile_scratch *scratch) {
  const int64_t dim = in->s.dim, padded = in->padded_dim, width = in->kernels->strip_queries;
  float *rows = scratch->keys; /* not in use yet */
  if (padded > dim)
    memset(rows, 0, (size_t)(width * padded) * sizeof(float));
  for (int64_t first = 0; first < columns; first += width) {
    for (int64_t c = 0; c < width; c++)
      in->kernels->scale(x + scratch->row[first + c] * dim, factor, rows + c * padded, dim);
    in->kernels->transpose(rows, width, padded, to + first * padded);
  }
}

/* Puts the queries in the scratch buffer, with what an earlier pass left for them. */
static void load_columns(const job *in, int64_t columns, tile_scratch *scratch) {
  load_strips(in, in->s.q, (float)in->s.scale, columns, scratch->queries, scratch);
  if (in->pass > 0)
    load_strips(in, in->s.y, 1, columns, scratch->outputs, scratch);
  else
    memset(scratch->outputs, 0, (size_t)(columns * in->padded_dim) * sizeof(float));
  for (int64_t c = 0; c < columns; c++) {
    softmax_state state = {FQ_NO_MAXIMUM, 0};
    if (in->pass > 0)
      state = in->states[scratch->row[c]];
    scratch->maxima[c] = state.maximum;
    scratch->totals[c] = state.total;
  }
}

/* Writes the results. Before the tile's last pass, y holds the outputs without normalizing. */
static void store_columns(const job *in, int64_t columns, bool is_last, tile_scratch *scratch) {
  const int64_t dim = in->s.dim, padded = in->padded_dim, width = in->kernels->strip_queries;
  for (int64_t c = 0, lane = 0; c < columns; c++, lane = lane + 1 < width ? lane + 1 : 0) {
    if (lane == 0)
      in->kernels->transpose(scratch->outputs + c * padded, padded, width, scratch->keys);
    const float *output = scratch->keys + lane * padded;
    float *y = in->s.y + scratch->row[c] * dim, sink = sink_of(&in->s, scratch->row[c]);
    const float inverse =
        is_last ? fq_inverse_total(scratch->maxima[c], scratch->totals[c], sink) : 1;
    for (int64_t d = 0; d < dim; d++)
      y[d] = FQ_NORMALIZE(output[d], inverse);
    if (!is_last)
      in->states[scratch->row[c]] = (softmax_state){scratch->maxima[c], scratch->totals[c]};
  }
}

/* Copies keys and values [first, end) of one span to the scratch buffer, as float32. */
static void load_span(const job *in, int64_t kv_head, int64_t first, int64_t end,
                      tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  for (int i = 0; i < 2; i++)
    in->kernels->load_span(s->kv_type, head_at(s, i ? s->v : s->k, first, kv_head), row_bytes(s),
                           s->dim, first % SPAN_KEYS, end - first,
                           i ? scratch->values : scratch->keys);
}

static int32_t clamp_to_span(int64_t key, int64_t start) {
  return (int32_t)fq_max(fq_min(key - start, SPAN_KEYS), 0);
}

/* Adds the span that begins at key `start` to the strip that begins at `column`. */
static void add_span(const job *in, int64_t column, int64_t start, tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t width = in->kernels->strip_queries;
  int32_t first[FQ_MAX_STRIP_QUERIES], end[FQ_MAX_STRIP_QUERIES];
  for (int64_t c = 0; c < width; c++) {
    first[c] = clamp_to_span(first_key(s, scratch->query[column + c]), start);
    end[c] = clamp_to_span(end_key(s, scratch->query[column + c]), start);
  }
  if (first[0] < end[width - 1])
    in->kernels->attend_strip(&(fq_attention_strip){
        .queries = scratch->queries + column * in->padded_dim,
        .keys = scratch->keys,
        .values = scratch->values,
        .dim = in->padded_dim,
        .first = first,
        .end = end,
        .scores = scratch->scores,
        .maxima = scratch->maxima + column,
        .totals = scratch->totals + column,
        .outputs = scratch->outputs + column * in->padded_dim,
    });
}

/* One pass of one tile: the next `pass_keys` of the keys that its queries see. */
static void attend_tile(const job *in, int64_t kv_head, int64_t first_column,
                        tile_scratch *scratch) {
  const fq_attention *s = &in->s;
  const int64_t columns = fq_min(in->tile_columns, s->queries * in->group - first_column);
  const int64_t first = first_key(s, first_column / in->group);
  const int64_t end = end_key(s, (first_column + columns - 1) / in->group);
  const int64_t pass_start = span_start(first) + in->pass * in->pass_keys;
  const int64_t pass_end = fq_min(pass_start + in->pass_keys, end);
  if (pass_start >= end)
    return;

  const int64_t padded = fq_round_up(columns, in->kernels->strip_queries);
  for (int64_t c = 0; c < padded; c++) { /* the padding repeats the last column */
    int64_t column = first_column + fq_min(c, columns - 1);
    scratch->query[c] = column / in->group;
    scratch->row[c] = scratch->query[c] * s->heads + kv_head * in->group + column % in->group;
  }
  load_columns(in, padded, scratch);
  for (int64_t start = pass_start; start < pass_end; start += SPAN_KEYS) {
    load_span(in, kv_head, fq_max(start, first), fq_min(start + SPAN_KEYS, end), scratch);
    for (int64_t column = 0; column < columns; column += in->kernels->strip_queries)
      add_span(in, column, start, scratch);
  }
  store_columns(in, columns, pass_end == end, scratch);
}

/* An item is (KV head, tile). The last tiles of a head see the most keys, so they are taken first.
 */
static void attend_tiles(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const job *in = argument;
  int64_t tiles = fq_ceil_div(in->s.queries * in->group, in->tile_columns);
  for (int64_t item = begin; item < end; item++)
    attend_tile(in, item / tiles, (tiles - 1 - item % tiles) * in->tile_columns, scratch);
}

/* A call can be interrupted only between items, so a long context is taken in several passes. */
static fq_status attend_many(job *in, fq_context *context) {
  const fq_attention *s = &in->s;
  const int64_t columns = s->queries * in->group, seen = fq_min(s->keys, s->window);
  const int64_t width = in->kernels->strip_queries;
  in->padded_dim = fq_round_up(s->dim, in->kernels->lanes);
  /* A wide tile converts the keys less often, but leaves fewer items for the threads. */
  const bool is_wide =
      s->kv_heads * columns >= 8 * MAX_TILE_COLUMNS * fq_pool_concurrency(context->threads);
  in->tile_columns =
      fq_min(MAX_TILE_COLUMNS / (is_wide ? 1 : 2), TILE_FLOATS / in->padded_dim) / width * width;
  const int64_t most_keys = fq_min(s->keys, seen + in->tile_columns + SPAN_KEYS); /* of one tile */
  in->pass_keys = fq_round_up(PASS_ELEMENTS / fq_max(s->dim, 64), SPAN_KEYS);
  if (most_keys > in->pass_keys) {
    in->states =
        fq_thread_memory(FQ_WORKSPACE, s->queries * s->heads * (int64_t)sizeof(softmax_state));
    if (!in->states)
      return FQ_NO_MEMORY;
  }
  const int64_t products = fq_min(columns, in->tile_columns) * fq_min(seen, in->pass_keys) * s->dim;
  for (in->pass = 0; in->pass * in->pass_keys < most_keys; in->pass++)
    fq_parallel(context,
                (fq_work){attend_tiles, in, s->kv_heads * fq_ceil_div(columns, in->tile_columns),
                          .item_ns = 500 + 0.05 * (double)products});
  return FQ_OK;
}

fq_status fq_run_attention(const fq_attention *step, fq_context *context) {
  job in = {context->isa->kernels, *step, .group = step->heads / step->kv_heads};
  fq_attention *s = &in.s;
  s->keys += s->position ? *s->position : 0;
  const bool few = s->queries == 1 || s->queries * in.group < in.kernels->strip_queries * 2 / 3;
  if (context->timing) {
    int64_t cached = (s->keys - first_key(s, 0)) * row_bytes(s);
    fq_profile_step(context, "attention", NULL, 0, few ? "few-queries" : "many-queries",
                    2 * (4 * s->queries * s->heads * s->dim + cached));
  }
  if (s->queries == 0)
    return FQ_OK;
  return few ? attend_few(&in, context) : attend_many(&in, context);
}
