// Causal attention with an online softmax. The host compiles this module for each DIM, which is the
// head size rounded up to a multiple of 32.
//
// The query heads that share a KV head are treated as the rows of one matrix, ordered by position
// and then by head, so that a key is loaded once for several rows.
#include "common.metal"

struct AttentionArguments {
  uint items, queries, heads, kv_heads, dim, window;
  uint keys, has_position, kv_type, k_start, v_start, parts;
  float scale;
  uint has_sinks;
};

#define ATTENTION_OPERANDS                                                                         \
  constant AttentionArguments &a [[buffer(0)]], device const float *q [[buffer(1)]],               \
      device const uchar *k [[buffer(2)]], device const uchar *v [[buffer(3)]],                    \
      device const uint *position [[buffer(4)]], device float *y [[buffer(5)]],                    \
      device const float *sinks [[buffer(6)]]

// The query rows of one KV head. The functions below clamp a row past the end to the last one.
struct QueryRows {
  uint kv_head, heads_per_kv, count, past; // `past` keys come before the first query
};

inline void locate_query_rows(thread QueryRows &rows, constant AttentionArguments &a,
                              device const uint *position, uint kv_head) {
  rows.kv_head = kv_head;
  rows.heads_per_kv = a.heads / a.kv_heads;
  rows.count = a.queries * rows.heads_per_kv;
  rows.past = a.keys + (a.has_position ? load_index(position, 0) : 0) - a.queries;
}

// A row's index along the flattened (queries, heads) axes of q and y.
inline ulong head_index(thread const QueryRows &rows, constant AttentionArguments &a, uint row) {
  row = min(row, rows.count - 1);
  return ulong(row / rows.heads_per_kv) * a.heads + rows.kv_head * rows.heads_per_kv +
         row % rows.heads_per_kv;
}

// A row attends to the keys in [first_key, end_key).
inline uint end_key(thread const QueryRows &rows, uint row) {
  return rows.past + min(row, rows.count - 1) / rows.heads_per_kv + 1;
}

inline uint first_key(thread const QueryRows &rows, constant AttentionArguments &a, uint row) {
  return end_key(rows, row) - min(end_key(rows, row), a.window);
}

enum { F16 = 1, Q8_HEAD = 3 }; // fq_type

inline float load_cached(device const uchar *array, constant AttentionArguments &a, uint key,
                         uint kv_head, uint d) {
  if (d >= a.dim)
    return 0;
  const long head = long(key) * a.kv_heads + kv_head;
  if (a.kv_type != Q8_HEAD)
    return load_float(array, head * a.dim + d, a.kv_type == F16);
  array += head * q8_head_bytes(a.dim);
  return float(((device const char *)array)[d]) * ((device const float *)(array + a.dim))[d / 32];
}

// exp(value - max_score), but 0 and not NaN when both are -infinity, as they are before any key.
inline float softmax_weight(float value, float max_score) {
  return value == -INFINITY ? 0 : exp(value - max_score);
}

enum {
  SIMDGROUPS = SPAN / 32, // at most, in a threadgroup
  LANE_DIMS = DIM / LANES,
  ITEM_ROWS = LANES == 1 ? 1
  : DIM > 256            ? 2
                         : 4,
};

// One row's online softmax over the keys that one simdgroup has taken.
struct RowState {
  uint first, end; // the keys that it attends to
  float query[LANE_DIMS], sums[LANE_DIMS], max_score, denominator;
};

inline void attend_to_key(thread RowState &row, thread const float *keys,
                          thread const float *values) {
  float score = 0;
  for (uint i = 0; i < LANE_DIMS; i++)
    score += row.query[i] * keys[i];
  score = simdgroup_sum(score);
  const float new_max = fmax(row.max_score, score);
  const float rescale = softmax_weight(row.max_score, new_max),
              weight = softmax_weight(score, new_max);
  row.max_score = new_max;
  row.denominator = row.denominator * rescale + weight;
  for (uint i = 0; i < LANE_DIMS; i++)
    row.sums[i] = row.sums[i] * rescale + weight * values[i];
}

// Merges the simdgroups' states of one row in `states`, and stores the result.
inline void store_row(constant AttentionArguments &a, thread const RowState &row, float sink,
                      threadgroup float *states, device float *y, uint tid, uint threads) {
  const uint stride = DIM + 2, simdgroups = threads / LANES, lane = tid % LANES;
  threadgroup float *own = states + tid / LANES * stride;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < LANE_DIMS; i++)
    own[i * LANES + lane] = row.sums[i];
  if (lane == 0) {
    own[DIM] = row.max_score;
    own[DIM + 1] = row.denominator;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint d = tid; d < a.dim; d += threads) {
    float max_score = -INFINITY, sum = 0, denominator = 0;
    for (uint i = 0; i < simdgroups; i++)
      max_score = fmax(max_score, states[i * stride + DIM]);
    for (uint i = 0; i < simdgroups; i++) {
      const float weight = softmax_weight(states[i * stride + DIM], max_score);
      sum += weight * states[i * stride + d];
      denominator += weight * states[i * stride + DIM + 1];
    }
    y[d] = a.parts == 1 ? sum / (denominator + softmax_weight(sink, max_score)) : sum;
    if (a.parts > 1 && d == 0) {
      y[a.dim] = max_score;
      y[a.dim + 1] = denominator;
    }
  }
}

// Attention for a few queries. Many keys are split into parts, so that enough threads have work.
//
//   for each KV head, each ITEM_ROWS rows and each part:    one threadgroup
//     for each key of the part:                             simdgroups take turns
//       for each row that attends to it:
//         score = dot(query, key)                           a lane has every LANES-th dimension
//         update the row's maximum score, denominator and weighted sum of values
//     merge the simdgroups' results
//
// A span is SPAN keys, and span s belongs to part s % parts. A row's sums therefore do not depend
// on the other rows, or on the capacity of the cache.
//
// With one part, y is the result. Otherwise y is (queries, heads, parts, dim + 2): each part's sum,
// maximum score and denominator, for `merge_attention`.
kernel void attention(ATTENTION_OPERANDS, THREAD_IDS) {
  threadgroup float shared_states[SIMDGROUPS * (DIM + 2)];
  const uint item = id / threads, lane = tid % LANES;
  const uint part = item % a.parts, first_row = item / a.parts / a.kv_heads * ITEM_ROWS;
  QueryRows rows;
  locate_query_rows(rows, a, position, item / a.parts % a.kv_heads);
  const uint begin = first_key(rows, a, first_row), end = end_key(rows, first_row + ITEM_ROWS - 1);
  const uint first_span = begin / SPAN + (part + a.parts - begin / SPAN % a.parts) % a.parts;

  RowState states[ITEM_ROWS];
  EACH(r, ITEM_ROWS) {
    device const float *query = q + head_index(rows, a, first_row + r) * a.dim;
    for (uint i = 0, d = lane; i < LANE_DIMS; i++, d += LANES) {
      states[r].query[i] = d < a.dim ? query[d] * a.scale : 0;
      states[r].sums[i] = 0;
    }
    states[r].max_score = -INFINITY;
    states[r].denominator = 0;
    states[r].first = first_key(rows, a, first_row + r);
    states[r].end = first_row + r < rows.count ? end_key(rows, first_row + r) : 0;
  }
  for (uint first = first_span * SPAN; first < end; first += a.parts * SPAN)
    for (uint key = first + tid / LANES; key < min(first + SPAN, end); key += threads / LANES) {
      if (key < begin)
        continue;
      float keys[LANE_DIMS], values[LANE_DIMS];
      for (uint i = 0; i < LANE_DIMS; i++) {
        keys[i] = load_cached(k + a.k_start, a, key, rows.kv_head, i * LANES + lane);
        values[i] = load_cached(v + a.v_start, a, key, rows.kv_head, i * LANES + lane);
      }
      EACH(r, ITEM_ROWS) {
        if (key >= states[r].first && key < states[r].end)
          attend_to_key(states[r], keys, values);
      }
    }
  EACH(r, ITEM_ROWS) {
    const ulong head = head_index(rows, a, first_row + r), result = head * a.parts + part;
    const float sink = a.has_sinks ? sinks[head % a.heads] : -INFINITY;
    if (first_row + r < rows.count)
      store_row(a, states[r], sink, shared_states, y + result * (a.dim + (a.parts == 1 ? 0 : 2)),
                tid, threads);
  }
}

struct MergeArguments {
  uint items, dim, parts, heads, has_sinks;
};

// Combines the parts of a split attention. One thread computes one element of y.
kernel void merge_attention(constant MergeArguments &a [[buffer(0)]],
                            device const float *parts [[buffer(1)]], device float *y [[buffer(2)]],
                            device const float *sinks [[buffer(3)]],
                            uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const uint stride = a.dim + 2;
  parts += ulong(i / a.dim) * a.parts * stride;
  float max_score = -INFINITY, sum = 0, denominator = 0;
  for (uint part = 0; part < a.parts; part++)
    max_score = fmax(max_score, parts[part * stride + a.dim]);
  for (uint part = 0; part < a.parts; part++, parts += stride) {
    if (parts[a.dim + 1] == 0) // the part has no keys
      continue;
    const float weight = softmax_weight(parts[a.dim], max_score);
    sum += weight * parts[i % a.dim];
    denominator += weight * parts[a.dim + 1];
  }
  if (a.has_sinks)
    denominator += softmax_weight(sinks[i / a.dim % a.heads], max_score);
  y[i] = sum / denominator;
}

#if LANES == 32 && DIM <= 256
#include "attention_tiles.metal"
#endif
