/* The kernels of attention. runtime/ops/attention.c defines the order of its sums. For one span:
 *
 *   few queries (lanes along a head)              many queries (one in each lane): attend_strip
 *     scores = score_keys(q, keys)                  score_tile: one lane of a dot tile at a time
 *     weights = softmax_row(scores)                 softmax_columns
 *     partial = add_values(weights, values)         value_tile, which also merges the span
 *     y = merge_spans(every span's partial)
 *
 * The two columns do the same float operations in the same order. A change to one must be made in
 * the other too; tests/ops/test_batch_invariance.py compares their bits. */
#pragma once

#include "cpu/attention_spans.h"

enum {
  STRIP_QUERIES = STRIP_REGISTERS * LANES,
  TILE_HEIGHT = STRIP_TILE_HEIGHT,
  SUM_LEVELS = __builtin_ctz(LANES),
};

/* ---- Merging spans ---- */

/* The factors that bring two partial results to their common maximum. */
typedef struct {
  vf old, next;
} merge_factors;

INLINE merge_factors merge_maxima(vf *maximum, vf next_maximum) {
  vf common = max_floats(*maximum, next_maximum);
  merge_factors factors = {exp_nonpositive(*maximum - common),
                           exp_nonpositive(next_maximum - common)};
  *maximum = common;
  return factors;
}

INLINE vf merge(vf old, vf next, merge_factors factors) {
  return multiply_add(old, factors.old, next * factors.next);
}

/* ---- Few queries ---- */

static void softmax_row(float *scores, int64_t first, int64_t end, fq_partial *partial) {
  while (first % LANES)
    scores[--first] = -INFINITY;
  while (end % LANES)
    scores[end++] = -INFINITY;
  vf maxima = splat(FQ_NO_MAXIMUM), totals = {0};
  for (int64_t i = first; i < end; i += LANES)
    maxima = max_floats(load(scores + i), maxima);
  const float maximum = max_of_lanes(maxima);
  for (int64_t i = first; i < end; i += LANES) {
    vf weights = exp_nonpositive(load(scores + i) - maximum);
    store(scores + i, weights);
    totals += weights;
  }
  partial->maximum = maximum;
  partial->total = sum_lanes(totals);
}

static void merge_spans(fq_partial *partials, int64_t count, int64_t stride, int64_t dim,
                        float sink, float *y) {
  vf maximum = splat(partials->maximum), total = splat(partials->total);
  float *output = partials->output;
  for (int64_t span = 1; span < count; span++) {
    const fq_partial *partial = fq_partial_at(partials, span * stride, dim);
    merge_factors factors = merge_maxima(&maximum, splat(partial->maximum));
    total = merge(total, splat(partial->total), factors);
    for (int64_t d = 0; d < dim; d += LANES)
      store(output + d, merge(load(output + d), load(partial->output + d), factors));
  }
  const float inverse = fq_inverse_total(maximum[0], total[0], sink);
  for (int64_t d = 0; d < dim; d += LANES)
    store_part(y + d, FQ_NORMALIZE(load(output + d), inverse), dim - d);
}

/* ---- Many queries ---- */

typedef vf strip_row[STRIP_REGISTERS]; /* one value for each query of a strip */

/* LANES elements of each key of a span. With these constant strides, a tile needs one pointer. */
typedef float span_chunk[FQ_SPAN_FLOATS(1)][LANES];
_Static_assert(LANES % TILE_HEIGHT == 0, "a value tile lies within one chunk");

INLINE void load_span_of(fq_type type, const uint8_t *rows, int64_t row_bytes, int64_t dim,
                         int64_t first, int64_t count, span_chunk *to) {
  for (int64_t key = first; key < first + count; key++, rows += row_bytes) {
    prefetch((uintptr_t)rows + 8 * (uintptr_t)row_bytes, fq_head_bytes(type, dim));
    int64_t group = 0;
    for (; group < dim / FQ_GROUP; group++)
      EACH(i, GROUP_REGISTERS) {
        store(to[group * GROUP_REGISTERS + i][key],
              load_in_group(type, rows, dim, group, i, LANES));
      }
    for (int64_t d = group * FQ_GROUP; type != FQ_Q8_HEAD && d < dim; d += LANES)
      store(to[d / LANES][key], load_row_part(type, rows, dim, d, fq_min(dim - d, LANES)));
  }
}

static void load_span(fq_type type, const uint8_t *rows, int64_t row_bytes, int64_t dim,
                      int64_t first, int64_t count, float *to) {
  FOR_CACHE_TYPE(load_span_of, type, rows, row_bytes, dim, first, count, (span_chunk *)to);
}

static void transpose(const float *x, int64_t rows, int64_t cols, float *restrict y) {
  for (int64_t row = 0; row < rows; row += LANES)
    for (int64_t col = 0; col < cols; col += 4) {
      vu columns[4];
      EACH(i, 4) {
        columns[i] = transpose_words((const uint8_t *)(x + row * cols + col), 4 * cols, i);
      }
      EACH(i, 4) {
        store(y + (col + i) * rows + row, (vf)columns[i]);
      }
    }
}

/* Each phase is a real function. Inlined together, their loops would compete for registers. */
#define PHASE static __attribute__((noinline))

/* The scores of TILE_HEIGHT keys. A dot tile sums elements lane, lane + LANES, ... in each lane,
 * and then adds the lanes as a tree. This computes those sums one after another, and keeps the
 * unfinished subtrees on a stack, one for each level. */
INLINE void score_tile(const fq_attention_strip *strip, int64_t key) {
  static const uint8_t lane_order[LANES] = HORIZONTAL_SUM_ORDER;
  strip_row stack[SUM_LEVELS][TILE_HEIGHT];
  KEEP_ROLLED for (int leaf = 0; leaf < LANES; leaf++) {
    strip_row sums[TILE_HEIGHT];
    const strip_row *q = (const strip_row *)strip->queries + lane_order[leaf];
    const float *k = strip->keys + key * LANES + lane_order[leaf];
    EACH(r, TILE_HEIGHT)
      EACH(i, STRIP_REGISTERS) { /* starting with a product is faster than clearing the registers */
        sums[r][i] = (*q)[i] * k[r * LANES];
      }
    KEEP_ROLLED for (int64_t d = LANES; d < strip->dim; d += LANES) {
      q += LANES, k += FQ_SPAN_FLOATS(LANES);
      EACH(r, TILE_HEIGHT)
        EACH(i, STRIP_REGISTERS) {
          sums[r][i] = multiply_add((*q)[i], splat(k[r * LANES]), sums[r][i]);
        }
    }
    int level = 0;
    KEEP_ROLLED for (; leaf >> level & 1; level++) {
      EACH(r, TILE_HEIGHT)
        EACH(i, STRIP_REGISTERS) {
          sums[r][i] += stack[level][r][i];
        }
    }
    strip_row *to = level == SUM_LEVELS ? (strip_row *)strip->scores + key : stack[level];
    EACH(r, TILE_HEIGHT)
      EACH(i, STRIP_REGISTERS) {
        to[r][i] = sums[r][i];
      }
  }
}

/* The tiles may cover stale keys outside [first, end), whose scores are never used. */
PHASE void score_tiles(fq_attention_strip strip, int64_t first, int64_t end) {
  for (int64_t key = first / TILE_HEIGHT * TILE_HEIGHT; key < end; key += TILE_HEIGHT)
    score_tile(&strip, key);
}

/* Which of a register's queries see `key`. */
INLINE vi sees(const fq_attention_strip *strip, int i, int64_t key) {
  vi first = (vi)load(strip->first + i * LANES), end = (vi)load(strip->end + i * LANES);
  return (first <= (int32_t)key) & (end > (int32_t)key);
}

/* `softmax_row` for each query of register `i`. Merges the maxima and totals into the strip's. */
PHASE merge_factors softmax_columns(const fq_attention_strip *strip, int i, int64_t first,
                                    int64_t end) {
  strip_row *scores = (strip_row *)strip->scores;
  while (first % MAX_EXPS)
    scores[--first][i] = splat(-INFINITY);
  while (end % MAX_EXPS)
    scores[end++][i] = splat(-INFINITY);
  vf maximum = splat(FQ_NO_MAXIMUM), other = maximum, totals[LANES] = {0};
  for (int64_t key = first; key < end; key += 2) {
    maximum = max_floats(scores[key][i], maximum);
    other = max_floats(scores[key + 1][i], other);
  }
  maximum = max_floats(maximum, other);
  for (int64_t key = first; key < end; key += MAX_EXPS) {
    vf weights[MAX_EXPS], *lanes = totals + (key & (LANES - 1));
    EACH(j, MAX_EXPS) {
      weights[j] = scores[key + j][i] - maximum;
    }
    exp_each(weights, MAX_EXPS);
    EACH(j, MAX_EXPS) {
      scores[key + j][i] = weights[j];
      lanes[j] += weights[j];
    }
  }
  EACH(level, SUM_LEVELS) /* the order of `sum_lanes` */
    EACH(pair, LANES >> level >> 1) {
      totals[pair] = totals[2 * pair] + totals[2 * pair + 1];
    }

  merge_factors factors = merge_maxima((vf *)strip->maxima + i, maximum);
  vf *total = (vf *)strip->totals + i;
  *total = merge(*total, totals[0], factors);
  return factors;
}

/* Elements [d, d + height) of the outputs. With `masks`, a query does not even multiply by the
 * values of the keys that it cannot see. */
INLINE void value_tile(const fq_attention_strip *strip, int64_t first, int64_t end, int64_t d,
                       int height, bool masks, const merge_factors factors[STRIP_REGISTERS]) {
  const strip_row *weights = (const strip_row *)strip->scores;
  strip_row sums[TILE_HEIGHT], *outputs = (strip_row *)strip->outputs + d;
  const float *values = strip->values + d / LANES * FQ_SPAN_FLOATS(LANES) + d % LANES;
  EACH(r, height)
    EACH(i, STRIP_REGISTERS) {
      sums[r][i] = (vf){0};
    }
  for (int64_t key = first; key < end; key++)
    EACH(r, height) {
      vf value = splat(values[key * LANES + r]);
      EACH(i, STRIP_REGISTERS) {
        vf seen = masks ? blend(sees(strip, i, key), value, splat(0)) : value;
        sums[r][i] = multiply_add(weights[key][i], seen, sums[r][i]);
      }
    }
  compiler_barrier(); /* so that the factors take no registers during the loop */
  EACH(r, height)
    EACH(i, STRIP_REGISTERS) {
      outputs[r][i] = merge(outputs[r][i], sums[r][i], factors[i]);
    }
}

PHASE void value_tiles(fq_attention_strip strip, int64_t first, int64_t end, bool masks,
                       const merge_factors factors[STRIP_REGISTERS]) {
  if (masks) {
    for (int64_t d = 0; d < strip.dim; d++)
      value_tile(&strip, first, end, d, 1, true, factors);
    return;
  }
  for (int64_t d = 0; d < strip.dim; d += TILE_HEIGHT)
    value_tile(&strip, first, end, d, TILE_HEIGHT, false, factors);
}

/* Gives keys [first, end) a score of -infinity for the queries that cannot see them, and so a
 * weight of 0. Returns false if that is not enough to hide them, because a value is not finite. */
INLINE bool mask_scores(const fq_attention_strip *strip, int64_t first, int64_t end) {
  strip_row *scores = (strip_row *)strip->scores;
  vi is_finite = splat_int(-1);
  for (int64_t key = first; key < end; key++) {
    EACH(i, STRIP_REGISTERS) {
      scores[key][i] = blend(sees(strip, i, key), scores[key][i], splat(-INFINITY));
    }
    for (int64_t d = 0; d < strip->dim; d += LANES)
      is_finite &= abs_floats(load(((const span_chunk *)strip->values)[d / LANES][key])) < INFINITY;
  }
  return movemask(~is_finite) == 0;
}

static void attend_strip(const fq_attention_strip *strip) {
  const int64_t first = strip->first[0], end = strip->end[STRIP_QUERIES - 1];
  score_tiles(*strip, first, end);
  bool hides_values = mask_scores(strip, first, strip->first[STRIP_QUERIES - 1]);
  hides_values &= mask_scores(strip, strip->end[0], end);
  merge_factors factors[STRIP_REGISTERS];
  for (int i = 0; i < STRIP_REGISTERS; i++)
    factors[i] = softmax_columns(strip, i, first, end);
  value_tiles(*strip, first, end, !hides_values, factors);
}
