// Matrix products for large batches, with simdgroup matrix instructions.
//
//   for each tile of TILE_VECTORS x TILE_OUTPUTS:     one threadgroup of 2 x 2 simdgroups
//     for each 32 steps along the reduction axis (the "depth"):
//       copy the activations, and decode the weights, into threadgroup memory, four at a time
//       accumulate their product as 8 x 8 matrices
//
// With expert ids, the slots are sorted, so that a tile's all have the same expert.
#include "half_tiles.metal"

enum {
  TILE_DEPTH = 32,
  TILE_THREADS = 128,
  // The quads in a row of threadgroup memory. One more than it needs avoids bank conflicts.
  DEPTH_QUADS = TILE_DEPTH / 4 + 1,
  OUTPUT_QUADS = TILE_OUTPUTS / 4 + 1,
  // Each simdgroup's results, in 8 x 8 matrices.
  VECTOR_MATRICES = TILE_VECTORS / 16,
  OUTPUT_MATRICES = TILE_OUTPUTS / 16,
  TILE_PIECES = TILE_OUTPUTS * TILE_DEPTH / 16,
  THREAD_PIECES = (TILE_PIECES + TILE_THREADS - 1) / TILE_THREADS,
  FACTORS = TILE_VECTORS + TILE_OUTPUTS,
};

// Whether any of the tile's vectors has something other than zero at this depth.
inline bool is_depth_used(threadgroup const Quad *inputs, uint depth) {
  for (uint v = 0; v < TILE_VECTORS; v++)
    if (inputs[v * DEPTH_QUADS + depth / 4][depth % 4] != 0)
      return true;
  return false;
}

// Decodes a block of the weights into `tile`, row by row as they are stored. Each thread takes a
// piece at a time. With `skips_zeros`, a row is not read if the tile multiplies it only by zeros.
template <bool IS_VECMAT>
void decode_tile(constant ProductArguments &a, thread const Row &top_row, uint first_row,
                 uint first_col, uint tid, threadgroup const Quad *inputs, threadgroup Quad *tile,
                 thread Range *ranges) {
  const uint pieces = (IS_VECMAT ? TILE_OUTPUTS : uint(TILE_DEPTH)) / 16;
  EACH(turn, THREAD_PIECES) {
    const uint i = turn * TILE_THREADS + tid;
    if (i >= TILE_PIECES)
      continue;
    const uint r = i / pieces, piece = first_col / 16 + i % pieces;
    const bool is_read = first_row + r < a.w.rows && 16 * piece < a.w.cols &&
                         (!IS_VECMAT || !a.skips_zeros || is_depth_used(inputs, r));
    Row row;
    locate_row_below(row, a.w, top_row, min(first_row + r, a.w.rows - 1));
    threadgroup Quad *to = tile + r * (4 * pieces + 1) + i % pieces * 4;
    EACH(quad, 4) {
      to[quad] = to_tile(is_read ? FORMAT::decode(row, piece, quad) : float4(0.0f), ranges[turn]);
    }
  }
}

// Adds the product of a simdgroup's vectors and outputs, from `vector` and `output` on.
template <bool IS_VECMAT>
void accumulate(thread simdgroup_float8x8 *sums, threadgroup const Element *inputs, uint vector,
                threadgroup const Element *tile, uint output) {
  const uint stride = 4 * DEPTH_QUADS, wide_stride = 4 * OUTPUT_QUADS;
  EACH(step, TILE_DEPTH / 8) {
    simdgroup_matrix<Element, 8, 8> left[VECTOR_MATRICES], right;
    EACH(v, VECTOR_MATRICES) {
      simdgroup_load(left[v], inputs + (vector + 8 * v) * stride + 8 * step, stride);
    }
    EACH(o, OUTPUT_MATRICES) {
      if (IS_VECMAT)
        simdgroup_load(right, tile + 8 * step * wide_stride + output + 8 * o, wide_stride);
      else
        simdgroup_load(right, tile + (output + 8 * o) * stride + 8 * step, stride, ulong2(0, 0),
                       true);
      EACH(v, VECTOR_MATRICES) {
        const uint at = v * OUTPUT_MATRICES + o;
        simdgroup_multiply_accumulate(sums[at], left[v], right, sums[at]);
      }
    }
  }
}

// Chooses the factors of half tiles, and lists them: the vectors', and then the rows'. Returns
// whether any is not 1.
inline bool choose_factors(thread Range *x_ranges, thread Range *w_ranges,
                           threadgroup float *factors, uint tid) {
  EACH(i, VECTOR_MATRICES) {
    choose_factor(x_ranges[i], 8);
    if (tid % 8 == 0)
      factors[16 * i + tid / 8] = x_ranges[i].factor;
  }
  EACH(turn, THREAD_PIECES) {
    choose_factor(w_ranges[turn], 2);
    if (tid % 2 == 0 && turn * TILE_THREADS + tid < TILE_PIECES)
      factors[TILE_VECTORS + (turn * TILE_THREADS + tid) / 2] = w_ranges[turn].factor;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float found = 0;
  for (uint i = tid % LANES; i < FACTORS; i += LANES)
    found = factors[i] == 1 ? found : 1;
  return simd_max(found) != 0;
}

// Stores a simdgroup's results, from `place` in the batch and column `output` on. A matrix store
// can neither stop at the edge of y nor scatter rows nor undo factors, so such results go through
// `staging`.
inline void store_results(constant ProductArguments &a, thread simdgroup_float8x8 *sums,
                          device const uint *order, uint place, uint output, uint outputs,
                          device float *y, uint stride, threadgroup float *staging,
                          threadgroup const float *factors, bool has_factors, uint lane) {
  const uint width = 8 * OUTPUT_MATRICES;
  EACH(v, VECTOR_MATRICES) {
    const uint first = place + 8 * v;
    if (!a.has_ids && !has_factors && first + 8 <= a.vectors && output + width <= outputs) {
      EACH(o, OUTPUT_MATRICES) {
        simdgroup_store(sums[v * OUTPUT_MATRICES + o], y + ulong(first) * stride + output + 8 * o,
                        stride);
      }
      continue;
    }
    EACH(o, OUTPUT_MATRICES) {
      simdgroup_store(sums[v * OUTPUT_MATRICES + o], staging + 8 * o, width);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = lane; i < 8 * width; i += LANES) {
      const uint slot = slot_at(a, order, a.has_ids != 0, first + i / width),
                 col = output + i % width;
      if (slot != NO_SLOT && col < outputs)
        y[ulong(slot) * stride + col] =
            !has_factors ? staging[i]
                         : without_factors(staging[i], factors[(first + i / width) % TILE_VECTORS],
                                           factors[TILE_VECTORS + col % TILE_OUTPUTS]);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// y = x @ w if IS_VECMAT, else x @ w.T. `matrix` is the first row of the first expert.
template <bool IS_VECMAT>
void multiply_tiles(constant ProductArguments &a, thread const Row &matrix, device const float *x,
                    device const uint *ids, device float *y, device const uint *order, uint id,
                    threadgroup Quad *inputs, threadgroup Quad *tile, threadgroup float *factors) {
  const uint tile_index = id / TILE_THREADS, tid = id % TILE_THREADS, simdgroup = tid / LANES;
  const uint outputs = IS_VECMAT ? a.w.cols : a.w.rows, depths = IS_VECMAT ? a.w.rows : a.w.cols;
  // Consecutive threadgroups read the same weights, which are then likely to be in cache.
  const uint vector_tiles = a.items / ceil_div(outputs, TILE_OUTPUTS);
  const uint first_place = tile_index % vector_tiles * TILE_VECTORS,
             first_output = tile_index / vector_tiles * TILE_OUTPUTS;
  const uint first_slot = slot_at(a, order, a.has_ids != 0, first_place);
  const uint expert = expert_of(a, ids, first_slot);
  if (expert >= a.w.id_count)
    return;
  Row top_row;
  locate_row_below(top_row, a.w, matrix, long(expert) * a.expert_step);

  // A thread loads four activations of every 16th vector. An unused place repeats the first.
  device const float *vectors[VECTOR_MATRICES];
  EACH(i, VECTOR_MATRICES) {
    const uint slot = slot_at(a, order, a.has_ids != 0, first_place + 16 * i + tid / 8);
    const uint vector = (slot == NO_SLOT ? first_slot : slot) / a.slots_per_vector;
    vectors[i] = x + ulong(vector) * (IS_VECMAT ? a.w.total_rows : a.w.cols);
  }
  const uint vector = simdgroup / 2 * (TILE_VECTORS / 2),
             output = simdgroup % 2 * (TILE_OUTPUTS / 2);
  simdgroup_float8x8 sums[VECTOR_MATRICES * OUTPUT_MATRICES];
  Range ranges[VECTOR_MATRICES + THREAD_PIECES];
  thread Range *x_ranges = ranges;
  thread Range *w_ranges = ranges + VECTOR_MATRICES;
  EACH(i, VECTOR_MATRICES + THREAD_PIECES) {
    ranges[i].factor = 1;
    ranges[i].largest = 0;
  }
  bool has_factors = false;
  for (;; has_factors = true) {
    EACH(i, VECTOR_MATRICES * OUTPUT_MATRICES) {
      sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
    for (uint first = 0; first < depths; first += TILE_DEPTH) {
      EACH(i, VECTOR_MATRICES) {
        inputs[(16 * i + tid / 8) * DEPTH_QUADS + tid % 8] =
            to_tile(load_padded(vectors[i], first + tid % 8 * 4, depths), x_ranges[i]);
      }
      if (IS_VECMAT)
        threadgroup_barrier(mem_flags::mem_threadgroup);
      decode_tile<IS_VECMAT>(a, top_row, IS_VECMAT ? first : first_output,
                             IS_VECMAT ? first_output : first, tid, inputs, tile, w_ranges);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      accumulate<IS_VECMAT>(sums, (threadgroup const Element *)inputs, vector,
                            (threadgroup const Element *)tile, output);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    if (!HALF_TILES || has_factors || !choose_factors(x_ranges, w_ranges, factors, tid))
      break;
  }
  store_results(a, sums, order, first_place + vector, first_output + output, outputs, y,
                IS_VECMAT ? outputs : a.w.total_rows,
                (threadgroup float *)tile + simdgroup * 4 * TILE_OUTPUTS, factors, has_factors,
                tid % LANES);
}

#define TILED_BODY(IS_VECMAT)                                                                      \
  threadgroup Quad inputs[TILE_VECTORS * DEPTH_QUADS];                                             \
  threadgroup Quad tile[TILE_OUTPUTS * DEPTH_QUADS];                                               \
  threadgroup float factors[FACTORS];                                                              \
  SHARE_LEVELS;                                                                                    \
  Row matrix;                                                                                      \
  locate_row(matrix, a.w, data, scales, biases, levels, 0);                                        \
  multiply_tiles<IS_VECMAT>(a, matrix, x, ids, y, order, id, inputs, tile, factors)

kernel void matvec_tiled(PRODUCT_OPERANDS, THREAD_IDS) { TILED_BODY(false); }

#if !HALF_TILES
kernel void vecmat_tiled(PRODUCT_OPERANDS, THREAD_IDS) { TILED_BODY(true); }
#endif
