/* ggml's Q3_K: weight = super_scale * (scale - 32) * (code - 4), with a 6-bit scale for each 16 of
 * the block's 256 weights.
 *
 *   | 32 bytes: third bits | 64 bytes: see two_bits.h | 12 bytes: scales | super_scale: f16 |
 *
 * The third bits of group g are bit g of the 32 bytes. Scale i has its low four bits in nibble
 * i / 8 of byte i % 8, and its top two in pair i / 4 of byte 8 + i % 4. */
typedef struct {
  uint8_t third_bits[32], two_bits[64], scales_low[8], scales_high[4];
  uint16_t super_scale;
} block;
_Static_assert(sizeof(block) == 110, "Q3_K has 3.4375 bits for each weight");

#define GGML_TYPE 11
#define FIELDS {{27, 4}, {1, 2}}
enum { CODE_BITS = 4, TRAITS = SUBSCALED | SHORT_SCALES | RARE };
enum { SCALE_GROUP = FQ_GROUP / 2, LOWEST_LEVEL = -4, HIGHEST_LEVEL = 3 };

#include "formats/two_bits.h"

#include "formats/even_levels.h"

INLINE int zero_point(int group) { return 4; }

INLINE scaling decode_scaling(cursor at, int group) {
  const vu low = read_integer(at, AT(scales_low) + group / 2 % 2 * 4, 4) >> group / 4 * 4;
  const vu high = read_integer(at, AT(scales_high), 4) >> group / 2 * 2;
  const vi two = (vi)(((low & 0x0f0f0f0f) | (high << 4 & 0x30303030)) >> group % 2 * 16);
  return (scaling){.scale = read_f16(at, AT(super_scale)),
                   .subscales = {(two & 255) - 32, (two >> 8 & 255) - 32}};
}

INLINE codes decode_codes(cursor at, int group) {
  return or_codes(decode_two_bits(at, group),
                  extract_bits(read_codes(at, AT(third_bits)), group, 1, 2));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  if (!fit_block(x, -32, 31, &fit))
    return false;
  block out = {.super_scale = fit.super_scale};
  for (int i = 0; i < SCALE_GROUPS; i++) {
    const int scale = fit.scales[i] + 32;
    out.scales_low[i % 8] |= (uint8_t)((scale & 15) << i / 8 * 4);
    out.scales_high[i % 4] |= (uint8_t)(scale >> 4 << i / 4 * 2);
  }
  for (int i = 0; i < BLOCK_GROUPS * FQ_GROUP; i++)
    fit.levels[i] -= LOWEST_LEVEL;
  store_two_bits(&out, fit.levels);
  for (int group = 0; group < BLOCK_GROUPS; group++)
    insert_bits(out.third_bits, group, fit.levels + group * FQ_GROUP, 2, 1);
  memcpy(to.data, &out, sizeof out);
  return true;
}
