// Exact products and accurate division. Vulkan guarantees neither that fma() is fused nor that
// division is correctly rounded, so these use only multiplications and additions for the low bits.

// Four floats whose sum is exactly x * y. Each factor is split into two parts of 12 bits, so none
// of the four partial products is rounded.
vec4 product_parts(float x, float y) {
  const vec2 high = uintBitsToFloat(floatBitsToUint(vec2(x, y)) & 0xfffff000u);
  precise const vec2 low = vec2(x, y) - high;
  precise const vec4 parts = vec4(high.xx, low.xx) * vec4(high.y, low.y, high.y, low.y);
  return parts;
}

// x - quotient * y
float remainder_of(float x, float y, float quotient) {
  const vec4 parts = product_parts(quotient, y);
  precise const float rest = x - parts.x - parts.y - parts.z - parts.w;
  return rest;
}

bool is_finite(float x) { return (floatBitsToUint(x) & 0x7f800000u) != 0x7f800000u; }

// x / y, refined by one Newton step.
float divide(float x, float y) {
  precise const float rough = x / y, fine = rough + remainder_of(x, y, rough) / y;
  return is_finite(fine) ? fine : rough;
}
