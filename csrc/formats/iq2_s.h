/* ggml's IQ2_S: a grid of 1024 entries of 8 weights, and a scale for each 16. See iq2.h.
 *
 *   | super_scale: f16 | 32 x 8 bits: indices, low | 256 bits: signs | 32 x 2 bits: indices, high |
 *   | 16 x 4 bits: scales |
 */
typedef struct {
  uint16_t super_scale;
  uint8_t indices_low[32], signs[32], indices_high[8], scales[8];
} block;
_Static_assert(sizeof(block) == 82, "IQ2_S has 2.5625 bits for each weight");

#define GGML_TYPE 22
#define FIELDS {{1, 2}, {20, 4}}
#define GRID IQ2_S_GRID
enum { TRAITS = SUBSCALED | SHORT_SCALES | RARE };

#include "formats/iq2.h"

INLINE scaling decode_scaling(cursor at, int group) {
  return read_half_scales(at, AT(scales), group);
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  const vu low = read_element(at, AT(indices_low), group, 32);
  return join_indices(low, read_element(at, AT(indices_high), group, 8), 2, 2);
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  add_signs(runs, read_element(at, AT(signs), group, 32));
}
