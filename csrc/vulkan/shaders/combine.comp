// Adds or multiplies two arrays, with broadcasting. One thread computes one element of y.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint multiplies, axes;
  uint left_broadcast, right_broadcast; // bit n is set if the operand is broadcast along axis n
  uint shape[20];                       // of y, last axis first
} a;
INPUT(0, float, left);
INPUT(1, float, right);
OUTPUT(2, float, y);

// The element of an operand that element `i` of y uses.
uint broadcast_index(uint broadcast, uint i) {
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

void main() {
  const uint i = thread_id();
  if (i >= a.items)
    return;
  const float l = left[BASE(0) + broadcast_index(a.left_broadcast, i)];
  const float r = right[BASE(1) + broadcast_index(a.right_broadcast, i)];
  y[BASE(2) + i] = a.multiplies != 0 ? l * r : l + r;
}
