// The kernels that read weights. This module is compiled once for each FORMAT that is used.
#include "common.metal"

#include "rows.metal"

#include "formats.metal"

#include "dots.metal"

struct ProductArguments {
  uint items, vectors;
  Matrix w;
  uint has_ids, slots_per_vector; // with ids, a vector is a slot
  long expert_step;
  uint skips_zeros, rows_in_part;
};

enum { MATVEC_ROWS = 4, BATCH_ROWS = 2, BATCH_VECTORS = 8 };

// A team for each MATVEC_ROWS rows of one vector. Rows beyond the end repeat the last.
kernel void matvec(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                   device const float *x [[buffer(4)]], device const uint *ids [[buffer(5)]],
                   device float *y [[buffer(6)]], uint id [[thread_position_in_grid]]) {
  const uint team = id / LANES, lane = id % LANES;
  if (team >= a.items)
    return;
  const uint teams = ceil_div(a.w.rows, MATVEC_ROWS), slot = team / teams;
  const uint first = team % teams * MATVEC_ROWS;
  const uint own_id = a.has_ids ? small_integer(ids, slot) - a.w.first_id : 0;
  if (own_id >= a.w.id_count)
    return;
  const long expert = long(own_id) * a.expert_step;
  x += ulong(slot / a.slots_per_vector) * a.w.cols;

  Row rows[MATVEC_ROWS];
  float sums[MATVEC_ROWS];
  EACH(r, MATVEC_ROWS) {
    open_row(rows[r], a.w, data, scales, biases, expert + min(first + r, a.w.rows - 1));
    sums[r] = 0;
  }
  for (uint piece = lane; piece < ceil_div(a.w.cols, 16); piece += LANES) {
    Held held;
    Share<FORMAT>::hold(held, x, piece, a.w.cols);
    EACH(r, MATVEC_ROWS) {
      sums[r] += Share<FORMAT>::meet(held, rows[r], piece);
    }
  }
  EACH(r, MATVEC_ROWS) {
    float sum = team_sum(sums[r]);
    if (lane == 0 && first + r < a.w.rows)
      y[ulong(slot) * a.w.all_rows + first + r] = sum;
  }
}

// A team for each BATCH_ROWS rows and BATCH_VECTORS vectors, which share each decoded weight.
kernel void matvec_batch(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                         device const float *x [[buffer(4)]], device float *y [[buffer(6)]],
                         uint id [[thread_position_in_grid]]) {
  const uint team = id / LANES, lane = id % LANES;
  if (team >= a.items)
    return;
  const uint teams = ceil_div(a.w.rows, BATCH_ROWS), first = team % teams * BATCH_ROWS;
  const uint first_vector = team / teams * BATCH_VECTORS, vectors = a.vectors - first_vector;
  x += ulong(first_vector) * a.w.cols;
  y += ulong(first_vector) * a.w.all_rows;

  Row rows[BATCH_ROWS];
  float sums[BATCH_ROWS][BATCH_VECTORS];
  EACH(r, BATCH_ROWS) {
    open_row(rows[r], a.w, data, scales, biases, min(first + r, a.w.rows - 1));
    EACH(v, BATCH_VECTORS) {
      sums[r][v] = 0;
    }
  }
  for (uint piece = lane; piece < ceil_div(a.w.cols, 16); piece += LANES)
    EACH(i, 4) {
      float4 weights[BATCH_ROWS];
      EACH(r, BATCH_ROWS) {
        weights[r] = FORMAT::decode(rows[r], piece, i);
      }
      EACH(v, BATCH_VECTORS) {
        if (v >= vectors)
          continue;
        float4 four = load_padded(x + ulong(v) * a.w.cols, 16 * piece + 4 * i, a.w.cols);
        EACH(r, BATCH_ROWS) {
          sums[r][v] += dot(four, weights[r]);
        }
      }
    }
  EACH(v, BATCH_VECTORS)
    EACH(r, BATCH_ROWS) {
      if (v >= vectors || first + r >= a.w.rows)
        continue;
      float sum = team_sum(sums[r][v]);
      if (lane == 0)
        y[ulong(v) * a.w.all_rows + first + r] = sum;
    }
}

inline void store_padded(device float *y, uint col, uint cols, float4 values) {
  EACH(k, 4) {
    if (col + k < cols)
      y[col + k] = values[k];
  }
}

// A thread for each piece of each vector's result, over one part of the rows, so that neighbours
// read neighbouring bytes. y is (parts, vectors, cols).
kernel void vecmat(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                   device const float *x [[buffer(4)]], device float *y [[buffer(5)]],
                   uint id [[thread_position_in_grid]]) {
  if (id >= a.items)
    return;
  const uint pieces = ceil_div(a.w.cols, 16), piece = id % pieces, result = id / pieces;
  const uint first = result / a.vectors * a.rows_in_part;
  x += ulong(result % a.vectors) * a.w.all_rows;

  float4 sums[4];
  EACH(i, 4) {
    sums[i] = float4(0.0f);
  }
  for (uint r = first; r < min(first + a.rows_in_part, a.w.rows); r++) {
    if (a.skips_zeros && x[r] == 0)
      continue;
    Row row;
    open_row(row, a.w, data, scales, biases, r);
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

// A thread for each piece.
kernel void dequantize(constant DequantizeArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                       device const uint *ids [[buffer(4)]], device float *y [[buffer(5)]],
                       uint id [[thread_position_in_grid]]) {
  if (id >= a.items)
    return;
  const uint pieces = ceil_div(a.w.cols, 16), piece = id % pieces, index = id / pieces;
  const uint own_id = a.has_ids ? small_integer(ids, index) - a.w.first_id : index;
  if (own_id >= a.w.id_count)
    return;
  Row row;
  open_row(row, a.w, data, scales, biases, own_id);
  EACH(i, 4) {
    store_padded(y + ulong(index) * a.w.cols, 16 * piece + 4 * i, a.w.cols,
                 FORMAT::decode(row, piece, i) * a.scale);
  }
}

#if LANES == 32
#include "tiles.metal"
#endif
