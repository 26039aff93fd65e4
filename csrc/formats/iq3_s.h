/* ggml's IQ3_S: weight = super_scale * (2 * scale + 1) * level, with a grid of 512 entries of 4
 * weights, and a scale for each 32.
 *
 *   | super_scale: f16 | 64 x 8 bits: indices, low | 64 bits: indices, high | 256 bits: signs |
 *   | 8 x 4 bits: scales |
 */
typedef struct {
  uint16_t super_scale;
  uint8_t indices_low[64], indices_high[8], signs[32], scales[4];
} block;
_Static_assert(sizeof(block) == 110, "IQ3_S has 3.4375 bits for each weight");

#define GGML_TYPE 21
#define FIELDS {{1, 2}, {27, 4}}
#define GRID IQ3_S_GRID
#define LEVELS {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}
enum { CODE_BITS = 5, ENTRY_WEIGHTS = 4, TRAITS = SHORT_SCALES | RARE };

#include "formats/grid.h"

INLINE int zero_point(int group) { return 16; }

INLINE scaling decode_scaling(cursor at, int group) {
  const vi scale = odd_scale(read_element(at, AT(scales), group, 4));
  return (scaling){.scale = read_f16(at, AT(super_scale)) * to_floats(scale)};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  const vu low = read_element(at, AT(indices_low), 2 * group + set, 32);
  return join_indices(low, read_element(at, AT(indices_high), group, 8) >> 4 * set, 1, 1);
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  add_signs(runs, read_element(at, AT(signs), group, 32));
}
