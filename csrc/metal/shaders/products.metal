// The kernels that read weights: matvec, vecmat and dequantize. The host compiles this module once
// for each FORMAT and ALIGNMENT that it needs, and defines the kernels' shapes from tuning.py.
#include "common.metal"

#include "gated.metal"

#include "rows.metal"

#include "formats.metal"

#include "low_bit_formats.metal"

#include "lane_dot.metal"

struct ProductArguments {
  uint items, vectors;
  Matrix w;
  // With expert ids, `vectors` counts slots. A slot is one pair of a vector and a chosen expert.
  uint has_ids, slots_per_vector;
  long expert_step; // the rows from one expert to the next
  uint skips_zeros, rows_per_part;
  uint second_rows, third_rows; // of further matrices, which differ from `w` in nothing else
  uint activation;              // if not 0, the first matrix is a gate, and the second its `up`
  uint addend_rows;             // of an array that is added to y: 0, 1, or one for each vector
};

#define PRODUCT_OPERANDS                                                                           \
  constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,                                     \
      device const float *x [[buffer(4)]], device const uint *ids [[buffer(5)]],                   \
      device float *y [[buffer(6)]], device const uint *order [[buffer(7)]]

// Declares `levels`, the threadgroup's copy of the format's table. It comes first in each kernel.
#define SHARE_LEVELS                                                                               \
  threadgroup float levels[16];                                                                    \
  LevelTable<FORMAT>::share(levels, tid, threads)

// The vector or slot at a place in the batch, or NO_SLOT. `order` comes from `sort_slots`.
inline uint slot_at(constant ProductArguments &a, device const uint *order, bool is_sorted,
                    uint place) {
  return is_sorted ? order[place] : place < a.vectors ? place : NO_SLOT;
}

// A slot's expert, counted from the launch's first. It is `id_count` or more if the launch has
// nothing to do for the slot.
inline uint expert_of(constant ProductArguments &a, device const uint *ids, uint slot) {
  return !a.has_ids ? 0 : slot == NO_SLOT ? a.w.id_count : load_index(ids, slot) - a.w.first_id;
}

#include "matvec.metal"

inline void store_padded(device float *y, uint col, uint cols, float4 values) {
  EACH(k, 4) {
    if (col + k < cols)
      y[col + k] = values[k];
  }
}

// y = x @ w. The rows are split into parts, and one thread sums 16 columns over one part, so
// neighbouring threads read neighbouring bytes. y is (parts, vectors, cols), for `sum_parts`.
kernel void vecmat(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                   device const float *x [[buffer(4)]], device float *y [[buffer(6)]], THREAD_IDS) {
  SHARE_LEVELS;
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
    locate_row(row, a.w, data, scales, biases, levels, r);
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

// y = scale * w, or the rows of that which `ids` lists. One thread decodes four weights.
kernel void dequantize(constant DequantizeArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                       device const uint *ids [[buffer(4)]], device float *y [[buffer(5)]],
                       THREAD_IDS) {
  SHARE_LEVELS;
  if (id >= a.items)
    return;
  const uint pieces = ceil_div(a.w.cols, 16), piece = id / 4 % pieces, index = id / 4 / pieces;
  const uint local_id = a.has_ids ? load_index(ids, index) - a.w.first_id : index;
  if (local_id >= a.w.id_count)
    return;
  Row row;
  locate_row(row, a.w, data, scales, biases, levels, local_id);
  store_padded(y + ulong(index) * a.w.cols, 16 * piece + id % 4 * 4, a.w.cols,
               FORMAT::decode(row, piece, id % 4) * a.scale);
}

#if LANES == 32
#include "tiles.metal"
#endif
