/* The SIMD operations that `avx512` and `avx512vnni` share. scalar.h documents them. */
#pragma once

#include "cpu/isa/x86_intrinsics.h"

#define LANES 16
#include "cpu/isa/vectors.h"

enum {
  UNROLLS_BLOCKS = true,
  DOT_TILE_VECTORS = 6,
  OUTER_TILE_WIDTH = 4,
  STRIP_REGISTERS = 3,
  STRIP_TILE_HEIGHT = 8,
};

/* ---- Floats ---- */

INLINE vf keep_in_register(vf values) {
#ifdef __AVX512F__ /* not when emulated */
  __asm__("" : "+v"(values));
#endif
  return values;
}

INLINE vf force_evaluation(vf values) { return values; } /* 32 registers need no such hint */

INLINE vf multiply_add(vf a, vf b, vf c) {
  return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}
INLINE vf max_floats(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE vf min_floats(vf a, vf b) { return (vf)_mm512_min_ps((__m512)a, (__m512)b); }
INLINE vi max_ints(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vi min_ints(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE vi round_to_ints(vf values) { return (vi)_mm512_cvtps_epi32((__m512)values); }

INLINE vi swap_lanes(vi v, int distance) {
  return (vi)_mm512_permutexvar_epi32((__m512i)(lane_numbers() ^ (uint32_t)distance), (__m512i)v);
}

INLINE vf look_up_floats(const float table[16], vi indices) {
  return (vf)_mm512_permutexvar_epi32((__m512i)indices, _mm512_loadu_si512(table));
}

/* Optional: lane i gets lane indices[i] % 16 of the table. */
#define HAS_FLOAT_TABLE
INLINE vf permute_floats(vf table, vi indices) {
  return (vf)_mm512_permutexvar_epi32((__m512i)indices, (__m512i)table);
}

INLINE uint32_t movemask(vi mask) { return _mm512_movepi32_mask((__m512i)mask); }

/* In each 16-byte segment, the four lanes of the result are the sums of that segment of a, b, c
 * and d. `type` gives the elements that are added. */
#define ADD_SEGMENTS(type, a, b, c, d)                                                             \
  __extension__({                                                                                  \
    type ab = (type)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b) +                                \
              (type)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);                                 \
    type cd = (type)_mm512_unpacklo_epi32((__m512i)c, (__m512i)d) +                                \
              (type)_mm512_unpackhi_epi32((__m512i)c, (__m512i)d);                                 \
    (type) _mm512_unpacklo_epi64((__m512i)ab, (__m512i)cd) +                                       \
        (type)_mm512_unpackhi_epi64((__m512i)ab, (__m512i)cd);                                     \
  })

#define HORIZONTAL_SUM_ORDER {0, 2, 1, 3, 8, 10, 9, 11, 4, 6, 5, 7, 12, 14, 13, 15}
INLINE four_floats horizontal_sums(vf a, vf b, vf c, vf d) {
  vf sums = ADD_SEGMENTS(vf, a, b, c, d);
  sums += (vf)swap_lanes((vi)sums, 8);
  sums += (vf)swap_lanes((vi)sums, 4);
  return (four_floats){sums[0], sums[1], sums[2], sums[3]};
}

/* ---- 16-bit lanes ---- */

INLINE vu widen_shorts(vh shorts) { return (vu)_mm512_cvtepu16_epi32((__m256i)shorts); }
INLINE vh narrow_to_shorts(vu words) { return (vh)_mm512_cvtepi32_epi16((__m512i)words); }
INLINE vf f16_to_floats(vh shorts) { return (vf)_mm512_cvtph_ps((__m256i)shorts); }
INLINE vh floats_to_f16(vf values) { return (vh)_mm512_cvtps_ph((__m512)values, 0); }

/* ---- One row in each lane ---- */

INLINE __m512i broadcast_segment(const void *from) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(from));
}

/* A masked broadcast costs a load and a blend, and does not use the shuffle port. */
INLINE vu load_segments(const uint8_t *from, int64_t stride) {
  __m512i all = broadcast_segment(from);
  EACH(i, 3) {
    all = _mm512_mask_broadcast_i32x4(all, (__mmask16)(0xf0 << 4 * i),
                                      _mm_loadu_si128((const void *)(from + (i + 1) * stride)));
  }
  return (vu)all;
}

/* This is faster than the gather instruction on AMD, and on Intel with the microcode update that
 * slowed gathers. */
INLINE vu gather_words(const uint8_t *from, int64_t stride) {
  __m512i words = _mm512_set1_epi32((int)load_u32(from));
  EACH(i, LANES - 1) {
    words =
        _mm512_mask_set1_epi32(words, (__mmask16)(2 << i), (int)load_u32(from + (i + 1) * stride));
  }
  return (vu)words;
}

INLINE vh gather_shorts(const uint8_t *from, int64_t stride) {
  vh shorts = {0};
  EACH(i, LANES) {
    shorts[i] = load_u16(from + i * stride);
  }
  return shorts;
}

INLINE void transpose_segments(vu v[4]) {
  __m512i pairs[4];
  EACH(i, 2) {
    pairs[i] = _mm512_unpacklo_epi32((__m512i)v[2 * i], (__m512i)v[2 * i + 1]);
    pairs[i + 2] = _mm512_unpackhi_epi32((__m512i)v[2 * i], (__m512i)v[2 * i + 1]);
  }
  EACH(i, 2) {
    v[2 * i] = (vu)_mm512_unpacklo_epi64(pairs[2 * i], pairs[2 * i + 1]);
    v[2 * i + 1] = (vu)_mm512_unpackhi_epi64(pairs[2 * i], pairs[2 * i + 1]);
  }
}

/* ---- 16 bytes of one row, broadcast to every segment ---- */

INLINE vu broadcast_bytes(const void *from) { return (vu)broadcast_segment(from); }

INLINE vu broadcast_words(const uint8_t *from, int64_t stride) {
  __m512i words = _mm512_set1_epi32((int)load_u32(from));
  EACH(i, 3) {
    words = _mm512_mask_set1_epi32(words, (__mmask16)(0x2222 << i),
                                   (int)load_u32(from + (i + 1) * stride));
  }
  return (vu)words;
}

INLINE vu interleave_bytes(vu even, vu odd, int half) {
  return (vu)(half ? _mm512_unpackhi_epi8((__m512i)even, (__m512i)odd)
                   : _mm512_unpacklo_epi8((__m512i)even, (__m512i)odd));
}

INLINE vi widen_bytes(vu bytes, int part) {
  return (vi)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)(lane_numbers() + 0x80808000));
}

INLINE vi load_signed_bytes(const void *from) {
  return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE void store_group_bytes(void *to, const vi ints[GROUP_REGISTERS]) {
  EACH(i, GROUP_REGISTERS) {
    _mm_storeu_si128((void *)((char *)to + i * LANES), _mm512_cvtepi32_epi8((__m512i)ints[i]));
  }
}

/* ---- Bytes ---- */

INLINE vu high_nibbles(vu bytes) { return bytes >> 4 & 0x0f0f0f0f; }

INLINE vu shuffle_bytes(vu table, vu indices) {
  return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE vu bit_to_sixteen(vu bytes, vu bits) {
  return (vu)_mm512_maskz_mov_epi8(_mm512_test_epi8_mask((__m512i)bytes, (__m512i)bits),
                                   _mm512_set1_epi8(16));
}

INLINE vi segment_sums(vi a, vi b, vi c, vi d) { return ADD_SEGMENTS(vi, a, b, c, d); }
