/* The code that IQ4_NL and IQ4_XS share. A 4-bit code is an index into a table of 16 levels,
 * which are closer together near zero. */
#define SCALING FQ_BLOCK_SCALES
#define LEVELS {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
#define CANDIDATE_SPACING 0.04f
enum {
  CODE_BITS = 8,
  TRAITS = SHORT_SCALES,
  SCALE_GROUP = FQ_GROUP,
  LOWEST_LEVEL = -127,
  HIGHEST_LEVEL = 113
};

INLINE int zero_point(int group) { return 128; }

INLINE codes decode_codes(cursor at, int group) {
  return split_nibbles(read_bytes(at, AT(nibbles) + 16 * group));
}

INLINE vf nearest_level(vf steps) {
  const int8_t levels[] = LEVELS;
  vi index = {0};
  EACH(k, 15) {
    index -= steps > (float)(levels[k] + levels[k + 1]) / 2; /* true is -1 */
  }
  return to_floats((vi)shuffle_bytes(byte_table(levels, 0), (vu)index << 24) >> 24);
}

#include "formats/search.h"

/* Converts one group's levels to codes, and stores them as nibbles in the order of Q4_0. */
INLINE void store_levels(uint8_t *to, const int8_t *chosen) {
  const int8_t levels[] = LEVELS;
  uint8_t code[FQ_GROUP] = {0};
  EACH(k, 15) {
    for (int i = 0; i < FQ_GROUP; i++)
      code[i] += chosen[i] > levels[k];
  }
  for (int i = 0; i < FQ_GROUP / 2; i++)
    to[i] = (uint8_t)(code[i] | code[i + FQ_GROUP / 2] << 4);
}
