/* ggml's Q4_K: 8 groups of 32 weights, each with a scale and a bias.
 *
 *   | 16 bytes: see k_scales.h | 4 x 32 bytes: group 2i in the low nibbles, 2i + 1 in the high |
 */
typedef struct {
  uint16_t super_scale, super_bias;
  uint8_t packed_scales[12], nibbles[128];
} block;
_Static_assert(sizeof(block) == 144, "Q4_K has 4.5 bits for each weight");

#define GGML_TYPE 12
enum { CODE_BITS = 4 };

#include "formats/k_scales.h"

INLINE codes decode_codes(cursor at, int group) { return decode_nibbles(at, group); }

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  fitted_block fit;
  block out;
  if (!encode_scales_and_nibbles(x, &fit, &out))
    return false;
  memcpy(to.data, &out, sizeof out);
  return true;
}
