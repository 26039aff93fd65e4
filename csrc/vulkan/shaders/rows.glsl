// A matrix of weights in its standard layout, and reading its bytes.
//
// Loads are as wide as ALIGNMENT allows, up to 16 bytes. Below 4 they shift whole words together,
// so no kernel needs 8-bit or 16-bit storage. A kernel declares its arguments before including it.

INPUT(0, uint, data);
INPUT(0, uvec2, data_pairs);
INPUT(0, uvec4, data_quads);
INPUT(1, uint, scales);
INPUT(2, uint, biases);

// The byte at which a row starts in each of the three arrays.
struct Row {
  uint data, scales, biases;
};

Row open_row(int index) {
  const int scaling = index * int(a.scale_row_bytes);
  return Row(a.bases[0] + uint(a.data_start + index * a.row_bytes),
             a.bases[1] + a.scales_start + uint(scaling),
             a.bases[2] + a.biases_start + uint(scaling));
}

// The word that starts at byte `at`, from the two that it lies across.
uint across(uint low, uint high, uint at) {
  const uint shift = 8 * (at & 3);
  return low >> shift | high << 1 << 31 - shift;
}

#define LOAD_16_BITS(array, at)                                                                    \
  ((ALIGNMENT >= 2 ? array[(at) / 4] >> 8 * ((at) & 2)                                             \
                   : across(array[(at) / 4], array[((at) + 1) / 4], at)) &                         \
   0xffff)
#define LOAD_32_BITS(array, at)                                                                    \
  (ALIGNMENT >= 4 ? array[(at) / 4] : across(array[(at) / 4], array[((at) + 3) / 4], at))

uint load_u8(uint at) { return data[at / 4] >> 8 * (at & 3) & 255; }
uint load_u16(uint at) { return LOAD_16_BITS(data, at); }
uint load_u32(uint at) { return LOAD_32_BITS(data, at); }
float load_f16(uint at) { return unpackHalf2x16(load_u16(at)).x; }

uvec2 load_8_bytes(uint at) {
  if (ALIGNMENT >= 8)
    return data_pairs[at / 8];
  const uint first = data[at / 4], second = data[at / 4 + 1];
  if (ALIGNMENT >= 4)
    return uvec2(first, second);
  return uvec2(across(first, second, at), across(second, data[(at + 7) / 4], at));
}

uvec4 load_16_bytes(uint at) {
  if (ALIGNMENT >= 16)
    return data_quads[at / 16];
  return uvec4(load_8_bytes(at), load_8_bytes(at + 8));
}

// The scale and the bias of one of an affine row's groups.
vec2 load_scaling(Row row, uint group) {
  if (a.scale_type == 0) {
    const uint scale = row.scales + 4 * group, bias = row.biases + 4 * group;
    return uintBitsToFloat(uvec2(LOAD_32_BITS(scales, scale), LOAD_32_BITS(biases, bias)));
  }
  const uint scale = row.scales + 2 * group, bias = row.biases + 2 * group;
  const uvec2 bits = uvec2(LOAD_16_BITS(scales, scale), LOAD_16_BITS(biases, bias));
  return a.scale_type == 1 ? unpackHalf2x16(bits.x | bits.y << 16) : uintBitsToFloat(bits << 16);
}

float load_tensor_scale(Row row) { return uintBitsToFloat(LOAD_32_BITS(scales, row.scales)); }
