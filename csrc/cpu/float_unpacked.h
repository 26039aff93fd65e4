/* The float kernels that quantized formats share. They read what float_unpack.h has written.
 *
 *   dot_unpacked (w @ x)                      add_unpacked (a @ w)
 *     for each 4 rows                           for each few groups
 *       for each group                            for each listed row
 *         partial[row] += x * weights(row)          sums += a[row] * weights(row)
 *       sums[row] += sum of partial[row]'s lanes
 */
#pragma once

/* Runs `kernel` with the rows' coding as a constant. */
#define FOR_CODING(kernel, rows, ...)                                                              \
  (HAS_NIBBLE_PAIRS && rows->coding == FQ_NIBBLE_PAIRS                                             \
       ? kernel(FQ_NIBBLE_PAIRS, rows, __VA_ARGS__)                                                \
   : rows->coding == FQ_SIGNED_BYTES ? kernel(FQ_SIGNED_BYTES, rows, __VA_ARGS__)                  \
                                     : kernel(FQ_UNSIGNED_BYTES, rows, __VA_ARGS__))

#ifdef HAS_FLOAT_TABLE
enum { HAS_NIBBLE_PAIRS = true };
#else
enum { HAS_NIBBLE_PAIRS = false };
#endif

#define FOUR_OFFSETS(row)                                                                          \
  UNPACKED_ROW_OFFSET(row), UNPACKED_ROW_OFFSET(row + 1), UNPACKED_ROW_OFFSET(row + 2),            \
      UNPACKED_ROW_OFFSET(row + 3)
static const uint8_t row_offsets[] = {FOUR_OFFSETS(0), FOUR_OFFSETS(4), FOUR_OFFSETS(8),
                                      FOUR_OFFSETS(12)};

/* The weights of one row of a group. `offset` is the row's `UNPACKED_ROW_OFFSET`. */
INLINE void unpacked_weights(fq_level_coding coding, const fq_unpacked_group *group, vf levels,
                             int64_t row, int64_t offset, vf weights[GROUP_REGISTERS]) {
#ifdef HAS_FLOAT_TABLE
  if (coding == FQ_NIBBLE_PAIRS) {
    const vf table =
        multiply_add(levels, splat(group->scales[0][row]), splat(group->biases[0][row]));
    const vi pairs = widen_bytes(broadcast_bytes(group->bytes[0] + offset), 0);
    weights[0] = permute_floats(table, pairs);
    weights[1] = permute_floats(table, pairs >> 4);
    return;
  }
#endif
  EACH(i, GROUP_REGISTERS) {
    const int half = i / (GROUP_REGISTERS / 2), part = i % (GROUP_REGISTERS / 2);
    const uint8_t *bytes = group->bytes[half] + offset;
    const vf scale = splat(group->scales[half][row]);
    weights[i] = coding == FQ_SIGNED_BYTES
                     ? to_floats(load_signed_bytes(bytes + part * LANES)) * scale
                     : multiply_add(to_floats(widen_bytes(broadcast_bytes(bytes), part)), scale,
                                    splat(group->biases[half][row]));
  }
}

INLINE void dot_unpacked_as(fq_level_coding coding, const fq_unpacked_rows *rows, const float *x,
                            float *sums, uintptr_t ahead) {
  const vf levels = load(rows->levels);
  const uintptr_t step = 2 * rows->group_bytes;
  KEEP_ROLLED for (int row = 0; row < FQ_PANEL_ROWS; row += 4) {
    const int64_t offset = UNPACKED_ROW_OFFSET(row);
    vf partial[4] = {0};
    for (int64_t g = 0; g < rows->group_count; g++, ahead += 2 * step) {
      prefetch_to_l2(ahead), prefetch_to_l2(ahead + step);
      EACH(r, 4) {
        vf weights[GROUP_REGISTERS];
        unpacked_weights(coding, &rows->groups[g], levels, (int64_t)row + r,
                         offset + UNPACKED_ROW_OFFSET(r), weights);
        EACH(i, GROUP_REGISTERS) {
          partial[r] = multiply_add(load(x + g * FQ_GROUP + i * LANES), weights[i], partial[r]);
        }
      }
    }
    add_four(sums + row, horizontal_sums(partial[0], partial[1], partial[2], partial[3]));
  }
}

static void dot_unpacked(const fq_unpacked_rows *rows, const float *x, float *sums,
                         uintptr_t ahead) {
  FOR_CODING(dot_unpacked_as, rows, x, sums, ahead);
}

INLINE void add_groups_of(fq_level_coding coding, const fq_unpacked_rows *rows, int64_t first,
                          int groups, const float *factors, float *sums) {
  const vf levels = load(rows->levels);
  const uintptr_t step = rows->group_bytes;
  vf accumulators[8];
  sums += first * FQ_GROUP;
  EACH(i, groups * GROUP_REGISTERS) {
    accumulators[i] = load(sums + i * LANES);
  }
  for (int64_t n = 0; n < rows->count; n++) {
    EACH(g, groups) {
      if (g % 2 == 0)
        prefetch_to_l2(rows->ahead[n] + (uintptr_t)(first + g) * step);
      vf weights[GROUP_REGISTERS], *to = accumulators + g * GROUP_REGISTERS;
      unpacked_weights(coding, &rows->groups[first] + g, levels, rows->lanes[n],
                       row_offsets[rows->lanes[n]], weights);
      EACH(i, GROUP_REGISTERS) {
        to[i] = multiply_add(splat(factors[n]), weights[i], to[i]);
      }
    }
  }
  EACH(i, groups * GROUP_REGISTERS) {
    store(sums + i * LANES, accumulators[i]);
  }
}

INLINE void add_unpacked_as(fq_level_coding coding, const fq_unpacked_rows *rows,
                            const float *factors, float *sums) {
  const int groups = 8 / GROUP_REGISTERS;
  int64_t g = 0;
  for (; g + groups <= rows->group_count; g += groups)
    add_groups_of(coding, rows, g, groups, factors, sums);
  for (; groups > 1 && g < rows->group_count; g++)
    add_groups_of(coding, rows, g, 1, factors, sums);
}

static void add_unpacked(const fq_unpacked_rows *rows, const float *factors, float *sums) {
  FOR_CODING(add_unpacked_as, rows, factors, sums);
}

INLINE void decode_unpacked_as(fq_level_coding coding, const fq_unpacked_rows *rows,
                               float *restrict y, int64_t stride) {
  const vf levels = load(rows->levels);
  const int64_t groups = rows->group_count;
  const uintptr_t step = rows->group_bytes;
  for (int64_t n = 0; n < rows->count; n++, y += stride) {
    const int64_t row = rows->lanes[n], offset = row_offsets[row];
    uintptr_t ahead = rows->ahead[n];
    for (int64_t g = 0; g < groups; g++, ahead += step) {
      vf weights[GROUP_REGISTERS];
      prefetch_to_l2(ahead);
      unpacked_weights(coding, &rows->groups[g], levels, row, offset, weights);
      EACH(i, GROUP_REGISTERS) {
        store(y + g * FQ_GROUP + i * LANES, weights[i]);
      }
    }
  }
}

static void decode_unpacked(const fq_unpacked_rows *rows, float *y, int64_t stride) {
  FOR_CODING(decode_unpacked_as, rows, y, stride);
}
