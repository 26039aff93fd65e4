// Attention for a prompt, with simdgroup matrix instructions.
//
//   for each KV head and each 32 query rows:      one threadgroup of four simdgroups
//     for each 32 keys:
//       scores = queries @ keys.T
//       mask them, and update each row's maximum and denominator; four lanes share a row
//       sums = diag(rescale) @ sums + weights @ values
//
// Each simdgroup keeps the queries and sums of 8 rows in 8 x 8 matrices.

enum { TILE = 32, TILE_THREADS = 128, DIM_MATRICES = DIM / 8 };

// Copies 32 keys or values to tile[key][d], between barriers. In a matrix product, a NaN or an
// infinity would spread even to rows whose weight for it is zero. So it is replaced by zero, and
// nan_flags[4 * key + tid % 4] is set to NaN for the rows that do attend to it.
inline void load_tile(threadgroup float *tile, threadgroup float *nan_flags,
                      device const uchar *array, constant AttentionArguments &a, uint first,
                      uint end, uint kv_head, uint tid) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint key = tid / 4;
  bool is_finite = true;
  for (uint d = tid % 4; d < DIM; d += 4) {
    const float value = first + key < end ? load_cached(array, a, first + key, kv_head, d) : 0;
    tile[key * DIM + d] = isfinite(value) ? value : 0;
    is_finite = is_finite && isfinite(value);
  }
  nan_flags[tid] = is_finite ? 0 : NAN;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// NaN if the row attends to a key or value of this tile that was not finite, and otherwise 0.
inline float nan_if_attended(threadgroup const float *nan_flags, uint tid, uint first,
                             uint row_first, uint row_end) {
  float sum = 0;
  for (uint key = 0; key < TILE; key++)
    if (first + key >= row_first && first + key < row_end)
      sum += nan_flags[4 * key + tid % 4];
  return sum;
}

inline float row_max(float value) {
  value = fmax(value, simd_shuffle_xor(value, 1));
  return fmax(value, simd_shuffle_xor(value, 2));
}

inline float row_sum(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, 2);
}

kernel void attention_tiled(ATTENTION_OPERANDS, uint id [[thread_position_in_grid]]) {
  threadgroup float tile[TILE * DIM];
  threadgroup float scores[TILE * TILE];
  threadgroup float rescales[TILE * 8]; // a diagonal matrix for each simdgroup
  threadgroup float nan_flags[TILE_THREADS];
  const uint tile_index = id / TILE_THREADS, tid = id % TILE_THREADS,
             first_row = tile_index / a.kv_heads * TILE;
  const uint row = tid / 4, quarter = tid % 4, simdgroup_row = row / 8 * 8;
  QueryRows rows;
  locate_query_rows(rows, a, position, tile_index % a.kv_heads);
  const uint row_first = first_key(rows, a, first_row + row),
             row_end = end_key(rows, first_row + row);
  const uint end = end_key(rows, first_row + TILE - 1);
  const ulong head_start = head_index(rows, a, first_row + row) * a.dim;

  for (uint d = quarter; d < DIM; d += 4)
    tile[row * DIM + d] = d < a.dim ? q[head_start + d] * a.scale : 0;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_float8x8 queries[DIM_MATRICES], sums[DIM_MATRICES], left, right;
  EACH(i, DIM_MATRICES) {
    simdgroup_load(queries[i], tile + simdgroup_row * DIM + 8 * i, DIM);
    sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }

  float max_score = -INFINITY, denominator = 0; // this lane's quarter of the denominator
  // Tiles start at multiples of 32, so that a row's result does not depend on the other rows.
  for (uint first = first_key(rows, a, first_row) / TILE * TILE; first < end; first += TILE) {
    load_tile(tile, nan_flags, k + a.k_start, a, first, end, rows.kv_head, tid);
    denominator += nan_if_attended(nan_flags, tid, first, row_first, row_end);
    for (uint key = 0; key < TILE; key += 8) {
      left = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
      EACH(i, DIM_MATRICES) {
        simdgroup_load(right, tile + key * DIM + 8 * i, DIM, ulong2(0, 0), true);
        simdgroup_multiply_accumulate(left, queries[i], right, left);
      }
      simdgroup_store(left, scores + simdgroup_row * TILE + key, TILE);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    threadgroup float *lane_scores = scores + row * TILE + quarter * 8;
    float new_max = max_score;
    EACH(i, 8) {
      const uint key = first + quarter * 8 + i;
      lane_scores[i] = key >= row_first && key < row_end ? lane_scores[i] : -INFINITY;
      new_max = fmax(new_max, lane_scores[i]);
    }
    new_max = row_max(new_max);
    const float rescale = softmax_weight(max_score, new_max);
    max_score = new_max;
    denominator *= rescale;
    EACH(i, 8) {
      lane_scores[i] = softmax_weight(lane_scores[i], max_score);
      denominator += lane_scores[i];
    }
    EACH(i, 2) {
      rescales[row * 8 + 2 * quarter + i] =
          2 * quarter + i == row % 8 && isfinite(rescale) ? rescale : 0;
    }
    // A NaN is already in this row's denominator. Left in the sums, the product with the diagonal
    // matrix would spread it to other rows.
    EACH(i, 8) {
      lane_scores[i] = isfinite(lane_scores[i]) ? lane_scores[i] : 0;
    }

    load_tile(tile, nan_flags, v + a.v_start, a, first, end, rows.kv_head, tid);
    denominator += nan_if_attended(nan_flags, tid, first, row_first, row_end);
    simdgroup_load(left, rescales + simdgroup_row * 8, 8);
    EACH(i, DIM_MATRICES) {
      simdgroup_multiply(sums[i], left, sums[i]);
    }
    for (uint key = 0; key < TILE; key += 8) {
      simdgroup_load(left, scores + simdgroup_row * TILE + key, TILE);
      EACH(i, DIM_MATRICES) {
        simdgroup_load(right, tile + key * DIM + 8 * i, DIM);
        simdgroup_multiply_accumulate(sums[i], left, right, sums[i]);
      }
    }
  }

  threadgroup_barrier(mem_flags::mem_threadgroup);
  EACH(i, DIM_MATRICES) {
    simdgroup_store(sums[i], tile + simdgroup_row * DIM + 8 * i, DIM);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  denominator = row_sum(denominator);
  for (uint d = quarter; d < a.dim && first_row + row < rows.count; d += 4)
    y[head_start + d] = tile[row * DIM + d] / denominator;
}
