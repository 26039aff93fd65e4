/* ggml's IQ2_XXS: a grid of 256 entries of 8 weights, and a scale for each 32. See iq2.h.
 *
 *   | super_scale: f16 | 8 x (4 indices: u8 | 4 x 7 bits: signs | 4 bits: scale) |
 */
typedef struct {
  uint16_t super_scale;
  uint8_t groups[64];
} block;
_Static_assert(sizeof(block) == 66, "IQ2_XXS has 2.0625 bits for each weight");

#define GGML_TYPE 16
#define FIELDS {{1, 2}, {16, 4}}
#define GRID IQ2_XXS_GRID
enum { TRAITS = SHORT_SCALES | RARE };

#include "formats/iq2.h"

INLINE vu signs_and_scale(cursor at, int group) {
  return read_integer(at, AT(groups) + 8 * group + 4, 4);
}

INLINE scaling decode_scaling(cursor at, int group) {
  const vi scale = odd_scale(signs_and_scale(at, group) >> 28);
  return (scaling){.scale = read_f16(at, AT(super_scale)) / 8 * to_floats(scale)};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  return byte_indices(read_integer(at, AT(groups) + 8 * group, 4));
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  add_signs(runs, unpack_signs(signs_and_scale(at, group)));
}
