// Converts floats to float16.

// Rounds to nearest even. The rounding of packHalf2x16 differs between devices.
uint round_to_half(float value) {
  const uint bits = floatBitsToUint(value), size = bits & 0x7fffffffu;
  uint rounded = min(size - 0x38000000u + 0xfff + (size >> 13 & 1) >> 13, 0x7c00);
  if (size < 0x38800000u)
    rounded = uint(roundEven(uintBitsToFloat(size) * 16777216.0));
  return bits >> 16 & 0x8000 | (size > 0x7f800000u ? 0x7e00 : rounded);
}

// Whether it is finite, but rounds to infinity.
bool overflows_half(float value) {
  const uint size = floatBitsToUint(value) & 0x7fffffffu;
  return size >= 0x477ff000u && size < 0x7f800000u;
}
