/* BitNet's ternary I2_S: weight = scale * (code - 1), with one scale for the tensor.
 *
 *   | 32 bytes: byte j holds weights j, j + 32, j + 64 and j + 96, from the top bits down |
 */
typedef struct {
  uint8_t packed_codes[32];
} block;
_Static_assert(sizeof(block) == 32, "I2_S has 2 bits for each weight");

#define GGML_TYPE 36 /* in bitnet.cpp's fork of ggml */
#define SCALING FQ_TENSOR_SCALE
#define FIELDS {{8, 4}}
enum { BLOCK_GROUPS = 4, CODE_BITS = 4, TRAITS = 0 };

/* The upper code of each nibble is masked but not shifted down, so it is read as 4 * code. Its
 * zero point and scale make up for that factor. The four groups then need one shift instead of
 * three. */
INLINE int code_factor(int group) { return group % 2 ? 1 : 4; }

INLINE int zero_point(int group) { return code_factor(group); }

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = splat(at.tensor_scale / code_factor(group))};
}

INLINE codes decode_codes(cursor at, int group) {
  int shift = group < 2 ? 4 : 0;
  uint32_t mask = 0x03030303 * code_factor(group);
  return (codes){read_bytes(at, 0) >> shift & mask, read_bytes(at, 16) >> shift & mask};
}

/* Rounds each weight to -scale, 0 or scale. The caller has already chosen the tensor's scale. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  float scale;
  memcpy(&scale, w->scales, sizeof scale);
  vi packed_codes[GROUP_REGISTERS] = {0};
  for (int group = 0; group < BLOCK_GROUPS; group++)
    for (int i = 0; i < GROUP_REGISTERS; i++) {
      vf value = load(x + group * FQ_GROUP + i * LANES);
      vi code = 1 - (value > scale / 2) + (value < scale / -2); /* true is -1 */
      packed_codes[i] = packed_codes[i] << 2 | code;
    }
  store_group_bytes(to.data, packed_codes);
  return isfinite(max_abs(x, BLOCK_GROUPS * FQ_GROUP));
}
