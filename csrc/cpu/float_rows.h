/* Decodes one row of any format to floats. A RARE format has no other float kernel. */
#pragma once

/* Compiles a kernel once for each layout, so that the layout is a constant in its loops. */
#define FOR_LAYOUT(kernel, w, ...)                                                                 \
  (is_packed(w) ? kernel(PACKED, w, __VA_ARGS__) : kernel(IN_PLACE, w, __VA_ARGS__))

INLINE void decode_block(cursor at, int64_t count, float scale, float *y) {
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
    vf values[GROUP_REGISTERS];
    decode_group(at, group, count, true, values);
    EACH(i, GROUP_REGISTERS) {
      int col = group * FQ_GROUP + i * LANES;
      if (col < count)
        store_part(y + col, values[i] * scale, count - col);
    }
  }
}

INLINE void decode_row_as(layout layout, const fq_matrix *w, int64_t row, int64_t col, int64_t cols,
                          float scale, float *y, uintptr_t ahead) {
  cursor at = open_rows(w, row, layout, ALONG_ROW);
  for (at.block = col / BLOCK_WEIGHTS; cols >= BLOCK_WEIGHTS;
       at.block++, cols -= BLOCK_WEIGHTS, y += BLOCK_WEIGHTS) {
    prefetch(ahead, BLOCK_BYTES);
    ahead += BLOCK_BYTES;
    decode_block(at, BLOCK_WEIGHTS, scale, y);
  }
  if (HAS_PARTIAL_BLOCKS && cols > 0)
    decode_block(at, cols, scale, y);
}

static void decode_row(const fq_matrix *w, int64_t row, int64_t col, int64_t cols, float scale,
                       float *y, uintptr_t ahead) {
  FOR_LAYOUT(decode_row_as, w, row, col, cols, scale, y, ahead);
}
