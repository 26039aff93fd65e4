// Products with many vectors. A threadgroup of four SIMD groups computes 32 vectors by 64 outputs:
// it decodes a 32-deep tile of weights into its memory, and multiplies 8 x 8 matrices from there.
// They hold floats, since halves would overflow on large activations.

enum { TILE_VECTORS = 32, TILE_OUTPUTS = 64, TILE_DEPTH = 32, TILE_THREADS = 128 };

// Each thread decodes one piece into tile[depth][output].
inline void decode_for_matvec(constant Matrix &w, device const uchar *data,
                              device const uchar *scales, device const uchar *biases,
                              uint first_row, uint first_col, uint worker,
                              threadgroup float *tile) {
  const uint output = worker % TILE_OUTPUTS, depth = worker / TILE_OUTPUTS * 16;
  Row row;
  open_row(row, w, data, scales, biases, min(first_row + output, w.rows - 1));
  EACH(i, 4) {
    float4 values = float4(0.0f);
    if (first_col + depth < w.cols)
      values = FORMAT::decode(row, (first_col + depth) / 16, i);
    EACH(k, 4) {
      tile[(depth + 4 * i + k) * TILE_OUTPUTS + output] = values[k];
    }
  }
}

// The same where the depth runs down the rows. One that these vectors all skip is not read.
inline void decode_for_vecmat(constant ProductArguments &a, device const uchar *data,
                              device const uchar *scales, device const uchar *biases,
                              uint first_row, uint first_col, uint worker,
                              threadgroup const float *inputs, threadgroup float *tile) {
  const uint depth = worker / 4, output = worker % 4 * 16;
  bool is_needed = !a.skips_zeros;
  for (uint v = 0; v < TILE_VECTORS && !is_needed; v++)
    is_needed = inputs[v * TILE_DEPTH + depth] != 0;
  is_needed = is_needed && first_row + depth < a.w.rows && first_col + output < a.w.cols;
  Row row;
  open_row(row, a.w, data, scales, biases, min(first_row + depth, a.w.rows - 1));
  EACH(i, 4) {
    float4 values = float4(0.0f);
    if (is_needed)
      values = FORMAT::decode(row, (first_col + output) / 16, i);
    EACH(k, 4) {
      tile[depth * TILE_OUTPUTS + output + 4 * i + k] = values[k];
    }
  }
}

// y = x @ w if `is_vecmat`, else x @ w.T. Each SIMD group has 16 vectors by 32 outputs.
inline void multiply_tiles(bool is_vecmat, constant ProductArguments &a, device const uchar *data,
                           device const uchar *scales, device const uchar *biases,
                           device const float *x, device float *y, uint id,
                           threadgroup float *inputs, threadgroup float *tile) {
  const uint group = id / TILE_THREADS, worker = id % TILE_THREADS, team = worker / LANES;
  const uint outputs = is_vecmat ? a.w.cols : a.w.rows, depths = is_vecmat ? a.w.rows : a.w.cols;
  const uint x_stride = is_vecmat ? a.w.all_rows : depths;
  const uint y_stride = is_vecmat ? outputs : a.w.all_rows;
  const uint across = ceil_div(a.vectors, TILE_VECTORS); // neighbours share their weights
  const uint first_vector = group % across * TILE_VECTORS,
             first_output = group / across * TILE_OUTPUTS;
  const uint own_vector = team / 2 * 16, own_output = team % 2 * 32;

  simdgroup_float8x8 sums[2][4];
  EACH(v, 2)
    EACH(o, 4) {
      sums[v][o] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  for (uint first = 0; first < depths; first += TILE_DEPTH) {
    for (uint i = worker; i < TILE_VECTORS * TILE_DEPTH; i += TILE_THREADS) {
      uint v = first_vector + i / TILE_DEPTH, depth = first + i % TILE_DEPTH;
      inputs[i] = v < a.vectors && depth < depths ? x[ulong(v) * x_stride + depth] : 0;
    }
    if (is_vecmat) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      decode_for_vecmat(a, data, scales, biases, first, first_output, worker, inputs, tile);
    } else {
      decode_for_matvec(a.w, data, scales, biases, first_output, first, worker, tile);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint depth = 0; depth < TILE_DEPTH; depth += 8) {
      simdgroup_float8x8 left[2], right;
      EACH(v, 2) {
        simdgroup_load(left[v], inputs + (own_vector + 8 * v) * TILE_DEPTH + depth, TILE_DEPTH);
      }
      EACH(o, 4) {
        simdgroup_load(right, tile + depth * TILE_OUTPUTS + own_output + 8 * o, TILE_OUTPUTS);
        EACH(v, 2) {
          simdgroup_multiply_accumulate(sums[v][o], left[v], right, sums[v][o]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  EACH(v, 2) // through the tile, since the edges of y take only part of a matrix
    EACH(o, 4) {
      simdgroup_store(sums[v][o], tile + (own_vector + 8 * v) * TILE_OUTPUTS + own_output + 8 * o,
                      TILE_OUTPUTS);
    }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = worker; i < TILE_VECTORS * TILE_OUTPUTS; i += TILE_THREADS) {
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
