/* ggml's TQ1_0: ternary weights, five in a byte. See ternary.h.
 *
 *   | 32 bytes: weights 0-159 | 16 bytes: weights 160-239 | 4 bytes: weights 240-255 | scale: f16 |
 *
 * In a run of n bytes, byte j holds weights j, j + n, j + 2n and so on. They are the digits after
 * the point of byte / 256 in base 3. */
typedef struct {
  uint8_t first[32], second[16], last[4];
  uint16_t scale;
} block;
_Static_assert(sizeof(block) == 54, "TQ1_0 has 1.6875 bits for each weight");

#define GGML_TYPE 34
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{13, 4}, {1, 2}}
enum { BLOCK_GROUPS = 8 };

#include "formats/ternary.h"

INLINE int zero_point(int group) { return 1; }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_f16(at, AT(scale))};
}

/* Digit k of each byte, where `power` holds 3^k in each of its 16-bit halves. */
INLINE vu base_3_digits(vu bytes, vu power) {
  typedef uint16_t shorts __attribute__((vector_size(sizeof(vu))));
  const shorts pairs = (shorts)bytes;
  const vb rest = (vb)((pairs * (shorts)power & 255) | (pairs & 0xff00) * (shorts)power);
  return (vu)(-(rest > 256 / 3) - (rest > 512 / 3)); /* true is -1 */
}

/* Decodes one of the block's 16 runs of 16 weights. */
INLINE vu decode_half(cursor at, unsigned half) {
  static const uint32_t powers[] = {0x10001, 0x30003, 0x90009, 0x1b001b, 0x510051};
  if (half == 15)
    return base_3_digits(read_integer(at, AT(last), 4),
                         (0x1b090301 >> 8 * word_numbers(at) & 255) * 0x10001);
  return base_3_digits(read_bytes(at, half < 10 ? half % 2 * 16 : AT(second)),
                       powers[half < 10 ? half / 2 : half - 10] + (vu){0});
}

INLINE codes decode_codes(cursor at, int group) {
  return (codes){decode_half(at, 2 * group), decode_half(at, 2 * group + 1)};
}

INLINE void store_digits(uint8_t *bytes, int count, int digits, const int8_t *code) {
  for (int i = 0; i < count; i++) {
    int number = 0;
    EACH(k, 5) {
      number = 3 * number + (k < digits ? code[i + k * count] : 0);
    }
    bytes[i] = (uint8_t)((number * 256 + 242) / 243); /* rounded up, so that no digit is lost */
  }
}

INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  block out;
  int8_t code[TERNARY_WEIGHTS];
  if (!round_to_ternary(x, &out, code))
    return false;
  store_digits(out.first, sizeof out.first, 5, code);
  store_digits(out.second, sizeof out.second, 5, code + 160);
  store_digits(out.last, sizeof out.last, 4, code + 240);
  memcpy(to.data, &out, sizeof out);
  return true;
}
