// The decoder of each weight format: a struct with the format's name. The headers in csrc/formats
// draw the byte layouts, and cmake/gpu_formats.cmake checks that no format is missing here.
//
// A piece is 16 consecutive weights of a row, the amount that one thread decodes at a time.
// `decode(row, piece, i)` returns weights 4i to 4i + 3 of a piece, and zeros past the end of a
// dense row. Callers unroll i from 0 to 3, so the compiler merges the loads that those calls share.
// Metal's specification has no derived classes, so formats that are alike share a macro.
//
// `decode` is all that a format needs. Where a piece has one scale, the struct can instead define
// `levels(row, piece, i)`, `scale(row, piece)` and perhaps `bias(row, piece)`, and end with one of
// these two macros. A matvec then scales each piece's sum, and not each weight. If two pieces share
// their bytes, `distance` says how far apart they are, and one lane takes both. Otherwise it is 0.
#define SCALED(distance)                                                                           \
  static float bias(thread const Row &, uint) { return 0; }                                        \
  SCALED_DECODER(distance, false)
#define SCALED_AND_BIASED(distance) SCALED_DECODER(distance, true)
#define SCALED_DECODER(distance, has_bias)                                                         \
  using IsScaled = void;                                                                           \
  enum { PAIR_DISTANCE = distance, HAS_BIAS = has_bias };                                          \
  static float4 decode(thread const Row &row, uint piece, uint i) {                                \
    const float4 scaled = scale(row, piece) * levels(row, piece, i);                               \
    return has_bias ? scaled + bias(row, piece) : scaled;                                          \
  }

// Names a format's 16 levels. Kernels copy them to threadgroup memory, where `row.levels` points.
#define LEVEL_TABLE(name)                                                                          \
  using HasTable = void;                                                                           \
  static float table_entry(uint code) { return name[code]; }

template <class Format, class = void> struct LevelTable {
  static void share(threadgroup float *, uint, uint) {}
};

template <class Format> struct LevelTable<Format, typename Format::HasTable> {
  // Every thread of the threadgroup must call it.
  static void share(threadgroup float *levels, uint tid, uint threads) {
    for (uint code = tid; code < 16; code += threads)
      levels[code] = Format::table_entry(code);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
};

// The low or the high nibbles of four bytes, each in a byte of the result.
inline uint load_nibbles(device const uchar *bytes, uint high) {
  return load_u32(bytes) >> 4 * high & 0x0f0f0f0fu;
}

// Spreads bits `first` to `first + 3` of a word to bit 4 of each of four bytes.
inline uint fifth_bits(device const uchar *word, uint first) {
  return ((load_u32(word) >> first & 15) * 0x00204081u & 0x01010101u) << 4;
}

template <class Table> float4 look_up(Table levels, uint codes) {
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
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return unpack_u8x4(load_nibbles(block_of(row, piece) + 4 + 4 * i, piece % 2));
  }
  static float scale(thread const Row &row, uint piece) { return load_f16(block_of(row, piece)); }
  static float bias(thread const Row &row, uint piece) {
    return load_f16(block_of(row, piece) + 2);
  }
  SCALED_AND_BIASED(1)
};

inline float4 five_bit_codes(device const uchar *bits, uint piece, uint i) {
  return unpack_u8x4(load_nibbles(bits + 4 + 4 * i, piece % 2) |
                     fifth_bits(bits, piece % 2 * 16 + 4 * i));
}

struct q5_0 {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return five_bit_codes(block_of(row, piece) + 2, piece, i) - 16.0f;
  }
  static float scale(thread const Row &row, uint piece) { return load_f16(block_of(row, piece)); }
  SCALED(1)
};

struct q5_1 {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return five_bit_codes(block_of(row, piece) + 4, piece, i);
  }
  static float scale(thread const Row &row, uint piece) { return load_f16(block_of(row, piece)); }
  static float bias(thread const Row &row, uint piece) {
    return load_f16(block_of(row, piece) + 2);
  }
  SCALED_AND_BIASED(1)
};

struct q8_0 {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return unpack_i8x4(load_u32(block_of(row, piece) + 2 + piece % 2 * 16 + 4 * i));
  }
  static float scale(thread const Row &row, uint piece) { return load_f16(block_of(row, piece)); }
  SCALED(0)
};

constant float fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct mxfp4 {
  LEVEL_TABLE(fp4_levels)
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return look_up(row.levels, load_nibbles(block_of(row, piece) + 1 + 4 * i, piece % 2));
  }
  static float scale(thread const Row &row, uint piece) {
    uint exponent = block_of(row, piece)[0];
    return as_type<float>(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
  }
  SCALED(1)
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
  LEVEL_TABLE(iq4_levels)
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return look_up(row.levels, load_nibbles(block_of(row, piece) + 2 + 4 * i, piece % 2));
  }
  static float scale(thread const Row &row, uint piece) { return load_f16(block_of(row, piece)); }
  SCALED(1)
};

struct iq4_xs {
  LEVEL_TABLE(iq4_levels)
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *codes = block_of(row, piece) + 8 + piece / 2 % 8 * 16;
    return look_up(row.levels, load_nibbles(codes + 4 * i, piece % 2));
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8;
    uint sub_scale =
        (load_u16(block + 2) >> 2 * group & 3) << 4 | (load_u32(block + 4) >> 4 * group & 15);
    return load_f16(block) * (float(sub_scale) - 32);
  }
  SCALED(1)
};

// In Q4_K and Q5_K, the scales of groups 2 * pair and 2 * pair + 1, and then their "mins": the
// amounts subtracted from their weights. 16-bit masks unpack the 6-bit fields of both at once.
inline float4 k_scales_and_mins(device const uchar *block, uint pair) {
  device const uchar *fields = block + 4 + pair % 2 * 2;
  const uint first = load_u16(fields) | load_u16(fields + 4) << 16, rest = load_u16(fields + 8);
  const uint low_bits = (rest & 0x0f0f) | (rest & 0xf0f0) << 12;
  const uint sub_scales = pair < 2 ? first & 0x3f3f3f3fu : low_bits | (first >> 2 & 0x30303030u);
  const float scale = load_f16(block), min_scale = load_f16(block + 2);
  return float4(scale, scale, min_scale, min_scale) * unpack_u8x4(sub_scales);
}

inline float k_scale_or_min(device const uchar *block, uint piece, uint is_min) {
  const float4 all = k_scales_and_mins(block, piece / 4 % 4);
  return piece / 2 % 2 ? (is_min ? all.w : all.y) : (is_min ? all.z : all.x);
}

struct q4_k {
  static float4 decode(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8, within = piece % 2 * 16 + 4 * i;
    uint codes = load_nibbles(block + 16 + group / 2 * 32 + within, group % 2);
    return k_scale_or_min(block, piece, 0) * unpack_u8x4(codes) - k_scale_or_min(block, piece, 1);
  }
};

struct q5_k {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint group = piece / 2 % 8, within = piece % 2 * 16 + 4 * i;
    return unpack_u8x4(load_nibbles(block + 48 + group / 2 * 32 + within, group % 2) |
                       (load_u32(block + 16 + within) >> group & 0x01010101u) << 4);
  }
  static float scale(thread const Row &row, uint piece) {
    return k_scale_or_min(block_of(row, piece), piece, 0);
  }
  static float bias(thread const Row &row, uint piece) {
    return -k_scale_or_min(block_of(row, piece), piece, 1);
  }
  SCALED_AND_BIASED(2)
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
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return unpack_u8x4(load_u32(row.data + 16 * piece + 4 * i));
  }
  static float scale(thread const Row &row, uint piece) {
    return affine_parameter(row, row.scales, piece);
  }
  static float bias(thread const Row &row, uint piece) {
    return affine_parameter(row, row.biases, piece);
  }
  SCALED_AND_BIASED(0)
};

// The affine formats whose codes may straddle bytes. A piece starts at an even byte, and four codes
// lie within two of its 16-bit words.
#define AFFINE_STREAM(bits)                                                                        \
  static float4 levels(thread const Row &row, uint piece, uint i) {                                \
    device const uchar *words = row.data + 2 * bits * piece;                                       \
    const uint first = 4 * bits * i, last = first + 4 * bits - 1, mask = (1 << bits) - 1;          \
    const uint four =                                                                              \
        (load_u16(words + first / 16 * 2) | load_u16(words + last / 16 * 2) << 16) >> first % 16;  \
    return float4(float(four & mask), float(four >> bits & mask), float(four >> 2 * bits & mask),  \
                  float(four >> 3 * bits & mask));                                                 \
  }                                                                                                \
  static float scale(thread const Row &row, uint piece) {                                          \
    return affine_parameter(row, row.scales, piece);                                               \
  }                                                                                                \
  static float bias(thread const Row &row, uint piece) {                                           \
    return affine_parameter(row, row.biases, piece);                                               \
  }                                                                                                \
  SCALED_AND_BIASED(0)

struct affine2 {
  AFFINE_STREAM(2)
};
struct affine3 {
  AFFINE_STREAM(3)
};
struct affine5 {
  AFFINE_STREAM(5)
};
struct affine6 {
  AFFINE_STREAM(6)
};

// nf4 and fp4, which differ only in their levels.
#define BITSANDBYTES(table)                                                                        \
  LEVEL_TABLE(table)                                                                               \
  static float4 levels(thread const Row &row, uint piece, uint i) {                                \
    const uint codes = load_u16(row.data + 8 * piece + 2 * i);                                     \
    return float4(row.levels[codes >> 4 & 15], row.levels[codes & 15], row.levels[codes >> 12],    \
                  row.levels[codes >> 8 & 15]);                                                    \
  }                                                                                                \
  static float scale(thread const Row &row, uint piece) {                                          \
    return load_f32(row.scales + 4 * (piece >> (row.group_log2 - 4)));                             \
  }                                                                                                \
  SCALED(0)

constant float nf4_levels[16] = {-1,           -0.6961928f,  -0.52507305f,  -0.3949175f,
                                 -0.28444138f, -0.18477343f, -0.091050036f, 0,
                                 0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                 0.44070983f,  0.562617f,    0.72295684f,   1};
constant float bnb_fp4_levels[16] = {0,         1 / 192.0f, 2 / 3.0f,  1,           1 / 3.0f,  0.5f,
                                     1 / 6.0f,  0.25f,      0,         -1 / 192.0f, -2 / 3.0f, -1,
                                     -1 / 3.0f, -0.5f,      -1 / 6.0f, -0.25f};

struct nf4 {
  BITSANDBYTES(nf4_levels)
};

struct fp4 {
  BITSANDBYTES(bnb_fp4_levels)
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
