/* The SIMD operations that `avx2` and `avxvnni` share. scalar.h documents them. */
#pragma once

#include "cpu/isa/x86_intrinsics.h"

#define LANES 8
#define STREAMS_FLOATS /* see float_streaming.h */
#include "cpu/isa/vectors.h"

enum {
  UNROLLS_BLOCKS = true,
  DOT_TILE_VECTORS = 3,
  OUTER_TILE_WIDTH = 2,
  STRIP_REGISTERS = 3,
  STRIP_TILE_HEIGHT = 4,
};

/* ---- Floats ---- */

INLINE vf keep_in_register(vf values) {
  __asm__("" : "+x"(values));
  return values;
}

INLINE vf force_evaluation(vf values) {
  __asm__ volatile("" : "+x"(values));
  return values;
}

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf max_floats(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf min_floats(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi max_ints(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi min_ints(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE vi round_to_ints(vf values) { return (vi)_mm256_cvtps_epi32(values); }

INLINE vi swap_lanes(vi v, int distance) {
  __m256i lanes = (__m256i)v;
  return (vi)(distance == 1   ? _mm256_shuffle_epi32(lanes, 0xb1)
              : distance == 2 ? _mm256_shuffle_epi32(lanes, 0x4e)
                              : _mm256_permute2x128_si256(lanes, lanes, 1));
}

INLINE vf look_up_floats(const float table[16], vi indices) {
  __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)indices);
  __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)indices);
  return (vf)_mm256_blendv_ps(low, high, (__m256)((vu)indices << 28));
}

INLINE uint32_t movemask(vi mask) { return (uint32_t)_mm256_movemask_ps((vf)mask); }

#define HORIZONTAL_SUM_ORDER {0, 2, 1, 3, 4, 6, 5, 7}
INLINE four_floats horizontal_sums(vf a, vf b, vf c, vf d) {
  vf ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  vf cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  vf pairs = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
}

/* ---- 16-bit lanes ---- */

INLINE vu widen_shorts(vh shorts) { return (vu)_mm256_cvtepu16_epi32((__m128i)shorts); }

INLINE vh narrow_to_shorts(vu words) {
  return (vh)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                              _mm256_extracti128_si256((__m256i)words, 1));
}

INLINE vf f16_to_floats(vh shorts) { return _mm256_cvtph_ps((__m128i)shorts); }
INLINE vh floats_to_f16(vf values) { return (vh)_mm256_cvtps_ph(values, 0); }

/* ---- One row in each lane ---- */

INLINE vh gather_shorts(const uint8_t *from, int64_t stride) {
  __m128i shorts = _mm_set1_epi16((short)load_u16(from));
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + stride), 1);
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + 2 * stride), 2);
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + 3 * stride), 3);
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + 4 * stride), 4);
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + 5 * stride), 5);
  shorts = _mm_insert_epi16(shorts, (short)load_u16(from + 6 * stride), 6);
  return (vh)_mm_insert_epi16(shorts, (short)load_u16(from + 7 * stride), 7);
}

INLINE __m256i broadcast_u32(const uint8_t *from) { return _mm256_set1_epi32((int)load_u32(from)); }

/* A broadcast from memory costs only a load, and blends run on any port. */
INLINE vu broadcast_words(const uint8_t *from, int64_t stride) {
  __m256i first = _mm256_blend_epi32(broadcast_u32(from), broadcast_u32(from + stride), 0x22);
  __m256i second =
      _mm256_blend_epi32(broadcast_u32(from + 2 * stride), broadcast_u32(from + 3 * stride), 0x88);
  return (vu)_mm256_blend_epi32(first, second, 0xcc);
}

INLINE vu gather_words(const uint8_t *from, int64_t stride) {
  return (vu)_mm256_blend_epi32((__m256i)broadcast_words(from, stride),
                                (__m256i)broadcast_words(from + 4 * stride, stride), 0xf0);
}

INLINE vu load_segments(const uint8_t *from, int64_t stride) {
  __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)from));
  return (vu)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(from + stride)), 1);
}

INLINE void transpose_segments(vu v[4]) {
  __m256i pairs[4];
  EACH(i, 2) {
    pairs[i] = _mm256_unpacklo_epi32((__m256i)v[2 * i], (__m256i)v[2 * i + 1]);
    pairs[i + 2] = _mm256_unpackhi_epi32((__m256i)v[2 * i], (__m256i)v[2 * i + 1]);
  }
  EACH(i, 2) {
    v[2 * i] = (vu)_mm256_unpacklo_epi64(pairs[2 * i], pairs[2 * i + 1]);
    v[2 * i + 1] = (vu)_mm256_unpackhi_epi64(pairs[2 * i], pairs[2 * i + 1]);
  }
}

/* ---- 16 bytes of one row, broadcast to every segment ---- */

INLINE vu broadcast_bytes(const void *from) {
  return (vu)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

INLINE vu interleave_bytes(vu even, vu odd, int half) {
  return (vu)(half ? _mm256_unpackhi_epi8((__m256i)even, (__m256i)odd)
                   : _mm256_unpacklo_epi8((__m256i)even, (__m256i)odd));
}

INLINE vi widen_bytes(vu bytes, int part) {
  vu indices = (vu){0, 1, 2, 3, 4, 5, 6, 7} + (0x80808000 + (uint32_t)part * LANES);
  return (vi)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}

INLINE vi load_signed_bytes(const void *from) {
  return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_group_bytes(void *to, const vi ints[GROUP_REGISTERS]) {
  __m256i first = _mm256_packus_epi32((__m256i)(ints[0] & 255), (__m256i)(ints[1] & 255));
  __m256i second = _mm256_packus_epi32((__m256i)(ints[2] & 255), (__m256i)(ints[3] & 255));
  __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
}

INLINE __m256i add_lane_pairs(vi a, vi b) {
  return _mm256_add_epi32(_mm256_unpacklo_epi32((__m256i)a, (__m256i)b),
                          _mm256_unpackhi_epi32((__m256i)a, (__m256i)b));
}

INLINE vi segment_sums(vi a, vi b, vi c, vi d) {
  __m256i ab = add_lane_pairs(a, b), cd = add_lane_pairs(c, d);
  return (vi)_mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
}

/* ---- Bytes ---- */

INLINE vu high_nibbles(vu bytes) { return bytes >> 4 & 0x0f0f0f0f; }

INLINE vu shuffle_bytes(vu table, vu indices) {
  return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

/* `psignb` treats bit 7 as a negative sign, so the bytes that test bit 7 start from -16. */
INLINE vu bit_to_sixteen(vu bytes, vu bits) {
  vu sixteens = 0x10101010 | (bits >> 7 & 0x01010101) * 0xf0;
  return (vu)_mm256_sign_epi8((__m256i)sixteens, (__m256i)(bytes & bits));
}
