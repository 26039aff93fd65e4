// Attention for a prompt, with simdgroup matrix instructions.
//
//   for each KV head and each 32 query rows:      one threadgroup of four simdgroups
//     for each 32 keys:
//       scores = queries @ keys.T
//       mask them, and update each row's maximum and denominator; four lanes share a row
//       sums = diag(rescale) @ sums + weights @ values
//
// Each simdgroup keeps the queries and sums of 8 rows in 8 x 8 matrices. A head of more than 128
// dimensions would fit neither there nor in threadgroup memory, so it is taken in four chunks, and
// its queries are loaded again for each tile of keys.

enum {
  TILE = 32,
  TILE_THREADS = 128,
  CHUNKS = DIM > 128 ? 4 : 1,
  CHUNK = DIM / CHUNKS, // dimensions
  CHUNK_MATRICES = CHUNK / 8,
};

// Loads a chunk of a simdgroup's queries. They pass through `tile`, since rows have no one stride.
inline void load_queries(thread simdgroup_float8x8 *queries, threadgroup float *tile,
                         device const float *query, constant AttentionArguments &a, uint chunk,
                         uint tid) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = tid % 4, d = chunk * CHUNK + i; i < CHUNK; i += 4, d += 4)
    tile[tid / 4 * CHUNK + i] = d < a.dim ? query[d] * a.scale : 0;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  EACH(i, CHUNK_MATRICES) {
    simdgroup_load(queries[i], tile + tid / LANES * 8 * CHUNK + 8 * i, CHUNK);
  }
}

// Copies a chunk of 32 keys or values to tile[key][d], between barriers. In a matrix product, a NaN
// or an infinity would spread even to rows whose weight for it is zero. So it is replaced by zero,
// and nan_flags[4 * key + tid % 4] is set to NaN for the rows that do attend to it.
inline void load_tile(threadgroup float *tile, threadgroup float *nan_flags,
                      device const uchar *array, constant AttentionArguments &a, uint first,
                      uint end, uint kv_head, uint chunk, uint tid) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint key = tid / 4;
  bool is_finite = true;
  for (uint d = tid % 4; d < CHUNK; d += 4) {
    const float value =
        first + key < end ? load_cached(array, a, first + key, kv_head, chunk * CHUNK + d) : 0;
    tile[key * CHUNK + d] = isfinite(value) ? value : 0;
    is_finite = is_finite && isfinite(value);
  }
  if (chunk == 0 || !is_finite)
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
  threadgroup float tile[TILE * CHUNK];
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

  simdgroup_float8x8 queries[CHUNK_MATRICES], sums[DIM / 8], products[TILE / 8], left, right;
  if (CHUNKS == 1)
    load_queries(queries, tile, q + head_start, a, 0, tid);
  EACH(i, DIM / 8) {
    sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }

  float max_score = -INFINITY, denominator = 0; // this lane's quarter of the denominator
  // Tiles start at multiples of 32, so that a row's result does not depend on the other rows.
  for (uint first = first_key(rows, a, first_row) / TILE * TILE; first < end; first += TILE) {
    EACH(j, TILE / 8) {
      products[j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
    for (uint chunk = 0; chunk < CHUNKS; chunk++) {
      if (CHUNKS > 1)
        load_queries(queries, tile, q + head_start, a, chunk, tid);
      load_tile(tile, nan_flags, k + a.k_start, a, first, end, rows.kv_head, chunk, tid);
      EACH(j, TILE / 8) {
        EACH(i, CHUNK_MATRICES) {
          simdgroup_load(right, tile + 8 * j * CHUNK + 8 * i, CHUNK, ulong2(0, 0), true);
          simdgroup_multiply_accumulate(products[j], queries[i], right, products[j]);
        }
      }
    }
    denominator += nan_if_attended(nan_flags, tid, first, row_first, row_end);
    EACH(j, TILE / 8) {
      simdgroup_store(products[j], scores + simdgroup_row * TILE + 8 * j, TILE);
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

    EACH(chunk, CHUNKS) {
      thread simdgroup_float8x8 *chunk_sums = sums + chunk * CHUNK_MATRICES;
      load_tile(tile, nan_flags, v + a.v_start, a, first, end, rows.kv_head, chunk, tid);
      simdgroup_load(left, rescales + simdgroup_row * 8, 8);
      EACH(i, CHUNK_MATRICES) {
        simdgroup_multiply(chunk_sums[i], left, chunk_sums[i]);
      }
      for (uint key = 0; key < TILE; key += 8) {
        simdgroup_load(left, scores + simdgroup_row * TILE + key, TILE);
        EACH(i, CHUNK_MATRICES) {
          simdgroup_load(right, tile + key * CHUNK + 8 * i, CHUNK);
          simdgroup_multiply_accumulate(chunk_sums[i], left, right, chunk_sums[i]);
        }
      }
    }
    denominator += nan_if_attended(nan_flags, tid, first, row_first, row_end);
  }

  denominator = row_sum(denominator);
  if (a.has_sinks)
    denominator += softmax_weight(sinks[head_start / a.dim % a.heads], max_score);
  EACH(chunk, CHUNKS) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    EACH(i, CHUNK_MATRICES) {
      simdgroup_store(sums[chunk * CHUNK_MATRICES + i], tile + simdgroup_row * CHUNK + 8 * i,
                      CHUNK);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = quarter, d = chunk * CHUNK + i; i < CHUNK; i += 4, d += 4)
      if (d < a.dim && first_row + row < rows.count)
        y[head_start + d] = tile[row * CHUNK + i] / denominator;
  }
}
