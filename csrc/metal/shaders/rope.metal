// RoPE. Late positions need more precision than a float has, and Metal has no double, so each
// frequency (in turns per position) arrives as the sum of two floats.

struct Rotation {
  uint pairs, position_per_row, has_factors, interleaved;
};

// a * b minus the nearest integer. The fused multiply-add keeps the low bits of the product.
inline float fraction_of_product(float a, float b) {
  float rest = fma(a, b, -rint(a * b));
  return rest - rint(rest);
}

inline float angle_of(constant Rotation &r, device const uint *positions,
                      device const float *frequencies, device const float *factors, uint row,
                      uint pair) {
  const float factor = r.has_factors ? factors[pair] : 1;
  const float high = frequencies[2 * pair] / factor;
  const float rest = fma(-high, factor, frequencies[2 * pair]) + frequencies[2 * pair + 1];
  const float low = isfinite(factor) ? rest / factor : 0;

  positions += r.position_per_row ? 2 * row : 0;
  const long position =
      long(ulong(positions[1]) << 32 | positions[0]) + (r.position_per_row ? 0 : row);
  const ulong distance = position < 0 ? 0 - ulong(position) : ulong(position);
  float turn = 0;
  EACH(digit, 3) { // the position in three 22-bit digits, each exact as a float
    float part = float(uint(distance >> 22 * digit) & 0x3fffff) * float(1ul << 22 * digit);
    turn += fraction_of_product(part, high) + fraction_of_product(part, low);
  }
  return (turn - rint(turn)) * (position < 0 ? -6.28318531f : 6.28318531f);
}

// The place in a head of a pair's first (`side` 0) or second element.
inline uint place_of(constant Rotation &r, uint pair, uint side) {
  return r.interleaved ? 2 * pair + side : pair + side * r.pairs;
}

inline void rotate_pair(thread float *pair, float angle) {
  const float cosine = cos(angle), sine = sin(angle), u = pair[0], v = pair[1];
  pair[0] = fma(u, cosine, -(v * sine));
  pair[1] = fma(v, cosine, u * sine);
}

struct RopeArguments {
  uint items, heads, first_row; // x holds the rows from `first_row` on
  Rotation rotation;
};

// One thread rotates one pair.
kernel void rope(constant RopeArguments &a [[buffer(0)]], device const float *x [[buffer(1)]],
                 device const uint *positions [[buffer(2)]],
                 device const float *frequencies [[buffer(3)]],
                 device const float *factors [[buffer(4)]], device float *y [[buffer(5)]],
                 uint i [[thread_position_in_grid]]) {
  if (i >= a.items)
    return;
  const uint pair = i % a.rotation.pairs, head = i / a.rotation.pairs;
  const ulong first = ulong(head) * 2 * a.rotation.pairs;
  float values[2];
  EACH(side, 2) {
    values[side] = x[first + place_of(a.rotation, pair, side)];
  }
  const uint row = a.first_row + head / a.heads;
  rotate_pair(values, angle_of(a.rotation, positions, frequencies, factors, row, pair));
  EACH(side, 2) {
    y[first + place_of(a.rotation, pair, side)] = values[side];
  }
}
