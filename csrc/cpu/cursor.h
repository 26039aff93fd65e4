/* The cursor through which a format's decoder reads a block, so that one decoder serves every
 * kernel and both layouts.
 *
 * A decoder asks for a field by its offset in the standard block, and then applies the same
 * operations to every byte of the register. The cursor finds the field, in place or packed, and
 * fills the register in one of three ways. A word is 4 bytes, and a segment is 16.
 *
 *   ACROSS_ROWS     Each lane belongs to a different row, and holds one word of the 16 bytes.
 *   ROW_IN_SEGMENT  Each segment holds the 16 bytes of a different row. Four registers then
 *                   cover LANES rows.
 *   ALONG_ROW       Every segment holds the same 16 bytes of one row, and every lane its scale.
 */
#pragma once

#include "cpu/simd.h"

typedef enum { IN_PLACE, PACKED } layout;
typedef enum { ACROSS_ROWS, ROW_IN_SEGMENT, ALONG_ROW } direction;

/* The position of a row in one of a matrix's arrays: data, scales or biases. */
typedef struct {
  const uint8_t *start; /* of the row, or of its panel if packed */
  int64_t stride;       /* bytes from one lane's row to the next lane's, in place */
} row_pointer;

typedef struct {
  layout layout; /* `layout`, `direction` and `word` are compile-time constants after inlining */
  direction direction;
  int word; /* which word of the 16 bytes (ACROSS_ROWS), or which row of four (ROW_IN_SEGMENT) */
  int64_t row_in_panel;
  int64_t block, block_bytes;
  row_pointer data, scales, biases;
  fq_type scale_type;
  int blocks_per_scale_log2;
  float tensor_scale;
  fq_row_factor factor; /* ALONG_ROW only */
} cursor;

/* Flags for a format's TRAITS. */
enum {
  BIASED = 1,      /* each group has a bias as well as a scale */
  INTERLEAVED = 2, /* `low` and `high` hold the even and odd codes, not the first and last 16 */
  SUBSCALED = 4,   /* each half of a group also has an integer scale of its own */
  HALVED = 8,      /* each half of a group has its own float scale, and its own bias if BIASED */
  /* Every scale, times any subscale, is below 2^100 and has at most 22 significant bits, as a
   * float16 times a small integer has. It allows a faster int8 product. */
  SHORT_SCALES = 16,
  RARE = 32, /* saves build time: the format gets only the small kernels of int8_rare.h */
  /* A matrix may have row factors. `decode_floats` applies them. The int8 kernels leave them out,
   * and the runtime multiplies their results. */
  FACTORED = 64,
  UNCOMMON = 128, /* saves less: only one vector at a time gets streaming kernels */
};

/* A group's 32 unsigned codes, one in each byte, as two halves of 16. If the format defines
 * LEVELS, the codes are indices into that table. */
typedef struct {
  vu low, high;
} codes;

/* weight = scale * subscales[half] * (code - zero_point) + bias */
typedef struct {
  vf scale, bias;
  vi subscales[2];
  vf second_scale, second_bias; /* of the last 16 weights, if the format is HALVED */
} scaling;

#define AT(field) ((int)offsetof(block, field))

/* Where an encoder writes one block or, with FQ_GROUP_SCALES, the weights that share a scale. */
typedef struct {
  uint8_t *data, *scale, *bias;
  float factor; /* the row's, if the format is FACTORED */
} encoder_output;

INLINE cursor at_word(cursor at, int word) {
  at.word = word;
  return at;
}

/* Which word of the 16 bytes each lane holds. */
INLINE vu word_numbers(cursor at) {
  return at.direction == ACROSS_ROWS ? (uint32_t)at.word + (vu){0} : lane_numbers() % 4;
}

/* Sets a cursor's constant fields again after it has been read from an array, where the compiler
 * loses track of them. It can then drop the other cases before unrolling, which halves build
 * time. */
INLINE cursor with_constants(cursor at, layout layout, direction direction) {
  at.layout = layout;
  at.direction = direction;
  return at;
}

INLINE const uint8_t *field_address(cursor at, row_pointer array, int64_t offset, int width) {
  if (at.layout == PACKED)
    return array.start + offset * FQ_PANEL_ROWS + at.row_in_panel * width;
  return array.start + offset;
}

INLINE row_pointer current_block(cursor at) {
  return (row_pointer){field_address(at, at.data, at.block * at.block_bytes, 0), at.data.stride};
}

INLINE const uint8_t *block_field_address(cursor at, int offset, int width) {
  return field_address(at, current_block(at), offset, width);
}

INLINE vf read_float(cursor at, row_pointer array, int64_t offset, fq_type type) {
  const uint8_t *field = field_address(at, array, offset, fq_type_size(type));
  if (at.direction == ALONG_ROW)
    return type == FQ_F32 ? (vf)(load_u32(field) + (vu){0})
                          : widen_floats(load_u16(field) + (vh){0}, type);
  if (at.layout == PACKED)
    return load_as(type, field);
  return type == FQ_F32 ? (vf)gather_words(field, array.stride)
                        : widen_floats(gather_shorts(field, array.stride), type);
}

INLINE vf read_f16(cursor at, int offset) {
  return read_float(at, current_block(at), offset, FQ_F16);
}

/* Reads two adjacent f16 fields. In place, one gather fetches both. */
INLINE scaling read_scale_and_bias(cursor at, int offset) {
  if (at.layout == PACKED || at.direction == ALONG_ROW)
    return (scaling){read_f16(at, offset), read_f16(at, offset + 2)};
  vu both = gather_words(block_field_address(at, offset, 4), at.data.stride);
  return (scaling){f16_to_floats(narrow_to_shorts(both & 0xffff)),
                   f16_to_floats(narrow_to_shorts(both >> 16))};
}

/* Reads an unsigned field of 1, 2 or 4 bytes. A 1-byte field is read with a 16-byte load, so at
 * least 15 bytes must follow it in the block. */
INLINE vu read_integer(cursor at, int offset, int width) {
  const uint8_t *field = block_field_address(at, offset, width);
  if (at.direction == ALONG_ROW)
    return (width == 1 ? *field : width == 2 ? load_u16(field) : load_u32(field)) + (vu){0};
  if (width == 2)
    return widen_shorts(at.layout == PACKED ? load_shorts(field)
                                            : gather_shorts(field, at.data.stride));
  if (at.layout == PACKED)
    return width == 1 ? (vu)widen_bytes(broadcast_bytes(field), 0) : (vu)load(field);
  return gather_words(field, at.data.stride) & (width == 1 ? 255 : ~0u);
}

/* Reads 16 bytes. The format's FIELDS must list them as 4-byte fields. */
INLINE vu read_bytes(cursor at, int offset) {
  const int packed_word = 4 * FQ_PANEL_ROWS;
  const uint8_t *field = block_field_address(at, offset, 4);
  if (at.direction == ALONG_ROW)
    return at.layout == PACKED ? broadcast_words(field, packed_word) : broadcast_bytes(field);
  if (at.direction == ROW_IN_SEGMENT)
    return load_segments(field + at.word * at.data.stride, 4 * at.data.stride);
  return at.layout == PACKED ? (vu)load(field + at.word * packed_word)
                             : transpose_words(field, at.data.stride, at.word);
}

/* Reads 32 bytes, one for each weight of a group. */
INLINE codes read_codes(cursor at, int offset) {
  return (codes){read_bytes(at, offset), read_bytes(at, offset + 16)};
}

/* Reads a word that has one bit for each weight, and expands each bit to a byte of 0 or 16. At
 * least 12 bytes must follow the word in the block. */
INLINE codes read_fifth_bits(cursor at, int offset) {
  vu words = at.direction == ROW_IN_SEGMENT ? read_bytes(at, offset) : read_integer(at, offset, 4);
  vu lane = lane_numbers() % 4; /* within its segment */
  vu word = word_numbers(at);
  vu byte = (at.direction == ACROSS_ROWS ? 4 * lane : (vu){0}) + word / 2;
  vu bit = 0x08040201 << word % 2 * 4;
  return (codes){bit_to_sixteen(shuffle_bytes(words, byte * 0x01010101), bit),
                 bit_to_sixteen(shuffle_bytes(words, (byte + 2) * 0x01010101), bit)};
}

INLINE scaling read_group_scaling_as(cursor at, fq_type type) {
  int64_t offset = (at.block >> at.blocks_per_scale_log2) * fq_type_size(type);
  return (scaling){read_float(at, at.scales, offset, type),
                   read_float(at, at.biases, offset, type)};
}

/* Reads the scale and bias of a format that keeps them in separate arrays. */
INLINE scaling read_group_scaling(cursor at) {
  return at.scale_type == FQ_F16    ? read_group_scaling_as(at, FQ_F16)
         : at.scale_type == FQ_BF16 ? read_group_scaling_as(at, FQ_BF16)
                                    : read_group_scaling_as(at, FQ_F32);
}

/* Byte number `index` of each word. On x86 it is one shuffle, whose index 0x80 gives a zero. */
INLINE vi byte_of(vu words, int index) {
  if (LANES == 4)
    return (vi)(words >> 8 * index & 255);
  return (vi)shuffle_bytes(words, lane_numbers() % 4 * 4 + (0x80808000 + (uint32_t)index));
}

INLINE codes split_nibbles(vu bytes) { return (codes){bytes & 0x0f0f0f0f, high_nibbles(bytes)}; }

/* Takes `count` bits of each byte, starting at bit `first`, and moves them to bit `place`. */
INLINE codes extract_bits(codes bytes, int first, int count, int place) {
  uint32_t mask = 0x01010101u * (((1u << count) - 1) << place);
  if (__builtin_constant_p(first) && first == 4 && count == 4 && place == 0)
    return (codes){high_nibbles(bytes.low), high_nibbles(bytes.high)};
  if (!__builtin_constant_p(first) && place > 0)
    return (codes){bytes.low >> first << place & mask, bytes.high >> first << place & mask};
  if (first < place)
    return (codes){bytes.low << (place - first) & mask, bytes.high << (place - first) & mask};
  return (codes){bytes.low >> (first - place) & mask, bytes.high >> (first - place) & mask};
}

INLINE codes or_codes(codes a, codes b) { return (codes){a.low | b.low, a.high | b.high}; }
