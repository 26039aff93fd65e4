/* ggml's IQ1_S: a scale and a delta for each 32 weights. See iq1.h.
 *
 *   | super_scale: f16 | 32 x 8 bits: indices, low |
 *   | 8 x (4 x 3 bits: indices, high | 3 bits: scale | 1 bit: sign of delta) |
 */
typedef struct {
  uint16_t super_scale;
  uint8_t indices_low[32];
  uint16_t rest[8];
} block;
_Static_assert(sizeof(block) == 50, "IQ1_S has 1.5625 bits for each weight");

#define GGML_TYPE 19
#define FIELDS {{1, 2}, {12, 4}}
enum { TRAITS = SHORT_SCALES | RARE };

#include "formats/iq1.h"

INLINE scaling decode_scaling(cursor at, int group) {
  const vi scale = odd_scale(read_element(at, AT(rest), group, 16) >> 12 & 7);
  return (scaling){.scale = read_f16(at, AT(super_scale)) / 8 * to_floats(scale)};
}

INLINE four_indices read_indices(cursor at, int group, int set) {
  const vu low = read_element(at, AT(indices_low), group, 32);
  return join_indices(low, read_element(at, AT(rest), group, 16), 3, 3);
}

INLINE void add_sign_bits(cursor at, int group, vu runs[4]) {
  const vu rest = read_element(at, AT(rest), group, 16);
  EACH(r, 4) {
    runs[r] |= -(rest >> 15) & 0x88888888;
  }
}
