// y = w @ x for one vector, for each chosen expert, or (VARIANT 1) for a batch of up to 8 vectors.
//
//   for each ROWS rows and VECTORS vectors:       one workgroup
//     for each piece:                             threads take turns
//       decode that piece of each row into registers
//       for each vector: load 16 activations; for each row: sum += dot(piece, activations)
//     add the threads' sums
//
// Both variants must give a vector the same bits. So the sums are `precise`, which stops a driver
// from reordering or fusing them differently in each.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "arguments.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  PRODUCT_FIELDS;
} a;

#include "activations.glsl"
#include "formats.glsl"
#include "reductions.glsl"

INPUT(4, uint, ids);
OUTPUT(5, float, y);

const bool IS_BATCH = VARIANT == 1;
const uint ROWS = IS_BATCH ? 2 : 4, VECTORS = IS_BATCH ? 8 : 1;

float dot_run(vec4 first_codes, vec4 last_codes, vec4 first_x, vec4 last_x) {
  precise float sum = first_codes.x * first_x.x;
  EACH(i, 3) {
    sum = fma(first_codes[i + 1], first_x[i + 1], sum);
  }
  EACH(i, 4) {
    sum = fma(last_codes[i], last_x[i], sum);
  }
  return sum;
}

// Adds dot(piece, x) to `sum`. The scale is applied once to each run's sum, and not to each weight.
// The zero point and the bias are multiplied by `x_sums`, the sum of each run's activations.
float add_dot(float sum, Piece piece, mat4 x, vec2 x_sums) {
  precise float result = sum;
  EACH(run, 2) {
    float run_sum =
        dot_run(piece.codes[2 * run], piece.codes[2 * run + 1], x[2 * run], x[2 * run + 1]);
    if (ZERO_POINT != 0)
      run_sum = fma(-float(ZERO_POINT), x_sums[run], run_sum);
    result = fma(piece.scale[run], run_sum, result);
    if (HAS_BIAS)
      result = fma(piece.bias[run], x_sums[run], result);
  }
  return result;
}

// Rows past the end read the last row again, and are not stored.
Piece decode_row(int expert, uint row, uint piece) {
  return decode(locate_row(expert + int(min(row, a.rows - 1))), piece);
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  const uint row_groups = ceil_div(a.rows, ROWS), first_row = workgroup_id() % row_groups * ROWS;
  const uint first_vector = workgroup_id() / row_groups * VECTORS;
  const uint vectors = min(a.vectors - first_vector, VECTORS);
  int expert = 0;
  if (a.has_ids != 0) {
    const uint id = ids[BASE(4) + 2 * first_vector] - a.first_id;
    if (id >= a.id_count)
      return;
    expert = int(id) * a.expert_step;
  }
  const uint first_x = first_vector / a.slots_per_vector * a.cols;

  vec4 sums[VECTORS]; // a component for each row
  EACH(v, VECTORS) {
    sums[v] = vec4(0);
  }
  for (uint piece = TID; piece < piece_count(); piece += WORKGROUP_SIZE) {
    Piece pieces[4]; // unrolled by hand: for dense formats, AMD's compiler would keep the loop
    pieces[0] = decode_row(expert, first_row, piece);
    pieces[1] = decode_row(expert, first_row + 1, piece);
    if (ROWS == 4) {
      pieces[2] = decode_row(expert, first_row + 2, piece);
      pieces[3] = decode_row(expert, first_row + 3, piece);
    }
    EACH(v, VECTORS) {
      if (v > 0 && v >= vectors)
        continue;
      mat4 activations;
      EACH(i, 4) {
        const uint col = column_of(piece, i);
        activations[i] = load_x4(first_x + v * a.cols, col, IS_DENSE ? a.cols : col + 4);
      }
      precise const vec2 x_sums =
          vec2(sum4(activations[0] + activations[1]), sum4(activations[2] + activations[3]));
      EACH(r, ROWS) {
        sums[v][r] = add_dot(sums[v][r], pieces[r], activations, x_sums);
      }
    }
  }

  EACH(v, (VECTORS + 1) / 2) { // each reduction sums four rows, or two rows of two vectors
    if (v > 0 && 2 * v >= vectors)
      continue;
    const vec4 results =
        workgroup_sum(IS_BATCH ? vec4(sums[2 * v].xy, sums[(2 * v + 1) % VECTORS].xy) : sums[0]);
    const uint vector = 2 * v + TID / ROWS, row = first_row + TID % ROWS;
    if (TID < 4 && vector < vectors && row < a.rows)
      y[BASE(5) + (first_vector + vector) * a.total_rows + row] = results[TID];
  }
}
