/* NVFP4, in ggml's layout: weight = level * scale / 2, where a level is twice a 4-bit E2M1 float.
 * Each 16 weights have an E4M3 scale, which is multiplied by the row's factor if there is one.
 *
 *   | 4 scales: E4M3 | 4 x 8 bytes: weight j of 16 in the low nibble of byte j, j + 8 in the high |
 *
 * As in ggml, a scale's sign bit is ignored, and the byte 0x7f means 0. */
#include "formats/e4m3.h"

typedef struct {
  uint8_t scales[4], nibbles[32];
} block;
_Static_assert(sizeof(block) == 36, "NVFP4 has 4.5 bits for each weight");

#define GGML_TYPE 40
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{9, 4}}
#define LEVELS {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
#define OWN_FLOATS
enum { BLOCK_GROUPS = 2, CODE_BITS = 5, TRAITS = HALVED | SHORT_SCALES | FACTORED | UNCOMMON };

INLINE int zero_point(int group) { return 12; }

INLINE scaling decode_scaling(cursor at, int group) {
  vu scales = read_integer(at, AT(scales), 4);
  scales &= ~(vu)((vb)scales == E4M3_NAN);
  return (scaling){.scale = from_e4m3(scales, 2 * group, -1),
                   .second_scale = from_e4m3(scales, 2 * group + 1, -1)};
}

/* Words 0 and 1 of a half are the low nibbles of its 8 bytes, and words 2 and 3 the high ones. */
INLINE vu decode_half(cursor at, int group, int half) {
  const int offset = AT(nibbles) + 16 * group;
  if (at.direction == ACROSS_ROWS) {
    codes both = split_nibbles(read_bytes(at_word(at, 2 * half + at.word % 2), offset));
    return at.word < 2 ? both.low : both.high;
  }
  vu word = lane_numbers() % 4, stored_word = word % 2 + 2 * (uint32_t)half;
  vu bytes = shuffle_bytes(read_bytes(at, offset), 0x03020100 + 0x04040404 * stored_word);
  return bytes >> word / 2 * 4 & 0x0f0f0f0f;
}

INLINE codes decode_codes(cursor at, int group) {
  return (codes){decode_half(at, group, 0), decode_half(at, group, 1)};
}

INLINE void decode_floats(cursor at, int group, vf values[GROUP_REGISTERS]) {
  const int parts = GROUP_REGISTERS / 2, zero = zero_point(group);
  scaling scales = decode_scaling(at, group);
  EACH(half, 2) {
    vf scale = (half ? scales.second_scale : scales.scale) * at.factor.scale;
    if (at.factor.divisor != 1)
      scale /= at.factor.divisor;
    vu levels =
        shuffle_bytes(byte_table((const int8_t[])LEVELS, zero), decode_half(at, group, half));
    EACH(i, parts) {
      values[half * parts + i] = to_floats(widen_bytes(levels, i) - zero) * scale;
    }
  }
}

/* The scale is the nearest to a sixth of the largest magnitude. Levels round with ties to even. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const int8_t levels[] = LEVELS;
  const float factor = to.factor;
  for (int part = 0; part < 4; part++, x += 16) {
    float amax = max_abs(x, 16) / factor;
    if (!(amax <= 6 * E4M3_LARGEST))
      return false;
    vi stored = to_e4m3(splat(amax / 6));
    float scale = from_e4m3((vu)stored, 0, 0)[0];
    if (!isfinite(6 * scale * factor))
      return false;
    int32_t code[16] = {0};
    for (int i = 0; i < 16 && scale > 0; i += LANES) {
      vf steps = load(x + i) / factor / scale, size = abs_floats(steps);
      vi index = (steps < 0) & 8;
      EACH(k, 7) {
        const float middle = (float)(levels[k] + levels[k + 1]) / 4;
        index -= k % 2 ? size >= middle : size > middle; /* true is -1 */
      }
      store(code + i, (vf)index);
    }
    to.data[AT(scales) + part] = (uint8_t)stored[0];
    for (int j = 0; j < 8; j++)
      to.data[AT(nibbles) + 8 * part + j] = (uint8_t)(code[j] | code[j + 8] << 4);
  }
  return true;
}
