/* Copies a piece of an in-place matrix into the packed layout, in a scratch buffer. A batch then
 * transposes each byte once, and needs only the kernels for packed weights.
 *
 *   for each strip of the panel
 *     for each block
 *       transpose its 4-byte fields, 16 bytes of each row at a time
 *       copy its other fields one by one
 */
#pragma once

#include "cpu/int8_codes.h"

/* Packs `count` fields of `width` bytes from each of LANES rows. */
INLINE void repack_fields(const uint8_t *from, int64_t stride, int64_t count, int width,
                          uint8_t *restrict to) {
  if (width == 4 && count >= 4) {
    KEEP_ROLLED for (int64_t next = 0; next < count; next += 4) {
      const int64_t first = count % 4 ? fq_min(next, count - 4) : next; /* the last may overlap */
      vu words[4];
      EACH(i, 4) {
        words[i] = transpose_words(from + 4 * first, stride, i);
      }
      EACH(i, 4) {
        store(to + (first + i) * 4 * FQ_PANEL_ROWS, (vf)words[i]);
      }
    }
    return;
  }
  for (int64_t i = 0; i < count; i++, from += width, to += width * FQ_PANEL_ROWS) {
    if (width == 4) {
      store(to, (vf)gather_words(from, stride));
    } else if (width == 2) {
      const vh shorts = gather_shorts(from, stride);
      memcpy(to, &shorts, sizeof shorts);
    } else {
      EACH(lane, LANES) {
        to[lane] = from[lane * stride];
      }
    }
  }
}

INLINE void repack_block(const uint8_t *from, int64_t stride, uint8_t *to, int64_t row_in_panel) {
  const fq_run_of_fields runs[FQ_MAX_RUNS] = FIELDS;
  int offset = 0;
  EACH(i, FQ_MAX_RUNS) {
    repack_fields(from + offset, stride, runs[i].count, runs[i].width,
                  to + offset * FQ_PANEL_ROWS + row_in_panel * runs[i].width);
    offset += runs[i].count * runs[i].width;
  }
}

/* Packs `count` scales or biases of a strip, from number `first` on. */
static __attribute__((unused)) void repack_scales(row_pointer from, row_pointer to, int64_t first,
                                                  int64_t count, fq_type type,
                                                  int64_t row_in_panel) {
  uint8_t *panel = (uint8_t *)to.start;
  if (type == FQ_F32)
    repack_fields(from.start + 4 * first, from.stride, count, 4, panel + 4 * row_in_panel);
  else
    repack_fields(from.start + 2 * first, from.stride, count, 2, panel + 2 * row_in_panel);
}

/* Describes two panels of `cols` columns of `w`, packed in `scratch`. */
INLINE fq_matrix scratch_matrix(const fq_matrix *w, int64_t cols, void *scratch) {
  fq_matrix packed = *w;
  packed.packed = true;
  packed.first_row = 0;
  packed.rows = 2 * FQ_PANEL_ROWS;
  packed.cols = cols;
  packed.row_bytes = cols / BLOCK_WEIGHTS * BLOCK_BYTES;
  packed.data = scratch;
  if (SCALING == FQ_GROUP_SCALES) {
    packed.scales = packed.data + packed.rows * packed.row_bytes;
    packed.biases = packed.scales + packed.rows * cols / FQ_GROUP * (int64_t)sizeof(float);
  }
  return packed;
}
_Static_assert(2 * FQ_PANEL_ROWS * FQ_REPACKED_COLS *
                       (BLOCK_BYTES + BLOCK_GROUPS * 2 * sizeof(float)) / BLOCK_WEIGHTS <=
                   FQ_REPACKED_BYTES,
               "two panels must fit the scratch buffer");

/* Fills LANES rows of `packed`, from `packed_row` on, with those of `w` at `row` and `col`. */
static void repack_strip(const fq_matrix *w, int64_t row, int64_t col, const fq_matrix *packed,
                         int64_t packed_row) {
  const cursor from = open_rows(w, row, IN_PLACE, ACROSS_ROWS);
  const cursor to = open_rows(packed, packed_row, PACKED, ACROSS_ROWS);
  const int64_t first = col / BLOCK_WEIGHTS, blocks = packed->cols / BLOCK_WEIGHTS;
  for (int64_t i = 0; i < blocks; i++)
    repack_block(from.data.start + (first + i) * BLOCK_BYTES, from.data.stride,
                 (uint8_t *)to.data.start + i * BLOCK_BYTES * FQ_PANEL_ROWS, to.row_in_panel);
  if (SCALING == FQ_GROUP_SCALES) {
    const int shift = from.blocks_per_scale_log2;
    repack_scales(from.scales, to.scales, first >> shift, blocks >> shift, from.scale_type,
                  to.row_in_panel);
    if (HAS_BIAS)
      repack_scales(from.biases, to.biases, first >> shift, blocks >> shift, from.scale_type,
                    to.row_in_panel);
  }
}
