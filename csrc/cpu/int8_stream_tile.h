/* The streaming kernel's tile. It decodes weights in registers as they are loaded, and multiplies
 * them by a few vectors.
 *
 *   for each block of the tile's rows
 *     decode the scales of the block's groups
 *     for each group
 *       prefetch
 *       totals[vector][strip] += scaled dot(codes, x)                        (int8_tile.h)
 */
#pragma once

#include "cpu/int8_codes.h"

enum {
  STREAM_ROWS = STREAM_STRIPS * LANES,
  MAX_STRIPS = 2 * STREAM_STRIPS,
  MAX_VECTORS = 8,
  IS_LARGE_BLOCK = BLOCK_GROUPS == 8, /* the K-quants and IQ4_XS */
  /* Large blocks spill much more than their totals, and are no faster with those in memory. */
  TOTALS_IN_REGISTERS = IS_LARGE_BLOCK ? 8 : 4,
  GROUP_BYTES = (STREAM_ROWS * BLOCK_BYTES + BLOCK_GROUPS - 1) / BLOCK_GROUPS, /* of one stream */
  ROW_AHEAD = ROW_AHEAD_BYTES + (IS_LARGE_BLOCK ? 128 : 0),
  SCALES_AHEAD = 128,
};
_Static_assert(FQ_PANEL_ROWS % STREAM_ROWS == 0, "slices come in whole panels");

/* The arguments of a tile. A packed tile has one or two streams, each of STREAM_STRIPS adjacent
 * strips. An in-place tile has one strip, because transposing uses the other registers. */
typedef struct {
  const fq_matrix *w;
  int64_t row, first_block, end_block;
  int64_t distance; /* in rows: packed, from one stream to the other; in place, between lanes */
  const fq_int8_group *x; /* the first block's */
  int64_t x_stride;
  float *sums;
  int64_t sums_stride;
  /* The rest is for packed tiles only. */
  int64_t sums_distance;
  bool continues;           /* whether the sums already hold those of earlier blocks */
  uintptr_t ahead[2], step; /* what each stream prefetches */
} stream_job;

/* The tile reads its weights through one cursor for each strip. */
typedef struct {
  const cursor *at;
  layout layout;
  int kind, first_group;
  const part_scales (*scales)[PARTS][MAX_STRIPS]; /* for each group, from `first_group` */
} tile_weights;

INLINE vu strip_codes(tile_weights w, int strip, int group, int word, int half, int plane) {
  cursor at = at_word(with_constants(w.at[strip], w.layout, ACROSS_ROWS), word);
  return plane_codes(w.kind, decode_codes(at, w.first_group + group), half, plane);
}

INLINE const part_scales *strip_scales(tile_weights w, int strip, int group, int part) {
  return &w.scales[group][part][strip];
}

INLINE bool reloads_between_parts(tile_weights w) { return w.layout == PACKED; }

#include "cpu/int8_tile.h"

/* `add_groups` for one in-place strip and one vector. Here it is cheaper to multiply each row's
 * bytes as they are stored and transpose the sums, than to transpose the bytes first. */
INLINE vf add_group_untransposed(int kind, cursor at, int group, const part_scales *scales,
                                 const fq_int8_group *x, vf total) {
  at = with_constants(at, IN_PLACE, ROW_IN_SEGMENT);
  codes rows[4];
  EACH(i, 4) {
    rows[i] = decode_codes(at_word(at, i), group);
  }
  return add_rows_in_segments(kind, rows, scales, MAX_STRIPS, x, total);
}

INLINE void prefetch_weights(uintptr_t address, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64)
    __builtin_prefetch((const void *)(address + (uintptr_t)line), 0, 4 - PREFETCH_LEVEL);
}

/* Prefetches ahead of a strip that is about to read field number `step` of each of its rows. In
 * place, each row is prefetched only once for each cache line. */
INLINE void prefetch_array(cursor at, row_pointer array, int64_t step, int field_bytes,
                           int row_ahead) {
  uintptr_t start = (uintptr_t)array.start;
  if (at.layout == PACKED) {
    int64_t offset = (step * FQ_PANEL_ROWS + at.row_in_panel) * field_bytes;
    prefetch_weights(start + (uintptr_t)offset + PANEL_AHEAD_BYTES, LANES * field_bytes);
  } else if ((uint32_t)step % (uint32_t)fq_max(64 / field_bytes, 1) == 0) {
    EACH(lane, LANES) {
      prefetch_weights(start + (uintptr_t)(lane * array.stride + step * field_bytes + row_ahead),
                       field_bytes);
    }
  }
}

INLINE void prefetch_group_scales(cursor at) {
  int64_t group = at.block >> at.blocks_per_scale_log2;
  int64_t words = at.scale_type == FQ_F32 ? group : group / 2;
  if (at.scale_type == FQ_F32 || group % 2 == 0) {
    prefetch_array(at, at.scales, words, 4, SCALES_AHEAD);
    if (HAS_BIAS)
      prefetch_array(at, at.biases, words, 4, SCALES_AHEAD);
  }
}

/* Prefetching goes a little at a time, because a burst of it would stall the loads. */
INLINE void prefetch_streams(stream_job *job, int strips) {
  EACH(stream, strips / STREAM_STRIPS) {
    prefetch_weights(job->ahead[stream], GROUP_BYTES);
    job->ahead[stream] += job->step;
  }
}

INLINE void prefetch_rows(cursor at, int group) {
  if (IS_LARGE_BLOCK) {
    for (int lane = group; lane < LANES; lane += BLOCK_GROUPS)
      prefetch_weights((uintptr_t)at.data.start +
                           (uintptr_t)(lane * at.data.stride + at.block * BLOCK_BYTES + ROW_AHEAD),
                       BLOCK_BYTES);
  } else if (group == 0) {
    prefetch_array(at, at.data, at.block, BLOCK_BYTES, ROW_AHEAD);
  }
}

INLINE void decode_block_scales(int strips, layout layout, const cursor *at,
                                part_scales scales[][PARTS][MAX_STRIPS]) {
  EACH(s, strips) {
    const cursor strip = with_constants(at[s], layout, ACROSS_ROWS);
    if (SCALING == FQ_GROUP_SCALES)
      prefetch_group_scales(strip);
    EACH(group, BLOCK_GROUPS) {
      decode_part_scales(strip, group, &scales[group][0][s], MAX_STRIPS);
    }
  }
}

/* Adds `size.groups` of a block's groups to `totals`. */
INLINE void stream_groups(tile size, layout layout, const cursor *at, int first, stream_job *job,
                          part_scales scales[][PARTS][MAX_STRIPS], vf totals[][MAX_STRIPS]) {
  const int kind = (int)size.kind;
  const fq_int8_group *x = job->x + first;
  EACH(g, size.groups) {
    if (layout == PACKED)
      prefetch_streams(job, (int)size.strips);
    else
      prefetch_rows(with_constants(*at, IN_PLACE, ACROSS_ROWS), first + g);
  }
  if (layout == IN_PLACE && size.vectors == 1)
    totals[0][0] = add_group_untransposed(kind, *at, first, scales[first][0], x, totals[0][0]);
  else
    add_groups(size, (tile_weights){at, layout, kind, first, scales + first}, x, job->x_stride,
               totals);
  if (size.groups < BLOCK_GROUPS && layout == PACKED) {
    EACH(v, (size.vectors * size.strips <= 4) * size.vectors)
      EACH(s, size.strips) {
        totals[v][s] = force_evaluation(totals[v][s]);
      }
    compiler_barrier();
  }
}

/* How many of a block's groups the loop's body holds. Unrolling turns the shifts and offsets of
 * their codes into constants, but takes build time. */
INLINE int unrolled_groups(layout layout, int vectors) {
  if (!UNROLLS_BLOCKS)
    return 1;
  if (vectors == 1 && (layout == IN_PLACE || !IS_LARGE_BLOCK))
    return BLOCK_GROUPS;
  return IS_LARGE_BLOCK && !HAS_LEVELS && (vectors == 1 || !HAS_HALVES) ? 2 : 1;
}

/* Adds the job's blocks of the strips at `at` to `totals`. */
INLINE void stream_blocks(int kind, layout layout, cursor *at, int strips, int vectors,
                          stream_job job, vf totals[][MAX_STRIPS]) {
  const int unrolled = unrolled_groups(layout, vectors);
  /* Two groups or planes that are stored in the same bytes are decoded together, if there are
   * enough registers. */
  const bool pairs_groups = layout == PACKED && unrolled > 1 && !IS_LARGE_BLOCK && !HAS_HALVES;
  const tile size = {kind, strips, vectors, .groups = pairs_groups ? 2 : 1,
                     .planes = strips * vectors <= 4 ? planes_of(kind) : 1};

  part_scales scales[BLOCK_GROUPS][PARTS][MAX_STRIPS];
  EACH(s, strips)
    EACH(part, (SCALING == FQ_GROUP_SCALES) * PARTS) {
      scales[0][part][s] = (part_scales){0};
    }
  for (int64_t block = job.first_block; block < job.end_block; block++, job.x += BLOCK_GROUPS) {
    EACH(s, strips) {
      at[s].block = block;
    }
    if (starts_scale(at[0]))
      decode_block_scales(strips, layout, at, scales);
    for (int first = 0; first < BLOCK_GROUPS; first += unrolled) {
      if (unrolled < BLOCK_GROUPS)
        __asm__("" : "+r"(first)); /* or GCC unrolls a loop of two rounds whatever its size */
      EACH(i, unrolled / size.groups) {
        const int group = (first & (BLOCK_GROUPS - unrolled)) + i * (int)size.groups;
        stream_groups(size, layout, at, group, &job, scales, totals);
      }
    }
  }
}

INLINE void packed_tile(int kind, const stream_job *job, int streams, int vectors) {
  const int strips = streams * STREAM_STRIPS;
  cursor at[MAX_STRIPS];
  float *sums[MAX_STRIPS];
  vf totals[MAX_VECTORS][MAX_STRIPS];
  EACH(s, strips) {
    const int stream = s / STREAM_STRIPS, offset = s % STREAM_STRIPS * LANES;
    at[s] = open_rows(job->w, job->row + stream * job->distance, PACKED, ACROSS_ROWS);
    /* Where this is a constant, a stream's strips share one pointer. */
    at[s].row_in_panel = ((int)STREAM_ROWS < FQ_PANEL_ROWS ? at[s].row_in_panel : 0) + offset;
    sums[s] = job->sums + stream * job->sums_distance + offset;
    EACH(v, vectors) {
      totals[v][s] = job->continues ? load(sums[s] + v * job->sums_stride) : (vf){0};
    }
  }
  stream_blocks(kind, PACKED, at, strips, vectors, *job, totals);
  EACH(v, vectors)
    EACH(s, strips) {
      store(sums[s] + v * job->sums_stride, totals[v][s]);
    }
}

/* One vector times four panels, `job->distance` rows apart. A tile of all four would run out of
 * registers, so two tiles take turns at each block. Blocks must hold their own scales. */
INLINE void four_stream_tile(const stream_job *job) {
  cursor at[2][MAX_STRIPS];
  vf totals[2][1][MAX_STRIPS] = {0};
  EACH(turn, 2)
    EACH(s, MAX_STRIPS) {
      const int64_t row = job->row + (2 * turn + s / STREAM_STRIPS) * job->distance;
      at[turn][s] = open_rows(job->w, row, PACKED, ACROSS_ROWS);
      at[turn][s].row_in_panel = s % STREAM_STRIPS * LANES;
    }
  for (int64_t block = 0; block < job->end_block; block++)
    EACH(turn, 2) {
      stream_job part = {.first_block = block, .end_block = block + 1, .x = job->x + block};
      EACH(stream, 2) {
        part.ahead[stream] = (uintptr_t)at[turn][stream * STREAM_STRIPS].data.start +
                             (uintptr_t)(block * GROUP_BYTES + FOUR_AHEAD_BYTES);
      }
      stream_blocks(KIND, PACKED, at[turn], MAX_STRIPS, 1, part, totals[turn]);
      EACH(s, MAX_STRIPS) {
        totals[turn][0][s] = force_evaluation(totals[turn][0][s]);
      }
      compiler_barrier();
    }
  EACH(turn, 2)
    EACH(s, MAX_STRIPS) {
      const int64_t row = (2 * turn + s / STREAM_STRIPS) * job->distance;
      store(job->sums + row + s % STREAM_STRIPS * LANES, totals[turn][0][s]);
    }
}

INLINE void in_place_tile(int kind, const stream_job *job, int vectors) {
  cursor at = open_rows(job->w, job->row, IN_PLACE, ACROSS_ROWS);
  at.data.stride *= job->distance;
  at.scales.stride *= job->distance;
  at.biases.stride *= job->distance;
  vf totals[MAX_VECTORS][MAX_STRIPS];
  EACH(v, vectors) {
    totals[v][0] = (vf){0};
  }
  stream_blocks(kind, IN_PLACE, &at, 1, vectors, *job, totals);
  EACH(v, vectors) {
    float lanes[LANES];
    store(lanes, totals[v][0]);
    for (int lane = 0; lane < LANES; lane++)
      job->sums[v * job->sums_stride + lane * job->distance] = lanes[lane];
  }
}
