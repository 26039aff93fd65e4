/* ggml's IQ1_M: a scale for each 16 weights, and a delta for each 8. See iq1.h.
 *
 *   | 32 x 8 bits: indices, low | 32 x (3 bits: index, high | 1 bit: sign of delta) |
 *   | 4 x (4 x 3 bits: scales | 4 bits of super_scale, an f16, from the lowest) |
 */
typedef struct {
  uint8_t indices_low[32], rest[16];
  uint16_t scales[4];
} block;
_Static_assert(sizeof(block) == 56, "IQ1_M has 1.75 bits for each weight");

#define GGML_TYPE 29
#define FIELDS {{14, 4}}
enum { TRAITS = SUBSCALED | SHORT_SCALES | RARE };

#include "formats/iq1.h"

INLINE scaling decode_scaling(cursor at, int group) {
  const vu nibbles = (read_integer(at, AT(scales), 4) >> 12 & 0x000f000f) |
                     (read_integer(at, AT(scales) + 4, 4) >> 4 & 0x0f000f00);
  const vf super_scale = f16_to_floats(narrow_to_shorts((nibbles | nibbles >> 12) & 0xffff));
  const vu both = read_element(at, AT(scales), group / 2, 16) >> group % 2 * 6;
  return (scaling){.scale = super_scale / 8,
                   .subscales = {odd_scale(both & 7), odd_scale(both >> 3 & 7)}};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  const vu low = read_element(at, AT(indices_low), group, 32);
  return join_indices(low, read_element(at, AT(rest), group, 16), 3, 4);
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  const vu rest = read_element(at, AT(rest), group, 16);
  EACH(r, 4) {
    runs[r] |= (vu)((vi)(rest << (28 - 4 * r)) >> 31) & 0x88888888;
  }
}
