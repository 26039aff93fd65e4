/* ggml's Q6_K: weight = super_scale * scale * (code - 32), with a signed 8-bit scale for each 16
 * of the block's 256 weights.
 *
 *   | 2 x 64 bytes: low 4 bits | 2 x 32 bytes: high 2 bits | 16 scales: i8 | super_scale: f16 |
 *
 * Each half of the block has four groups of 32. Groups 0 and 1 are in the low nibbles of that
 * half's 64 bytes, and groups 2 and 3 in the high nibbles. The high bits of group g are bits 2g
 * and 2g + 1 of that half's 32 bytes. */
typedef struct {
  uint8_t nibbles[128], high_bits[64];
  int8_t scales[16];
  uint16_t super_scale;
} block;
_Static_assert(sizeof(block) == 210, "Q6_K has 6.5625 bits for each weight");

#define GGML_TYPE 14
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{52, 4}, {1, 2}}
enum { BLOCK_GROUPS = 8, CODE_BITS = 6, TRAITS = SUBSCALED | SHORT_SCALES };
enum { SCALE_GROUP = FQ_GROUP / 2, LOWEST_LEVEL = -32, HIGHEST_LEVEL = 31 };

#include "formats/even_levels.h"

INLINE int zero_point(int group) { return 32; }

INLINE scaling decode_scaling(cursor at, int group) {
  vu two = read_integer(at, AT(scales) + group / 2 * 4, 4) << (group % 2 ? 0 : 16);
  return (scaling){.scale = read_f16(at, AT(super_scale)),
                   .subscales = {(vi)(two << 8) >> 24, (vi)two >> 24}};
}

INLINE int nibbles_offset(int group) { return (group / 4 * 2 + group % 2) * FQ_GROUP; }
INLINE int high_bits_offset(int group) { return group / 4 * FQ_GROUP; }

INLINE codes decode_codes(cursor at, int group) {
  return or_codes(
      extract_bits(read_codes(at, AT(nibbles) + nibbles_offset(group)), group / 2 % 2 * 4, 4, 0),
      extract_bits(read_codes(at, AT(high_bits) + high_bits_offset(group)), group % 4 * 2, 2, 4));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  if (!fit_block(x, -128, 127, &fit))
    return false;
  block out = {.super_scale = fit.super_scale};
  for (int i = 0; i < SCALE_GROUPS; i++)
    out.scales[i] = (int8_t)fit.scales[i];
  for (int group = 0; group < BLOCK_GROUPS; group++) {
    int8_t *code = fit.levels + group * FQ_GROUP;
    for (int i = 0; i < FQ_GROUP; i++)
      code[i] -= LOWEST_LEVEL;
    insert_bits(out.nibbles + nibbles_offset(group), group / 2 % 2 * 4, code, 0, 4);
    insert_bits(out.high_bits + high_bits_offset(group), group % 4 * 2, code, 4, 2);
  }
  memcpy(to.data, &out, sizeof out);
  return true;
}
