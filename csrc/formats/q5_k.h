/* ggml's Q5_K: Q4_K with a fifth bit for each weight.
 *
 *   | 16 bytes: see k_scales.h | 32 bytes: group g's top bits in bit g | 128 bytes: as in Q4_K |
 */
typedef struct {
  uint16_t super_scale, super_bias;
  uint8_t packed_scales[12], fifth_bits[32], nibbles[128];
} block;
_Static_assert(sizeof(block) == 176, "Q5_K has 5.5 bits for each weight");

#define GGML_TYPE 13
enum { CODE_BITS = 5 };

#include "formats/k_scales.h"

INLINE codes decode_codes(cursor at, int group) {
  return or_codes(decode_nibbles(at, group),
                  extract_bits(read_codes(at, AT(fifth_bits)), group, 1, 4));
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  block out;
  if (!encode_scales_and_nibbles(x, &fit, &out))
    return false;
  for (int group = 0; group < BLOCK_GROUPS; group++)
    insert_bits(out.fifth_bits, group, fit.levels + group * FQ_GROUP, 4, 1);
  memcpy(to.data, &out, sizeof out);
  return true;
}
