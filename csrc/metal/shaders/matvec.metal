// y = w @ x for one vector, for each chosen expert, or for a small batch.
//
//   for each ROWS rows and VECTORS vectors:       one simdgroup
//     for each unit of a row:                     lanes take turns
//       decode that unit of each row into registers
//       for each vector: load its activations; for each row: sum += dot(unit, activations)
//     add the lanes' sums
//
// One launch takes up to three matrices, such as Q, K and V, whose rows follow each other in the
// grid. With an activation, a simdgroup takes rows of `gate` and of `up` in turn, and stores only
// their gated product. A vector gets the same bits in all of these cases.

enum { BATCH_VECTORS = 8 };

// Buffers 9 to 16 and 17 to 24 are the operands of the second and third matrix.
#define MATVEC_OPERANDS                                                                            \
  PRODUCT_OPERANDS, device const float *addend [[buffer(8)]],                                      \
      device const uchar *data2 [[buffer(9)]], device const uchar *scales2 [[buffer(10)]],         \
      device const uchar *biases2 [[buffer(11)]], device float *y2 [[buffer(14)]],                 \
      device const uchar *data3 [[buffer(17)]], device const uchar *scales3 [[buffer(18)]],        \
      device const uchar *biases3 [[buffer(19)]], device float *y3 [[buffer(22)]]

// One simdgroup's part of the work.
struct MatvecItem {
  uint set, rows;              // which matrix, and how many rows it has
  uint first_row, first_place; // of the outputs, and in the batch
};

inline void locate_item(thread MatvecItem &item, constant ProductArguments &a, uint index,
                        uint rows, uint vectors) {
  rows = a.activation ? rows / 2 : rows;
  const uint second = ceil_div(a.w.rows, rows), third = second + ceil_div(a.second_rows, rows);
  const uint row_groups = third + ceil_div(a.third_rows, rows), row_group = index % row_groups;
  item.set = row_group < second ? 0 : row_group < third ? 1 : 2;
  item.rows = from_set(item.set, uint(a.w.rows), uint(a.second_rows), uint(a.third_rows));
  item.first_row = (row_group - from_set(item.set, 0u, second, third)) * rows;
  item.first_place = index / row_groups * vectors;
}

// Adds up the lanes' sums for one vector, and stores its outputs.
template <uint ROWS>
void store_sums(constant ProductArguments &a, thread const MatvecItem &item, thread float *sums,
                uint slot, uint lane, device const float *addend, device float *y) {
  const uint stride = item.set == 0 ? a.w.total_rows : item.rows;
  y += ulong(slot) * stride;
  addend += a.addend_rows > 1 ? ulong(slot) * stride : 0;
  EACH(r, ROWS) {
    sums[r] = simdgroup_sum(sums[r]);
  }
  EACH(r, ROWS) {
    const uint row = item.first_row + r;
    if (lane != 0 || row >= item.rows)
      continue;
    if (!a.activation)
      y[row] = a.addend_rows ? sums[r] + addend[row] : sums[r];
    else if (r < ROWS / 2)
      y[row] = gated(a.activation, sums[2 * r % ROWS], sums[(2 * r + 1) % ROWS]);
  }
}

template <uint ROWS, uint VECTORS>
void multiply_rows(constant ProductArguments &a, thread const MatvecItem &item,
                   thread const Row *rows, device const float *x, device const uint *order,
                   device const float *addend, device float *y, uint lane) {
  using Dot = LaneDot<FORMAT>;
  uint slots[VECTORS], x_rows[VECTORS];
  float sums[VECTORS][ROWS];
  EACH(v, VECTORS) {
    slots[v] = slot_at(a, order, VECTORS > 1 && a.has_ids, item.first_place + v);
    x_rows[v] = slots[v] / a.slots_per_vector;
    EACH(r, ROWS) {
      sums[v][r] = 0;
    }
  }
  for (uint unit = lane; unit < ceil_div(a.w.cols, Dot::WEIGHTS); unit += LANES) {
    // Registers hold whichever is used more than once: the activations, or the weights.
    WRegisters weights[VECTORS > 1 ? ROWS : 1];
    EACH(v, VECTORS) {
      if (v > 0 && slots[v] == NO_SLOT)
        continue;
      XRegisters activations;
      Dot::load_x(activations, x + ulong(x_rows[v]) * a.w.cols, unit, a.w.cols);
      EACH(r, ROWS) {
        if (v == 0)
          Dot::load_w(weights[VECTORS > 1 ? r : 0], rows[r], unit);
        sums[v][r] += Dot::dot(weights[VECTORS > 1 ? r : 0], activations);
      }
    }
  }
  EACH(v, VECTORS) {
    if (slots[v] != NO_SLOT)
      store_sums<ROWS>(a, item, sums[v], slots[v], lane, addend, y);
  }
}

// Rows past the end read the last row again, and are not stored.
#define MATVEC_BODY(ROWS, VECTORS)                                                                 \
  SHARE_LEVELS;                                                                                    \
  if (id / LANES >= a.items)                                                                       \
    return;                                                                                        \
  MatvecItem item;                                                                                 \
  locate_item(item, a, id / LANES, ROWS, VECTORS);                                                 \
  const uint expert =                                                                              \
      expert_of(a, ids, slot_at(a, order, VECTORS > 1 && a.has_ids, item.first_place));            \
  if (expert >= a.w.id_count)                                                                      \
    return;                                                                                        \
  Row rows[ROWS];                                                                                  \
  EACH(r, ROWS) {                                                                                  \
    const uint set = a.activation ? r % 2 : item.set;                                              \
    const uint row = min(item.first_row + (a.activation ? r / 2 : r), item.rows - 1);              \
    locate_row(rows[r], a.w, from_set(set, data, data2, data3),                                    \
               from_set(set, scales, scales2, scales3), from_set(set, biases, biases2, biases3),   \
               levels, long(expert) * a.expert_step + row);                                        \
  }                                                                                                \
  multiply_rows<ROWS, VECTORS>(a, item, rows, x, order, addend, from_set(item.set, y, y2, y3),     \
                               id % LANES)

kernel void matvec(MATVEC_OPERANDS, THREAD_IDS) { MATVEC_BODY(MATVEC_ROWS, 1); }

// With expert ids, the slots are sorted, so that a simdgroup's all have the same expert.
kernel void matvec_batch(MATVEC_OPERANDS, THREAD_IDS) { MATVEC_BODY(BATCH_ROWS, BATCH_VECTORS); }
