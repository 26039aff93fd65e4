// The decoders of ggml's formats of 1 to 3 bits, for formats.glsl.
//
// All have blocks of 256 weights, and pieces of 16 consecutive weights.

// A piece's codes, in the order that csrc/formats/two_bits.h describes.
uvec4 load_two_bits(uint at, uint piece) {
  return load_16_bytes(at + piece / 8 % 2 * 32 + piece % 2 * 16) >> piece / 2 % 4 * 2 & 0x03030303u;
}

Piece decode_q2_k(Row row, uint piece) {
  const uint block = block_of(row, piece), both = load_u8(block + piece % 16);
  const vec2 scale_bias = unpack_f16x2(load_u32(block + 80)) * vec2(both & 15, both >> 4);
  return Piece(as_codes(load_two_bits(block + 16, piece)), scale_bias.xx, -scale_bias.yy);
}

Piece decode_q3_k(Row row, uint piece) {
  const uint block = block_of(row, piece);
  const uvec4 third = load_16_bytes(block + piece % 2 * 16) >> piece / 2 % 8 & 0x01010101u;
  const uint low = load_u8(block + 96 + piece % 8) >> piece / 8 % 2 * 4 & 15;
  const uint high = load_u8(block + 104 + piece % 4) >> piece / 4 % 4 * 2 & 3;
  const float scale = load_f16(block + 108) * (float(low | high << 4) - 32);
  return Piece(as_codes(load_two_bits(block + 32, piece) | third << 2), vec2(scale), vec2(0));
}

Piece decode_tq2_0(Row row, uint piece) {
  const uint block = block_of(row, piece);
  return Piece(as_codes(load_two_bits(block, piece)), vec2(load_f16(block + 64)), vec2(0));
}

Piece decode_tq1_0(Row row, uint piece) {
  const uint block = block_of(row, piece), place = piece % 16;
  const uint digit = place < 10 ? place / 2 : place - 10;
  uvec4 bytes = load_16_bytes(block + (place < 10 ? place % 2 * 16 : 32));
  uvec4 powers = uvec4(digit >= 4 ? 81 : 0x1b090301u >> 8 * digit & 255);
  if (place == 15) {
    bytes = uvec4(load_u32(block + 48));
    powers = uvec4(1, 3, 9, 27);
  }
  const uvec4 even = ((bytes & 0x00ff00ffu) * powers & 0x00ff00ffu) * 3;
  const uvec4 odd = ((bytes >> 8 & 0x00ff00ffu) * powers & 0x00ff00ffu) * 3;
  const uvec4 codes = even >> 8 & 0x00030003u | odd & 0x03000300u;
  return Piece(as_codes(codes), vec2(load_f16(block + 52)), vec2(0));
}

// ---- Formats with a grid: see csrc/formats/grid.h ----

// The format's grid is bound in place of the biases. As a constant array, it would be copied into
// each inlined decoder of every format, and a driver would take seconds to compile a kernel.
uint grid_word(uint index) { return IN_SET(biases)[BASE(OF_SET(2)) + index]; }

// The four nibbles of two entries, each nibble in a byte of the result.
uvec2 grid_nibbles(uvec2 indices) {
  const uvec2 words = uvec2(grid_word(indices.x / 2), grid_word(indices.y / 2));
  const uvec2 entries = words >> indices % 2 * 16 & 0xffff;
  return (entries | entries << 12) & 0x0f0f0f0fu;
}

// The ranks of two entries of 8 weights.
uvec4 grid_ranks(uvec2 indices) {
  return grid_nibbles(indices).xxyy >> uvec4(0, 2, 0, 2) & 0x03030303u;
}

// The lowest two fields of a word.
uvec2 two_fields(uint word, uint bits) { return uvec2(word, word >> bits) & (1 << bits) - 1; }

uvec2 with_eighth_signs(uvec2 signs) { return signs | uvec2(bitCount(signs)) << 7; }

float odd_scale(uint stored) { return float(2 * stored + 1); }

uint load_nibble(uint at, uint index) { return load_u8(at + index / 2) >> index % 2 * 4 & 15; }

// A piece of positive bytes, which are negated by the low 8 bits of each run's `signs`.
Piece with_signs(uvec4 magnitudes, uvec2 signs, float scale) {
  const uvec4 negative = (signs.xxyy >> uvec4(0, 4, 0, 4) & 15) * 0x00204081u & 0x01010101u;
  return Piece(as_codes((magnitudes ^ negative * 255) + negative ^ 0x80808080u), vec2(scale),
               vec2(0));
}

// iq1_s and iq1_m, whose codes count in eighths.
Piece decode_iq1(Row row, uint piece) {
  const uint block = block_of(row, piece), place = piece % 16;
  uvec2 high, negative;
  float scale;
  if (IS(iq1_s)) {
    const uint rest = load_u16(block + 34 + place / 2 * 2);
    high = two_fields(rest >> place % 2 * 6, 3), negative = uvec2(rest >> 15);
    scale = load_f16(block) * odd_scale(rest >> 12 & 7);
  } else {
    const uvec2 rest = two_fields(load_u8(block + 32 + place), 4), words = load_8_bytes(block + 48);
    const uint nibbles = words.x >> 12 & 0x000f000fu | words.y >> 4 & 0x0f000f00u;
    const uint stored = (place < 8 ? words.x : words.y) >> place / 4 % 2 * 16 + place % 4 * 3 & 7;
    high = rest & 7, negative = rest >> 3;
    scale = unpack_f16x2(nibbles | nibbles >> 12).x * odd_scale(stored);
  }
  const uvec2 low = two_fields(load_u16(block + (IS(iq1_s) ? 2 : 0) + 2 * place), 8);
  const uvec4 codes = grid_ranks(low | high << 8) << 3 | negative.xxyy - 1 & 0x02020202u;
  return Piece(as_codes(codes), vec2(scale * 0.125), vec2(0));
}

// iq2_xxs, iq2_xs and iq2_s. Ranks 0, 1 and 2 stand for 8, 25 and 43.
Piece decode_iq2(Row row, uint piece) {
  const uint block = block_of(row, piece), place = piece % 16;
  uvec2 indices, signs;
  uint stored;
  if (IS(iq2_xxs)) {
    const uvec2 group = load_8_bytes(block + 2 + place / 2 * 8);
    indices = two_fields(group.x >> place % 2 * 16, 8);
    signs = with_eighth_signs(two_fields(group.y >> place % 2 * 14, 7));
    stored = group.y >> 28;
  } else if (IS(iq2_xs)) {
    const uvec2 runs = two_fields(load_u32(block + 2 + 4 * place), 16);
    indices = runs & 511, signs = with_eighth_signs(runs >> 9);
    stored = load_nibble(block + 66, place);
  } else {
    indices = two_fields(load_u16(block + 2 + 2 * place), 8) |
              two_fields(load_nibble(block + 66, place), 2) << 8;
    signs = two_fields(load_u16(block + 34 + 2 * place), 8);
    stored = load_nibble(block + 74, place);
  }
  const uvec4 ranks = grid_ranks(indices);
  return with_signs(0x08080808u + 17 * ranks + (ranks >> 1 & 0x01010101u), signs,
                    load_f16(block) * 0.125 * odd_scale(stored));
}

// In iq3_s, rank r stands for 2r + 1. In iq3_xxs it stands for 8r + 4, except that 7 is 62.
Piece decode_iq3(Row row, uint piece) {
  const uint block = block_of(row, piece), place = piece % 16;
  uvec4 indices = uvec4(load_u32(block + 2 + 4 * place)) >> uvec4(0, 8, 16, 24) & 255;
  if (IS(iq3_s))
    indices |= (uvec4(load_nibble(block + 66, place)) >> uvec4(0, 1, 2, 3) & 1) << 8;
  const uvec4 ranks = uvec4(grid_nibbles(indices.xy), grid_nibbles(indices.zw));
  if (IS(iq3_s))
    return with_signs(2 * ranks + 0x01010101u, two_fields(load_u16(block + 74 + 2 * place), 8),
                      load_f16(block) * odd_scale(load_nibble(block + 106, place / 2)));
  const uint word = load_u32(block + 66 + place / 2 * 4);
  return with_signs(8 * ranks + 0x04040404u + (ranks + 0x01010101u >> 2 & 0x02020202u),
                    with_eighth_signs(two_fields(word >> place % 2 * 14, 7)),
                    load_f16(block) * 0.25 * odd_scale(word >> 28));
}
