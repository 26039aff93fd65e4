/* The order of 2-bit codes that Q2_K, Q3_K and TQ2_0 share. Each half of a block has 32 bytes for
 * its four groups. The codes of group g are bits 2g and 2g + 1 of those bytes. */
#include "formats/rounding.h"

#define SCALING FQ_BLOCK_SCALES
enum { BLOCK_GROUPS = 8 };

INLINE codes decode_two_bits(cursor at, unsigned group) {
  return extract_bits(read_codes(at, AT(two_bits) + group / 4 * FQ_GROUP), group % 4 * 2, 2, 0);
}

/* The same, but the codes of an odd group come out times 4, which saves a shift. */
INLINE codes decode_scaled_two_bits(cursor at, unsigned group) {
  const codes bytes = read_codes(at, AT(two_bits) + group / 4 * FQ_GROUP);
  const uint32_t shift = group / 2 % 2 * 4, mask = 0x03030303u << group % 2 * 2;
  return (codes){bytes.low >> shift & mask, bytes.high >> shift & mask};
}

INLINE float inverse_code_factor(unsigned group) { return group % 2 ? 0.25f : 1; }

/* Stores the low two bits of the codes of a whole block. */
INLINE void store_two_bits(block *out, const int8_t *code) {
  for (int group = 0; group < BLOCK_GROUPS; group++)
    insert_bits(out->two_bits + group / 4 * FQ_GROUP, group % 4 * 2, code + group * FQ_GROUP, 0, 2);
}
