/* Portable primitives, in the compiler's generic 16-byte vectors. They define what each
 * instruction set must supply. */
#pragma once

#include "cpu/isa/four_lanes.h"

/* Register tiles. A strip is LANES rows, one in each lane. */
enum {
  TILE_STRIPS = 2,        /* strips in a tile */
  TILE_VECTORS = 3,       /* vectors in a tile over an unpacked panel */
  PACKED_VECTORS = 3,     /* vectors in a tile that decodes packed weights as it goes */
  IN_PLACE_VECTORS = 4,   /* vectors that share one strip as it is decoded in place */
  STREAM_VECTORS = 4,     /* the largest batch for which unpacking a packed panel does not pay */
  STREAMS = 2,            /* distant tiles of packed weights that one vector meets at once */
  UNROLLS_BLOCKS = false, /* whether a one-vector tile is worth a copy for each group of a block */
  DOT_TILE_VECTORS = 3,   /* float vectors that meet four rows at once */
  OUTER_TILE_WIDTH = 2,   /* registers across the tallest tile of float outer products */
};

typedef uint8_t byte_lanes __attribute__((vector_size(16)));
typedef int16_t short_lanes __attribute__((vector_size(16)));
typedef uint16_t ushort_lanes __attribute__((vector_size(16)));

/* ---- Floats ---- */

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }

/* Asks for one load, where a compiler would repeat it as an operand of each use. */
INLINE vf in_register(vf values) { return values; }

/* Asks for a value now, where a compiler would put off the arithmetic and spill its inputs. */
INLINE vf computed_here(vf values) { return values; }

/* Both give `b` if either is NaN. */
INLINE vf max_floats(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf min_floats(vf a, vf b) { return choose(a < b, a, b); }

INLINE vi max_ints(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }
INLINE vi min_ints(vi a, vi b) { return (vi)choose(a < b, (vf)a, (vf)b); }

/* To nearest, ties to even; for magnitudes below 2^22. */
INLINE vi round_to_ints(vf values) { return (vi)(values + 0x1.8p23f) - 0x4b400000; }

/* Lane i of the result is lane i ^ distance; `distance` is a constant power of two. */
INLINE vi swap_lanes(vi v, int distance) {
  return (vi){v[distance], v[1 ^ distance], v[2 ^ distance], v[3 ^ distance]};
}

/* Bit i is set where lane i of a comparison is true. */
INLINE uint32_t lane_bits(vi mask) {
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}

INLINE four_floats sum_each(vf a, vf b, vf c, vf d) {
  return ((vf){a[0], b[0], c[0], d[0]} + (vf){a[1], b[1], c[1], d[1]}) +
         ((vf){a[2], b[2], c[2], d[2]} + (vf){a[3], b[3], c[3], d[3]});
}

/* ---- 16-bit lanes ---- */

INLINE vu widen_halves(vh halves) { return __builtin_convertvector(halves, vu); }
INLINE vh narrow_words(vu words) { return __builtin_convertvector(words, vh); }

/* Subnormal halves go through an integer, so that flush-to-zero modes cannot lose them. */
INLINE vf f16_to_floats(vh halves) {
  vu bits = widen_halves(halves);
  vi size = (vi)bits & 0x7fff;
  vi rebiased = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  vf value = choose(size < 0x400, to_floats(size) * 0x1p-24f, (vf)rebiased);
  return (vf)((vu)value | (bits & 0x8000) << 16);
}

INLINE vh floats_to_f16(vf values) {
  vi size = (vi)values & 0x7fffffff;
  vi normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  vi subnormal = (vi)((vf)size + 0.5f) - 0x3f000000; /* the addition rounds to 2^-24 */
  vi half = (vi)choose(size < 113 << 23, (vf)subnormal, (vf)min_ints(normal, splat_int(0x7c00)));
  return narrow_words((vu)(half | ((size > 0x7f800000) & 0x200)) | ((vu)values >> 16 & 0x8000));
}

/* ---- One row in each lane ---- */

/* 16 bytes for each segment of a vector. */
INLINE vu load_segments(const uint8_t *from, int64_t stride) {
  vu bytes;
  memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

/* One of the four words that start at `from` in each row; callers go on to take all four. */
INLINE vu transpose_words(const uint8_t *from, int64_t stride, int word) {
  return gather_words(from + 4 * word, stride);
}

/* ---- 16 bytes of one row, repeated to fill a vector ---- */

INLINE vu repeat_bytes(const void *from) { return load_segments(from, 0); }

INLINE vu repeat_words(const uint8_t *from, int64_t stride) { return gather_words(from, stride); }

/* Bytes 8 * half to 8 * half + 7 of `even` and `odd`, in turn. */
INLINE vu interleave_bytes(vu even, vu odd, int half) {
  byte_lanes a = (byte_lanes)even, b = (byte_lanes)odd;
  int i = 8 * half;
  return (vu)(byte_lanes){a[i],     b[i],     a[i + 1], b[i + 1], a[i + 2], b[i + 2],
                          a[i + 3], b[i + 3], a[i + 4], b[i + 4], a[i + 5], b[i + 5],
                          a[i + 6], b[i + 6], a[i + 7], b[i + 7]};
}

/* LANES unsigned bytes, from byte part * LANES on. */
INLINE vi widen_bytes(vu bytes, int part) {
  return (vi)interleave_bytes(interleave_bytes(bytes, (vu){0}, part / 2), (vu){0}, part % 2);
}

/* The low byte of each of 32 integers. */
INLINE void store_group_bytes(void *to, const vi ints[GROUP_VECTORS]) {
  int32_t flat[FQ_GROUP];
  memcpy(flat, ints, sizeof flat);
  for (int i = 0; i < FQ_GROUP; i++)
    ((uint8_t *)to)[i] = (uint8_t)flat[i];
}

/* ---- Bytes ---- */

INLINE vu high_nibbles(vu bytes) { return bytes >> 4 & 0x0f0f0f0f; }

/* Each byte of `picks`, from 0 to 15, chooses a byte of the same 16-byte segment of `table`. */
static __attribute__((noinline, const, unused)) vu shuffle_bytes(vu table, vu picks) {
  const uint8_t *bytes = (const uint8_t *)&table;
  vu chosen = {0};
  EACH(i, 4) {
    vu pick = picks >> 8 * i & 15;
    chosen |= (vu){bytes[pick[0]], bytes[pick[1]], bytes[pick[2]], bytes[pick[3]]} << 8 * i;
  }
  return chosen;
}

/* 16 in each byte that has the one bit which is set in the same byte of `bits`, and 0 elsewhere. */
INLINE vu sixteen_where(vu bytes, vu bits) {
  return (vu)((byte_lanes)(bytes & bits) != 0) & 0x10101010;
}

/* ---- Integer dot products ---- */

/* Each int16 loses two products of an unsigned code, below 128, and a signed activation. */
INLINE vu subtract_products(vu sums, vu codes, vu x) {
  ushort_lanes w = (ushort_lanes)codes;
  ushort_lanes even = (ushort_lanes)((short_lanes)((ushort_lanes)x << 8) >> 8);
  ushort_lanes odd = (ushort_lanes)((short_lanes)x >> 8);
  return (vu)((ushort_lanes)sums - (w & 0xff) * even - (w >> 8) * odd);
}

/* In int16 pairs, lane i of each segment gains the four lanes of that segment of a, b, c or d. */
INLINE vu add_segment_sums(vu sums, vu a, vu b, vu c, vu d) {
  ushort_lanes total = (ushort_lanes)sums;
  EACH(i, 4) {
    total += (ushort_lanes)(vu){a[i], b[i], c[i], d[i]};
  }
  return (vu)total;
}

INLINE vu repeat_low_shorts(vu words) { return (words & 0xffff) | words << 16; }

/* Each lane's two int16 sums, added and multiplied by the int16 that it has twice in `factors`. */
INLINE vi add_short_pairs(vu sums, vu factors) {
  return (((vi)(sums << 16) >> 16) + ((vi)sums >> 16)) * ((vi)factors >> 16);
}

#include "cpu/isa/int16_dot.h"
