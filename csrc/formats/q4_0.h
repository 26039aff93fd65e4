/* ggml's Q4_0: weight = scale * (code - 8).
 *
 *   | scale: f16 | 16 bytes: weight j in the low nibble of byte j, weight j + 16 in the high |
 */
#include "formats/rounding.h"

typedef struct {
  uint16_t scale;
  uint8_t nibbles[16];
} block;
_Static_assert(sizeof(block) == 18, "Q4_0 has 4.5 bits for each weight");

#define GGML_TYPE 2
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{1, 2}, {4, 4}}
enum { BLOCK_GROUPS = 1, CODE_BITS = 4, TRAITS = SHORT_SCALES };

INLINE int zero_point(int group) { return 8; }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale))};
}

INLINE codes decode_codes(cursor at, int group) {
  return split_nibbles(read_bytes(at, AT(nibbles)));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  vi code[GROUP_REGISTERS];
  if (!round_symmetric(x, CODE_BITS, to.data + AT(scale), code))
    return false;
  store_nibbles(to.data + AT(nibbles), code);
  return true;
}
