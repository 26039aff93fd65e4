/* Unpacks 16 rows of one format to a byte for each weight, for the kernels in float_unpacked.h.
 * Every register that it decodes is full, which those of `decode_row` are not.
 *
 *   for each strip
 *     for each block
 *       store each group's scales and biases, one row in each lane
 *       store each group's levels, one row in each segment
 */
#pragma once

INLINE fq_level_coding level_coding(void) {
#ifdef HAS_FLOAT_TABLE
  if ((HAS_LEVELS || CODE_BITS == 4) && !HAS_SUBSCALES && !IS_HALVED &&
      zero_point(0) == zero_point(BLOCK_GROUPS - 1))
    return FQ_NIBBLE_PAIRS;
#endif
  return HAS_BIAS ? FQ_UNSIGNED_BYTES : FQ_SIGNED_BYTES;
}

INLINE int stored_halves(void) { return level_coding() == FQ_NIBBLE_PAIRS ? 1 : 2; }

/* Turns codes into levels: signed bytes, or unsigned ones if the format has a bias. */
INLINE vu levels_of(vu code, int group) {
  const uint8_t zero = HAS_BIAS ? 0 : (uint8_t)zero_point(group);
  return HAS_LEVELS ? shuffle_bytes((vu)((vb)level_codes() - zero), code) : (vu)((vb)code - zero);
}

INLINE void store_scaling(scaling scales, fq_unpacked_group *to, int row) {
  EACH(half, stored_halves()) {
    if (IS_HALVED && half)
      scales = (scaling){scales.second_scale, scales.second_bias};
    store(to->scales[half] + row,
          HAS_SUBSCALES ? scales.scale * to_floats(scales.subscales[half]) : scales.scale);
    if (level_coding() != FQ_SIGNED_BYTES) /* adding -0 changes nothing, not even a zero's sign */
      store(to->biases[half] + row, HAS_BIAS ? scales.bias : splat(-0.0f));
  }
}

/* Reads a group's codes for a strip. Returns false if each segment has one row's, and true if each
 * half still needs `transpose_segments` for that. */
INLINE bool read_strip_codes(cursor at, int group, vu halves[2][4]) {
  bool needs_transposing = at.layout == PACKED;
  at.direction = needs_transposing ? ACROSS_ROWS : ROW_IN_SEGMENT;
  EACH(i, 4) {
    codes code = decode_codes(at_word(at, i), group);
    halves[0][i] = code.low, halves[1][i] = code.high;
  }
  if (CODES_INTERLEAVED) {
    if (needs_transposing)
      transpose_segments(halves[0]), transpose_segments(halves[1]);
    needs_transposing = false;
    EACH(i, 4) {
      const vu even = halves[0][i], odd = halves[1][i];
      halves[0][i] = interleave_bytes(even, odd, 0), halves[1][i] = interleave_bytes(even, odd, 1);
    }
  }
  return needs_transposing;
}

INLINE void store_codes(cursor at, int group, fq_unpacked_group *to, int row) {
  vu halves[2][4];
  const bool needs_transposing = read_strip_codes(at, group, halves);
  const bool has_pairs = level_coding() == FQ_NIBBLE_PAIRS;
  EACH(half, stored_halves()) {
    vu bytes[4];
    EACH(i, 4) {
      bytes[i] = has_pairs ? halves[0][i] | halves[1][i] << 4 : levels_of(halves[half][i], group);
    }
    if (needs_transposing)
      transpose_segments(bytes);
    EACH(i, 4) {
      store(to->bytes[half] + row * 16 + UNPACKED_ROW_OFFSET(i), (vf)bytes[i]);
    }
  }
}

INLINE void unpack_rows_as(layout layout, const fq_matrix *w, int64_t first_row, int64_t col,
                           fq_unpacked_rows *restrict rows) {
  const int64_t first = col / BLOCK_WEIGHTS, end = first + rows->group_count / BLOCK_GROUPS;
  KEEP_ROLLED for (int row = 0; row < FQ_PANEL_ROWS; row += LANES) {
    cursor at = open_rows(w, first_row + row, layout, ACROSS_ROWS);
    fq_unpacked_group *to = rows->groups;
    scaling scales = {0};
    for (at.block = first; at.block < end; at.block++, to += BLOCK_GROUPS) {
      EACH(group, BLOCK_GROUPS) {
        if (starts_scale(at))
          scales = decode_scaling(at, group);
        store_scaling(scales, to + group, row);
      }
      /* Two groups often share their bytes. Unrolling all of them would cost build time. */
      KEEP_ROLLED for (unsigned pair = 0; pair < (BLOCK_GROUPS + 1) / 2; pair++) {
        EACH(i, 1 + (BLOCK_GROUPS > 1)) {
          store_codes(at, (int)(2 * pair) + i, to + 2 * pair + i, row);
        }
      }
    }
  }
}

static void unpack_rows(const fq_matrix *w, int64_t row, int64_t col, fq_unpacked_rows *rows) {
  _Static_assert(IS_RARE || BLOCK_GROUPS == 1 || BLOCK_GROUPS % 2 == 0, "groups go in pairs");
  rows->coding = level_coding();
  if (level_coding() == FQ_NIBBLE_PAIRS) {
    const vi levels = widen_bytes(levels_of(lane_numbers() % 4 * 0x04040404 + 0x03020100, 0), 0);
    store(rows->levels, to_floats(HAS_BIAS ? levels : (vi)((vu)levels << 24) >> 24));
  }
  FOR_LAYOUT(unpack_rows_as, w, row, col, rows);
}
