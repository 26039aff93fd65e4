/* Conversions of E4M3, the 8-bit float with 4 bits of exponent (biased by 7) and 3 of mantissa.
 * These functions handle the magnitude: the low 7 bits. The largest is 448, and 127 means NaN. */
#pragma once

enum { E4M3_NAN = 127 };
#define E4M3_LARGEST 448.0f

/* The magnitude of each lane's low byte, times 2^exponent. E4M3_NAN counts as 480.
 *
 * Below 2^-6 the first formula adds a leading 1 that a subnormal does not have. The second takes it
 * away, and is the smaller of the two only there. */
INLINE vf from_e4m3(vu bytes, int exponent) {
  const uint32_t bias = (uint32_t)(127 - 7 + exponent) << 23;
  const vf least_normal = (vf)(bias + (1 << 23) + (vu){0});
  vf normal = (vf)((bytes << 20 & 127 << 20) + bias);
  return min_floats(normal, multiply_add(normal, splat(2), -least_normal));
}

/* Rounds values from 0 to E4M3_LARGEST to the nearest, with ties to even. */
INLINE vi to_e4m3(vf magnitudes) {
  vi bits = (vi)magnitudes, is_subnormal = magnitudes < 0x1p-6f;
  vi normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  return (is_subnormal & round_to_ints(magnitudes * 0x1p9f)) | (~is_subnormal & normal);
}
