// Attention for a few queries. A workgroup of 64 threads takes four rows, a component of a vec4
// each, over one part of their keys, 64 at a time. With one part, y is the result. With more it is
// (queries, heads, parts, dim + 2), for merge_attention.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "attention.glsl"
#include "team.glsl"

const uint KEYS = 64, SHARERS = 4; // so many threads read a key together
// A thread sums QUADS quads of the values' dimensions. Small heads leave threads over for SLICES of
// the keys.
const uint COLUMNS = DIM / 4, QUADS = (COLUMNS + KEYS - 1) / KEYS;
const uint SLICES = COLUMNS < KEYS ? KEYS / COLUMNS : 1;

shared vec4 queries[DIM], weights[KEYS];
shared vec4 exchange[KEYS * SHARERS];

// Each thread gets the scores of the key first + WORKER.
vec4 score(uint first, uint end) {
  [[dont_unroll]] for (uint i = WORKER; i < min(end - first, KEYS) * SHARERS; i += KEYS) {
    vec4 sum = vec4(0);
    for (uint d = i % SHARERS * 4; d < DIM; d += SHARERS * 4)
      sum += mat4(queries[d], queries[d + 1], queries[d + 2], queries[d + 3]) *
             load_key(first + i / SHARERS, d);
    exchange[i] = sum;
  }
  barrier();
  const uint own = WORKER * SHARERS;
  return (exchange[own] + exchange[own + 1]) + (exchange[own + 2] + exchange[own + 3]);
}

void main() {
  if (group_id() >= a.items)
    return;
  const uint part = group_id() % a.parts, first_row = group_id() / a.parts / a.kv_heads * 4;
  open_rows(group_id() / a.parts % a.kv_heads);
  const uvec4 firsts = first_keys(first_row), ends = end_keys(first_row);
  const uint share = ceil_div(ceil_div(ends.w - firsts.x, a.parts), 16) * 16;
  const uint begin = firsts.x + part * share, end = min(begin + share, ends.w);
  const uint slice = WORKER / COLUMNS, column = WORKER % COLUMNS;

  for (uint d = WORKER; d < DIM; d += KEYS)
    queries[d] = vec4(load_query(first_row, d), load_query(first_row + 1, d),
                      load_query(first_row + 2, d), load_query(first_row + 3, d));
  barrier();

  mat4 sums[QUADS]; // [dimension][row]
  EACH(i, QUADS) {
    sums[i] = mat4(0);
  }
  vec4 peak = vec4(LOWEST), total = vec4(0); // `total` is this thread's share
  for (uint first = begin; first < end; first += KEYS) {
    const vec4 scores = score(first, end);
    const bvec4 is_seen = sees(first + WORKER < end ? first + WORKER : ends.w, firsts, ends);
    const vec4 higher = max(peak, team_max(mix(vec4(LOWEST), scores, is_seen)));
    const vec4 shrink = exp(peak - higher), weight = mix(vec4(0), exp(scores - higher), is_seen);
    peak = higher;
    total = total * shrink + weight;
    weights[WORKER] = weight;
    barrier();

    EACH(i, QUADS) {
      EACH(d, 4) {
        sums[i][d] *= shrink;
      }
    }
    for (uint key = slice; key < min(end - first, KEYS) && slice < SLICES; key += SLICES) {
      const bvec4 is_added = sees(first + key, firsts, ends); // a NaN reaches only these rows
      EACH(i, QUADS) {
        const mat4 terms = outerProduct(weights[key], load_value(first + key, 4 * (column + i * KEYS)));
        EACH(d, 4) {
          sums[i][d] = mix(sums[i][d], sums[i][d] + terms[d], is_added);
        }
      }
    }
  }
  total = team_sum(total);

  const bool is_whole = a.parts == 1;
  const uint stride = is_whole ? a.dim : a.dim + 2, row = WORKER % 4;
  const uint to = BASE(4) + (place_of(first_row + row) * a.parts + part) * stride;
  const bool is_stored = first_row + row < row_count;
  EACH(i, QUADS) { // through shared memory, where the slices are added up
    barrier();
    EACH(d, 4) {
      exchange[4 * WORKER + d] = sums[i][d];
    }
    barrier();
    for (uint d = WORKER / 4; d < 4 * KEYS && 4 * KEYS * i + d < a.dim && is_stored; d += KEYS / 4) {
      vec4 sum = vec4(0);
      EACH(s, SLICES) {
        sum += exchange[s * DIM + d];
      }
      y[to + 4 * KEYS * i + d] = (is_whole ? sum / total : sum)[row];
    }
  }
  if (!is_whole && WORKER < 4 && is_stored) {
    y[to + a.dim] = peak[row];
    y[to + a.dim + 1] = total[row];
  }
}
