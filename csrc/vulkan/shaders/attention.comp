// Attention for a few queries, with the keys split into parts so that enough threads have work.
//
//   for each KV head, each 4 query rows and each part:    one workgroup
//     for each span in the part:                          a span has a key for each thread
//       compute the scores, and update each row's maximum and denominator (online softmax)
//       add the weighted values to the sums
//
// Span s belongs to part s % parts. A row's sums therefore do not depend on the other rows, or on
// the capacity of the cache.
//
// The four rows are the components of each vec4. With one part, y is the result. Otherwise y is
// (queries, heads, parts, dim + 2): each part's sum, maximum score and denominator, for
// merge_attention.comp. A part without keys has a denominator of zero, and its sum is not written.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "attention.glsl"
#include "reductions.glsl"

const uint KEYS = WORKGROUP_SIZE, THREADS_PER_KEY = 4;
// A value is COLUMNS vec4s, and each thread accumulates QUADS of them. If there are more threads
// than columns, the threads form SLICES sets, which take turns at the keys.
const uint COLUMNS = DIM / 4, QUADS = (COLUMNS + KEYS - 1) / KEYS;
const uint SLICES = COLUMNS < KEYS ? KEYS / COLUMNS : 1;

shared vec4 queries[DIM], weights[KEYS];
shared vec4 partial_sums[KEYS * THREADS_PER_KEY];

// Computes the scores of a span together, and returns those of the key first + TID.
vec4 score(uint first, uint end) {
  [[dont_unroll]] for (uint i = TID; i < min(end - first, KEYS) * THREADS_PER_KEY; i += KEYS) {
    vec4 sum = vec4(0);
    for (uint d = i % THREADS_PER_KEY * 4; d < DIM; d += THREADS_PER_KEY * 4)
      sum += mat4(queries[d], queries[d + 1], queries[d + 2], queries[d + 3]) *
             load_key(first + i / THREADS_PER_KEY, d);
    partial_sums[i] = sum;
  }
  barrier();
  const uint mine = TID * THREADS_PER_KEY;
  return (partial_sums[mine] + partial_sums[mine + 1]) +
         (partial_sums[mine + 2] + partial_sums[mine + 3]);
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  const uint part = workgroup_id() % a.parts, first_row = workgroup_id() / a.parts / a.kv_heads * 4;
  locate_query_rows(workgroup_id() / a.parts % a.kv_heads);
  const uvec4 firsts = first_keys(first_row), ends = end_keys(first_row);
  const uint first_span = firsts.x / KEYS, end = ends.w;
  const uint begin = (first_span + (part + a.parts - first_span % a.parts) % a.parts) * KEYS;
  const uint slice = TID / COLUMNS, column = TID % COLUMNS;

  const bool is_unsplit = a.parts == 1;
  const uint stride = is_unsplit ? a.dim : a.dim + 2, row = TID % 4;
  const uint to = BASE(4) + (head_index(first_row + row) * a.parts + part) * stride;
  const bool is_stored = first_row + row < row_count;
  if (begin >= end) {
    if (TID < 4 && is_stored) {
      y[to + a.dim] = LOWEST;
      y[to + a.dim + 1] = 0;
    }
    return;
  }

  for (uint d = TID; d < DIM; d += KEYS)
    queries[d] = vec4(load_query(first_row, d), load_query(first_row + 1, d),
                      load_query(first_row + 2, d), load_query(first_row + 3, d));
  barrier();

  mat4 sums[QUADS]; // [dimension][row]
  EACH(i, QUADS) {
    sums[i] = mat4(0);
  }
  vec4 max_score = vec4(LOWEST), denominator = vec4(0); // this thread's part of the denominator
  for (uint first = begin; first < end; first += a.parts * KEYS) {
    const vec4 scores = score(first, end);
    const bvec4 is_attended = attends_to(first + TID, firsts, ends);
    const vec4 new_max = max(max_score, workgroup_max(mix(vec4(LOWEST), scores, is_attended)));
    const vec4 rescale = exp(max_score - new_max),
               weight = mix(vec4(0), exp(scores - new_max), is_attended);
    max_score = new_max;
    denominator = denominator * rescale + weight;
    weights[TID] = weight;
    barrier();

    EACH(i, QUADS) {
      EACH(d, 4) {
        sums[i][d] *= rescale;
      }
    }
    for (uint key = slice; key < min(end - first, KEYS) && slice < SLICES; key += SLICES) {
      const bvec4 is_added = attends_to(first + key, firsts, ends); // a NaN must reach no other row
      EACH(i, QUADS) {
        const mat4 terms =
            outerProduct(weights[key], load_value(first + key, 4 * (column + i * KEYS)));
        EACH(d, 4) {
          sums[i][d] = mix(sums[i][d], sums[i][d] + terms[d], is_added);
        }
      }
    }
  }
  denominator = workgroup_sum(denominator);
  if (is_unsplit)
    denominator[row] += sink_weight(first_row + row, max_score[row]);

  EACH(i, QUADS) { // the slices are added up in shared memory
    barrier();
    EACH(d, 4) {
      partial_sums[4 * TID + d] = sums[i][d];
    }
    barrier();
    for (uint d = TID / 4; d < 4 * KEYS && 4 * KEYS * i + d < a.dim && is_stored; d += KEYS / 4) {
      vec4 sum = vec4(0);
      EACH(s, SLICES) {
        sum += partial_sums[s * DIM + d];
      }
      y[to + 4 * KEYS * i + d] = (is_unsplit ? sum / denominator : sum)[row];
    }
  }
  if (!is_unsplit && TID < 4 && is_stored) {
    y[to + a.dim] = max_score[row];
    y[to + a.dim + 1] = denominator[row];
  }
}
