// Macros and small functions that every Metal module includes.
//
// A kernel gives each work item to a thread, a simdgroup of LANES threads, or a threadgroup. On a
// device without simdgroup operations LANES is 1, so the same kernel runs with one thread in place
// of each simdgroup. Every kernel's first argument, `items`, is the number of work items. The grid
// is rounded up to whole threadgroups, so threads past the last item must return.
#include <metal_stdlib>
using namespace metal;

#define UNROLL _Pragma("clang loop unroll(full)")
#define EACH(index, count) UNROLL for (uint index = 0; index < (count); index++)

// The last parameters of a kernel whose threads work together.
#define THREAD_IDS                                                                                 \
  uint id [[thread_position_in_grid]], uint tid [[thread_index_in_threadgroup]],                   \
      uint threads [[threads_per_threadgroup]]

#if LANES == 1
inline float simdgroup_sum(float value) { return value; }
inline float simdgroup_max(float value) { return value; }
#else
inline float simdgroup_sum(float value) { return simd_sum(value); }
inline float simdgroup_max(float value) { return simd_max(value); }
#endif

#define NO_SLOT 0xffffffffu // fills the unused places of a batch

inline uint ceil_div(uint a, uint b) { return a / b + (a % b != 0); }

// One vector load, which needs only a float's alignment.
inline float4 load4(device const float *x) { return float4(*(device const packed_float4 *)x); }

// A fused launch has a set of 8 operands for each of up to three matrices or arrays.
template <class T> T from_set(uint set, T first, T second, T third) {
  return set == 0 ? first : set == 1 ? second : third;
}

inline float sum4(float4 values) { return (values.x + values.y) + (values.z + values.w); }

// Element `index` of an int64 array. The host has checked that it fits in the low 32 bits.
inline uint load_index(device const uint *integers, uint index) { return integers[2 * index]; }

// A head in a q8_0 cache is its int8 values, and then a float scale for each 32.
inline uint q8_head_bytes(uint dim) { return dim + dim / 8; }

// Element `index` of an array of float or half.
inline float load_float(device const uchar *array, long index, bool is_half) {
  return is_half ? float(((device const half *)array)[index])
                 : ((device const float *)array)[index];
}

// The reverse. If a finite value rounds to infinity as a half, it sets the flag `overflowed`.
inline void store_float(device uchar *array, ulong index, float value, bool is_half,
                        device uint *overflowed) {
  const uint magnitude = as_type<uint>(value) & 0x7fffffffu;
  if (is_half && magnitude >= 0x477ff000u && magnitude < 0x7f800000u)
    *overflowed = 1; // every thread that writes it writes 1
  if (is_half)
    ((device half *)array)[index] = half(value);
  else
    ((device float *)array)[index] = value;
}
