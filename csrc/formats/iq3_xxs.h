/* ggml's IQ3_XXS: weight = super_scale / 4 * (2 * scale + 1) * level, with a grid of 256 entries of
 * 4 weights, and a scale for each 32.
 *
 *   | super_scale: f16 | 64 indices: u8 | 8 x (4 x 7 bits: signs | 4 bits: scale) |
 */
typedef struct {
  uint16_t super_scale;
  uint8_t indices[64], signs_and_scales[32];
} block;
_Static_assert(sizeof(block) == 98, "IQ3_XXS has 3.0625 bits for each weight");

#define GGML_TYPE 18
#define FIELDS {{1, 2}, {24, 4}}
#define GRID IQ3_XXS_GRID
#define LEVELS {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}
enum { CODE_BITS = 7, ENTRY_WEIGHTS = 4, TRAITS = SHORT_SCALES | RARE };

#include "formats/grid.h"

INLINE int zero_point(int group) { return 64; }

INLINE scaling decode_scaling(cursor at, int group) {
  const vi scale = odd_scale(read_element(at, AT(signs_and_scales), group, 32) >> 28);
  return (scaling){.scale = read_f16(at, AT(super_scale)) / 4 * to_floats(scale)};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  return byte_indices(read_element(at, AT(indices), 2 * group + set, 32));
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  add_signs(runs, unpack_signs(read_element(at, AT(signs_and_scales), group, 32)));
}
