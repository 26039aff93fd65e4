// The decoder of each weight format: a struct with the format's name. The headers in csrc/formats
// draw the byte layouts, and cmake/gpu_formats.cmake checks that no format is missing here.
//
// A piece is 16 consecutive weights of a row, the amount that one thread decodes at a time.
// `decode(row, piece, i)` returns weights 4i to 4i + 3 of a piece, and zeros past the end of a
// dense row. Callers unroll i from 0 to 3, so the compiler merges the loads that those calls share.

// The low or the high nibbles of four bytes, each in a byte of the result.
inline uint load_nibbles(device const uchar *bytes, uint high) {
  return load_u32(bytes) >> 4 * high & 0x0f0f0f0fu;
}

// Spreads bits `first` to `first + 3` of a word to bit 4 of each of four bytes.
inline uint fifth_bits(device const uchar *word, uint first) {
  return ((load_u32(word) >> first & 15) * 0x00204081u & 0x01010101u) << 4;
}

inline float4 look_up(constant float *levels, uint codes) {
  return float4(levels[codes & 255], levels[codes >> 8 & 255], levels[codes >> 16 & 255],
                levels[codes >> 24]);
}

struct q4_0 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * (unpack_u8x4(load_nibbles(block + 2 + 4 * i, piece % 2)) - 8.0f);
  }
};

struct q4_1 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * unpack_u8x4(load_nibbles(block + 4 + 4 * i, piece % 2)) +
           load_f16(block + 2);
  }
};

inline float4 five_bit_codes(device const uchar *bits, uint piece, uint i) {
  return unpack_u8x4(load_nibbles(bits + 4 + 4 * i, piece % 2) |
                     fifth_bits(bits, piece % 2 * 16 + 4 * i));
}

struct q5_0 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * (five_bit_codes(block + 2, piece, i) - 16.0f);
  }
};

struct q5_1 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * five_bit_codes(block + 4, piece, i) + load_f16(block + 2);
  }
};

struct q8_0 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * unpack_i8x4(load_u32(block + 2 + piece % 2 * 16 + 4 * i));
  }
};

constant float fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct mxfp4 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint exponent = block[0];
    float scale = as_type<float>(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    return scale * look_up(fp4_levels, load_nibbles(block + 1 + 4 * i, piece % 2));
  }
};

// The magnitude of an E4M3 float, as `from_e4m3` in csrc/formats/e4m3.h gives it.
inline float from_e4m3(uint byte) {
  const float normal = as_type<float>(((byte & 127) << 20) + (120u << 23));
  return min(normal, 2 * normal - 1.0f / 64);
}

struct nvfp4 {
  LEVEL_TABLE(fp4_levels)
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *codes = block_of(row, piece) + 4 + piece % 4 * 8;
    return look_up(row.levels, load_nibbles(codes + i % 2 * 4, i / 2));
  }
  static float scale(thread const Row &row, uint piece) {
    const uint byte = block_of(row, piece)[piece % 4];
    const float own = byte == 127 ? 0 : 0.5f * from_e4m3(byte);
    return row.has_scales ? own * load_f32(row.scales) / load_f32(row.scales + 4) : own;
  }
  SCALED(0)
};

struct mxfp8 {
  static float from_byte(uint byte) {
    const uint nan = (byte & 127) == 127 ? 0x7fc00000u : 0;
    return as_type<float>(as_type<uint>(from_e4m3(byte)) | (byte & 128) << 24 | nan);
  }
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *bytes = block_of(row, piece) + 1 + piece % 2 * 16 + 4 * i;
    return float4(from_byte(bytes[0]), from_byte(bytes[1]), from_byte(bytes[2]),
                  from_byte(bytes[3]));
  }
  static float scale(thread const Row &row, uint piece) {
    const uint exponent = block_of(row, piece)[0];
    return as_type<float>(exponent << 23 | (exponent % 255 == 0 ? 0x00400000u : 0));
  }
  SCALED(0)
};

constant float iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};

struct iq4_nl {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * look_up(iq4_levels, load_nibbles(block + 2 + 4 * i, piece % 2));
  }
};

struct iq4_xs {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8;
    uint scale =
        (load_u16(block + 2) >> 2 * group & 3) << 4 | (load_u32(block + 4) >> 4 * group & 15);
    return load_f16(block) * (float(scale) - 32) *
           look_up(iq4_levels, load_nibbles(block + 8 + 16 * group + 4 * i, piece % 2));
  }
};

// In Q4_K and Q5_K, a group's scale, or its "min": the amount subtracted from its weights.
inline float k_scale_or_min(device const uchar *block, uint group, uint is_min) {
  uint first = block[4 + 4 * is_min + group % 4], rest = block[12 + group % 4];
  uint sub_scale = group < 4 ? first & 63 : (rest >> 4 * is_min & 15) | first >> 6 << 4;
  return load_f16(block + 2 * is_min) * float(sub_scale);
}

struct q4_k {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8, within = piece % 2 * 16 + 4 * i;
    uint codes = load_nibbles(block + 16 + group / 2 * 32 + within, group % 2);
    return k_scale_or_min(block, group, 0) * unpack_u8x4(codes) - k_scale_or_min(block, group, 1);
  }
};

struct q5_k {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8, within = piece % 2 * 16 + 4 * i;
    uint codes = load_nibbles(block + 48 + group / 2 * 32 + within, group % 2) |
                 (load_u32(block + 16 + within) >> group & 0x01010101u) << 4;
    return k_scale_or_min(block, group, 0) * unpack_u8x4(codes) - k_scale_or_min(block, group, 1);
  }
};

struct q6_k {
  // The four levels that start at column `within` of one of the block's eight runs of 32 weights.
  static float4 levels(device const uchar *block, uint group, uint within) {
    uint low = load_nibbles(block + group / 4 * 64 + group % 2 * 32 + within, group / 2 % 2);
    uint top = load_u32(block + 128 + group / 4 * 32 + within) >> group % 4 * 2 & 0x03030303u;
    return unpack_u8x4(low | top << 4) - 32.0f;
  }

  // Their int8 scale, which is still to be multiplied by the block's f16 scale.
  static float sub_scale(device const uchar *block, uint group, uint within) {
    return float(((device const char *)block)[192 + 2 * group + within / 16]);
  }

  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8, within = piece % 2 * 16 + 4 * i;
    return load_f16(block + 208) * sub_scale(block, group, within) * levels(block, group, within);
  }
};

// A piece's scale or bias in an affine format; `array` is row.scales or row.biases.
inline float affine_parameter(thread const Row &row, device const uchar *array, uint piece) {
  uint group = piece >> (row.group_log2 - 4);
  return row.scale_type == 0   ? load_f32(array + 4 * group)
         : row.scale_type == 1 ? load_f16(array + 2 * group)
                               : load_bf16(array + 2 * group);
}

inline float4 affine_values(thread const Row &row, uint piece, float4 codes) {
  return affine_parameter(row, row.scales, piece) * codes +
         affine_parameter(row, row.biases, piece);
}

struct affine4 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    uint codes = load_u16(row.data + 8 * piece + 2 * i);
    return affine_values(row, piece,
                         float4(float(codes & 15), float(codes >> 4 & 15), float(codes >> 8 & 15),
                                float(codes >> 12)));
  }
};

struct affine8 {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    return affine_values(row, piece, unpack_u8x4(load_u32(row.data + 16 * piece + 4 * i)));
  }
};

// The affine formats whose codes may straddle bytes. A piece starts at an even byte, and four codes
// lie within two of its 16-bit words.
template <uint bits> struct AffineStream {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *words = row.data + 2 * bits * piece;
    const uint first = 4 * bits * i, last = first + 4 * bits - 1, mask = (1 << bits) - 1;
    const uint four =
        (load_u16(words + first / 16 * 2) | load_u16(words + last / 16 * 2) << 16) >> first % 16;
    return float4(float(four & mask), float(four >> bits & mask), float(four >> 2 * bits & mask),
                  float(four >> 3 * bits & mask));
  }
  static float scale(thread const Row &row, uint piece) {
    return affine_parameter(row, row.scales, piece);
  }
  static float bias(thread const Row &row, uint piece) {
    return affine_parameter(row, row.biases, piece);
  }
  SCALED_AND_BIASED(0)
};

struct affine2 : AffineStream<2> {};
struct affine3 : AffineStream<3> {};
struct affine5 : AffineStream<5> {};
struct affine6 : AffineStream<6> {};

// nf4 and fp4, which differ only in their levels.
struct Bitsandbytes {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    const uint codes = load_u16(row.data + 8 * piece + 2 * i);
    return float4(row.levels[codes >> 4 & 15], row.levels[codes & 15], row.levels[codes >> 12],
                  row.levels[codes >> 8 & 15]);
  }
  static float scale(thread const Row &row, uint piece) {
    return load_f32(row.scales + 4 * (piece >> (row.group_log2 - 4)));
  }
  SCALED(0)
};

constant float nf4_levels[16] = {-1,           -0.6961928f,  -0.52507305f,  -0.3949175f,
                                 -0.28444138f, -0.18477343f, -0.091050036f, 0,
                                 0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                 0.44070983f,  0.562617f,    0.72295684f,   1};
constant float bnb_fp4_levels[16] = {0,         1 / 192.0f, 2 / 3.0f,  1,           1 / 3.0f,  0.5f,
                                     1 / 6.0f,  0.25f,      0,         -1 / 192.0f, -2 / 3.0f, -1,
                                     -1 / 3.0f, -0.5f,      -1 / 6.0f, -0.25f};

struct nf4 : Bitsandbytes {
  LEVEL_TABLE(nf4_levels)
};

struct fp4 : Bitsandbytes {
  LEVEL_TABLE(bnb_fp4_levels)
};

struct i2_s {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    uint bytes = load_u32(block_of(row, piece) + piece % 2 * 16 + 4 * i);
    return load_f32(row.scales) *
           (unpack_u8x4(bytes >> (6 - piece / 2 % 4 * 2) & 0x03030303u) - 1.0f);
  }
};

// Metal has no double, so this rounds to nearest even with integers. Subnormal results become zero.
inline float load_f64(device const uchar *from) {
  uint low = load_u32(from), high = load_u32(from + 4);
  uint exponent = high >> 20 & 0x7ff, fraction = (high & 0xfffff) << 3 | low >> 29;
  uint round_up = (low & 0x1fffffff) + (fraction & 1) > 0x10000000 ? 1 : 0;
  uint magnitude = exponent <= 896                         ? 0
                   : exponent == 0x7ff && (fraction | low) ? 0x7fc00000u
                   : exponent >= 896 + 255 ? 0x7f800000u
                                           : ((exponent - 896) << 23 | fraction) + round_up;
  return as_type<float>((high & 0x80000000u) | magnitude);
}

// A dense row can have any length, so every element is checked against its end.
#define DENSE_FORMAT(name, bytes)                                                                  \
  struct name {                                                                                    \
    static float at(thread const Row &row, uint col) {                                             \
      return col < row.cols ? load_##name(row.data + ulong(col) * bytes) : 0;                      \
    }                                                                                              \
    static float4 decode(thread const Row &row, uint piece, uint i) {                              \
      uint col = 16 * piece + 4 * i;                                                               \
      return float4(at(row, col), at(row, col + 1), at(row, col + 2), at(row, col + 3));           \
    }                                                                                              \
  };
DENSE_FORMAT(f32, 4)
DENSE_FORMAT(f16, 2)
DENSE_FORMAT(bf16, 2)
DENSE_FORMAT(f64, 8)
