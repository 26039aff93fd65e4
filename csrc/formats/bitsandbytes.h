/* The code that NF4 and FP4 share: weight = scale * level, where a code picks one of 16 levels from
 * -1 to 1. Each 32, 64 or 128 weights have a float32 scale, which is stored in a separate array.
 *
 *   | 16 bytes: weight 2j in the high nibble of byte j, weight 2j + 1 in the low |
 *
 * Each format defines `exact_levels`, and `ascending_codes`, its codes in the order of their
 * levels. The int8 kernels use LEVELS * LEVEL_STEP instead, which is rounded. */
typedef struct {
  uint8_t nibbles[16];
} block;

#define GGML_TYPE FQ_NOT_IN_GGUF
#define SCALING FQ_GROUP_SCALES
#define FIELDS {{4, 4}}
#define OWN_FLOATS
enum { BLOCK_GROUPS = 1, TRAITS = INTERLEAVED | UNCOMMON };

INLINE vf read_scale(cursor at) {
  return read_float(at, at.scales, (at.block >> at.blocks_per_scale_log2) * 4, FQ_F32);
}

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_scale(at) * LEVEL_STEP};
}

INLINE codes decode_codes(cursor at, int group) {
  codes nibbles = split_nibbles(read_bytes(at, 0));
  return (codes){nibbles.high, nibbles.low};
}

INLINE void decode_floats(cursor at, int group, vf values[GROUP_REGISTERS]) {
  const int parts = GROUP_REGISTERS / 2;
  codes nibbles = decode_codes(at, group);
  EACH(i, GROUP_REGISTERS) {
    vi code = widen_bytes(interleave_bytes(nibbles.low, nibbles.high, i / parts), i % parts);
    values[i] = look_up_floats(exact_levels, code) * read_scale(at);
  }
}

/* The scale is the largest magnitude. A value halfway between two levels takes the lower. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const float scale = max_abs(x, w->group_size), inverse = 1 / (scale > 1e-38f ? scale : 1e-38f);
  if (!isfinite(scale))
    return false;
  float middles[15];
  for (int k = 0; k < 15; k++)
    middles[k] = (exact_levels[ascending_codes[k]] + exact_levels[ascending_codes[k + 1]]) / 2;

  for (int first = 0; first < w->group_size; first += FQ_GROUP) {
    vi code[GROUP_REGISTERS];
    EACH(i, GROUP_REGISTERS) {
      vf level = load(x + first + i * LANES) * inverse;
      vi rank = {0};
      EACH(k, 15) {
        rank -= level > middles[k]; /* true is -1 */
      }
      code[i] = (vi)shuffle_bytes(broadcast_bytes(ascending_codes), (vu)rank) & 15;
    }
    byte_pairs pairs;
    store_group_bytes(&pairs, code);
    store_low_bytes(to.data + first / 2, pairs << 4 | pairs >> 8);
  }
  memcpy(to.scale, &scale, sizeof scale);
  return true;
}
