/* The instruction set `scalar`: portable C, using the compiler's generic 16-byte vectors. This
 * file documents the constants and operations that every instruction set must define. */
#pragma once

#include "cpu/isa/four_lanes.h"

/* The tuning table, which `python bench/run.py tune` sweeps. A strip is LANES rows, one in each
 * lane. A vector is one row of activations. */
enum {
  TILE_STRIPS = 2,          /* strips in a tile of the tiled kernel */
  TILE_VECTORS = 3,         /* vectors in that tile */
  UNPACKED_COLS = 1024,     /* columns that it unpacks at once */
  STREAM_STRIPS = 2,        /* adjacent strips in a tile of the streaming kernel, if packed */
  TWO_STREAM_VECTORS = 1,   /* up to this many vectors, that tile also has as many distant strips */
  PACKED_VECTORS = 2,       /* the most vectors in that tile */
  IN_PLACE_VECTORS = 1,     /* the same in place; for more vectors, the weights are repacked */
  STREAM_VECTORS = 4,       /* the largest batch that uses the streaming kernel */
  PANEL_AHEAD_BYTES = 1024, /* how far the streaming kernel prefetches in a panel */
  BLOCK_AHEAD_BYTES = 512,  /* the same for blocks of 256, beyond the next block */
  ROW_AHEAD_BYTES = 384,    /* the same in each row, in place */
  FOUR_AHEAD_BYTES = 0,     /* the same if one vector reads four streams; 0 keeps it to two */
  PREFETCH_LEVEL = 1,       /* the cache that it prefetches into */
  UNROLLS_BLOCKS = false,   /* whether one-vector tiles unroll the loop over a block's groups */
  DOT_TILE_VECTORS = 3,     /* vectors in a tile of `dot_tiles`, which has four rows */
  OUTER_TILE_WIDTH = 2,  /* registers across a tile of `outer_tiles` that has 3 or more vectors */
  STRIP_REGISTERS = 3,   /* registers of queries in a tile of attention for many queries */
  STRIP_TILE_HEIGHT = 4, /* keys or head elements in that tile; it divides LANES */
};

typedef uint8_t byte_lanes __attribute__((vector_size(16)));
typedef int16_t short_lanes __attribute__((vector_size(16)));
typedef uint16_t ushort_lanes __attribute__((vector_size(16)));

/* ---- Floats ---- */

/* Rounds twice. In every other instruction set it is fused, and rounds once. */
#define UNFUSED_MULTIPLY_ADD
INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }

/* A hint to load a value once, rather than as a memory operand of each instruction that uses it. */
INLINE vf keep_in_register(vf values) { return values; }

/* A hint to compute a value here. The compiler might otherwise delay it, and spill its inputs. */
INLINE vf force_evaluation(vf values) { return values; }

/* Both return `b` if either operand is NaN, as on x86. */
INLINE vf max_floats(vf a, vf b) { return blend(a > b, a, b); }
INLINE vf min_floats(vf a, vf b) { return blend(a < b, a, b); }

INLINE vi max_ints(vi a, vi b) { return (vi)blend(a > b, (vf)a, (vf)b); }
INLINE vi min_ints(vi a, vi b) { return (vi)blend(a < b, (vf)a, (vf)b); }

/* Rounds to nearest, ties to even. Magnitudes must be below 2^22. */
INLINE vi round_to_ints(vf values) { return (vi)(values + 0x1.8p23f) - 0x4b400000; }

/* Lane i of the result is lane i ^ distance; `distance` is a constant power of two. */
INLINE vi swap_lanes(vi v, int distance) {
  return (vi){v[distance], v[1 ^ distance], v[2 ^ distance], v[3 ^ distance]};
}

/* Bit i of the result is set if lane i of a comparison's result is true. */
INLINE uint32_t movemask(vi mask) {
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}

/* The sums of the lanes of a, b, c and d. Each is added as a balanced binary tree, whose leaves are
 * the lanes in HORIZONTAL_SUM_ORDER. Attention needs to know this, to give the same bits elsewhere.
 */
#define HORIZONTAL_SUM_ORDER {0, 1, 2, 3}
INLINE four_floats horizontal_sums(vf a, vf b, vf c, vf d) {
  return ((vf){a[0], b[0], c[0], d[0]} + (vf){a[1], b[1], c[1], d[1]}) +
         ((vf){a[2], b[2], c[2], d[2]} + (vf){a[3], b[3], c[3], d[3]});
}

/* ---- 16-bit lanes ---- */

INLINE vu widen_shorts(vh shorts) { return __builtin_convertvector(shorts, vu); }
INLINE vh narrow_to_shorts(vu words) { return __builtin_convertvector(words, vh); }

/* Subnormal values are converted as integers, so that a flush-to-zero mode cannot lose them. */
INLINE vf f16_to_floats(vh shorts) {
  vu bits = widen_shorts(shorts);
  vi size = (vi)bits & 0x7fff;
  vi rebiased = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  vf value = blend(size < 0x400, to_floats(size) * 0x1p-24f, (vf)rebiased);
  return (vf)((vu)value | (bits & 0x8000) << 16);
}

INLINE vh floats_to_f16(vf values) {
  vi size = (vi)values & 0x7fffffff;
  vi normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  vi subnormal = (vi)((vf)size + 0.5f) - 0x3f000000; /* the addition rounds to 2^-24 */
  vi half = (vi)blend(size < 113 << 23, (vf)subnormal, (vf)min_ints(normal, splat_int(0x7c00)));
  return narrow_to_shorts((vu)(half | ((size > 0x7f800000) & 0x200)) | ((vu)values >> 16 & 0x8000));
}

/* ---- One row in each lane ---- */

/* Loads 16-byte segment i of the register from `from + i * stride`. */
INLINE vu load_segments(const uint8_t *from, int64_t stride) {
  vu bytes;
  memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

/* In each segment, transposes the 4 x 4 matrix of words whose rows are the four registers. */
INLINE void transpose_segments(vu v[4]) {
  const vu a = v[0], b = v[1], c = v[2], d = v[3];
  EACH(i, 4) {
    v[i] = (vu){a[i], b[i], c[i], d[i]};
  }
}

/* ---- 16 bytes of one row, broadcast to every segment ---- */

INLINE vu broadcast_bytes(const void *from) { return load_segments(from, 0); }

/* The 16 bytes are four words that lie `stride` bytes apart. */
INLINE vu broadcast_words(const uint8_t *from, int64_t stride) {
  return gather_words(from, stride);
}

/* Interleaves bytes 8 * half to 8 * half + 7 of `even` and `odd`. */
INLINE vu interleave_bytes(vu even, vu odd, int half) {
  byte_lanes a = (byte_lanes)even, b = (byte_lanes)odd;
  int i = 8 * half;
  return (vu)(byte_lanes){a[i],     b[i],     a[i + 1], b[i + 1], a[i + 2], b[i + 2],
                          a[i + 3], b[i + 3], a[i + 4], b[i + 4], a[i + 5], b[i + 5],
                          a[i + 6], b[i + 6], a[i + 7], b[i + 7]};
}

/* Zero-extends LANES bytes, starting at byte part * LANES. */
INLINE vi widen_bytes(vu bytes, int part) {
  return (vi)interleave_bytes(interleave_bytes(bytes, (vu){0}, part / 2), (vu){0}, part % 2);
}

/* Each lane's entry of the table. The indices are from 0 to 15. */
INLINE vf look_up_floats(const float table[16], vi indices) {
  return (vf){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

/* Sign-extends LANES bytes. */
INLINE vi load_signed_bytes(const void *from) {
  return (vi)(load_u32(from) * (vu){1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}

/* Stores the low byte of each of 32 integers. */
INLINE void store_group_bytes(void *to, const vi ints[GROUP_REGISTERS]) {
  int32_t flat[FQ_GROUP];
  memcpy(flat, ints, sizeof flat);
  for (int i = 0; i < FQ_GROUP; i++)
    ((uint8_t *)to)[i] = (uint8_t)flat[i];
}

/* ---- Bytes ---- */

INLINE vu high_nibbles(vu bytes) { return bytes >> 4 & 0x0f0f0f0f; }

/* A table lookup, like `pshufb`: each byte of `indices`, from 0 to 15, selects a byte from the
 * same 16-byte segment of `table`. */
static __attribute__((noinline, const, unused)) vu shuffle_bytes(vu table, vu indices) {
  const uint8_t *bytes = (const uint8_t *)&table;
  vu chosen = {0};
  EACH(i, 4) {
    vu index = indices >> 8 * i & 15;
    chosen |= (vu){bytes[index[0]], bytes[index[1]], bytes[index[2]], bytes[index[3]]} << 8 * i;
  }
  return chosen;
}

/* Each byte of `bits` has one bit set. The result's byte is 16 if `bytes` has that bit, else 0. */
INLINE vu bit_to_sixteen(vu bytes, vu bits) {
  return (vu)((byte_lanes)(bytes & bits) != 0) & 0x10101010;
}

/* ---- Integer dot products ---- */

/* Subtracts from each int16 two products of an unsigned code, below 128, and a signed
 * activation. */
INLINE vu subtract_products(vu sums, vu codes, vu x) {
  ushort_lanes w = (ushort_lanes)codes;
  ushort_lanes even = (ushort_lanes)((short_lanes)((ushort_lanes)x << 8) >> 8);
  ushort_lanes odd = (ushort_lanes)((short_lanes)x >> 8);
  return (vu)((ushort_lanes)sums - (w & 0xff) * even - (w >> 8) * odd);
}

/* In each segment, adds to the four lanes of `sums` the sums of that segment of a, b, c and d.
 * Each lane is a pair of int16 values. */
INLINE vu add_segment_sums(vu sums, vu a, vu b, vu c, vu d) {
  ushort_lanes total = (ushort_lanes)sums;
  EACH(i, 4) {
    total += (ushort_lanes)(vu){a[i], b[i], c[i], d[i]};
  }
  return (vu)total;
}

INLINE vu duplicate_low_shorts(vu words) { return (words & 0xffff) | words << 16; }

/* Adds each lane's two int16 values, and multiplies by the int16 that `multipliers` holds in
 * both halves of that lane. */
INLINE vi add_short_pairs(vu sums, vu multipliers) {
  return (((vi)(sums << 16) >> 16) + ((vi)sums >> 16)) * ((vi)multipliers >> 16);
}

#include "cpu/isa/int16_dot.h"
