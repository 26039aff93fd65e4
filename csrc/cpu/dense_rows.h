/* Decodes and encodes the rows of a dense format (f32, f16, bf16, f64), with the same interface
 * as block_rows.h. The kernels treat 32 elements as a block; a row may end with a partial one. */
#pragma once

enum {
  BLOCK_GROUPS = 1,
  BLOCK_WEIGHTS = FQ_GROUP,
  BLOCK_BYTES = FQ_GROUP * sizeof(element),
  HAS_PARTIAL_BLOCKS = true,
};

INLINE bool is_packed(const fq_matrix *w) { return false; }

INLINE cursor open_rows(const fq_matrix *w, int64_t row, layout layout, direction direction) {
  return (cursor){.data.start = w->data + (w->first_row + row) * w->row_bytes};
}

/* Decodes the first `count` values of a group, and sets the rest to zero. */
INLINE void decode_group(cursor at, int group, int64_t count, bool signed_zeros,
                         vf values[GROUP_REGISTERS]) {
  const uint8_t *from = at.data.start + at.block * BLOCK_BYTES;
  uint8_t padded[BLOCK_BYTES];
  if (count < FQ_GROUP) {
    memset(padded, 0, sizeof padded);
    from = memcpy(padded, from, (size_t)(count & (FQ_GROUP - 1)) * sizeof(element));
  }
  EACH(i, GROUP_REGISTERS) {
    values[i] = decode_elements(from + i * LANES * sizeof(element));
  }
}

static bool encode_row(const fq_matrix *w, int64_t row, const float *x) {
  uint8_t *to = (uint8_t *)open_rows(w, row, IN_PLACE, ALONG_ROW).data.start;
  vi finite = splat_int(-1);
  for (int64_t col = 0; col < w->cols; col += LANES, to += LANES * sizeof(element)) {
    element encoded[LANES];
    encode_elements(encoded, load_part(x + col, w->cols - col));
    finite &= abs_floats(decode_elements(encoded)) < INFINITY;
    if (w->cols - col >= LANES)
      memcpy(to, encoded, sizeof encoded);
    else
      memcpy(to, encoded, (size_t)((w->cols - col) & (LANES - 1)) * sizeof(element));
  }
  return movemask(~finite) == 0;
}
