// One pass of the merge sort that _backends/gpu/rows.py describes. One thread ranks one element.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint cols, k, width, is_first;
} a;
INPUT(0, uint, x);
INPUT(1, uint, runs);
OUTPUT(2, uint, merged);
OUTPUT(3, uint, values);
OUTPUT(4, uint, indices);

uint row_start;

// Larger for a larger value. The two zeros are equal, and a NaN is the largest.
uint order_at(uint col) {
  const uint bits = x[BASE(0) + row_start + col], zero = 0x80000000u, size = bits & ~zero;
  return size > 0x7f800000u ? 0xffffffffu : bits >= zero ? zero - size : zero + size;
}

bool comes_before(uint left, uint right) {
  return order_at(left) > order_at(right) || (order_at(left) == order_at(right) && left < right);
}

// How many elements of the run that starts at column `first` come before `index`.
uint count_before(uint first, uint index) {
  uint low = 0, high = first < a.cols ? min(min(a.k, a.width / 2), a.cols - first) : 0;
  while (low < high) {
    const uint middle = (low + high) / 2;
    if (comes_before(runs[BASE(1) + row_start + first + middle], index))
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

void main() {
  const uint i = thread_id(), col = i % a.cols, start = col / a.width * a.width;
  const uint run_width = a.width / 2;
  uint index = col, rank = a.is_first != 0 ? 0 : col % run_width;
  if (i >= a.items || rank >= a.k)
    return;
  row_start = i - col;
  if (a.is_first != 0) {
    for (uint other = start; other < min(start + a.width, a.cols); other++)
      rank += uint(comes_before(other, index));
  } else {
    index = runs[BASE(1) + i];
    rank += count_before((col / run_width ^ 1) * run_width, index);
  }

  const uint to = i / a.cols * a.k + rank;
  if (rank < a.k && a.width < a.cols) {
    merged[BASE(2) + row_start + start + rank] = index;
  } else if (rank < a.k) {
    values[BASE(3) + to] = x[BASE(0) + row_start + index];
    indices[BASE(4) + 2 * to] = index; // an int64
    indices[BASE(4) + 2 * to + 1] = 0;
  }
}
