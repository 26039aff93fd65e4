// y = w @ x for one vector, for each chosen expert, or (VARIANT 1) for a batch of up to 8 vectors.
//
//   for each ROWS rows and VECTORS vectors:       one workgroup
//     for each piece:                             threads take turns
//       decode that piece of each row into registers
//       for each vector: load 16 activations; for each row: sum += dot(piece, activations)
//     add the threads' sums
//
// One launch takes up to three matrices, such as Q, K and V, whose rows follow each other in the
// grid. With an activation, a workgroup takes rows of `gate` and of `up` in turn, and stores only
// their gated product. `addend_rows` says what is added to y: nothing, one row, or one for each
// vector. With expert ids, a batch's slots are sorted, so that a workgroup's have the same expert.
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
#include "gated.glsl"
#include "reductions.glsl"
#include "slots.glsl"

OUTPUTS(5, float, y);
INPUT(7, float, addend);

const bool IS_BATCH = VARIANT == 1;
const uint VECTORS = IS_BATCH ? 8 : 1;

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

// This workgroup's matrix, its number of rows, its first output, and its first place in the batch.
uint matrix, rows, first_row, first_place;

void locate_item() {
  const uint outputs = a.activation != 0 ? ROWS / 2 : ROWS;
  const uint second = ceil_div(a.rows, outputs), third = second + ceil_div(a.second_rows, outputs);
  const uint row_groups = third + ceil_div(a.third_rows, outputs);
  const uint row_group = workgroup_id() % row_groups;
  matrix = uint(row_group >= second) + uint(row_group >= third);
  rows = matrix == 0 ? a.rows : matrix == 1 ? a.second_rows : a.third_rows;
  first_row = (row_group - (matrix == 0 ? 0 : matrix == 1 ? second : third)) * outputs;
  first_place = workgroup_id() / row_groups * VECTORS;
}

uint slot_of(uint v) { return slot_at(first_place + v, IS_BATCH && a.has_ids != 0); }

// Rows past the end read the last row again, and are not stored.
Piece decode_row(int expert_row, uint r, uint piece) {
  operand_set = a.activation != 0 ? r % 2 : matrix;
  const uint row = min(first_row + (a.activation != 0 ? r / 2 : r), rows - 1);
  return decode(locate_row(expert_row + int(row)), piece);
}

// Stores sum number `index` of the workgroup's VECTORS x ROWS. `next` is the one after it.
void store(uint index, float sum, float next) {
  const uint slot = slot_of(index / ROWS), r = index % ROWS;
  const uint row = first_row + (a.activation != 0 ? r / 2 : r);
  if (slot == NO_SLOT || row >= rows || (a.activation != 0 && r % 2 != 0))
    return;
  const uint at = slot * (matrix == 0 ? a.total_rows : rows) + row;
  precise float result = sum;
  if (a.addend_rows != 0)
    result += addend[BASE(7) + (a.addend_rows > 1 ? at : row)];
  operand_set = matrix;
  IN_SET(y)[BASE(OF_SET(5)) + at] = a.activation != 0 ? gated(sum, next) : result;
}

void main() {
  if (workgroup_id() >= a.items)
    return;
  locate_item();
  const uint expert = expert_of(slot_of(0));
  if (expert >= a.id_count)
    return;
  const int expert_row = int(expert) * a.expert_step;

  vec4 sums[VECTORS]; // a component for each row
  uint first_x[VECTORS], vectors = 0;
  EACH(v, VECTORS) {
    const uint slot = slot_of(v);
    sums[v] = vec4(0);
    first_x[v] = slot / a.slots_per_vector * a.cols;
    vectors += uint(slot != NO_SLOT);
  }
  for (uint piece = TID; piece < piece_count(); piece += WORKGROUP_SIZE) {
    Piece pieces[4]; // unrolled by hand: for dense formats, AMD's compiler would keep the loop
    pieces[0] = decode_row(expert_row, 0, piece);
    pieces[1] = decode_row(expert_row, 1, piece);
    if (ROWS == 4) {
      pieces[2] = decode_row(expert_row, 2, piece);
      pieces[3] = decode_row(expert_row, 3, piece);
    }
    EACH(v, VECTORS) {
      if (v > 0 && v >= vectors)
        continue;
      mat4 activations;
      EACH(i, 4) {
        const uint col = column_of(piece, i);
        activations[i] = load_x4(first_x[v], col, IS_DENSE ? a.cols : col + 4);
      }
      precise const vec2 x_sums =
          vec2(sum4(activations[0] + activations[1]), sum4(activations[2] + activations[3]));
      EACH(r, ROWS) {
        sums[v][r] = add_dot(sums[v][r], pieces[r], activations, x_sums);
      }
    }
  }

  // Each reduction sums four rows, or two rows of two vectors. Thread i keeps sum number i.
  vec4 results = vec4(0);
  EACH(i, (VECTORS * ROWS + 3) / 4) {
    if (i > 0 && 4 * i >= vectors * ROWS)
      continue;
    const vec4 four = workgroup_sum(
        ROWS == 4 ? sums[i] : vec4(sums[2 * i % VECTORS].xy, sums[(2 * i + 1) % VECTORS].xy));
    results = TID / 4 == i ? four : results;
  }
  if (TID < vectors * ROWS)
    store(TID, results[TID % 4], results[TID % 4 | 1]);
}
