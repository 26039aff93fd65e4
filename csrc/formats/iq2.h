/* The code that the three IQ2 formats share: weight = super_scale / 8 * (2 * scale + 1) * level. */
#define LEVELS {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0}
enum { CODE_BITS = 7, ENTRY_WEIGHTS = 8 };

#include "formats/grid.h"

INLINE int zero_point(int group) { return 64; }

/* For a format with a 4-bit scale for each 16 weights, starting at byte `offset`. */
INLINE scaling read_half_scales(cursor at, int offset, int group) {
  const vu both = read_element(at, offset, group, 8);
  return (scaling){.scale = read_f16(at, AT(super_scale)) / 8,
                   .subscales = {odd_scale(both & 15), odd_scale(both >> 4)}};
}
