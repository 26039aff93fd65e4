/* ggml's IQ2_XS: a grid of 512 entries of 8 weights, and a scale for each 16. See iq2.h.
 *
 *   | super_scale: f16 | 32 x (9 bits: index | 7 bits: signs) | 16 x 4 bits: scales |
 */
typedef struct {
  uint16_t super_scale, runs[32];
  uint8_t scales[8];
} block;
_Static_assert(sizeof(block) == 74, "IQ2_XS has 2.3125 bits for each weight");

#define GGML_TYPE 17
#define FIELDS {{1, 2}, {18, 4}}
#define GRID IQ2_XS_GRID
enum { TRAITS = SUBSCALED | SHORT_SCALES | RARE };

#include "formats/iq2.h"

INLINE scaling decode_scaling(cursor at, int group) {
  return read_half_scales(at, AT(scales), group);
}

/* The indices with their signs still above them. */
INLINE four_indices read_four_runs(cursor at, int group) {
  const vu first = read_integer(at, AT(runs) + 8 * group, 4);
  const vu second = read_integer(at, AT(runs) + 8 * group + 4, 4);
  return (four_indices){(first & 0xffff) | second << 16, first >> 16 | (second & 0xffff0000)};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  const four_indices four = read_four_runs(at, group);
  return (four_indices){four.even & 0x01ff01ff, four.odd & 0x01ff01ff};
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  const four_indices four = read_four_runs(at, group);
  add_signs(runs, with_eighth_signs((four.even >> 9 & 0x007f007f) | (four.odd >> 1 & 0x7f007f00)));
}
