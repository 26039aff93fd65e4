/* ggml's Q2_K: weight = super_scale * scale * code - super_bias * bias, with a 4-bit scale and bias
 * for each 16 of the block's 256 weights.
 *
 *   | 16 x (4 bits: scale | 4 bits: bias) | 64 bytes: see two_bits.h |
 *   | super_scale: f16 | super_bias: f16 |
 */
typedef struct {
  uint8_t scales[16], two_bits[64];
  uint16_t super_scale, super_bias;
} block;
_Static_assert(sizeof(block) == 84, "Q2_K has 2.625 bits for each weight");

#define GGML_TYPE 10
#define FIELDS {{20, 4}, {2, 2}}
enum { CODE_BITS = 4, TRAITS = BIASED | HALVED | SHORT_SCALES | RARE };
enum { SCALE_GROUP = FQ_GROUP / 2, LOWEST_LEVEL = 0, HIGHEST_LEVEL = 3 };

#include "formats/two_bits.h"

#include "formats/even_levels.h"

INLINE int zero_point(int group) { return 0; }

/* Each nibble is masked where it lies, and its place value is divided out of the block's scale. */
INLINE scaling decode_scaling(cursor at, int group) {
  const scaling super = read_scale_and_bias(at, AT(super_scale));
  const vf scale = super.scale * inverse_code_factor(group);
  const vi four = (vi)(read_integer(at, AT(scales) + group / 2 * 4, 4) >> group % 2 * 16);
  return (scaling){.scale = scale * to_floats(four & 0xf),
                   .bias = super.bias / -0x10 * to_floats(four & 0xf0),
                   .second_scale = scale / 0x100 * to_floats(four & 0xf00),
                   .second_bias = super.bias / -0x1000 * to_floats(four & 0xf000)};
}

INLINE codes decode_codes(cursor at, int group) { return decode_scaled_two_bits(at, group); }

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  if (!fit_block(x, 0, 15, &fit))
    return false;
  block out = {.super_scale = fit.super_scale, .super_bias = fit.super_bias};
  for (int i = 0; i < SCALE_GROUPS; i++)
    out.scales[i] = (uint8_t)(fit.scales[i] | fit.biases[i] << 4);
  store_two_bits(&out, fit.levels);
  memcpy(to.data, &out, sizeof out);
  return true;
}
