/* MXFP8, as in MLX: weight = 2^(exponent - 127) * an E4M3 float. An exponent of 255 means NaN.
 *
 *   | exponent: u8 | 32 bytes: weight j in byte j, with the sign in the top bit |
 *
 * E4M3 spans 18 powers of two, which int8 cannot hold, so there are no int8 kernels. */
#include "formats/e4m3.h"

typedef struct {
  uint8_t exponent, bytes[32];
} block;
_Static_assert(sizeof(block) == 33, "MXFP8 has 8.25 bits for each weight");

#define GGML_TYPE FQ_NOT_IN_GGUF
#define SCALING FQ_BLOCK_SCALES
#define FIELDS {{1, 1}, {8, 4}}
#define OWN_FLOATS
#define FLOATS_ONLY
enum { BLOCK_GROUPS = 1, TRAITS = 0 };

/* An exponent of 0 gives a subnormal float. */
INLINE vf power_of_two(vi exponent) {
  return (vf)(max_ints(exponent << 23, splat_int(1 << 22)) | (exponent == 255));
}

INLINE void decode_floats(cursor at, int group, vf values[GROUP_REGISTERS]) {
  const int parts = GROUP_REGISTERS / 2;
  vf scale = power_of_two((vi)read_integer(at, AT(exponent), 1));
  codes bytes = read_codes(at, AT(bytes));
  EACH(i, GROUP_REGISTERS) {
    vu byte = (vu)widen_bytes(i < parts ? bytes.low : bytes.high, i % parts),
       magnitude = byte & 127;
    vu bits = (vu)from_e4m3(byte, 0, 0) | (byte << 24 & 0x80000000) | (vu)(magnitude == E4M3_NAN);
    values[i] = (vf)bits * scale;
  }
}

/* Chooses the least scale with which no value is clipped. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  float amax = max_abs(x, FQ_GROUP), least = amax / E4M3_LARGEST;
  if (!(amax < 0x1.fp127f)) /* from there, it would round up to infinity */
    return false;
  int exponent = least > 0x1p-127f ? (int)((load_u32(&least) + 0x7fffff) >> 23) : 0;
  vf scale = power_of_two(splat_int(exponent));
  vi code[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    vf steps = load(x + i * LANES) / scale;
    code[i] = to_e4m3(abs_floats(steps)) | ((vi)steps >> 24 & 128);
  }
  to.data[AT(exponent)] = (uint8_t)exponent;
  store_group_bytes(to.data + AT(bytes), code);
  return true;
}
