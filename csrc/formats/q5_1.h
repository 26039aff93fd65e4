/* ggml's Q5_1: weight = scale * code + bias.
 *
 *   | scale: f16 | bias: f16 | 4 + 16 bytes: codes, as in Q5_0 |
 */
#include "formats/rounding.h"

typedef struct {
  uint16_t scale, bias;
  uint8_t fifth_bits[4], nibbles[16];
} block;
_Static_assert(sizeof(block) == 24, "Q5_1 has 6 bits for each weight");

#define GGML_TYPE 7
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{2, 2}, {5, 4}}
enum { BLOCK_GROUPS = 1, CODE_BITS = 5, TRAITS = BIASED | SHORT_SCALES };

INLINE int zero_point(int group) { return 0; }

INLINE scaling decode_scaling(cursor at, int group) { return read_scale_and_bias(at, AT(scale)); }

INLINE codes decode_codes(cursor at, int group) {
  return or_codes(split_nibbles(read_bytes(at, AT(nibbles))), read_fifth_bits(at, AT(fifth_bits)));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  vi code[GROUP_REGISTERS];
  if (!round_min_max(x, CODE_BITS, to.data + AT(scale), to.data + AT(bias), code))
    return false;
  store_fifth_bits(to.data + AT(fifth_bits), code);
  store_nibbles(to.data + AT(nibbles), code);
  return true;
}
