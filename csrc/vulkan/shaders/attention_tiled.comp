// Attention for a prompt, as two tiled matrix products.
//
//   for each KV head and each 32 query rows:      one workgroup
//     for each 64 keys:
//       scores = queries @ keys.T, 32 dimensions at a time
//       mask them, and update each row's maximum and denominator (online softmax)
//       sums = rescale * sums + weights @ values, 64 dimensions at a time
//
// Shared memory therefore does not grow with the head size.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "attention.glsl"
#include "tiles.glsl"

const uint SPANS = (DIM + TILE_RIGHT - 1) / TILE_RIGHT; // tiles along a value's dimensions

shared vec4 partial_sums[WORKGROUP_SIZE];

// The sum or maximum over the 16 threads that have the same four rows.
vec4 row_reduce(vec4 value, bool is_max) {
  partial_sums[TID] = value;
  barrier();
  const uint first = TID / 16 * 16;
  value = partial_sums[first];
  for (uint i = first + 1; i < first + 16; i++)
    value = is_max ? max(value, partial_sums[i]) : value + partial_sums[i];
  return value;
}

// This thread's scores, indexed [key][row].
mat4 score(uint first_row, uint first, uint end) {
  mat4 scores = mat4(0);
  [[dont_unroll]] for (uint d = 0; d < DIM; d += TILE_DEPTH) {
    [[dont_unroll]] for (uint row = TID / TILE_DEPTH; row < TILE_LEFT; row += 4)
      LEFT(TID % TILE_DEPTH, row) = load_query(first_row + row, d + TID % TILE_DEPTH);
    [[dont_unroll]] for (uint key = TID / 8; key < TILE_RIGHT; key += 16) {
      const vec4 values = load_key(min(first + key, end - 1), d + TID % 8 * 4);
      EACH(i, 4) {
        RIGHT(TID % 8 * 4 + i, key) = values[i];
      }
    }
    multiply_tiles(scores, false);
  }
  return scores;
}

void load_value_tile(uint first, uint end, uint d) {
  [[dont_unroll]] for (uint key = TID / 16; key < TILE_DEPTH; key += 8) {
    const vec4 values = load_value(min(first + key, end - 1), d + THREAD_RIGHT);
    EACH(i, 4) {
      RIGHT(key, THREAD_RIGHT + i) = values[i];
    }
  }
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  locate_query_rows(workgroup_id() % a.kv_heads);
  // The last rows attend to the most keys, so their workgroups start first.
  const uint first_row = (a.items - 1 - workgroup_id()) / a.kv_heads * TILE_LEFT;
  const uvec4 firsts = first_keys(first_row + THREAD_LEFT),
              ends = end_keys(first_row + THREAD_LEFT);
  const uint end = end_keys(first_row + TILE_LEFT - 1).x;
  // Every row attends to the keys between these, so they need no mask.
  const uint common_first = first_keys(first_row + TILE_LEFT - 1).x;
  const uint common_end = end_keys(first_row).x;

  mat4 sums[SPANS]; // [dimension][row]
  EACH(span, SPANS) {
    sums[span] = mat4(0);
  }
  vec4 max_score = vec4(LOWEST), denominator = vec4(0); // this thread's part of the denominator
  // Tiles start at multiples of 64, so that a row's result does not depend on the other rows.
  const uint begin = first_keys(first_row).x / TILE_RIGHT * TILE_RIGHT;
  for (uint first = begin; first < end; first += TILE_RIGHT) {
    mat4 weights = score(first_row, first, end);
    vec4 new_max = max_score;
    EACH(i, 4) {
      new_max = mix(new_max, max(new_max, weights[i]),
                    attends_to(first + THREAD_RIGHT + i, firsts, ends));
    }
    new_max = row_reduce(new_max, true);
    const vec4 rescale = exp(max_score - new_max);
    max_score = new_max;
    denominator *= rescale;
    EACH(i, 4) {
      const bvec4 is_attended = attends_to(first + THREAD_RIGHT + i, firsts, ends);
      weights[i] = mix(vec4(-1), exp(weights[i] - max_score), is_attended);
      denominator = mix(denominator, denominator + weights[i], is_attended);
      EACH(span, SPANS) {
        sums[span][i] *= rescale;
      }
    }

    [[dont_unroll]] for (uint keys = first; keys < min(first + TILE_RIGHT, end);
                         keys += TILE_DEPTH) {
      if (THREAD_RIGHT / TILE_DEPTH == (keys - first) / TILE_DEPTH) {
        EACH(i, 16) {
          LEFT(THREAD_RIGHT % TILE_DEPTH + i / 4, THREAD_LEFT + i % 4) = weights[i / 4][i % 4];
        }
      }
      EACH(span, SPANS) {
        load_value_tile(keys, end, span * TILE_RIGHT);
        multiply_tiles(sums[span], keys < common_first || keys + TILE_DEPTH > common_end);
      }
    }
  }

  denominator = row_reduce(denominator, false);
  EACH(r, 4) {
    const uint row = first_row + THREAD_LEFT + r, to = BASE(4) + head_index(row) * a.dim;
    denominator[r] += sink_weight(row, max_score[r]);
    EACH(i, 4 * SPANS) {
      const uint d = i / 4 * TILE_RIGHT + THREAD_RIGHT + i % 4;
      if (row < row_count && d < a.dim)
        y[to + d] = sums[i / 4][i % 4][r] / denominator[r];
    }
  }
}
