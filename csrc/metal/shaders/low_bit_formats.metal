// The decoders of ggml's formats of 1 to 3 bits. formats.metal says what a decoder defines.
//
// All have blocks of 256 weights, so `piece % 16` is a piece's place in its block.
#if BLOCK_WEIGHTS == 256

// Four codes of a piece, in the order that csrc/formats/two_bits.h describes.
inline uint load_two_bits(device const uchar *bytes, uint piece, uint i) {
  return load_u32(bytes + piece / 8 % 2 * 32 + piece % 2 * 16 + 4 * i) >> piece / 2 % 4 * 2 &
         0x03030303u;
}

struct q2_k {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return unpack_u8x4(load_two_bits(block_of(row, piece) + 16, piece, i));
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block + 80) * float(block[piece % 16] & 15);
  }
  static float bias(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return -load_f16(block + 82) * float(block[piece % 16] >> 4);
  }
  SCALED_AND_BIASED(2)
};

struct q3_k {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint third = load_u32(block + piece % 2 * 16 + 4 * i) >> piece / 2 % 8 & 0x01010101u;
    return unpack_u8x4(load_two_bits(block + 32, piece, i) | third << 2) - 4.0f;
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    uint low = block[96 + piece % 8] >> piece / 8 % 2 * 4 & 15;
    uint high = block[104 + piece % 4] >> piece / 4 % 4 * 2 & 3;
    return load_f16(block + 108) * (float(low | high << 4) - 32);
  }
  SCALED(2)
};

struct tq2_0 {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    return unpack_u8x4(load_two_bits(block_of(row, piece), piece, i)) - 1.0f;
  }
  static float scale(thread const Row &row, uint piece) {
    return load_f16(block_of(row, piece) + 64);
  }
  SCALED(2)
};

struct tq1_0 {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    uint place = piece % 16, digit = place < 10 ? place / 2 : place < 15 ? place - 10 : i;
    device const uchar *block = block_of(row, piece);
    uint own = load_u32(block + (place < 10 ? place % 2 * 16 : 32) + 4 * i);
    uint last = load_u32(block + 48), bytes = place < 15 ? own : last;
    uint power = digit == 4 ? 81 : 0x1b090301u >> 8 * digit & 255;
    uint even = ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3;
    uint odd = ((bytes >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu) * 3;
    return unpack_u8x4((even >> 8 & 0x00030003u) | (odd & 0x03000300u)) - 1.0f;
  }
  static float scale(thread const Row &row, uint piece) {
    return load_f16(block_of(row, piece) + 52);
  }
  SCALED(0)
};

// ---- Formats with a grid: see csrc/formats/grid.h ----

#include "../../formats/grids.h"

#define GRID_WORD(word) word,
constant uint iq1_grid[] = {IQ1_S_GRID(GRID_WORD)};
constant uint iq2_xxs_grid[] = {IQ2_XXS_GRID(GRID_WORD)};
constant uint iq2_xs_grid[] = {IQ2_XS_GRID(GRID_WORD)};
constant uint iq2_s_grid[] = {IQ2_S_GRID(GRID_WORD)};
constant uint iq3_xxs_grid[] = {IQ3_XXS_GRID(GRID_WORD)};
constant uint iq3_s_grid[] = {IQ3_S_GRID(GRID_WORD)};

// Which of the block's 32 runs of 8 weights holds weights 4i to 4i + 3 of a piece.
inline uint run_of(uint piece, uint i) { return piece % 16 * 2 + i / 2; }

// An entry's four nibbles, each in a byte of the result.
inline uint grid_nibbles(constant uint *grid, uint index) {
  uint entry = grid[index / 2] >> index % 2 * 16 & 0xffff;
  return (entry | entry << 12) & 0x0f0f0f0fu;
}

// The first four ranks of an entry of 8 if i is even, and otherwise the last four.
inline uint grid_ranks(constant uint *grid, uint index, uint i) {
  return grid_nibbles(grid, index) >> i % 2 * 2 & 0x03030303u;
}

inline uint with_eighth_sign(uint signs) { return (signs & 127) | popcount(signs & 127) << 7; }

// Negates four positive bytes by their bits of a run's `signs`.
inline float4 with_signs(uint magnitudes, uint signs, uint i) {
  uint negative = (signs >> i % 2 * 4 & 15) * 0x00204081u & 0x01010101u;
  return unpack_i8x4((magnitudes ^ negative * 255) + negative);
}

inline float odd_scale(uint stored) { return float(2 * stored + 1); }

inline uint load_nibble(device const uchar *bytes, uint index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

// In eighths.
inline float4 iq1_levels(uint index, bool delta_is_negative, uint i) {
  return unpack_u8x4(grid_ranks(iq1_grid, index, i) << 3) - (delta_is_negative ? 9.0f : 7.0f);
}

struct iq1_s {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint run = run_of(piece, i), rest = load_u16(block + 34 + run / 4 * 2);
    return iq1_levels(block[2 + run] | (rest >> run % 4 * 3 & 7) << 8, rest >= 0x8000, i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * 0.125f * odd_scale(load_u16(block + 34 + piece / 2 % 8 * 2) >> 12 & 7);
  }
  SCALED(0)
};

struct iq1_m {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint run = run_of(piece, i), rest = load_nibble(block + 32, run);
    return iq1_levels(block[run] | (rest & 7) << 8, rest >= 8, i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *words = block_of(row, piece) + 48;
    uint low = load_u32(words), high = load_u32(words + 4);
    uint nibbles = (low >> 12 & 0x000f000fu) | (high >> 4 & 0x0f000f00u);
    return float(as_type<half>(ushort(nibbles | nibbles >> 12))) * 0.125f *
           odd_scale((piece % 16 < 8 ? low : high) >> (piece / 4 % 2 * 16 + piece % 4 * 3) & 7);
  }
  SCALED(0)
};

// Ranks 0, 1 and 2 stand for 8, 25 and 43.
inline float4 iq2_levels(constant uint *grid, uint index, uint signs, uint i) {
  uint ranks = grid_ranks(grid, index, i);
  return with_signs(0x08080808u + 17 * ranks + (ranks >> 1 & 0x01010101u), signs, i);
}

struct iq2_xxs {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *group = block_of(row, piece) + 2 + piece / 2 % 8 * 8;
    uint run = run_of(piece, i) % 4;
    return iq2_levels(iq2_xxs_grid, group[run], with_eighth_sign(load_u32(group + 4) >> 7 * run),
                      i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * 0.125f * odd_scale(load_u32(block + 2 + piece / 2 % 8 * 8 + 4) >> 28);
  }
  SCALED(0)
};

struct iq2_xs {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    uint run = load_u16(block_of(row, piece) + 2 + 2 * run_of(piece, i));
    return iq2_levels(iq2_xs_grid, run & 511, with_eighth_sign(run >> 9), i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * 0.125f * odd_scale(load_nibble(block + 66, piece % 16));
  }
  SCALED(0)
};

struct iq2_s {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint run = run_of(piece, i), high = block[66 + run / 4] >> run % 4 * 2 & 3;
    return iq2_levels(iq2_s_grid, block[2 + run] | high << 8, block[34 + run], i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * 0.125f * odd_scale(load_nibble(block + 74, piece % 16));
  }
  SCALED(0)
};

struct iq3_xxs {
  // Rank r stands for 8r + 4, except that 7 stands for 62.
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint run = run_of(piece, i), signs = load_u32(block + 66 + piece / 2 % 8 * 4) >> run % 4 * 7;
    uint ranks = grid_nibbles(iq3_xxs_grid, block[2 + piece % 16 * 4 + i]);
    uint magnitudes = 8 * ranks + 0x04040404u + ((ranks + 0x01010101u) >> 2 & 0x02020202u);
    return with_signs(magnitudes, with_eighth_sign(signs), i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * 0.25f * odd_scale(load_u32(block + 66 + piece / 2 % 8 * 4) >> 28);
  }
  SCALED(0)
};

struct iq3_s {
  static float4 levels(thread const Row &row, uint piece, uint i) {
    device const uchar *block = block_of(row, piece);
    uint entry = piece % 16 * 4 + i, high = block[66 + entry / 8] >> entry % 8 & 1;
    uint ranks = grid_nibbles(iq3_s_grid, block[2 + entry] | high << 8);
    return with_signs(2 * ranks + 0x01010101u, block[74 + run_of(piece, i)], i);
  }
  static float scale(thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    return load_f16(block) * odd_scale(load_nibble(block + 106, piece / 2 % 8));
  }
  SCALED(0)
};

#endif
