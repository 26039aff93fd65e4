/* ggml's MXFP4: weight = 2^(exponent - 128) * level, where a level is twice a 4-bit E2M1 float.
 *
 *   | exponent: u8 | 16 bytes: nibbles, as in Q4_0; each is a sign bit and one of 8 magnitudes |
 */
#include "formats/rounding.h"

typedef struct {
  uint8_t exponent, nibbles[16];
} block;
_Static_assert(sizeof(block) == 17, "MXFP4 has 4.25 bits for each weight");

#define GGML_TYPE 39
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{1, 1}, {4, 4}}
#define LEVELS {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
enum { BLOCK_GROUPS = 1, CODE_BITS = 5, TRAITS = 0 };

INLINE int zero_point(int group) { return 12; }

/* The bits of 2^(exponent - 128). Exponents 0 and 1 give subnormal floats, which need the second
 * formula. */
INLINE vf power_of_two(vi exponent) {
  return (vf)max_ints((exponent - 1) * (1 << 23), (exponent + 1) << 21);
}

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = power_of_two((vi)read_integer(at, AT(exponent), 1))};
}

INLINE codes decode_codes(cursor at, int group) {
  return split_nibbles(read_bytes(at, AT(nibbles)));
}

/* Chooses the scale so that the largest magnitude is 8 to 16 times it. Ties round toward zero. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const int8_t levels[] = LEVELS;
  float amax = max_abs(x, FQ_GROUP), log2_amax = floorf(log2f(amax));
  if (!(log2_amax < 128))
    return false;
  int exponent = log2_amax > -125 ? (int)log2_amax + 125 : 0;
  vf scale = power_of_two(splat_int(exponent));
  vi code[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    vf value = load(x + i * LANES);
    vi index = {0};
    EACH(k, 7) {
      index -=
          abs_floats(value) > scale * ((float)(levels[k] + levels[k + 1]) / 2); /* true is -1 */
    }
    code[i] = index | ((value < 0) & (index > 0) & 8);
  }
  to.data[AT(exponent)] = (uint8_t)exponent;
  store_nibbles(to.data + AT(nibbles), code);
  return true;
}
