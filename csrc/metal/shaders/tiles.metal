// Matrix products for large batches, with simdgroup matrix instructions.
//
//   for each tile of 32 vectors x 64 outputs:     one threadgroup of four simdgroups
//     for each 32 steps along the reduction axis (the "depth"):
//       copy the activations, and decode the weights, into threadgroup memory
//       accumulate their product as 8 x 8 matrices
//
// Threadgroup memory holds floats, since halves would overflow on large activations.

enum { TILE_VECTORS = 32, TILE_OUTPUTS = 64, TILE_DEPTH = 32, TILE_THREADS = 128 };

// For x @ w.T: each thread decodes one piece into tile[depth][output].
inline void decode_for_matvec(constant Matrix &w, device const uchar *data,
                              device const uchar *scales, device const uchar *biases,
                              uint first_row, uint first_col, uint tid, threadgroup float *tile) {
  const uint output = tid % TILE_OUTPUTS, depth = tid / TILE_OUTPUTS * 16;
  Row row;
  locate_row(row, w, data, scales, biases, min(first_row + output, w.rows - 1));
  EACH(i, 4) {
    float4 values = float4(0.0f);
    if (first_col + depth < w.cols)
      values = FORMAT::decode(row, (first_col + depth) / 16, i);
    EACH(k, 4) {
      tile[(depth + 4 * i + k) * TILE_OUTPUTS + output] = values[k];
    }
  }
}

// For x @ w, where the depth runs down the rows. With `skips_zeros`, a row is not read if all the
// tile's vectors multiply it by zero.
inline void decode_for_vecmat(constant ProductArguments &a, device const uchar *data,
                              device const uchar *scales, device const uchar *biases,
                              uint first_row, uint first_col, uint tid,
                              threadgroup const float *inputs, threadgroup float *tile) {
  const uint depth = tid / 4, output = tid % 4 * 16;
  bool is_needed = !a.skips_zeros;
  for (uint v = 0; v < TILE_VECTORS && !is_needed; v++)
    is_needed = inputs[v * TILE_DEPTH + depth] != 0;
  is_needed = is_needed && first_row + depth < a.w.rows && first_col + output < a.w.cols;
  Row row;
  locate_row(row, a.w, data, scales, biases, min(first_row + depth, a.w.rows - 1));
  EACH(i, 4) {
    float4 values = float4(0.0f);
    if (is_needed)
      values = FORMAT::decode(row, (first_col + output) / 16, i);
    EACH(k, 4) {
      tile[depth * TILE_OUTPUTS + output + 4 * i + k] = values[k];
    }
  }
}

// y = x @ w if `is_vecmat`, else x @ w.T. Each simdgroup computes 16 vectors x 32 outputs.
inline void multiply_tiles(bool is_vecmat, constant ProductArguments &a, device const uchar *data,
                           device const uchar *scales, device const uchar *biases,
                           device const float *x, device float *y, uint id,
                           threadgroup float *inputs, threadgroup float *tile) {
  const uint tile_index = id / TILE_THREADS, tid = id % TILE_THREADS, simdgroup = tid / LANES;
  const uint outputs = is_vecmat ? a.w.cols : a.w.rows, depths = is_vecmat ? a.w.rows : a.w.cols;
  const uint x_stride = is_vecmat ? a.w.total_rows : depths;
  const uint y_stride = is_vecmat ? outputs : a.w.total_rows;
  // Consecutive threadgroups read the same weights, which are then likely to be in cache.
  const uint vector_tiles = ceil_div(a.vectors, TILE_VECTORS);
  const uint first_vector = tile_index % vector_tiles * TILE_VECTORS,
             first_output = tile_index / vector_tiles * TILE_OUTPUTS;
  const uint vector_offset = simdgroup / 2 * 16, output_offset = simdgroup % 2 * 32;

  simdgroup_float8x8 sums[2][4];
  EACH(v, 2)
    EACH(o, 4) {
      sums[v][o] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  for (uint first = 0; first < depths; first += TILE_DEPTH) {
    for (uint i = tid; i < TILE_VECTORS * TILE_DEPTH; i += TILE_THREADS) {
      uint v = first_vector + i / TILE_DEPTH, depth = first + i % TILE_DEPTH;
      inputs[i] = v < a.vectors && depth < depths ? x[ulong(v) * x_stride + depth] : 0;
    }
    if (is_vecmat) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      decode_for_vecmat(a, data, scales, biases, first, first_output, tid, inputs, tile);
    } else {
      decode_for_matvec(a.w, data, scales, biases, first_output, first, tid, tile);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint depth = 0; depth < TILE_DEPTH; depth += 8) {
      simdgroup_float8x8 left[2], right;
      EACH(v, 2) {
        simdgroup_load(left[v], inputs + (vector_offset + 8 * v) * TILE_DEPTH + depth, TILE_DEPTH);
      }
      EACH(o, 4) {
        simdgroup_load(right, tile + depth * TILE_OUTPUTS + output_offset + 8 * o, TILE_OUTPUTS);
        EACH(v, 2) {
          simdgroup_multiply_accumulate(sums[v][o], left[v], right, sums[v][o]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // The results go through threadgroup memory, since a matrix store cannot stop at the edge of y.
  EACH(v, 2)
    EACH(o, 4) {
      simdgroup_store(sums[v][o],
                      tile + (vector_offset + 8 * v) * TILE_OUTPUTS + output_offset + 8 * o,
                      TILE_OUTPUTS);
    }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = tid; i < TILE_VECTORS * TILE_OUTPUTS; i += TILE_THREADS) {
    uint v = first_vector + i / TILE_OUTPUTS, output = first_output + i % TILE_OUTPUTS;
    if (v < a.vectors && output < outputs)
      y[ulong(v) * y_stride + output] = tile[i];
  }
}

kernel void matvec_tiled(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                         device const float *x [[buffer(4)]], device float *y [[buffer(5)]],
                         uint id [[thread_position_in_grid]]) {
  threadgroup float inputs[TILE_VECTORS * TILE_DEPTH];
  threadgroup float tile[TILE_DEPTH * TILE_OUTPUTS];
  multiply_tiles(false, a, data, scales, biases, x, y, id, inputs, tile);
}

kernel void vecmat_tiled(constant ProductArguments &a [[buffer(0)]], MATRIX_OPERANDS,
                         device const float *x [[buffer(4)]], device float *y [[buffer(5)]],
                         uint id [[thread_position_in_grid]]) {
  threadgroup float inputs[TILE_VECTORS * TILE_DEPTH];
  threadgroup float tile[TILE_DEPTH * TILE_OUTPUTS];
  multiply_tiles(true, a, data, scales, biases, x, y, id, inputs, tile);
}
