/* ggml's Q5_0: weight = scale * (code - 16).
 *
 *   | scale: f16 | 32 bits: the top bit of weight j in bit j | 16 bytes: nibbles, as in Q4_0 |
 */
#include "formats/rounding.h"

typedef struct {
  uint16_t scale;
  uint8_t fifth_bits[4], nibbles[16];
} block;
_Static_assert(sizeof(block) == 22, "Q5_0 has 5.5 bits for each weight");

#define GGML_TYPE 6
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{1, 2}, {5, 4}}
enum { BLOCK_GROUPS = 1, CODE_BITS = 5, TRAITS = SHORT_SCALES };

INLINE int zero_point(int group) { return 16; }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale))};
}

INLINE codes decode_codes(cursor at, int group) {
  return or_codes(split_nibbles(read_bytes(at, AT(nibbles))), read_fifth_bits(at, AT(fifth_bits)));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  vi code[GROUP_REGISTERS];
  if (!round_symmetric(x, CODE_BITS, to.data + AT(scale), code))
    return false;
  store_fifth_bits(to.data + AT(fifth_bits), code);
  store_nibbles(to.data + AT(nibbles), code);
  return true;
}
