// One decoder for each format; the headers in csrc/formats draw the bytes.
//
// A piece is 16 weights of a row: two runs of 8 columns, GAP apart. Where the two nibbles of a byte
// belong to distant columns, a piece has both, so neighbouring threads load neighbouring bytes and
// none is loaded twice. A weight is scale * (code - OFFSET) + bias, with its run's scale and bias.
#include "rows.glsl"

#define IS(name) (FORMAT == FORMAT_##name)

const bool IS_DENSE = IS(f32) || IS(f16) || IS(bf16) || IS(f64);
const bool IS_AFFINE = IS(affine4) || IS(affine8);
const bool HAS_BIAS = IS_AFFINE || IS(q4_1) || IS(q5_1) || IS(q4_k) || IS(q5_k);
const uint OFFSET = IS(q4_0) ? 8 : IS(q5_0) ? 16 : IS(q6_k) ? 32 : IS(i2_s) ? 1 : 0;
const uint GAP = IS_DENSE || IS_AFFINE || IS(q8_0)  ? 8
                 : IS(q4_k) || IS(q5_k) || IS(i2_s) ? 32
                 : IS(q6_k)                         ? 64
                                                    : 16;

struct Piece {
  mat4 codes; // two columns of the matrix for each run
  vec2 scale, bias;
};

// The first of the four columns of weights that codes[quad] stands for.
uint column_of(uint piece, uint quad) {
  const uint runs = GAP / 8;
  return piece / runs * 2 * GAP + piece % runs * 8 + quad / 2 * GAP + quad % 2 * 4;
}

vec4 bytes_of(uint word) { return vec4(uvec4(word) >> uvec4(0, 8, 16, 24) & 255); }
vec4 signed_bytes_of(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

mat4 as_codes(uvec4 words) {
  return mat4(bytes_of(words.x), bytes_of(words.y), bytes_of(words.z), bytes_of(words.w));
}

// The low nibbles of 8 bytes, then the high ones, in a byte each.
uvec4 nibbles(uint at) {
  const uvec2 bytes = load_8_bytes(at);
  return uvec4(bytes, bytes >> 4) & 0x0f0f0f0fu;
}

// ---- Blocks of 32 ----

// q4_0, q4_1, q5_0 and q5_1: a scale, perhaps a bias, perhaps the fifth bits, and the nibbles.
Piece decode_legacy(Row row, uint piece) {
  const bool has_fifth = IS(q5_0) || IS(q5_1);
  const uint header = (HAS_BIAS ? 4 : 2) + (has_fifth ? 4 : 0);
  const uint block = row.data + piece / 2 * (header + 16);
  uvec4 codes = nibbles(block + header + piece % 2 * 8);
  if (has_fifth) { // the product spreads four bits over four bytes
    const uvec4 bits = uvec4(load_u32(block + header - 4) >> piece % 2 * 8) >> uvec4(0, 4, 16, 20);
    codes |= ((bits & 15) * 0x00204081u & 0x01010101u) << 4;
  }
  const vec2 scaling = HAS_BIAS ? unpackHalf2x16(load_u32(block)) : vec2(load_f16(block), 0);
  return Piece(as_codes(codes), scaling.xx, scaling.yy);
}

Piece decode_q8_0(Row row, uint piece) {
  const uint block = row.data + piece / 2 * 34;
  const uvec4 words = load_16_bytes(block + 2 + piece % 2 * 16);
  Piece decoded = Piece(mat4(0), vec2(load_f16(block)), vec2(0));
  EACH(i, 4) {
    decoded.codes[i] = signed_bytes_of(words[i]);
  }
  return decoded;
}

// Tables are bits of constants, since an indexed array would live in memory.
Piece decode_mxfp4(Row row, uint piece) {
  const uint block = row.data + piece / 2 * 17, exponent = load_u8(block);
  const uvec4 words = nibbles(block + 1 + piece % 2 * 8);
  const float scale = uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23);
  Piece decoded = Piece(mat4(0), vec2(scale), vec2(0));
  EACH(i, 4) {
    const uvec4 codes = uvec4(words[i]) >> uvec4(0, 8, 16, 24);
    const vec4 sizes = vec4(uvec4(0xc8643210u) >> 4 * (codes & 7) & 15);
    decoded.codes[i] = uintBitsToFloat(floatBitsToUint(sizes) | (codes & 8) << 28);
  }
  return decoded;
}

// -127 -104 -83 -65, -49 -35 -22 -10, 1 13 25 38, 53 69 89 113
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
  const uint block = row.data + piece / 2 * 18;
  return Piece(iq4_levels(nibbles(block + 2 + piece % 2 * 8)), vec2(load_f16(block)), vec2(0));
}

// ---- Blocks of 256 ----

Piece decode_iq4_xs(Row row, uint piece) {
  const uint block = row.data + piece / 16 * 136, group = piece / 2 % 8;
  const uvec2 header = load_8_bytes(block);
  const uint multiple = (header.x >> 16 + 2 * group & 3) << 4 | header.y >> 4 * group & 15;
  const float scale = unpackHalf2x16(header.x).x * (float(multiple) - 32);
  return Piece(iq4_levels(nibbles(block + 8 + piece % 16 * 8)), vec2(scale), vec2(0));
}

// q4_k and q5_k. The runs are in groups 2 * pair and 2 * pair + 1.
Piece decode_k(Row row, uint piece) {
  const uint bytes = IS(q5_k) ? 176 : 144, block = row.data + piece / 16 * bytes;
  const uint pair = piece / 4 % 4;
  uvec4 codes = nibbles(block + bytes - 128 + piece % 16 * 8);
  if (IS(q5_k)) {
    const uvec2 bits = load_8_bytes(block + 16 + piece % 4 * 8) >> 2 * pair;
    codes |= (uvec4(bits, bits >> 1) & 0x01010101u) << 4;
  }
  const uvec4 header = load_16_bytes(block);
  const uvec3 fields = header.yzw >> pair % 2 * 16;
  const uvec2 multiples = pair < 2 // of the scales and of the biases, a byte for each run
                              ? fields.xy & 0x3f3f
                              : uvec2(fields.z, fields.z >> 4) & 0x0f0f | fields.xy >> 2 & 0x3030;
  const vec2 units = unpackHalf2x16(header.x);
  return Piece(as_codes(codes), units.x * bytes_of(multiples.x).xy,
               -units.y * bytes_of(multiples.y).xy);
}

Piece decode_q6_k(Row row, uint piece) {
  const uint block = row.data + piece / 16 * 210, side = piece / 8 % 2;
  const uvec2 top = load_8_bytes(block + 128 + 32 * side + piece % 4 * 8) >> piece / 4 % 2 * 2;
  const uvec4 codes = nibbles(block + piece % 16 * 8) | uvec4(top << 4, top) & 0x30303030u;
  const uint first = block + 192 + 8 * side + piece % 8 / 2;
  const vec2 multiples = signed_bytes_of(load_u8(first) | load_u8(first + 4) << 8).xy;
  return Piece(as_codes(codes), load_f16(block + 208) * multiples, vec2(0));
}

// ---- Scales in arrays of their own ----

Piece decode_affine(Row row, uint piece) {
  const vec2 scaling = load_scaling(row, piece >> a.group_log2 - 4);
  if (IS(affine8))
    return Piece(as_codes(load_16_bytes(row.data + 16 * piece)), scaling.xx, scaling.yy);
  const uvec2 words = load_8_bytes(row.data + 8 * piece);
  Piece decoded = Piece(mat4(0), scaling.xx, scaling.yy);
  EACH(i, 4) {
    decoded.codes[i] = vec4(uvec4(words[i / 2]) >> uvec4(0, 4, 8, 12) + i % 2 * 16 & 15);
  }
  return decoded;
}

Piece decode_i2_s(Row row, uint piece) {
  const uvec2 bytes = load_8_bytes(row.data + piece / 8 * 32 + piece % 4 * 8);
  const uint shift = 4 - piece / 4 % 2 * 4;
  const uvec4 codes = uvec4(bytes >> shift + 2, bytes >> shift) & 0x03030303u;
  return Piece(as_codes(codes), vec2(load_tensor_scale(row)), vec2(0));
}

// ---- Dense rows, which may end anywhere ----

// Doubles are optional, so the bits are rounded by hand. What would be subnormal becomes zero.
float from_f64(uvec2 bits) {
  const uint exponent = bits.y >> 20 & 0x7ff, fraction = (bits.y & 0xfffff) << 3 | bits.x >> 29;
  uint size = (exponent - 896 << 23 | fraction) +
              uint((bits.x & 0x1fffffff) + (fraction & 1) > 0x10000000);
  size = exponent <= 896 ? 0 : exponent >= 896 + 255 ? 0x7f800000u : size;
  size |= exponent == 0x7ff && (fraction | bits.x) != 0 ? 0x00400000u : 0;
  return uintBitsToFloat(bits.y & 0x80000000u | size);
}

vec2 from_halves(uint word) {
  return IS(f16) ? unpackHalf2x16(word) : uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
}

const uint DENSE_BYTES = IS(f64) ? 8 : IS(f32) ? 4 : 2;

float load_dense(uint at) {
  if (IS(f64))
    return from_f64(load_8_bytes(at));
  return IS(f32) ? uintBitsToFloat(load_u32(at)) : from_halves(load_u16(at)).x;
}

Piece decode_dense(Row row, uint piece) {
  const uint first = row.data + 16 * piece * DENSE_BYTES;
  Piece decoded = Piece(mat4(0), vec2(1), vec2(0));
  if (IS(f64) || 16 * piece + 16 > a.cols) {
    [[dont_unroll]] for (uint i = 0; i < min(a.cols - 16 * piece, 16); i++) {
      const float value = load_dense(first + i * DENSE_BYTES);
      EACH(quad, 4) { // with no variable index, which would move the codes out of registers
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

// ---- What kernels call ----

// Beyond a dense row's end there are zeros.
Piece decode(Row row, uint piece) {
  if (IS_DENSE)
    return decode_dense(row, piece);
  if (IS_AFFINE)
    return decode_affine(row, piece);
  if (IS(q4_k) || IS(q5_k))
    return decode_k(row, piece);
  if (IS(q6_k))
    return decode_q6_k(row, piece);
  if (IS(q8_0))
    return decode_q8_0(row, piece);
  if (IS(mxfp4))
    return decode_mxfp4(row, piece);
  if (IS(iq4_nl))
    return decode_iq4_nl(row, piece);
  if (IS(iq4_xs))
    return decode_iq4_xs(row, piece);
  if (IS(i2_s))
    return decode_i2_s(row, piece);
  return decode_legacy(row, piece);
}

mat4 weights_of(Piece piece) {
  precise mat4 weights;
  EACH(i, 4) {
    weights[i] = piece.scale[i / 2] * (piece.codes[i] - float(OFFSET));
    if (HAS_BIAS)
      weights[i] += piece.bias[i / 2];
  }
  return weights;
}

uint piece_count() { return ceil_div(a.cols, 16); }
