/* Decodes and encodes the rows of a quantized format, using the functions in its header. */
#pragma once

enum {
  BLOCK_WEIGHTS = BLOCK_GROUPS * FQ_GROUP,
  BLOCK_BYTES = sizeof(block),
  HAS_PARTIAL_BLOCKS = false,
  HAS_BIAS = (TRAITS & BIASED) != 0,
  CODES_INTERLEAVED = (TRAITS & INTERLEAVED) != 0,
  HAS_SUBSCALES = (TRAITS & SUBSCALED) != 0,
  IS_HALVED = (TRAITS & HALVED) != 0,
  HAS_SHORT_SCALES = (TRAITS & SHORT_SCALES) != 0,
  IS_RARE = (TRAITS & RARE) != 0,
  IS_UNCOMMON = (TRAITS & (UNCOMMON | RARE)) != 0,
  HAS_FACTORS = (TRAITS & FACTORED) != 0,
};

#ifdef LEVELS
enum { HAS_LEVELS = true };

/* The format's levels plus its zero point, as a lookup table of unsigned bytes. */
INLINE vu level_codes(void) { return byte_table((const int8_t[])LEVELS, zero_point(0)); }
#else
enum { HAS_LEVELS = false };

INLINE vu level_codes(void) { return (vu){0}; }
#endif

INLINE bool is_packed(const fq_matrix *w) { return w->packed; }

/* Returns a cursor at the first block of `row`. ACROSS_ROWS, it covers LANES rows from there. */
INLINE cursor open_rows(const fq_matrix *w, int64_t row, layout layout, direction direction) {
  cursor at = {.layout = layout, .direction = direction, .block_bytes = BLOCK_BYTES};
  if (HAS_FACTORS && direction == ALONG_ROW)
    at.factor = fq_row_factor_of(w, row);
  row += w->first_row;
  if (layout == PACKED) {
    at.row_in_panel = row & (FQ_PANEL_ROWS - 1);
    row -= at.row_in_panel;
  }
  at.data = (row_pointer){w->data + row * w->row_bytes, w->row_bytes};
  if (SCALING == FQ_GROUP_SCALES) {
    int group_log2 = __builtin_ctzll((uint64_t)w->group_size);
    at.scale_type = HAS_BIAS ? w->scale_type : FQ_F32;
    int64_t stride = (w->cols >> group_log2) * fq_type_size(at.scale_type);
    at.scales = (row_pointer){w->scales + row * stride, stride};
    if (HAS_BIAS)
      at.biases = (row_pointer){w->biases + row * stride, stride};
    at.blocks_per_scale_log2 = group_log2 - __builtin_ctz(BLOCK_WEIGHTS);
  }
  if (SCALING == FQ_TENSOR_SCALE)
    memcpy(&at.tensor_scale, w->scales, sizeof at.tensor_scale);
  return at;
}

/* True if the cursor's block does not share its scale with the previous block. */
INLINE bool starts_scale(cursor at) {
  return SCALING != FQ_GROUP_SCALES || (at.block & ((1 << at.blocks_per_scale_log2) - 1)) == 0;
}

#ifdef OWN_FLOATS
INLINE void decode_group(cursor at, int group, int64_t count, bool signed_zeros,
                         vf values[GROUP_REGISTERS]) {
  decode_floats(at, group, values);
}
#else
/* Whether code * scale - zero_point * scale equals the format's own formula, (code - zero_point) *
 * scale. It could overflow where the scale is a one-byte exponent (MXFP4). Without a fused
 * multiply-add, it is exact only if the scale has fewer bits than a float32. */
INLINE bool can_fold_zero_point(void) {
#ifdef UNFUSED_MULTIPLY_ADD
  if (SCALING == FQ_TENSOR_SCALE)
    return false;
#endif
  return ((fq_run_of_fields[])FIELDS)[0].width > 1;
}

/* Decodes one group to floats. Folding the zero point into a bias saves an operation, but may
 * change the sign of a zero, so `signed_zeros` turns that off. */
INLINE void decode_group(cursor at, int group, int64_t count, bool signed_zeros,
                         vf values[GROUP_REGISTERS]) {
  const bool uses_fma = HAS_BIAS || (!signed_zeros && can_fold_zero_point());
  const int parts = GROUP_REGISTERS / 2;
  const float zero = (float)zero_point(group);
  scaling scales = decode_scaling(at, group);
  codes code = decode_codes(at, group);
  if (HAS_LEVELS)
    code = (codes){shuffle_bytes(level_codes(), code.low), shuffle_bytes(level_codes(), code.high)};
  if (CODES_INTERLEAVED)
    code =
        (codes){interleave_bytes(code.low, code.high, 0), interleave_bytes(code.low, code.high, 1)};
  EACH(i, GROUP_REGISTERS) {
    if (IS_HALVED && i == parts)
      scales = (scaling){scales.second_scale, scales.second_bias};
    vf scale = HAS_SUBSCALES ? scales.scale * to_floats(scales.subscales[i / parts]) : scales.scale;
    vf level = to_floats(widen_bytes(i < parts ? code.low : code.high, i % parts));
    values[i] = uses_fma ? multiply_add(level, scale, HAS_BIAS ? scales.bias : scale * -zero)
                         : (level - zero) * scale;
  }
}
#endif

#ifndef READ_ONLY
static bool encode_row(const fq_matrix *w, int64_t row, const float *x) {
  cursor at = open_rows(w, row, IN_PLACE, ALONG_ROW);
  encoder_output to = {(uint8_t *)at.data.start, (uint8_t *)at.scales.start,
                       (uint8_t *)at.biases.start, at.factor.scale};
  int64_t blocks = (int64_t)1 << at.blocks_per_scale_log2, cols = w->cols;
  bool fits = true;
  for (int64_t col = 0; col < cols; col += blocks * BLOCK_WEIGHTS) {
    prefetch((uintptr_t)(x + col) + 2048, blocks * BLOCK_WEIGHTS * 4);
    fits &= encode(x + col, w, to);
    to.data += blocks * BLOCK_BYTES;
    if (SCALING == FQ_GROUP_SCALES)
      to.scale += fq_type_size(at.scale_type);
    if (SCALING == FQ_GROUP_SCALES && HAS_BIAS)
      to.bias += fq_type_size(at.scale_type);
  }
  return fits;
}
#endif
