/* The code that Q4_K and Q5_K share. A block has 8 groups, each with a 6-bit scale and bias:
 * weight = super_scale * scale * code - super_bias * bias. ggml calls the two factors d and
 * dmin.
 *
 *   | super_scale: f16 | super_bias: f16 | 12 bytes: the groups' 6-bit scales and biases |
 *
 * For groups 0-3, the scales are the low six bits of bytes 0-3, and the biases those of bytes
 * 4-7. For groups 4-7, the low four bits are in bytes 8-11 (the scale in the low nibble, the
 * bias in the high one), and the top two bits are the top two bits of bytes 0-7. */
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{2, 2}, {sizeof(block) / 4 - 1, 4}}
enum { BLOCK_GROUPS = 8, TRAITS = BIASED | SHORT_SCALES };
enum { SCALE_GROUP = FQ_GROUP, LOWEST_LEVEL = 0, HIGHEST_LEVEL = (1 << CODE_BITS) - 1 };

#include "formats/even_levels.h"

INLINE int zero_point(int group) { return 0; }

INLINE vf read_six_bits(cursor at, int group, int is_bias) {
  vu first = read_integer(at, AT(packed_scales) + 4 * is_bias, 4), four = first & 0x3f3f3f3f;
  if (group >= 4)
    four = (read_integer(at, AT(packed_scales) + 8, 4) >> 4 * is_bias & 0x0f0f0f0f) |
           (first >> 2 & 0x30303030);
  return to_floats(byte_of(four, group % 4));
}

INLINE scaling decode_scaling(cursor at, int group) {
  scaling super = read_scale_and_bias(at, AT(super_scale));
  return (scaling){.scale = super.scale * read_six_bits(at, group, false),
                   .bias = -super.bias * read_six_bits(at, group, true)};
}

INLINE codes decode_nibbles(cursor at, int group) {
  return extract_bits(read_codes(at, AT(nibbles) + group / 2 * FQ_GROUP), group % 2 * 4, 4, 0);
}

/* Fills in the whole block except Q5_K's fifth bits. */
INLINE bool encode_scales_and_nibbles(const float *x, fitted_block *fit, block *out) {
  if (!fit_block(x, 0, 63, fit))
    return false;
  *out = (block){.super_scale = fit->super_scale, .super_bias = fit->super_bias};
  for (int i = 0; i < 4; i++) {
    out->packed_scales[i] = (uint8_t)(fit->scales[i] | fit->scales[i + 4] >> 4 << 6);
    out->packed_scales[i + 4] = (uint8_t)(fit->biases[i] | fit->biases[i + 4] >> 4 << 6);
    out->packed_scales[i + 8] = (uint8_t)((fit->scales[i + 4] & 15) | fit->biases[i + 4] << 4);
  }
  for (int group = 0; group < BLOCK_GROUPS; group++)
    insert_bits(out->nibbles + group / 2 * FQ_GROUP, group % 2 * 4, fit->levels + group * FQ_GROUP,
                0, 4);
  return true;
}
