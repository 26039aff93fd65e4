// Attention for a prompt. A workgroup takes 32 rows over 64 keys at a time. The scores and the sums
// of values are both products of tiles, so shared memory does not grow with the head size.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "attention.glsl"
#include "tiles.glsl"

const uint SPANS = (DIM + RIGHTS - 1) / RIGHTS; // of the values' dimensions

shared vec4 exchange[THREADS];

// Over the 16 threads that have the same four rows.
vec4 row_reduce(vec4 value, bool is_max) {
  exchange[WORKER] = value;
  barrier();
  const uint first = WORKER / 16 * 16;
  value = exchange[first];
  for (uint i = first + 1; i < first + 16; i++)
    value = is_max ? max(value, exchange[i]) : value + exchange[i];
  return value;
}

// As [key][row].
mat4 score(uint first_row, uint first, uint end) {
  mat4 scores = mat4(0);
  [[dont_unroll]] for (uint d = 0; d < DIM; d += DEPTH) {
    [[dont_unroll]] for (uint row = WORKER / DEPTH; row < LEFTS; row += 4)
      LEFT(WORKER % DEPTH, row) = load_query(first_row + row, d + WORKER % DEPTH);
    [[dont_unroll]] for (uint key = WORKER / 8; key < RIGHTS; key += 16) {
      const vec4 values = load_key(min(first + key, end - 1), d + WORKER % 8 * 4);
      EACH(i, 4) {
        RIGHT(WORKER % 8 * 4 + i, key) = values[i];
      }
    }
    multiply_tiles(scores, false);
  }
  return scores;
}

void stage_values(uint first, uint end, uint d) {
  [[dont_unroll]] for (uint key = WORKER / 16; key < DEPTH; key += 8) {
    const vec4 values = load_value(min(first + key, end - 1), d + OWN_RIGHT);
    EACH(i, 4) {
      RIGHT(key, OWN_RIGHT + i) = values[i];
    }
  }
}

void main() {
  if (group_id() >= a.items)
    return;
  open_rows(group_id() % a.kv_heads);
  const uint first_row = (a.items - 1 - group_id()) / a.kv_heads * LEFTS; // the longest go first
  const uvec4 firsts = first_keys(first_row + OWN_LEFT), ends = end_keys(first_row + OWN_LEFT);
  const uint end = end_keys(first_row + LEFTS - 1).x;
  const uint common_first = first_keys(first_row + LEFTS - 1).x, common_end = end_keys(first_row).x;

  mat4 sums[SPANS]; // [dimension][row]
  EACH(span, SPANS) {
    sums[span] = mat4(0);
  }
  vec4 peak = vec4(LOWEST), total = vec4(0); // `total` is this thread's share
  for (uint first = first_keys(first_row).x; first < end; first += RIGHTS) {
    mat4 weights = score(first_row, first, end);
    vec4 higher = peak;
    EACH(i, 4) {
      higher = mix(higher, max(higher, weights[i]), sees(first + OWN_RIGHT + i, firsts, ends));
    }
    higher = row_reduce(higher, true);
    const vec4 shrink = exp(peak - higher);
    peak = higher;
    total *= shrink;
    EACH(i, 4) {
      const bvec4 is_seen = sees(first + OWN_RIGHT + i, firsts, ends);
      weights[i] = mix(vec4(-1), exp(weights[i] - peak), is_seen);
      total = mix(total, total + weights[i], is_seen);
      EACH(span, SPANS) {
        sums[span][i] *= shrink;
      }
    }

    [[dont_unroll]] for (uint keys = first; keys < min(first + RIGHTS, end); keys += DEPTH) {
      if (OWN_RIGHT / DEPTH == (keys - first) / DEPTH) {
        EACH(i, 16) {
          LEFT(OWN_RIGHT % DEPTH + i / 4, OWN_LEFT + i % 4) = weights[i / 4][i % 4];
        }
      }
      EACH(span, SPANS) {
        stage_values(keys, end, span * RIGHTS);
        multiply_tiles(sums[span], keys < common_first || keys + DEPTH > common_end);
      }
    }
  }

  total = row_reduce(total, false);
  EACH(r, 4) {
    const uint row = first_row + OWN_LEFT + r, to = BASE(4) + place_of(row) * a.dim;
    EACH(i, 4 * SPANS) {
      const uint d = i / 4 * RIGHTS + OWN_RIGHT + i % 4;
      if (row < row_count && d < a.dim)
        y[to + d] = sums[i / 4][i % 4][r] / total[r];
    }
  }
}
