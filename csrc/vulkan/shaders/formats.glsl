// The decoders of the weight formats. The headers in csrc/formats draw the byte layouts.
//
// A piece is the 16 weights of a row that one thread decodes at a time. It is two runs of 8
// consecutive columns, RUN_DISTANCE apart. Where the two nibbles of a byte belong to distant
// columns, one piece takes both, so neighbouring threads load neighbouring bytes and no byte is
// loaded twice. A weight is scale * (code - ZERO_POINT) + bias, with the scale and bias of its run.
#include "exact_math.glsl"
#include "rows.glsl"

// One line for each format in csrc/formats/formats.def; cmake/gpu_formats.cmake checks that.
// clang-format off
//  format   decoder        RUN_DISTANCE, ZERO_POINT, HAS_BIAS
#define FORMAT_TABLE(X)                                                                            \
  X(q4_0,    decode_legacy, 16,  8, false)                                                         \
  X(q4_1,    decode_legacy, 16,  0, true)                                                          \
  X(q4_k,    decode_k,      32,  0, true)                                                          \
  X(iq4_nl,  decode_iq4_nl, 16,  0, false)                                                         \
  X(iq4_xs,  decode_iq4_xs, 16,  0, false)                                                         \
  X(mxfp4,   decode_mxfp4,  16,  0, false)                                                         \
  X(nvfp4,   decode_nvfp4,   8,  0, false)                                                         \
  X(nf4,     decode_nf4,     8,  0, false)                                                         \
  X(fp4,     decode_nf4,     8,  0, false)                                                         \
  X(q5_0,    decode_legacy, 16, 16, false)                                                         \
  X(q5_1,    decode_legacy, 16,  0, true)                                                          \
  X(q5_k,    decode_k,      32,  0, true)                                                          \
  X(q6_k,    decode_q6_k,   64, 32, false)                                                         \
  X(q8_0,    decode_q8_0,    8,  0, false)                                                         \
  X(mxfp8,   decode_mxfp8,   8,  0, false)                                                         \
  X(affine2, decode_stream,  8,  0, true)                                                          \
  X(affine3, decode_stream,  8,  0, true)                                                          \
  X(affine4, decode_affine,  8,  0, true)                                                          \
  X(affine5, decode_stream,  8,  0, true)                                                          \
  X(affine6, decode_stream,  8,  0, true)                                                          \
  X(affine8, decode_affine,  8,  0, true)                                                          \
  X(i2_s,    decode_i2_s,   32,  1, false)                                                         \
  X(q2_k,    decode_q2_k,    8,  0, true)                                                          \
  X(q3_k,    decode_q3_k,    8,  4, false)                                                         \
  X(tq1_0,   decode_tq1_0,   8,  1, false)                                                         \
  X(tq2_0,   decode_tq2_0,   8,  1, false)                                                         \
  X(iq1_s,   decode_iq1,     8,  9, false)                                                         \
  X(iq1_m,   decode_iq1,     8,  9, false)                                                         \
  X(iq2_xxs, decode_iq2,     8, 128, false)                                                        \
  X(iq2_xs,  decode_iq2,     8, 128, false)                                                        \
  X(iq2_s,   decode_iq2,     8, 128, false)                                                        \
  X(iq3_xxs, decode_iq3,     8, 128, false)                                                        \
  X(iq3_s,   decode_iq3,     8, 128, false)                                                        \
  X(f32,     decode_dense,   8,  0, false)                                                         \
  X(f16,     decode_dense,   8,  0, false)                                                         \
  X(bf16,    decode_dense,   8,  0, false)                                                         \
  X(f64,     decode_dense,   8,  0, false)
// clang-format on

// compile_shaders.py defines FORMAT_q4_0 and so on, from formats.def.
#define IS(name) (FORMAT == FORMAT_##name)
#define PICK_DISTANCE(name, decoder, distance, zero_point, has_bias) IS(name) ? distance:
#define PICK_ZERO_POINT(name, decoder, distance, zero_point, has_bias) IS(name) ? zero_point:
#define PICK_BIAS(name, decoder, distance, zero_point, has_bias) IS(name) ? has_bias:

const uint RUN_DISTANCE = FORMAT_TABLE(PICK_DISTANCE) 0;
const uint ZERO_POINT = FORMAT_TABLE(PICK_ZERO_POINT) 0;
const bool HAS_BIAS = FORMAT_TABLE(PICK_BIAS) false;
const uint BLOCK_PIECES = (BLOCK_WEIGHTS + 15) / 16;
const bool IS_DENSE = BLOCK_WEIGHTS == 1; // only then can a row have any length

struct Piece {
  mat4 codes;       // codes[0] and codes[1] are the first run, and the other two the second
  vec2 scale, bias; // of each run
};

// The column of the first of the four weights in codes[quad].
uint column_of(uint piece, uint quad) {
  const uint runs = RUN_DISTANCE / 8;
  return piece / runs * 2 * RUN_DISTANCE + piece % runs * 8 + quad / 2 * RUN_DISTANCE +
         quad % 2 * 4;
}

// The byte offset of the block that holds a piece.
uint block_of(Row row, uint piece) { return row.data + piece / BLOCK_PIECES * BLOCK_BYTES; }

// The byte offsets of the two parts of that block, for the formats that gpu/split_rows.py lists.
// The codes are a multiple of 16 bytes, and the header is the rest.
const uint HEADER_BYTES = BLOCK_BYTES % 16, CODE_BYTES = BLOCK_BYTES - HEADER_BYTES;
const bool HEADER_IS_LAST = IS(q6_k);

uint codes_of(Row row, uint piece) {
  if (IS_SPLIT)
    return row.data + piece / BLOCK_PIECES * CODE_BYTES;
  return block_of(row, piece) + (HEADER_IS_LAST ? 0 : HEADER_BYTES);
}

uint header_of(Row row, uint piece) {
  if (IS_SPLIT)
    return row.data + a.cols / BLOCK_WEIGHTS * CODE_BYTES + piece / BLOCK_PIECES * HEADER_BYTES;
  return block_of(row, piece) + (HEADER_IS_LAST ? CODE_BYTES : 0);
}

vec4 unpack_u8x4(uint word) { return vec4(uvec4(word) >> uvec4(0, 8, 16, 24) & 255); }
vec4 unpack_i8x4(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

mat4 as_codes(uvec4 words) {
  return mat4(unpack_u8x4(words.x), unpack_u8x4(words.y), unpack_u8x4(words.z),
              unpack_u8x4(words.w));
}

// The low nibbles of 8 bytes, then the high ones, each in a byte of the result.
uvec4 nibbles(uint at) {
  const uvec2 bytes = load_8_bytes(at);
  return uvec4(bytes, bytes >> 4) & 0x0f0f0f0fu;
}

// ---- Blocks of 32 ----

// q4_0, q4_1, q5_0 and q5_1. A block is a scale, a bias (_1), the fifth bits (q5), and the nibbles.
Piece decode_legacy(Row row, uint piece) {
  const bool has_fifth = IS(q5_0) || IS(q5_1);
  const uint header = header_of(row, piece);
  uvec4 codes = nibbles(codes_of(row, piece) + piece % 2 * 8);
  if (has_fifth) { // the multiplication spreads four bits over four bytes
    const uint fifth = load_u32(header + HEADER_BYTES - 4);
    const uvec4 bits = uvec4(fifth >> piece % 2 * 8) >> uvec4(0, 4, 16, 20);
    codes |= ((bits & 15) * 0x00204081u & 0x01010101u) << 4;
  }
  const vec2 scale_bias = HAS_BIAS ? unpack_f16x2(load_u32(header)) : vec2(load_f16(header), 0);
  return Piece(as_codes(codes), scale_bias.xx, scale_bias.yy);
}

Piece decode_q8_0(Row row, uint piece) {
  const uvec4 words = load_16_bytes(codes_of(row, piece) + piece % 2 * 16);
  Piece decoded = Piece(mat4(0), vec2(load_f16(header_of(row, piece))), vec2(0));
  EACH(i, 4) {
    decoded.codes[i] = unpack_i8x4(words[i]);
  }
  return decoded;
}

// Level tables are packed into integer constants, since an indexed array would live in memory.
mat4 fp4_levels(uvec4 words) {
  mat4 levels;
  EACH(i, 4) {
    const uvec4 codes = uvec4(words[i]) >> uvec4(0, 8, 16, 24);
    const vec4 magnitudes = vec4(uvec4(0xc8643210u) >> 4 * (codes & 7) & 15);
    levels[i] = uintBitsToFloat(floatBitsToUint(magnitudes) | (codes & 8) << 28);
  }
  return levels;
}

Piece decode_mxfp4(Row row, uint piece) {
  const uint exponent = load_u8(header_of(row, piece));
  const uvec4 words = nibbles(codes_of(row, piece) + piece % 2 * 8);
  const float scale = uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23);
  return Piece(fp4_levels(words), vec2(scale), vec2(0));
}

// The magnitudes of E4M3 floats, as `from_e4m3` in csrc/formats/e4m3.h gives them.
vec4 from_e4m3(uvec4 bytes) {
  const vec4 normal = uintBitsToFloat(((bytes & 127) << 20) + (120u << 23));
  return min(normal, 2 * normal - 1.0 / 64);
}

Piece decode_nvfp4(Row row, uint piece) {
  const uint block = block_of(row, piece), byte = load_u8(block + piece % 4);
  precise float scale = byte == 127 ? 0 : 0.5 * from_e4m3(uvec4(byte)).x;
  if (a.scale_row_bytes != 0) { // the matrix has row factors
    const float divisor = load_f32_scale(row, 1);
    scale *= load_f32_scale(row, 0);
    if (divisor != 1)
      scale = divide(scale, divisor);
  }
  return Piece(fp4_levels(nibbles(block + 4 + piece % 4 * 8)), vec2(scale), vec2(0));
}

Piece decode_mxfp8(Row row, uint piece) {
  const uint block = block_of(row, piece), exponent = load_u8(block);
  const uvec4 words = load_16_bytes(block + 1 + piece % 2 * 16);
  const float scale = uintBitsToFloat(exponent << 23 | (exponent % 255 == 0 ? 0x00400000u : 0));
  Piece decoded = Piece(mat4(0), vec2(scale), vec2(0));
  EACH(i, 4) {
    const uvec4 bytes = uvec4(words[i]) >> uvec4(0, 8, 16, 24);
    const uvec4 nan = uvec4(equal(bytes & 127, uvec4(127))) * 0x7fc00000u;
    decoded.codes[i] = uintBitsToFloat(floatBitsToUint(from_e4m3(bytes)) | (bytes & 128) << 24 | nan);
  }
  return decoded;
}

// The four constants hold the levels -127 -104 -83 -65, -49 -35 -22 -10, 1 13 25 38, 53 69 89 113.
mat4 iq4_levels(uvec4 words) {
  mat4 levels;
  EACH(i, 4) {
    const uvec4 codes = uvec4(words[i]) >> uvec4(0, 8, 16, 24);
    const bvec4 is_odd = bvec4(codes & 4);
    const uvec4 four = mix(mix(uvec4(0xbfad9881u), uvec4(0xf6eaddcfu), is_odd),
                           mix(uvec4(0x26190d01u), uvec4(0x71594535u), is_odd), bvec4(codes & 8));
    levels[i] = vec4(ivec4(four << 8 * (~codes & 3)) >> 24);
  }
  return levels;
}

Piece decode_iq4_nl(Row row, uint piece) {
  const mat4 levels = iq4_levels(nibbles(codes_of(row, piece) + piece % 2 * 8));
  return Piece(levels, vec2(load_f16(header_of(row, piece))), vec2(0));
}

// ---- Blocks of 256 ----

Piece decode_iq4_xs(Row row, uint piece) {
  const uint group = piece / 2 % 8;
  const uvec2 header = load_8_bytes(header_of(row, piece));
  const uint sub_scale = (header.x >> 16 + 2 * group & 3) << 4 | header.y >> 4 * group & 15;
  const float scale = unpack_f16x2(header.x).x * (float(sub_scale) - 32);
  return Piece(iq4_levels(nibbles(codes_of(row, piece) + piece % 16 * 8)), vec2(scale), vec2(0));
}

// q4_k and q5_k. The piece's two runs lie in groups 2 * pair and 2 * pair + 1 of the block.
Piece decode_k(Row row, uint piece) {
  const uint block = block_of(row, piece), pair = piece / 4 % 4;
  uvec4 codes = nibbles(block + BLOCK_BYTES - 128 + piece % 16 * 8);
  if (IS(q5_k)) {
    const uvec2 bits = load_8_bytes(block + 16 + piece % 4 * 8) >> 2 * pair;
    codes |= (uvec4(bits, bits >> 1) & 0x01010101u) << 4;
  }
  const uvec4 header = load_16_bytes(block);
  const uvec3 fields = header.yzw >> pair % 2 * 16;
  // The 6-bit scales in .x and the 6-bit mins in .y, with a byte for each run.
  const uvec2 sub_scales = pair < 2
                               ? fields.xy & 0x3f3f
                               : uvec2(fields.z, fields.z >> 4) & 0x0f0f | fields.xy >> 2 & 0x3030;
  const vec2 block_scales = unpack_f16x2(header.x);
  return Piece(as_codes(codes), block_scales.x * unpack_u8x4(sub_scales.x).xy,
               -block_scales.y * unpack_u8x4(sub_scales.y).xy);
}

Piece decode_q6_k(Row row, uint piece) {
  const uint block = codes_of(row, piece), side = piece / 8 % 2;
  const uvec2 top = load_8_bytes(block + 128 + 32 * side + piece % 4 * 8) >> piece / 4 % 2 * 2;
  const uvec4 codes = nibbles(block + piece % 16 * 8) | uvec4(top << 4, top) & 0x30303030u;
  const uint first = block + 192 + 8 * side + piece % 8 / 2;
  const vec2 sub_scales = unpack_i8x4(load_u8(first) | load_u8(first + 4) << 8).xy;
  return Piece(as_codes(codes), load_f16(header_of(row, piece)) * sub_scales, vec2(0));
}

#include "low_bit_formats.glsl"

// ---- Formats whose scales are in separate arrays ----

Piece decode_affine(Row row, uint piece) {
  const vec2 scale_bias = load_scale_and_bias(row, piece >> a.group_log2 - 4);
  if (IS(affine8))
    return Piece(as_codes(load_16_bytes(row.data + 16 * piece)), scale_bias.xx, scale_bias.yy);
  const uvec2 words = load_8_bytes(row.data + 8 * piece);
  Piece decoded = Piece(mat4(0), scale_bias.xx, scale_bias.yy);
  EACH(i, 4) {
    decoded.codes[i] = vec4(uvec4(words[i / 2]) >> uvec4(0, 4, 8, 12) + i % 2 * 16 & 15);
  }
  return decoded;
}

// affine2, affine3, affine5 and affine6. A piece starts at an even byte, and four codes lie within
// two of its 16-bit words.
Piece decode_stream(Row row, uint piece) {
  const uint bits = BLOCK_BYTES / 4, words = row.data + 2 * bits * piece;
  const vec2 scale_bias = load_scale_and_bias(row, piece >> a.group_log2 - 4);
  Piece decoded = Piece(mat4(0), scale_bias.xx, scale_bias.yy);
  EACH(i, 4) {
    const uint first = 4 * bits * i, last = first + 4 * bits - 1;
    const uint both = load_u16(words + first / 16 * 2) | load_u16(words + last / 16 * 2) << 16;
    decoded.codes[i] = vec4(uvec4(both) >> first % 16 + uvec4(0, 1, 2, 3) * bits & (1 << bits) - 1);
  }
  return decoded;
}

// nf4 and fp4. The top bit of an fp4 code is its sign.
Piece decode_nf4(Row row, uint piece) {
  const float nf4_levels[] = {-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
      0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1};
  const float magnitudes[] = {0, 1 / 192.0, 2 / 3.0, 1, 1 / 3.0, 0.5, 1 / 6.0, 0.25};
  const uvec2 words = load_8_bytes(row.data + 8 * piece);
  Piece decoded = Piece(mat4(0), vec2(load_f32_scale(row, piece >> a.group_log2 - 4)), vec2(0));
  EACH(i, 4) {
    const uvec4 codes = uvec4(words[i / 2]) >> uvec4(4, 0, 12, 8) + i % 2 * 16 & 15;
    EACH(k, 4) {
      const uint code = codes[k];
      decoded.codes[i][k] = IS(nf4) ? nf4_levels[code] : code > 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
    }
  }
  return decoded;
}

Piece decode_i2_s(Row row, uint piece) {
  const uvec2 bytes = load_8_bytes(block_of(row, piece) + piece % 4 * 8);
  const uint shift = 4 - piece / 4 % 2 * 4;
  const uvec4 codes = uvec4(bytes >> shift + 2, bytes >> shift) & 0x03030303u;
  return Piece(as_codes(codes), vec2(load_f32_scale(row, 0)), vec2(0));
}

// ---- Dense formats ----

// A device need not have doubles, so this rounds with integers. Subnormal results become zero.
float from_f64(uvec2 bits) {
  const uint exponent = bits.y >> 20 & 0x7ff, fraction = (bits.y & 0xfffff) << 3 | bits.x >> 29;
  uint size =
      (exponent - 896 << 23 | fraction) + uint((bits.x & 0x1fffffff) + (fraction & 1) > 0x10000000);
  size = exponent <= 896 ? 0 : exponent >= 896 + 255 ? 0x7f800000u : size;
  size |= exponent == 0x7ff && (fraction | bits.x) != 0 ? 0x00400000u : 0;
  return uintBitsToFloat(bits.y & 0x80000000u | size);
}

vec2 from_halves(uint word) {
  return IS(f16) ? unpack_f16x2(word) : uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
}

float load_dense(uint at) {
  if (IS(f64))
    return from_f64(load_8_bytes(at));
  return IS(f32) ? uintBitsToFloat(load_u32(at)) : from_halves(load_u16(at)).x;
}

Piece decode_dense(Row row, uint piece) {
  const uint first = row.data + 16 * piece * BLOCK_BYTES;
  Piece decoded = Piece(mat4(0), vec2(1), vec2(0));
  if (IS(f64) || 16 * piece + 16 > a.cols) {
    [[dont_unroll]] for (uint i = 0; i < min(a.cols - 16 * piece, 16); i++) {
      const float value = load_dense(first + i * BLOCK_BYTES);
      EACH(quad, 4) { // a variable index would move the codes out of registers
        const bvec4 is_here = equal(uvec4(i), uvec4(0, 1, 2, 3) + 4 * quad);
        decoded.codes[quad] = mix(decoded.codes[quad], vec4(value), is_here);
      }
    }
  } else if (IS(f32)) {
    EACH(i, 4) {
      decoded.codes[i] = uintBitsToFloat(load_16_bytes(first + 16 * i));
    }
  } else {
    EACH(i, 2) {
      const uvec4 words = load_16_bytes(first + 16 * i);
      decoded.codes[2 * i] = vec4(from_halves(words.x), from_halves(words.y));
      decoded.codes[2 * i + 1] = vec4(from_halves(words.z), from_halves(words.w));
    }
  }
  return decoded;
}

// ---- The functions that kernels call ----

#define CALL_DECODER(name, decoder, distance, zero_point, has_bias)                                \
  if (IS(name))                                                                                    \
    return decoder(row, piece);

// Codes past the end of a dense row are zero.
Piece decode(Row row, uint piece) {
  FORMAT_TABLE(CALL_DECODER)
  return Piece(mat4(0), vec2(uintBitsToFloat(0x7fc00000u)), vec2(0)); // NaN for an unknown format
}

mat4 weights_of(Piece piece) {
  precise mat4 weights;
  EACH(i, 4) {
    weights[i] = piece.scale[i / 2] * (piece.codes[i] - float(ZERO_POINT));
    if (HAS_BIAS)
      weights[i] += piece.bias[i / 2];
  }
  return weights;
}

uint piece_count() { return ceil_div(a.cols, 16); }
