// The kernels that choose experts and mix their outputs: softmax, top_k and weighted_sum.

struct SoftmaxArguments {
  uint items, cols;
  float factor;
};

// One simdgroup computes one row. The maximum is subtracted before the factor is applied, so that
// the product cannot overflow.
kernel void softmax(constant SoftmaxArguments &a [[buffer(0)]], device const float *x [[buffer(1)]],
                    device float *y [[buffer(2)]], uint id [[thread_position_in_grid]]) {
  const uint row = id / LANES, lane = id % LANES;
  if (row >= a.items)
    return;
  x += ulong(row) * a.cols;
  y += ulong(row) * a.cols;
  const float direction = a.factor < 0 ? -1 : 1;
  float peak = -INFINITY, total = 0;
  for (uint i = lane; i < a.cols; i += LANES)
    peak = fmax(peak, x[i] * direction);
  peak = simdgroup_max(peak) * direction;
  for (uint i = lane; i < a.cols; i += LANES)
    total += exp((x[i] - peak) * a.factor);
  total = simdgroup_sum(total);
  for (uint i = lane; i < a.cols; i += LANES)
    y[i] = exp((x[i] - peak) * a.factor) / total;
}

struct TopKArguments {
  uint items, cols, k, width, is_first;
};

// Larger for a larger value. The two zeros are equal, and a NaN is the largest.
inline uint order_of(uint bits) {
  const uint zero = 0x80000000u, size = bits & ~zero;
  return size > 0x7f800000u ? 0xffffffffu : bits >= zero ? zero - size : zero + size;
}

inline bool comes_before(device const uint *x, uint left, uint right) {
  const uint l = order_of(x[left]), r = order_of(x[right]);
  return l > r || (l == r && left < right);
}

// One pass of the merge sort that _backends/gpu/rows.py describes. One thread ranks one element.
kernel void top_k(constant TopKArguments &a [[buffer(0)]], device const uint *x [[buffer(1)]],
                  device const uint *runs [[buffer(2)]], device uint *merged [[buffer(3)]],
                  device uint *values [[buffer(4)]], device uint *indices [[buffer(5)]],
                  uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const uint col = i % a.cols, row_start = i - col, start = col / a.width * a.width;
  x += row_start;
  uint index = col, rank = 0;
  if (a.is_first) {
    for (uint other = start; other < min(start + a.width, a.cols); other++)
      rank += comes_before(x, other, index);
  } else {
    const uint run_width = a.width / 2, other = (col / run_width ^ 1) * run_width;
    rank = col % run_width;
    if (rank >= a.k)
      return;
    index = runs[i];
    uint low = 0, high = other < a.cols ? min(min(a.k, run_width), a.cols - other) : 0;
    while (low < high) {
      const uint middle = (low + high) / 2;
      if (comes_before(x, runs[row_start + other + middle], index))
        low = middle + 1;
      else
        high = middle;
    }
    rank += low;
  }
  if (rank >= a.k)
    return;
  if (a.width < a.cols) {
    merged[row_start + start + rank] = index;
    return;
  }
  const uint to = i / a.cols * a.k + rank;
  values[to] = x[index];
  indices[2 * to] = index; // an int64
  indices[2 * to + 1] = 0;
}

struct WeightedSumArguments {
  uint items, terms, cols;
};

// One thread computes one element of y.
kernel void weighted_sum(constant WeightedSumArguments &a [[buffer(0)]],
                         device const float *x [[buffer(1)]],
                         device const float *weights [[buffer(2)]], device float *y [[buffer(3)]],
                         uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const ulong first = ulong(i / a.cols) * a.terms;
  float sum = 0;
  for (ulong term = first; term < first + a.terms; term++)
    sum = fma(x[term * a.cols + i % a.cols], weights[term], sum);
  y[i] = sum;
}
