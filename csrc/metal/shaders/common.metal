// Macros and small functions that every Metal module includes.
//
// Most kernels give each work item to one simdgroup of LANES threads, and use no threadgroup
// memory. On a device without simdgroup operations LANES is 1, so the same kernel runs with one
// thread for each work item. Every kernel's first argument, `items`, is the number of work items.
// The grid is rounded up to whole threadgroups, so threads past the last item must return.
#include <metal_stdlib>
using namespace metal;

#define UNROLL _Pragma("clang loop unroll(full)")
#define EACH(index, count) UNROLL for (uint index = 0; index < (count); index++)

#if LANES == 1
inline float simdgroup_sum(float value) { return value; }
inline float simdgroup_max(float value) { return value; }
#else
inline float simdgroup_sum(float value) { return simd_sum(value); }
inline float simdgroup_max(float value) { return simd_max(value); }
#endif

inline uint ceil_div(uint a, uint b) { return a / b + (a % b != 0); }

inline float4 load4(device const float *x) { return float4(x[0], x[1], x[2], x[3]); }

inline float sum4(float4 values) { return (values.x + values.y) + (values.z + values.w); }

// Element `index` of an int64 array. The host has checked that it fits in the low 32 bits.
inline uint load_index(device const uint *integers, uint index) { return integers[2 * index]; }

// Element `index` of an array of float or half.
inline float load_float(device const uchar *array, long index, bool is_half) {
  return is_half ? float(((device const half *)array)[index])
                 : ((device const float *)array)[index];
}
