/* Int8 products, one row and one vector at a time. It serves matrices of less than a panel.
 *
 *   for each row, for each vector
 *     for each group: total += scaled dot(codes, x)
 */
#pragma once

#include "cpu/int8_codes.h"

INLINE float dot_row(int kind, cursor at, int64_t blocks, const fq_int8_group *x) {
  vf total = {0};
  for (at.block = 0; at.block < blocks; at.block++, x += BLOCK_GROUPS)
    KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
      part_scales scales[PARTS];
      decode_part_scales(at, group, scales, 1);
      const codes row = decode_codes(at, group);
      total =
          add_rows_in_segments(kind, (codes[]){row, row, row, row}, scales, 1, x + group, total);
    }
  return total[0];
}

INLINE void multiply_rows(int kind, const fq_int8_slice *slice) {
  const fq_matrix *w = slice->w;
  int64_t blocks = w->cols / BLOCK_WEIGHTS;
  for (int64_t r = 0; r < slice->rows; r++)
    for (int64_t v = 0; v < slice->vectors; v++) {
      const fq_int8_group *x = slice->x + v * blocks * BLOCK_GROUPS;
      slice->sums[v * slice->sums_stride + r] =
          w->packed ? dot_row(kind, open_rows(w, slice->row + r, PACKED, ALONG_ROW), blocks, x)
                    : dot_row(kind, open_rows(w, slice->row + r, IN_PLACE, ALONG_ROW), blocks, x);
    }
}

static void multiply_no_parallel(const fq_int8_slice *slice) {
  WITH_KIND(slice->is_coarse, multiply_rows(kind, slice));
}
