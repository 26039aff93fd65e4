/* Conversions of E4M3, the 8-bit float with 4 bits of exponent (biased by 7) and 3 of mantissa.
 * These functions handle the magnitude: the low 7 bits. The largest is 448, and 127 means NaN. */
#pragma once

enum { E4M3_NAN = 127 };
#define E4M3_LARGEST 448.0f

/* The magnitude of one of each lane's four bytes, times 2^exponent. E4M3_NAN counts as 480.
 *
 * Two bytes at a time become bfloat16, so calls for bytes 0 and 2, or 1 and 3, share that work.
 * Below 2^-6 it adds a leading 1 that a subnormal does not have. The last line takes that away:
 * its second formula is the smaller of the two only there. */
INLINE vf from_e4m3(vu words, int byte, int exponent) {
  const uint32_t bias = (uint32_t)(127 - 7 + exponent) << 7;
  const vf least_normal = (vf)(((bias + 128) << 16) + (vu){0});
  vu pair = ((byte % 2 ? words >> 4 : words << 4) & 0x07f007f0) + bias * 0x10001;
  vf normal = (vf)(byte < 2 ? pair << 16 : pair & 0xffff0000);
  return min_floats(normal, multiply_add(normal, splat(2), -least_normal));
}

/* Rounds values from 0 to E4M3_LARGEST to the nearest, with ties to even. */
INLINE vi to_e4m3(vf magnitudes) {
  vi bits = (vi)magnitudes, is_subnormal = magnitudes < 0x1p-6f;
  vi normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  return (is_subnormal & round_to_ints(magnitudes * 0x1p9f)) | (~is_subnormal & normal);
}
