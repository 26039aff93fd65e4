// The kernels that read weights: matvec, vecmat and dequantize. The host compiles this module once
// for each FORMAT and ALIGNMENT that it needs.
#include "common.metal"

#include "rows.metal"

#include "formats.metal"

#include "lane_dot.metal"

struct ProductArguments {
  uint items, vectors;
  Matrix w;
  // With expert ids, `vectors` counts slots. A slot is one pair of a vector and a chosen expert.
  uint has_ids, slots_per_vector;
  long expert_step; // the rows from one expert to the next
  uint skips_zeros, rows_per_part;
};

enum { MATVEC_ROWS = 4, BATCH_ROWS = 2, BATCH_VECTORS = 8 };

// y = w @ x for one vector, or for each chosen expert.
//
//   for each slot and each MATVEC_ROWS rows:      one simdgroup
//     for each piece:                             lanes take turns
//       load 16 activations; for each row: sum += dot(piece of the row, activations)
//     add the lanes' sums
//
// Rows past the end read the last row again, and are not stored.
kernel void matvec(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                   device const float *x [[buffer(4)]], device const uint *ids [[buffer(5)]],
                   device float *y [[buffer(6)]], uint id [[thread_position_in_grid]]) {
  const uint simdgroup = id / LANES, lane = id % LANES;
  if (simdgroup >= a.items)
    return;
  const uint row_groups = ceil_div(a.w.rows, MATVEC_ROWS), slot = simdgroup / row_groups;
  const uint first = simdgroup % row_groups * MATVEC_ROWS;
  const uint local_id = a.has_ids ? load_index(ids, slot) - a.w.first_id : 0;
  if (local_id >= a.w.id_count)
    return;
  const long expert = long(local_id) * a.expert_step;
  x += ulong(slot / a.slots_per_vector) * a.w.cols;

  Row rows[MATVEC_ROWS];
  float sums[MATVEC_ROWS];
  EACH(r, MATVEC_ROWS) {
    locate_row(rows[r], a.w, data, scales, biases, expert + min(first + r, a.w.rows - 1));
    sums[r] = 0;
  }
  for (uint piece = lane; piece < ceil_div(a.w.cols, 16); piece += LANES) {
    XRegisters activations;
    LaneDot<FORMAT>::load_x(activations, x, piece, a.w.cols);
    EACH(r, MATVEC_ROWS) {
      WRegisters weights;
      LaneDot<FORMAT>::load_w(weights, rows[r], piece);
      sums[r] += LaneDot<FORMAT>::dot(weights, activations);
    }
  }
  EACH(r, MATVEC_ROWS) {
    float sum = simdgroup_sum(sums[r]);
    if (lane == 0 && first + r < a.w.rows)
      y[ulong(slot) * a.w.total_rows + first + r] = sum;
  }
}

// The same for a small batch. A simdgroup computes BATCH_ROWS rows for BATCH_VECTORS vectors, and
// decodes each weight once for all of them. Each vector gets the same bits as from `matvec`.
kernel void matvec_batch(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                         device const float *x [[buffer(4)]], device float *y [[buffer(6)]],
                         uint id [[thread_position_in_grid]]) {
  const uint simdgroup = id / LANES, lane = id % LANES;
  if (simdgroup >= a.items)
    return;
  const uint row_groups = ceil_div(a.w.rows, BATCH_ROWS),
             first = simdgroup % row_groups * BATCH_ROWS;
  const uint first_vector = simdgroup / row_groups * BATCH_VECTORS,
             vectors = a.vectors - first_vector;
  x += ulong(first_vector) * a.w.cols;
  y += ulong(first_vector) * a.w.total_rows;

  Row rows[BATCH_ROWS];
  float sums[BATCH_ROWS][BATCH_VECTORS];
  EACH(r, BATCH_ROWS) {
    locate_row(rows[r], a.w, data, scales, biases, min(first + r, a.w.rows - 1));
    EACH(v, BATCH_VECTORS) {
      sums[r][v] = 0;
    }
  }
  for (uint piece = lane; piece < ceil_div(a.w.cols, 16); piece += LANES) {
    WRegisters weights[BATCH_ROWS];
    EACH(r, BATCH_ROWS) {
      LaneDot<FORMAT>::load_w(weights[r], rows[r], piece);
    }
    EACH(v, BATCH_VECTORS) {
      if (v >= vectors)
        continue;
      XRegisters activations;
      LaneDot<FORMAT>::load_x(activations, x + ulong(v) * a.w.cols, piece, a.w.cols);
      EACH(r, BATCH_ROWS) {
        sums[r][v] += LaneDot<FORMAT>::dot(weights[r], activations);
      }
    }
  }
  EACH(v, BATCH_VECTORS)
    EACH(r, BATCH_ROWS) {
      if (v >= vectors || first + r >= a.w.rows)
        continue;
      float sum = simdgroup_sum(sums[r][v]);
      if (lane == 0)
        y[ulong(v) * a.w.total_rows + first + r] = sum;
    }
}

inline void store_padded(device float *y, uint col, uint cols, float4 values) {
  EACH(k, 4) {
    if (col + k < cols)
      y[col + k] = values[k];
  }
}

// y = x @ w. The rows are split into parts, and one thread sums 16 columns over one part, so
// neighbouring threads read neighbouring bytes. y is (parts, vectors, cols), for `sum_parts`.
kernel void vecmat(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                   device const float *x [[buffer(4)]], device float *y [[buffer(5)]],
                   uint id [[thread_position_in_grid]]) {
  if (id >= a.items)
    return;
  const uint pieces = ceil_div(a.w.cols, 16), piece = id % pieces, result = id / pieces;
  const uint first = result / a.vectors * a.rows_per_part;
  x += ulong(result % a.vectors) * a.w.total_rows;

  float4 sums[4];
  EACH(i, 4) {
    sums[i] = float4(0.0f);
  }
  for (uint r = first; r < min(first + a.rows_per_part, a.w.rows); r++) {
    if (a.skips_zeros && x[r] == 0)
      continue;
    Row row;
    locate_row(row, a.w, data, scales, biases, r);
    EACH(i, 4) {
      sums[i] += x[r] * FORMAT::decode(row, piece, i);
    }
  }
  EACH(i, 4) {
    store_padded(y + ulong(result) * a.w.cols, 16 * piece + 4 * i, a.w.cols, sums[i]);
  }
}

struct DequantizeArguments {
  uint items, has_ids;
  Matrix w;
  float scale, padding;
};

// y = scale * w, or the rows of that which `ids` lists. One thread decodes one piece.
kernel void dequantize(constant DequantizeArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                       device const uint *ids [[buffer(4)]], device float *y [[buffer(5)]],
                       uint id [[thread_position_in_grid]]) {
  if (id >= a.items)
    return;
  const uint pieces = ceil_div(a.w.cols, 16), piece = id % pieces, index = id / pieces;
  const uint local_id = a.has_ids ? load_index(ids, index) - a.w.first_id : index;
  if (local_id >= a.w.id_count)
    return;
  Row row;
  locate_row(row, a.w, data, scales, biases, local_id);
  EACH(i, 4) {
    store_padded(y + ulong(index) * a.w.cols, 16 * piece + 4 * i, a.w.cols,
                 FORMAT::decode(row, piece, i) * a.scale);
  }
}

#if LANES == 32
#include "tiles.metal"
#endif
