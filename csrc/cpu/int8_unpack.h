/* Decodes one format's weights for the tiled kernel (int8_tiled.h).
 *
 *   for each strip of the tile
 *     for each block
 *       store each group's scales as floats
 *       store each group's codes as bytes, one row in each lane
 */
#pragma once

#include "cpu/int8_codes.h"

INLINE void unpack_group(cursor at, int group, unpacked_group *restrict to, int strip) {
  codes words[4]; /* read all four before storing any, so that they share one transposition */
  EACH(i, 4) {
    words[i] = decode_codes(at_word(at, i), group);
  }
  EACH(half, 2)
    EACH(plane, PLANES) {
      vu arranged[4];
      EACH(i, 4) {
        arranged[i] = plane_codes(words[i], half, plane);
      }
      arrange_words(arranged, dot_zero_point(group));
      EACH(i, 4) {
        to->codes[plane][i][half][strip] = arranged[i];
      }
    }
}

INLINE void unpack_strip(cursor at, const fq_unpacking *job, int strip, fq_prefetcher *ahead) {
  unpacked_group *restrict to = job->unpacked;
  const int64_t end = job->end_col / BLOCK_WEIGHTS;
  part_scales scales[PARTS];
  if (SCALING == FQ_GROUP_SCALES)
    memset(scales, 0, sizeof scales);
  for (at.block = job->col / BLOCK_WEIGHTS; at.block < end; at.block++, to += BLOCK_GROUPS) {
    EACH(group, BLOCK_GROUPS) {
      if (starts_scale(at) || at.block == job->col / BLOCK_WEIGHTS)
        decode_part_scales(at, group, scales, 1);
      EACH(part, PARTS) {
        copy_scales(KIND, part, &to[group].scales[part][strip], &scales[part]);
      }
    }
  KEEP_ROLLED for (int group = 0; group < BLOCK_GROUPS; group++) {
      prefetch_step(ahead);
      unpack_group(at, group, &to[group], strip);
    }
  }
}

static void unpack(const fq_unpacking *job, fq_prefetcher *prefetcher) {
  fq_prefetcher ahead = *prefetcher;
  KEEP_ROLLED for (int s = 0; s < TILE_STRIPS; s++) {
    const int64_t row = fq_min(job->row + s * LANES, job->end_row - LANES);
    if (job->w->packed)
      unpack_strip(open_rows(job->w, row, PACKED, ACROSS_ROWS), job, s, &ahead);
    else
      unpack_strip(open_rows(job->w, row, IN_PLACE, ACROSS_ROWS), job, s, &ahead);
  }
  prefetcher->address = ahead.address;
}
