// What a product's tiles hold: floats, or with HALF_TILES, halves. Sums are always floats.
//
// A half has a narrow range, so threads note the largest magnitude of each vector and each row of
// weights as they copy them. If one is out of range, which is rare, the tile is computed again with
// a power-of-two factor for it. The others keep a factor of 1, and so their bits.

// What one thread knows about one vector, or one row of weights.
struct Range {
  float factor, largest;
};

#if HALF_TILES
using Element = half;
using Quad = half4;

inline Quad to_tile(float4 values, thread Range &range) {
  range.largest = fmax(fmax(range.largest, fmax(fabs(values.x), fabs(values.y))),
                       fmax(fabs(values.z), fabs(values.w)));
  return half4(values * range.factor);
}
#else
using Element = float;
using Quad = float4;

inline Quad to_tile(float4 values, thread Range &) { return values; }
#endif

// Sets the factor of a vector or row that `sharers` neighbouring lanes have copied.
inline void choose_factor(thread Range &range, uint sharers) {
  float largest = range.largest;
  for (ushort distance = 1; distance < sharers; distance *= 2)
    largest = fmax(largest, simd_shuffle_xor(largest, distance));
  const bool is_in_range = largest == 0 || (largest >= 1.0f / 1024 && largest < 32768);
  const uint exponent = max(as_type<uint>(largest) >> 23, 14u);                 // biased by 127
  range.factor = is_in_range ? 1 : as_type<float>((254 + 13 - exponent) << 23); // to about 2^13
}

// A sum without its two factors. Dividing by the larger one first cannot overflow.
inline float without_factors(float sum, float one, float other) {
  return sum * (1 / fmax(one, other)) * (1 / fmin(one, other));
}
