/* The SIMD operations that all Arm64 instruction sets share. scalar.h documents them. */
#pragma once

#include <arm_neon.h>

#include "cpu/isa/four_lanes.h"

enum {
  UNROLLS_BLOCKS = true,
  DOT_TILE_VECTORS = 5,
  OUTER_TILE_WIDTH = 4,
  STRIP_REGISTERS = 5,
  STRIP_TILE_HEIGHT = 4,
  DOT_IS_SIGNED = true,
};

/* ---- Floats ---- */

INLINE vf keep_in_register(vf values) { return values; }

INLINE vf force_evaluation(vf values) {
  __asm__ volatile("" : "+w"(values));
  return values;
}

INLINE vf multiply_add(vf a, vf b, vf c) {
  return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

/* `fmax` and `fmaxnm` are not used, because they do not return `b` when an operand is NaN. */
INLINE vf max_floats(vf a, vf b) { return blend(a > b, a, b); }
INLINE vf min_floats(vf a, vf b) { return blend(a < b, a, b); }

INLINE vi max_ints(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi min_ints(vi a, vi b) { return (vi)vminq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi round_to_ints(vf values) { return (vi)vcvtnq_s32_f32((float32x4_t)values); }

INLINE vi swap_lanes(vi v, int distance) {
  return (vi)(distance == 1 ? vrev64q_s32((int32x4_t)v) : vextq_s32((int32x4_t)v, (int32x4_t)v, 2));
}

INLINE uint32_t movemask(vi mask) { return vaddvq_u32((uint32x4_t)(mask & (vi){1, 2, 4, 8})); }

#define HORIZONTAL_SUM_ORDER {0, 1, 2, 3}
INLINE four_floats horizontal_sums(vf a, vf b, vf c, vf d) {
  return (four_floats)vpaddq_f32(vpaddq_f32((float32x4_t)a, (float32x4_t)b),
                                 vpaddq_f32((float32x4_t)c, (float32x4_t)d));
}

/* ---- 16-bit lanes ---- */

INLINE vu widen_shorts(vh shorts) { return (vu)vmovl_u16((uint16x4_t)shorts); }
INLINE vh narrow_to_shorts(vu words) { return (vh)vmovn_u32((uint32x4_t)words); }
INLINE vf f16_to_floats(vh shorts) { return (vf)vcvt_f32_f16((float16x4_t)shorts); }
INLINE vh floats_to_f16(vf values) { return (vh)vcvt_f16_f32((float32x4_t)values); }

/* ---- One row in each lane ---- */

INLINE vu load_segments(const uint8_t *from, int64_t stride) { return (vu)vld1q_u8(from); }

INLINE vu zip_words(vu a, vu b, int half) {
  return (vu)(half ? vzip2q_u32((uint32x4_t)a, (uint32x4_t)b)
                   : vzip1q_u32((uint32x4_t)a, (uint32x4_t)b));
}

INLINE vu zip_pairs(vu a, vu b, int half) {
  return (vu)(half ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b)
                   : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

INLINE void transpose_segments(vu v[4]) {
  const vu a = v[0], b = v[1], c = v[2], d = v[3];
  EACH(i, 4) {
    v[i] = zip_pairs(zip_words(a, b, i / 2), zip_words(c, d, i / 2), i % 2);
  }
}

/* ---- 16 bytes of one row ---- */

INLINE vu broadcast_bytes(const void *from) { return load_segments(from, 0); }

INLINE vu broadcast_words(const uint8_t *from, int64_t stride) {
  return gather_words(from, stride);
}

INLINE vu interleave_bytes(vu even, vu odd, int half) {
  return (vu)(half ? vzip2q_u8((uint8x16_t)even, (uint8x16_t)odd)
                   : vzip1q_u8((uint8x16_t)even, (uint8x16_t)odd));
}

INLINE vu shuffle_bytes(vu table, vu indices) {
  return (vu)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE vf look_up_floats(const float table[16], vi indices) {
  vu bytes = (vu)indices * 0x04040404 + 0x03020100;
  return (vf)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
}

/* `tbl` returns zero for an index outside the table, which clears the upper bytes of each lane. */
INLINE vi widen_bytes(vu bytes, int part) {
  return (vi)shuffle_bytes(bytes, lane_numbers() + (0x80808000 + (uint32_t)part * LANES));
}

INLINE vi load_signed_bytes(const void *from) {
  return (vi)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load_u32(from)))));
}

INLINE void store_group_bytes(void *to, const vi ints[GROUP_REGISTERS]) {
  EACH(half, 2) {
    const vi *four = ints + 4 * half;
    uint16x8_t first = vuzp1q_u16((uint16x8_t)four[0], (uint16x8_t)four[1]);
    uint16x8_t second = vuzp1q_u16((uint16x8_t)four[2], (uint16x8_t)four[3]);
    vst1q_u8((uint8_t *)to + 16 * half, vuzp1q_u8((uint8x16_t)first, (uint8x16_t)second));
  }
}

/* ---- Bytes ---- */

INLINE vu high_nibbles(vu bytes) { return (vu)vshrq_n_u8((uint8x16_t)bytes, 4); }

INLINE vu bit_to_sixteen(vu bytes, vu bits) {
  return (vu)vtstq_u8((uint8x16_t)bytes, (uint8x16_t)bits) & 0x10101010;
}

INLINE vi segment_sums(vi a, vi b, vi c, vi d) {
  return (vi)vpaddq_s32(vpaddq_s32((int32x4_t)a, (int32x4_t)b),
                        vpaddq_s32((int32x4_t)c, (int32x4_t)d));
}
