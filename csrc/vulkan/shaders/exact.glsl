// Arithmetic that Vulkan does not promise: its fma need not be fused, nor its division rounded.

// Four floats that add up to x * y exactly: the products of halves of 12 bits.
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

// x / y, corrected by its remainder.
float divide(float x, float y) {
  precise const float rough = x / y, fine = rough + remainder_of(x, y, rough) / y;
  return is_finite(fine) ? fine : rough;
}
