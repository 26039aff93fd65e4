// RMS norm, alone or fused with the residual add around it.
//
//   for each row:                    one threadgroup
//     y = norm(x) + addend           either half may be left out
//     next_y = next_norm(y)          if there is one

enum { MAX_SIMDGROUPS = 32 };
enum { NO_NORM, PLAIN_NORM, WEIGHTED_NORM };

// The sum, or the maximum, of values that are not negative. Every thread must call it.
inline float threadgroup_reduce(float value, bool is_max, threadgroup float *partial, uint tid,
                                uint threads) {
  value = is_max ? simdgroup_max(value) : simdgroup_sum(value);
  if (threads == LANES)
    return value;
  threadgroup_barrier(mem_flags::mem_threadgroup); // others may still be reading the last result
  if (tid % LANES == 0)
    partial[tid / LANES] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = 0;
  for (uint i = tid % LANES; i < threads / LANES; i += LANES)
    value = is_max ? fmax(value, partial[i]) : value + partial[i];
  return is_max ? simdgroup_max(value) : simdgroup_sum(value);
}

// One row, with an optional bias, and the norm that is applied to their sum.
struct NormedRow {
  device const float *x;
  device const float *bias;
  device const float *weight;
  bool has_bias;
  uint norm;
  float divisor, factor; // from `measure`
};

inline float input_at(thread const NormedRow &row, uint i) {
  return row.has_bias ? row.x[i] + row.bias[i] : row.x[i];
}

inline float normed_at(thread const NormedRow &row, uint i) {
  if (row.norm == NO_NORM)
    return input_at(row, i);
  return input_at(row, i) / row.divisor * row.factor *
         (row.norm == WEIGHTED_NORM ? row.weight[i] : 1);
}

// It divides by the largest magnitude first, so that the squares can neither overflow nor all
// underflow.
inline void measure(thread NormedRow &row, uint cols, float sqrt_eps, threadgroup float *partial,
                    uint tid, uint threads) {
  if (row.norm == NO_NORM)
    return;
  float max_abs = sqrt_eps, squares = 0;
  for (uint i = tid; i < cols; i += threads)
    max_abs = fmax(max_abs, fabs(input_at(row, i)));
  max_abs = threadgroup_reduce(max_abs, true, partial, tid, threads);
  row.divisor = max_abs > 0 ? max_abs : 1;
  for (uint i = tid; i < cols; i += threads) {
    const float value = input_at(row, i) / row.divisor;
    squares += value * value;
  }
  const float scaled_eps = sqrt_eps / row.divisor;
  squares = threadgroup_reduce(squares, false, partial, tid, threads);
  const float mean = squares / float(cols) + scaled_eps * scaled_eps;
  row.factor = mean == 0 ? 0 : 1 / sqrt(mean);
}

struct NormArguments {
  uint items, cols, norm, next_norm;
  uint addend_rows; // 0, 1, or one for each row of x
  float sqrt_eps, next_sqrt_eps;
};

kernel void rms_norm(constant NormArguments &a [[buffer(0)]], device const float *x [[buffer(1)]],
                     device const float *weight [[buffer(2)]],
                     device const float *addend [[buffer(3)]],
                     device const float *next_weight [[buffer(4)]], device float *y [[buffer(5)]],
                     device float *next_y [[buffer(6)]], THREAD_IDS) {
  threadgroup float partial[MAX_SIMDGROUPS];
  const ulong first = ulong(id / threads) * a.cols;
  NormedRow row;
  row.x = row.bias = x + first;
  row.has_bias = false;
  row.weight = weight;
  row.norm = a.norm;
  measure(row, a.cols, a.sqrt_eps, partial, tid, threads);
  addend += a.addend_rows > 1 ? first : 0;
  for (uint i = tid; i < a.cols; i += threads) {
    const float value = normed_at(row, i);
    y[first + i] = a.addend_rows ? value + addend[i] : value;
  }
  if (a.next_norm == NO_NORM)
    return;
  row.x = y + first; // a thread reads only the elements that it wrote, so no barrier is needed
  row.weight = next_weight;
  row.norm = a.next_norm;
  measure(row, a.cols, a.next_sqrt_eps, partial, tid, threads);
  for (uint i = tid; i < a.cols; i += threads)
    next_y[first + i] = normed_at(row, i);
}
