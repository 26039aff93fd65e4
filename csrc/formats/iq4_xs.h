/* ggml's IQ4_XS: weight = super_scale * (scale - 32) * level, with a 6-bit scale for each of 8
 * groups. iq4.h has the levels.
 *
 *   | super_scale: f16 | 8 x 2 bits: scales, high | 8 x 4 bits: scales, low | 8 x 16: nibbles |
 */
typedef struct {
  uint16_t super_scale, scales_high;
  uint32_t scales_low;
  uint8_t nibbles[128];
} block;
_Static_assert(sizeof(block) == 136, "IQ4_XS has 4.25 bits for each weight");

#define GGML_TYPE 23
#define FIELDS {{2, 2}, {33, 4}}
enum { BLOCK_GROUPS = 8 };

#include "formats/iq4.h"

INLINE scaling decode_scaling(cursor at, int group) {
  vu high = read_integer(at, AT(scales_high), 2) << 4 >> 2 * group & 0x30;
  vu scale = high | (read_integer(at, AT(scales_low), 4) >> 4 * group & 15);
  return (scaling){.scale = read_f16(at, AT(super_scale)) * to_floats((vi)scale - 32)};
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  if (!fit_block(x, -32, 31, &fit))
    return false;
  block out = {.super_scale = fit.super_scale};
  for (int group = 0; group < BLOCK_GROUPS; group++) {
    uint32_t scale = (uint32_t)(fit.scales[group] + 32);
    out.scales_high |= (uint16_t)(scale >> 4 << 2 * group);
    out.scales_low |= (scale & 15) << 4 * group;
    store_levels(out.nibbles + 16 * group, fit.levels + group * FQ_GROUP);
  }
  memcpy(to.data, &out, sizeof out);
  return true;
}
