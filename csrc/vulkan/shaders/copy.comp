// Gathers a strided array into a contiguous one, and converts its type. One thread copies one
// element. `shape` and `strides` list the last axis first, and unused axes have length 1.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "halves.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint from_half, to_half, y_start, has_position, position_stride, x_start, shape[8];
  int strides[8];
} a;
INPUT(0, uint, x);
INPUT(1, uint, position);
OUTPUT(2, uint, y);
OUTPUT(3, uint, overflowed); // bound only in a copy from float32 to float16

float load(uint index) {
  int from = 0;
  for (uint axis = 0; index > 0; index /= a.shape[axis++])
    from += int(index % a.shape[axis]) * a.strides[axis];
  const uint at = BASE_BYTES(0) + a.x_start + uint(from) * (a.from_half != 0 ? 2 : 4);
  return a.from_half != 0 ? extract_half(x[at / 4], at) : uintBitsToFloat(x[at / 4]);
}

uint to_half(float value) {
  if (overflows_half(value))
    atomicOr(overflowed[BASE(3)], 1);
  return round_to_half(value);
}

void main() {
  const uint i = thread_id();
  if (i >= a.items)
    return;
  const uint to = i + (a.has_position != 0 ? position[BASE(1)] * a.position_stride : 0);
  const uint at = BASE_BYTES(2) + a.y_start + to * (a.to_half != 0 ? 2 : 4);
  if (a.to_half == 0) {
    y[at / 4] = floatBitsToUint(load(i));
  } else if (at % 4 == 0) { // one thread writes both halves of a word, and keeps one outside y
    y[at / 4] = to_half(load(i)) | (i + 1 < a.items ? to_half(load(i + 1)) : y[at / 4] >> 16) << 16;
  } else if (i == 0) {
    y[at / 4] = y[at / 4] & 0xffff | to_half(load(0)) << 16;
  }
}
