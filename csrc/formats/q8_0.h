/* ggml's Q8_0: weight = scale * byte.
 *
 *   | scale: f16 | 32 bytes: weight j in byte j, signed |
 */
#include "formats/rounding.h"

typedef struct {
  uint16_t scale;
  int8_t bytes[32];
} block;
_Static_assert(sizeof(block) == 34, "Q8_0 has 8.5 bits for each weight");

#define GGML_TYPE 8
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{1, 2}, {8, 4}}
enum { BLOCK_GROUPS = 1, CODE_BITS = 8, TRAITS = SHORT_SCALES };

INLINE int zero_point(int group) { return 128; }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale))};
}

INLINE codes decode_codes(cursor at, int group) {
  codes bytes = read_codes(at, AT(bytes));
  return (codes){bytes.low ^ 0x80808080, bytes.high ^ 0x80808080};
}

/* Ties round away from zero, as with `roundf` in ggml. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  float scale = max_abs(x, FQ_GROUP) / 127, inverse = inverse_or_zero(scale);
  if (!store_f16(to.data + AT(scale), scale))
    return false;
  vi code[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    vf steps = load(x + i * LANES) * inverse;
    code[i] = truncate_to_ints(2 * steps) - truncate_to_ints(steps);
  }
  store_group_bytes(to.data + AT(bytes), code);
  return true;
}
