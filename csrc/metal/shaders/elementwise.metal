// The kernels that read no weight matrix: activation functions, RMS norm, RoPE and conversions.
#include "common.metal"
#include "routing.metal"

#include "gated.metal"
#include "norm.metal"
#include "rope.metal"

#include "heads.metal"

struct GegluArguments {
  uint items, activation;
};

kernel void geglu(constant GegluArguments &a [[buffer(0)]], device const float *gate [[buffer(1)]],
                  device const float *up [[buffer(2)]], device float *y [[buffer(3)]],
                  uint i [[thread_position_in_grid]]) {
  if (i < a.items)
    y[i] = gated(a.activation, gate[i], up[i]);
}

struct CombineArguments {
  uint items, multiplies, axes;
  uint left_broadcast, right_broadcast; // bit n is set if the operand is broadcast along axis n
  uint shape[20];                       // of y, last axis first
};

// The element of an operand that element `i` of y uses.
inline uint broadcast_index(constant CombineArguments &a, uint broadcast, uint i) {
  if (broadcast == 0)
    return i;
  uint index = 0;
  for (uint axis = 0, stride = 1; axis < a.axes; i /= a.shape[axis++])
    if ((broadcast >> axis & 1) == 0) {
      index += i % a.shape[axis] * stride;
      stride *= a.shape[axis];
    }
  return index;
}

// Adds or multiplies two arrays, with broadcasting. One thread computes one element of y.
kernel void combine(constant CombineArguments &a [[buffer(0)]],
                    device const float *left [[buffer(1)]], device const float *right [[buffer(2)]],
                    device float *y [[buffer(3)]], uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const float l = left[broadcast_index(a, a.left_broadcast, i)];
  const float r = right[broadcast_index(a, a.right_broadcast, i)];
  y[i] = a.multiplies ? l * r : l + r;
}

struct GatherArguments {
  uint items, x_cols, y_cols;
};

// y[r][j] = x[r][columns[j]], or 0 if that is outside the row. One thread copies one element.
kernel void gather_columns(constant GatherArguments &a [[buffer(0)]],
                           device const uint *x [[buffer(1)]],
                           device const uint *columns [[buffer(2)]], device uint *y [[buffer(3)]],
                           uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const uint column = columns[i % a.y_cols];
  y[i] = column < a.x_cols ? x[ulong(i / a.y_cols) * a.x_cols + column] : 0;
}

struct ScaleArguments {
  uint items;
  float factor;
};

kernel void scale(constant ScaleArguments &a [[buffer(0)]], device const float *x [[buffer(1)]],
                  device float *y [[buffer(2)]], uint i [[thread_position_in_grid]]) {
  if (i < a.items)
    y[i] = x[i] * a.factor;
}

struct SumArguments {
  uint items, parts;
};

// Adds up the partial sums of a split reduction, which are (parts, items).
kernel void sum_parts(constant SumArguments &a [[buffer(0)]],
                      device const float *parts [[buffer(1)]], device float *y [[buffer(2)]],
                      uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  float sum = 0;
  for (uint part = 0; part < a.parts; part++)
    sum += parts[ulong(part) * a.items + i];
  y[i] = sum;
}

struct SortArguments {
  uint items, slots, run, is_sparse;
};

enum { MAX_SORT_THREADS = 256 };

// Sorts the slots of a product by expert. `order` consists of runs of `run` places, and each run
// holds slots of one expert and then NO_SLOT. One threadgroup places the slots of one expert.
//
// Expert e starts at run e + (the slots of earlier experts) / run. That leaves room for all its
// slots, and needs no other threadgroup's result. With `is_sparse`, there are so many experts
// that it is shorter to reserve a run for each slot.
kernel void sort_slots(constant SortArguments &a [[buffer(0)]],
                       device const uint *ids [[buffer(1)]], device uint *order [[buffer(2)]],
                       THREAD_IDS) {
  threadgroup uint earlier_counts[MAX_SORT_THREADS], own_counts[MAX_SORT_THREADS];
  const uint expert = id / threads, share = ceil_div(a.slots, threads);
  const uint begin = min(tid * share, a.slots), end = min(begin + share, a.slots);
  uint earlier = 0, own = 0, place = 0;
  for (uint slot = begin; slot < end; slot++) {
    earlier += load_index(ids, slot) < expert;
    own += load_index(ids, slot) == expert;
  }
  earlier_counts[tid] = earlier;
  own_counts[tid] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  earlier = own = 0;
  for (uint i = 0; i < threads; i++) {
    place = i == tid ? own : place;
    earlier += earlier_counts[i];
    own += own_counts[i];
  }
  order += (a.is_sparse ? earlier : expert + earlier / a.run) * a.run;
  for (uint slot = begin; slot < end; slot++)
    if (load_index(ids, slot) == expert)
      order[place++] = slot;
  const uint runs = a.is_sparse ? own : 1 + (earlier % a.run + own) / a.run;
  for (uint i = own + tid; i < runs * a.run; i += threads)
    order[i] = NO_SLOT;
}

struct Q8Arguments {
  uint items, values_start;
};

// Rounds 32 values to int8, and returns their scale. A NaN or an infinity makes that non-finite.
inline float round_group(device const float *x, device char *values) {
  uint max_abs = 0; // compared as integers, so that a NaN is the maximum
  EACH(i, 32) {
    max_abs = max(max_abs, as_type<uint>(x[i]) & 0x7fffffffu);
  }
  const float step = as_type<float>(max_abs) / 127;
  EACH(i, 32) {
    values[i] = isnormal(step) ? char(rint(x[i] / step)) : char(0);
  }
  return step;
}

// One thread quantizes one group of 32.
kernel void quantize_q8(constant Q8Arguments &a [[buffer(0)]], device const float *x [[buffer(1)]],
                        device char *values [[buffer(2)]], device float *scales [[buffer(3)]],
                        uint group [[thread_position_in_grid]]) {
  if (group < a.items)
    scales[group] = round_group(x + ulong(group) * 32, values + ulong(group) * 32 + a.values_start);
}

struct AppendArguments {
  uint items, y_start, has_position, position_stride, dim;
};

// Quantizes heads into a q8_0 cache. One thread takes one group of 32.
kernel void append_q8(constant AppendArguments &a [[buffer(0)]],
                      device const float *x [[buffer(1)]],
                      device const uint *position [[buffer(2)]], device char *y [[buffer(3)]],
                      uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const uint head = i / (a.dim / 32), group = i % (a.dim / 32);
  y += a.y_start + ulong(head) * q8_head_bytes(a.dim) +
       (a.has_position ? ulong(load_index(position, 0)) * a.position_stride : 0);
  ((device float *)(y + a.dim))[group] = round_group(x + ulong(i) * 32, y + group * 32);
}

kernel void dequantize_q8(constant Q8Arguments &a [[buffer(0)]],
                          device const char *values [[buffer(1)]],
                          device const float *scales [[buffer(2)]], device float *y [[buffer(3)]],
                          uint i [[thread_position_in_grid]]) {
  if (i < a.items)
    y[i] = float(values[ulong(i) + a.values_start]) * scales[i / 32];
}

struct ConcatenateArguments {
  uint items, cols, y_cols;
};

// Copies one input of a concatenation into its columns of y. One thread copies one element.
kernel void concatenate(constant ConcatenateArguments &a [[buffer(0)]],
                        device const uint *x [[buffer(1)]], device uint *y [[buffer(2)]],
                        uint i [[thread_position_in_grid]]) {
  if (i < a.items)
    y[ulong(i / a.cols) * a.y_cols + i % a.cols] = x[i];
}

struct CopyArguments {
  uint items, from_half, to_half, y_start;
  uint has_position, position_stride;
  long x_start; // the byte offset of the first element; negative strides reach below it
  uint shape[8];
  long strides[8];
};

// Gathers a strided array into a contiguous one, and converts its type. One thread copies one
// element. `shape` and `strides` list the last axis first, and unused axes have length 1.
kernel void copy(constant CopyArguments &a [[buffer(0)]], device const uchar *x [[buffer(1)]],
                 device const uint *position [[buffer(2)]], device uchar *y [[buffer(3)]],
                 device uint *overflowed [[buffer(4)]], uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  long from = 0;
  for (uint axis = 0, rest = i; rest > 0; rest /= a.shape[axis++])
    from += long(rest % a.shape[axis]) * a.strides[axis];
  const float value = load_float(x + a.x_start, from, a.from_half != 0);
  const ulong to = i + (a.has_position ? ulong(load_index(position, 0)) * a.position_stride : 0);
  store_float(y + a.y_start, to, value, a.to_half != 0, overflowed);
}
