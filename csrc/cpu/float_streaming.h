/* One vector's float products with 16 rows of a common format, on sets that define STREAMS_FLOATS.
 * They give the same bits as float_unpacked.h.
 *
 *   for each strip
 *     for each group
 *       stage the next group's scales and codes in a buffer
 *       for each row of the strip, from the buffer
 *         partial[row] += x * weights(row)       or       sums += a[row] * weights(row)
 *
 * A code that is widened to 16 bits is also the float16 code * 2^-24. One instruction loads and
 * converts eight of those, where bytes take two. Staging shares the loop with the arithmetic
 * because it keeps different execution ports busy. */
#pragma once

_Static_assert(LANES == 8, "a segment of 16-bit codes fills one register of floats");

/* Short scales can absorb 2^24 and the zero point exactly. Two in a group need too many loads. */
enum { HAS_FLOAT_STREAMING = HAS_SHORT_SCALES && !HAS_SUBSCALES && !IS_HALVED && !IS_UNCOMMON };

/* One group of a strip: weight = float16 * scale + bias. */
typedef struct {
  vh codes[GROUP_REGISTERS][4][2]; /* row r is [r % 4][r / 4] */
  float scales[LANES], biases[LANES];
} staged_group;

INLINE void stage_scaling(cursor at, int group, staged_group *to) {
  const scaling scales = decode_scaling(at, group);
  store(to->scales, scales.scale * 0x1p24f);
  store(to->biases, HAS_BIAS ? scales.bias : scales.scale * (float)-zero_point(group));
}

INLINE void stage_codes(cursor at, int group, staged_group *to) {
  vu halves[2][4];
  const bool needs_transposing = read_strip_codes(at, group, halves);
  EACH(half, 2) {
    if (needs_transposing)
      transpose_segments(halves[half]);
    EACH(i, 4) {
      const vu code = HAS_LEVELS ? shuffle_bytes(level_codes(), halves[half][i]) : halves[half][i];
      EACH(part, 2) {
        store(to->codes[2 * half + part][i], (vf)interleave_bytes(code, (vu){0}, part));
      }
    }
  }
}

INLINE vf staged_weights(const staged_group *from, int row, int i) {
  return multiply_add(f16_to_floats(from->codes[i][row % 4][row / 4]), splat(from->scales[row]),
                      splat(from->biases[row]));
}

INLINE void dot_staged(const staged_group *from, const float *x, vf partial[LANES]) {
  vf activations[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    activations[i] = keep_in_register(load(x + i * LANES));
  }
  EACH(row, LANES)
    EACH(i, GROUP_REGISTERS) {
      partial[row] = multiply_add(activations[i], staged_weights(from, row, i), partial[row]);
      partial[row] = force_evaluation(partial[row]);
    }
}

INLINE void add_staged(const staged_group *from, const float *factors, float *sums) {
  vf accumulators[GROUP_REGISTERS];
  EACH(i, GROUP_REGISTERS) {
    accumulators[i] = load(sums + i * LANES);
  }
  EACH(row, LANES) {
    const vf factor = splat(factors[row]);
    EACH(i, GROUP_REGISTERS) {
      accumulators[i] = multiply_add(factor, staged_weights(from, row, i), accumulators[i]);
      accumulators[i] = force_evaluation(accumulators[i]);
    }
  }
  EACH(i, GROUP_REGISTERS) {
    store(sums + i * LANES, accumulators[i]);
  }
}

/* Adds the product of one strip and at most FQ_DOT_COLS columns to `sums`. */
INLINE void stream_strip(layout layout, bool is_dot, const fq_matrix *w, int64_t row, int64_t col,
                         int64_t cols, const float *x, float *sums, const uintptr_t *ahead) {
  enum { STRIP_BYTES = (LANES * BLOCK_BYTES + BLOCK_GROUPS - 1) / BLOCK_GROUPS };
  cursor at = open_rows(w, row, layout, ACROSS_ROWS);
  staged_group staged[2 * BLOCK_GROUPS];
  vf partial[LANES] = {0};
  const uint64_t groups = (uint64_t)cols / FQ_GROUP, ring = 2 * BLOCK_GROUPS;
  KEEP_ROLLED for (uint64_t g = 0; g <= groups; g++) {
    if (g < groups) {
      at.block = (int64_t)(((uint64_t)col / FQ_GROUP + g) / BLOCK_GROUPS);
      if (g % BLOCK_GROUPS == 0)
        EACH(group, BLOCK_GROUPS) {
          stage_scaling(at, group, &staged[g % ring] + group);
        }
      stage_codes(at, (int)(g % BLOCK_GROUPS), &staged[g % ring]);
      prefetch(ahead[g % LANES] + g / LANES * STRIP_BYTES, STRIP_BYTES);
    }
    compiler_barrier();
    if (g > 0 && is_dot)
      dot_staged(&staged[(g - 1) % ring], x + (g - 1) * FQ_GROUP, partial);
    else if (g > 0)
      add_staged(&staged[(g - 1) % ring], x, sums + (g - 1) * FQ_GROUP);
  }
  for (int r = 0; is_dot && r < LANES; r += 4)
    add_four(sums + r, horizontal_sums(partial[r], partial[r + 1], partial[r + 2], partial[r + 3]));
}

INLINE void stream_panel(layout layout, const fq_matrix *w, bool is_dot, fq_float_panel p) {
  KEEP_ROLLED for (int r = 0; r < FQ_PANEL_ROWS; r += LANES)
      stream_strip(layout, is_dot, w, p.row + r, p.col, p.cols, is_dot ? p.x : p.x + r,
                   is_dot ? p.sums + r : p.sums, p.ahead + r);
}

static void dot_panel(const fq_float_panel *p) { FOR_LAYOUT(stream_panel, p->w, true, *p); }
static void add_panel(const fq_float_panel *p) { FOR_LAYOUT(stream_panel, p->w, false, *p); }
