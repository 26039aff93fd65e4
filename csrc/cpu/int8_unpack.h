/* Decodes one format's weights for the tiled kernel (int8_tiled.h).
 *
 *   for each strip of the tile
 *     repack it, if it is in place and its blocks are large                  (int8_repack.h)
 *     for each block
 *       store each group's scales as floats
 *       store each group's codes as bytes, one row in each lane
 */
#pragma once

#include "cpu/int8_repack.h"

INLINE void unpack_group(int kind, cursor at, int group, const grid_indices *indices,
                         unpacked_group *restrict to, int strip) {
  codes words[4];
  decode_words(at, group, indices, words);
  EACH(half, 2)
    EACH(plane, planes_of(kind)) {
      vu arranged[4];
      EACH(i, 4) {
        arranged[i] = plane_codes(kind, words[i], half, plane);
      }
      arrange_words(arranged, dot_zero_point(kind, group));
      EACH(i, 4) {
        to->codes[plane][i][half][strip] = arranged[i];
      }
    }
}

enum { UNROLLED_GROUPS = IS_RARE ? 1 : BLOCK_GROUPS };

INLINE void unpack_strip(int kind, cursor at, const fq_unpacking *job, int strip,
                         fq_prefetcher *ahead) {
  unpacked_group *restrict to = job->slice->unpacked;
  const int64_t end = job->end_col / BLOCK_WEIGHTS;
  part_scales scales[PARTS];
  if (SCALING == FQ_GROUP_SCALES)
    memset(scales, 0, sizeof scales);
  for (at.block = job->col / BLOCK_WEIGHTS; at.block < end; at.block++, to += BLOCK_GROUPS) {
    grid_indices indices[BLOCK_GROUPS];
    KEEP_ROLLED for (int pass = 0; pass < BLOCK_GROUPS / UNROLLED_GROUPS; pass++) {
      EACH(g, UNROLLED_GROUPS) {
        const int group = pass * UNROLLED_GROUPS + g;
        if (starts_scale(at) || at.block == job->col / BLOCK_WEIGHTS)
          decode_part_scales(at, group, scales, 1);
        EACH(part, PARTS) {
          copy_scales(KIND, part, &to[group].scales[part][strip], &scales[part]);
        }
        store_indices(at, group, &indices[group]);
      }
    }
    KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
      prefetch_step(ahead);
      unpack_group(kind, at, group, &indices[group], &to[group], strip);
    }
  }
}

/* A small block is transposed as it is unpacked. The groups of a large one share their bytes, and
 * a format that is not common does not get a second copy of the code. */
enum { REPACKS = BLOCK_GROUPS > 1 || IS_UNCOMMON };

static void unpack(const fq_unpacking *job, fq_prefetcher *prefetcher) {
  const fq_matrix *w = job->slice->w;
  const bool repacks = REPACKS && !w->packed;
  const fq_matrix packed = scratch_matrix(w, job->end_col - job->col, job->slice->repacked);
  const fq_unpacking range = repacks ? (fq_unpacking){job->slice, .end_col = packed.cols} : *job;
  fq_prefetcher ahead = *prefetcher;
  KEEP_ROLLED for (int s = 0; s < TILE_STRIPS; s++) {
    const int64_t row = fq_min(job->row + s * LANES, job->end_row - LANES);
    if (repacks)
      repack_strip(w, row, job->col, &packed, 0);
    if (REPACKS || w->packed) {
      const cursor at = open_rows(repacks ? &packed : w, repacks ? 0 : row, PACKED, ACROSS_ROWS);
      WITH_KIND(job->slice->is_coarse, unpack_strip(kind, at, &range, s, &ahead));
    } else {
      const cursor at = open_rows(w, row, IN_PLACE, ACROSS_ROWS);
      WITH_KIND(job->slice->is_coarse, unpack_strip(kind, at, &range, s, &ahead));
    }
  }
  prefetcher->address = ahead.address;
}
