// Finds a row of a weight matrix (in the in-place layout, or split), and loads its bytes.
//
// Loads are as wide as ALIGNMENT allows, up to 16 bytes. Unaligned values are assembled from two
// aligned words, so no kernel needs 8-bit or 16-bit storage. A kernel must declare its arguments
// before it includes this file.

INPUTS(0, uint, data);
INPUTS(0, uvec2, data_uvec2);
INPUTS(0, uvec4, data_uvec4);
INPUTS(1, uint, scales);
INPUTS(2, uint, biases);

// The byte offset of a row in each of the three bindings.
struct Row {
  uint data, scales, biases;
};

Row locate_row(int index) {
  const int scale_offset = index * int(a.scale_row_bytes);
  return Row(BASE_BYTES(OF_SET(0)) + uint(a.data_start + index * a.row_bytes),
             BASE_BYTES(OF_SET(1)) + a.scales_start + uint(scale_offset),
             BASE_BYTES(OF_SET(2)) + a.biases_start + uint(scale_offset));
}

// The unaligned word at byte offset `at`, given the two aligned words that contain it.
uint funnel_shift(uint low, uint high, uint at) {
  const uint shift = 8 * (at & 3);
  return low >> shift | high << 1 << 31 - shift;
}

#define LOAD_16_BITS(array, at)                                                                    \
  ((ALIGNMENT >= 2 ? IN_SET(array)[(at) / 4] >> 8 * ((at) & 2)                                     \
                   : funnel_shift(IN_SET(array)[(at) / 4], IN_SET(array)[((at) + 1) / 4], at)) &   \
   0xffff)
#define LOAD_32_BITS(array, at)                                                                    \
  (ALIGNMENT >= 4 ? IN_SET(array)[(at) / 4]                                                        \
                  : funnel_shift(IN_SET(array)[(at) / 4], IN_SET(array)[((at) + 3) / 4], at))

uint load_u8(uint at) { return IN_SET(data)[at / 4] >> 8 * (at & 3) & 255; }
uint load_u16(uint at) { return LOAD_16_BITS(data, at); }
uint load_u32(uint at) { return LOAD_32_BITS(data, at); }
float load_f16(uint at) { return unpack_f16x2(load_u16(at)).x; }

// In a split row, these two take only offsets that are multiples of their size.
uvec2 load_8_bytes(uint at) {
  if (ALIGNMENT >= 8 || IS_SPLIT)
    return IN_SET(data_uvec2)[at / 8];
  const uint first = IN_SET(data)[at / 4], second = IN_SET(data)[at / 4 + 1];
  if (ALIGNMENT >= 4)
    return uvec2(first, second);
  return uvec2(funnel_shift(first, second, at),
               funnel_shift(second, IN_SET(data)[(at + 7) / 4], at));
}

uvec4 load_16_bytes(uint at) {
  if (ALIGNMENT >= 16 || IS_SPLIT)
    return IN_SET(data_uvec4)[at / 16];
  return uvec4(load_8_bytes(at), load_8_bytes(at + 8));
}

// The scale and the bias of one of an affine row's groups.
vec2 load_scale_and_bias(Row row, uint group) {
  if (a.scale_type == 0) {
    const uint scale = row.scales + 4 * group, bias = row.biases + 4 * group;
    return uintBitsToFloat(uvec2(LOAD_32_BITS(scales, scale), LOAD_32_BITS(biases, bias)));
  }
  const uint scale = row.scales + 2 * group, bias = row.biases + 2 * group;
  const uvec2 bits = uvec2(LOAD_16_BITS(scales, scale), LOAD_16_BITS(biases, bias));
  return a.scale_type == 1 ? unpack_f16x2(bits.x | bits.y << 16) : uintBitsToFloat(bits << 16);
}

float load_f32_scale(Row row, uint index) { return uintBitsToFloat(LOAD_32_BITS(scales, row.scales + 4 * index)); }
