/* The softmax of attention: along a row for one query, or down the columns for many. */
#pragma once

/* The running maximum before any score. -infinity would give NaN when subtracted from itself. */
#define LOWEST_PEAK (-3.4028235e38f)

static float softmax_row(float *scores, int64_t count, float *peak) {
  for (int64_t i = count; i % LANES; i++)
    scores[i] = -INFINITY;
  vf peaks = splat(LOWEST_PEAK), totals = {0};
  for (int64_t i = 0; i < count; i += LANES)
    peaks = max_floats(load(scores + i), peaks);
  float highest = *peak = max_of_lanes(peaks);
  for (int64_t i = 0; i < count; i += LANES) {
    vf weights = exp_nonpositive(load(scores + i) - highest);
    store(scores + i, weights);
    totals += weights;
  }
  return sum_lanes(totals);
}

static void softmax_columns(float *scores, int64_t keys, const int32_t *first, const int32_t *end,
                            float *peaks, float *totals, float *outputs, int64_t dim) {
  const int cols = OUTER_TILE_WIDTH * LANES;
  for (int col = 0; col < cols; col += LANES) {
    float *column = scores + col;
    vi from = (vi)load(first + col), to = (vi)load(end + col);
    if (movemask((from > 0) | (to < (int32_t)keys)))
      for (int32_t key = 0; key < keys; key++) {
        vi seen = (from <= key) & (to > key);
        store(column + key * cols, blend(seen, load(column + key * cols), splat(-INFINITY)));
      }

    vf old_peak = max_floats(load(peaks + col), splat(LOWEST_PEAK)), peak = old_peak, total = {0};
    for (int64_t key = 0; key < keys; key++)
      peak = max_floats(load(column + key * cols), peak);
    for (int64_t key = 0; key < keys; key++) {
      vf weight = exp_nonpositive(load(column + key * cols) - peak);
      store(column + key * cols, weight);
      total += weight;
    }

    vf shrink = exp_nonpositive(old_peak - peak);
    store(peaks + col, peak);
    store(totals + col, multiply_add(load(totals + col), shrink, total));
    if (movemask(shrink != 1))
      for (int64_t d = 0; d < dim; d++)
        store(outputs + d * cols + col, load(outputs + d * cols + col) * shrink);
  }
}
