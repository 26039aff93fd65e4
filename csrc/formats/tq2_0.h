/* ggml's TQ2_0: ternary weights of 2 bits each. See ternary.h.
 *
 *   | 64 bytes: see two_bits.h | scale: f16 |
 */
typedef struct {
  uint8_t two_bits[64];
  uint16_t scale;
} block;
_Static_assert(sizeof(block) == 66, "TQ2_0 has 2.0625 bits for each weight");

#define GGML_TYPE 35
#define FIELDS {{16, 4}, {1, 2}}

#include "formats/ternary.h"
#include "formats/two_bits.h"

INLINE int zero_point(int group) { return group % 2 ? 4 : 1; }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale)) * inverse_code_factor(group)};
}

INLINE codes decode_codes(cursor at, int group) { return decode_scaled_two_bits(at, group); }

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  block out = {0};
  int8_t code[TERNARY_WEIGHTS];
  if (!round_to_ternary(x, &out, code))
    return false;
  store_two_bits(&out, code);
  memcpy(to.data, &out, sizeof out);
  return true;
}
