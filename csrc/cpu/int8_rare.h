/* Int8 products of a RARE format with one vector. To compile quickly, this decodes only the packed
 * layout, and unrolls little. Batches use the tiled kernel.
 *
 *   for each panel, for each block
 *     for each strip
 *       repack the block, if it is in place                                  (int8_repack.h)
 *       decode its scales, and any indices into a grid
 *     for each group, for each strip: total += scaled dot(codes, x)
 */
#pragma once

#include "cpu/int8_streaming.h"

enum {
  PANEL_STRIPS = FQ_PANEL_ROWS / LANES,
  PANEL_GROUP_BYTES = PANEL_BLOCK_BYTES / BLOCK_GROUPS,
  RARE_AHEAD_BYTES = PANEL_BLOCK_BYTES + PANEL_AHEAD_BYTES,
};

#ifdef HAS_GRID
enum { PASS_GROUPS = 1 };
#else
/* Groups that share their bytes are unrolled, so that their shifts are constants. */
enum { PASS_GROUPS = UNROLLS_BLOCKS && BLOCK_GROUPS % 4 == 0 ? 4 : 1 };
#endif

/* Returns a cursor at a strip of one packed block. */
INLINE cursor open_packed_block(const uint8_t *start, int64_t row_in_panel) {
  return (cursor){PACKED, ACROSS_ROWS, .row_in_panel = row_in_panel, .data = {start}};
}

/* What is decoded of a strip's block before any of its codes. Storing a grid's indices so long
 * before they are loaded hides the latency. */
typedef struct {
  part_scales scales[BLOCK_GROUPS][PARTS];
  grid_indices indices[BLOCK_GROUPS];
} strip_header;

/* `at` is the strip in a packed block, and `strip` in the matrix, for separate scales. */
INLINE void decode_header(cursor at, const cursor *strip, strip_header *restrict to) {
  KEEP_ROLLED for (unsigned pass = 0; pass < BLOCK_GROUPS / PASS_GROUPS; pass++) {
    EACH(g, PASS_GROUPS) {
      const int group = (int)pass * PASS_GROUPS + g;
      decode_part_scales(SCALING == FQ_BLOCK_SCALES ? at : *strip, group, to->scales[group], 1);
      store_indices(at, group, &to->indices[group]);
    }
  }
}

/* `add_groups` for one strip and one vector, from codes that are already in registers. */
INLINE vf add_words(int kind, const codes words[4], const part_scales *scales,
                    const fq_int8_group *x, vf total) {
  vi int_sum = {0};
  EACH(part, PARTS) {
    if (starts_sum(kind, part))
      int_sum = (vi){0};
    EACH(plane, planes_of(kind)) {
      dot sum = dot_begin(initial_sum(kind, x, part, plane));
      EACH(half, 2)
        EACH(word, 4 * covers_half(kind, part, half)) {
          sum = add_dot_word(kind, sum, plane_codes(kind, words[word], half, plane),
                             x->values + 16 * half, word);
        }
      int_sum += finish_dot(kind, sum, &scales[part], plane);
    }
    if (ends_sum(kind, part))
      total = add_scaled(kind, total, sum_as_floats(kind, int_sum), &scales[part], x, part);
  }
  return total;
}

/* Multiplies the panel at `row` by one vector. In place, its rows are `spacing` apart: 1, or 0 to
 * read only the first. */
INLINE void multiply_panel(int kind, const fq_matrix *w, int64_t row, int64_t spacing,
                           const fq_int8_group *x, float *sums) {
  _Alignas(64) uint8_t copy[PANEL_BLOCK_BYTES];
  strip_header headers[PANEL_STRIPS];
  cursor strips[PANEL_STRIPS];
  vf totals[PANEL_STRIPS] = {0};
  EACH(s, PANEL_STRIPS) {
    strips[s] = open_rows(w, row + s * LANES * spacing, w->packed ? PACKED : IN_PLACE, ACROSS_ROWS);
    strips[s].data.stride *= spacing;
    strips[s].scales.stride *= spacing;
    strips[s].biases.stride *= spacing;
  }
  uintptr_t ahead = (uintptr_t)strips[0].data.start +
                    (uintptr_t)(w->packed ? RARE_AHEAD_BYTES : FQ_PANEL_ROWS * w->row_bytes);
  for (int64_t block = 0; block < w->cols / BLOCK_WEIGHTS; block++) {
    const uint8_t *packed = w->packed ? strips[0].data.start + block * PANEL_BLOCK_BYTES : copy;
    KEEP_ROLLED for (int s = 0; s < PANEL_STRIPS; s++) {
      strips[s].block = block;
      if (!w->packed)
        repack_block(strips[s].data.start + block * BLOCK_BYTES, strips[s].data.stride, copy,
                     s * LANES);
      decode_header(open_packed_block(packed, s * LANES), &strips[s], &headers[s]);
    }
    KEEP_ROLLED for (unsigned pass = 0; pass < BLOCK_GROUPS / PASS_GROUPS; pass++) {
      EACH(g, PASS_GROUPS) {
        const int group = (int)pass * PASS_GROUPS + g;
        prefetch(ahead, PANEL_GROUP_BYTES);
        KEEP_ROLLED for (int s = 0; s < PANEL_STRIPS; s++) {
          const cursor at = open_packed_block(packed, s * LANES);
          codes words[4];
          decode_words(at, group, &headers[s].indices[group], words);
          totals[s] =
              force_evaluation(add_words(kind, words, headers[s].scales[group], x, totals[s]));
          compiler_barrier();
        }
        x++, ahead += PANEL_GROUP_BYTES;
      }
    }
  }
  memcpy(sums, totals, sizeof totals);
}

/* Takes any range of rows. In place, those of a partial panel are done one by one. */
static void multiply_rare(const fq_int8_slice *slice) {
  const fq_matrix *w = slice->w;
  for (int64_t r = 0, count; r < slice->rows; r += count) {
    const int64_t lane = w->packed ? (w->first_row + slice->row + r) % FQ_PANEL_ROWS : 0;
    const bool has_panel = w->packed || slice->rows - r >= FQ_PANEL_ROWS;
    count = has_panel ? fq_min(FQ_PANEL_ROWS - lane, slice->rows - r) : 1;
    for (int64_t v = 0; v < slice->vectors; v++) {
      float sums[FQ_PANEL_ROWS];
      const fq_int8_group *x = slice->x + v * w->cols / FQ_GROUP;
      WITH_KIND(slice->is_coarse,
                multiply_panel(kind, w, slice->row + r - lane, has_panel, x, sums));
      memcpy(slice->sums + v * slice->sums_stride + r, sums + lane, (size_t)count * sizeof *sums);
    }
  }
}
