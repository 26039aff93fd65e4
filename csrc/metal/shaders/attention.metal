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
};

#define ATTENTION_OPERANDS                                                                         \
  constant AttentionArguments &a [[buffer(0)]], device const float *q [[buffer(1)]],               \
      device const uchar *k [[buffer(2)]], device const uchar *v [[buffer(3)]],                    \
      device const uint *position [[buffer(4)]], device float *y [[buffer(5)]]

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

enum { SPAN = 16, LANE_DIMS = DIM / LANES, SIMDGROUP_ROWS = LANES == 1 ? 1 : DIM > 256 ? 2 : 4 };

// The next key of the same part.
inline uint next_key(uint key, uint parts) {
  return key + 1 + ((key + 1) % SPAN == 0 ? (parts - 1) * SPAN : 0);
}

// Attention for a few queries, with the keys split into parts so that enough threads have work.
//
//   for each KV head, each SIMDGROUP_ROWS rows and each part:    one simdgroup
//     for each key of the part, and each row that attends to it:
//       score = dot(query, key)                 a lane has every LANES-th dimension
//       update the row's maximum score, denominator and weighted sum of values
//
// Span s is keys 16s to 16s + 15, and belongs to part s % parts. A row's sums therefore do not
// depend on the other rows, or on the capacity of the cache.
//
// With one part, y is the result. Otherwise y is (queries, heads, parts, dim + 2): each part's sum,
// maximum score and denominator, for `merge_attention`. If the denominator is zero, as in a part
// without keys, the sum is not written.
kernel void attention(ATTENTION_OPERANDS, uint id [[thread_position_in_grid]]) {
  const uint simdgroup = id / LANES, lane = id % LANES;
  if (simdgroup >= a.items)
    return;
  const uint part = simdgroup % a.parts,
             first_row = simdgroup / a.parts / a.kv_heads * SIMDGROUP_ROWS;
  QueryRows rows;
  locate_query_rows(rows, a, position, simdgroup / a.parts % a.kv_heads);
  const uint begin = first_key(rows, a, first_row),
             end = end_key(rows, first_row + SIMDGROUP_ROWS - 1);
  const uint first_span = begin / SPAN + (part + a.parts - begin / SPAN % a.parts) % a.parts;

  float query[SIMDGROUP_ROWS][LANE_DIMS], sums[SIMDGROUP_ROWS][LANE_DIMS],
      max_score[SIMDGROUP_ROWS], denominator[SIMDGROUP_ROWS];
  uint firsts[SIMDGROUP_ROWS], ends[SIMDGROUP_ROWS];
  EACH(r, SIMDGROUP_ROWS) {
    for (uint i = 0, d = lane; i < LANE_DIMS; i++, d += LANES) {
      query[r][i] = d < a.dim ? q[head_index(rows, a, first_row + r) * a.dim + d] * a.scale : 0;
      sums[r][i] = 0;
    }
    max_score[r] = -INFINITY;
    denominator[r] = 0;
    firsts[r] = first_key(rows, a, first_row + r);
    ends[r] = first_row + r < rows.count ? end_key(rows, first_row + r) : 0;
  }
  for (uint key = max(first_span * SPAN, begin); key < end; key = next_key(key, a.parts)) {
    float keys[LANE_DIMS], values[LANE_DIMS];
    for (uint i = 0; i < LANE_DIMS; i++) {
      keys[i] = load_cached(k + a.k_start, a, key, rows.kv_head, i * LANES + lane);
      values[i] = load_cached(v + a.v_start, a, key, rows.kv_head, i * LANES + lane);
    }
    EACH(r, SIMDGROUP_ROWS) {
      if (key < firsts[r] || key >= ends[r])
        continue;
      float score = 0;
      for (uint i = 0; i < LANE_DIMS; i++)
        score += query[r][i] * keys[i];
      score = simdgroup_sum(score);
      const float new_max = fmax(max_score[r], score);
      const float rescale = softmax_weight(max_score[r], new_max),
                  weight = softmax_weight(score, new_max);
      max_score[r] = new_max;
      denominator[r] = denominator[r] * rescale + weight;
      for (uint i = 0; i < LANE_DIMS; i++)
        sums[r][i] = sums[r][i] * rescale + weight * values[i];
    }
  }
  EACH(r, SIMDGROUP_ROWS) {
    if (first_row + r >= rows.count)
      continue;
    const bool is_unsplit = a.parts == 1;
    device float *to =
        y + (head_index(rows, a, first_row + r) * a.parts + part) * (a.dim + (is_unsplit ? 0 : 2));
    for (uint i = 0, d = lane; i < LANE_DIMS; i++, d += LANES)
      if (d < a.dim && (is_unsplit || denominator[r] != 0))
        to[d] = is_unsplit ? sums[r][i] / denominator[r] : sums[r][i];
    if (!is_unsplit && lane == 0) {
      to[a.dim] = max_score[r];
      to[a.dim + 1] = denominator[r];
    }
  }
}

struct MergeArguments {
  uint items, dim, parts;
};

// Combines the parts of a split attention. One thread computes one element of y.
kernel void merge_attention(constant MergeArguments &a [[buffer(0)]],
                            device const float *parts [[buffer(1)]], device float *y [[buffer(2)]],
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
  y[i] = sum / denominator;
}

#if LANES == 32 && DIM <= 128
#include "attention_tiles.metal"
#endif
