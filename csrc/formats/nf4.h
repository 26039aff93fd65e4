/* bitsandbytes' NF4 and FP4: weight = scale * level, where a code picks one of 16 levels from -1
 * to 1. Each 32, 64 or 128 weights have a float32 scale, which is stored in a separate array.
 *
 *   | 16 bytes: weight 2j in the high nibble of byte j, weight 2j + 1 in the low |
 *
 * The two formats differ only in their table, so they share these kernels. */
typedef struct {
  uint8_t nibbles[16];
} block;

#define GGML_TYPE FQ_NOT_IN_GGUF
#define SCALING FQ_GROUP_SCALES
#define FIELDS {{4, 4}}
#define OWN_FLOATS
#define TWIN fp4
enum { BLOCK_GROUPS = 1, CODE_BITS = 8, TRAITS = INTERLEAVED };

typedef struct {
  float levels[16];
  /* For the int8 kernels, a level is rounded to (byte - 128) * step. Each table's step is the one
   * with the least squared error. */
  uint8_t bytes[16];
  float step;
  uint8_t ascending[16]; /* the codes in the order of their levels */
} level_table;

static const level_table nf4_and_fp4[] = {
    {{-1, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0,
      0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1},
     {16, 50, 69, 84, 96, 107, 118, 128, 137, 146, 156, 166, 177, 191, 209, 240},
     1 / 112.03f,
     {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}},
    {{0, 1 / 192.0f, 2 / 3.0f, 1, 1 / 3.0f, 0.5f, 1 / 6.0f, 0.25f, 0, -1 / 192.0f, -2 / 3.0f, -1,
      -1 / 3.0f, -0.5f, -1 / 6.0f, -0.25f},
     {128, 129, 208, 248, 168, 188, 148, 158, 128, 127, 48, 8, 88, 68, 108, 98},
     1 / 120.0f,
     {11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3}},
};

INLINE const level_table *table_of(fq_format_id format) {
  return &nf4_and_fp4[format == FQ_FORMAT_fp4];
}

INLINE int zero_point(int group) { return 128; }

INLINE vf read_scale(cursor at) {
  return read_float(at, at.scales, (at.block >> at.blocks_per_scale_log2) * 4, FQ_F32);
}

INLINE scaling decode_scaling(cursor at, int group) {
  return (scaling){.scale = read_scale(at) * table_of(at.format)->step};
}

INLINE codes decode_codes(cursor at, int group) {
  vu bytes = broadcast_bytes(table_of(at.format)->bytes);
  codes nibbles = split_nibbles(read_bytes(at, 0));
  return (codes){shuffle_bytes(bytes, nibbles.high), shuffle_bytes(bytes, nibbles.low)};
}

INLINE void decode_floats(cursor at, int group, vf values[GROUP_REGISTERS]) {
  const int parts = GROUP_REGISTERS / 2;
  codes nibbles = split_nibbles(read_bytes(at, 0));
  EACH(i, GROUP_REGISTERS) {
    vi code = widen_bytes(interleave_bytes(nibbles.high, nibbles.low, i / parts), i % parts);
    values[i] = look_up_floats(table_of(at.format)->levels, code) * read_scale(at);
  }
}

/* The scale is the largest magnitude. A value halfway between two levels takes the lower. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const level_table *table = table_of(w->format);
  const float scale = max_abs(x, w->group_size), inverse = 1 / (scale > 1e-38f ? scale : 1e-38f);
  if (!isfinite(scale))
    return false;
  float middles[15];
  for (int k = 0; k < 15; k++)
    middles[k] = (table->levels[table->ascending[k]] + table->levels[table->ascending[k + 1]]) / 2;

  for (int first = 0; first < w->group_size; first += FQ_GROUP) {
    vi code[GROUP_REGISTERS];
    EACH(i, GROUP_REGISTERS) {
      vf level = load(x + first + i * LANES) * inverse;
      vi rank = {0};
      EACH(k, 15) {
        rank -= level > middles[k]; /* true is -1 */
      }
      code[i] = (vi)shuffle_bytes(broadcast_bytes(table->ascending), (vu)rank) & 15;
    }
    byte_pairs pairs;
    store_group_bytes(&pairs, code);
    store_low_bytes(to.data + first / 2, pairs << 4 | pairs >> 8);
  }
  memcpy(to.scale, &scale, sizeof scale);
  return true;
}
