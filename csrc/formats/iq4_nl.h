/* ggml's IQ4_NL: weight = scale * level; see iq4.h.
 *
 *   | scale: f16 | 16 bytes: nibbles, as in Q4_0 |
 */
typedef struct {
  uint16_t scale;
  uint8_t nibbles[16];
} block;
_Static_assert(sizeof(block) == 18, "IQ4_NL has 4.5 bits for each weight");

#define GGML_TYPE 20
#define FIELDS {{1, 2}, {4, 4}}
enum { BLOCK_GROUPS = 1 };

#include "formats/iq4.h"

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale))};
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  if (!is_searchable(x) || !store_f16(to.data + AT(scale), fit_scale_group(x).scale))
    return false;
  int8_t levels[FQ_GROUP];
  choose_levels(x, (scale_and_bias){.scale = load_f16(to.data + AT(scale))}, levels);
  store_levels(to.data + AT(nibbles), levels);
  return true;
}
