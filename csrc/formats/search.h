/* The encoder of the K-quants and IQ4 formats. It searches for the scales and biases that
 * minimize the squared error, with one candidate in each SIMD lane.
 *
 *   for each scale group of the block
 *     round with each candidate scale, refit it by least squares, and keep the best
 *   super_scale = the largest of those scales / the largest integer scale
 *   for each scale group
 *     try the integer scales near best / super_scale, and round with the best one
 *
 * IQ4_NL has no integer scales, and stops after the first loop. Nothing here uses a fused
 * multiply-add, so every instruction set writes the same bytes.
 *
 * The format defines SCALE_GROUP (the number of weights that share a scale), LOWEST_LEVEL,
 * HIGHEST_LEVEL, nearest_level(), and CANDIDATE_SPACING (the relative step between candidate
 * scales, in formats without a bias). */
#pragma once

#include "formats/rounding.h"

enum {
  SCALE_GROUPS = BLOCK_GROUPS * FQ_GROUP / SCALE_GROUP,
  CANDIDATES = TRAITS & BIASED ? 32 : 16,
  INTEGER_CANDIDATES = CANDIDATES / 2,
};

/* weight = scale * level + bias */
typedef struct {
  float scale, bias;
} scale_and_bias;

typedef struct {
  float scales[CANDIDATES], biases[CANDIDATES];
} candidates;

/* The limit is far beyond the range of these formats, and low enough that no square overflows. */
INLINE bool is_searchable(const float *x) { return max_abs(x, BLOCK_GROUPS * FQ_GROUP) < 1e15f; }

INLINE vf inverses(vf scale) { return blend(abs_floats(scale) > 1e-20f, 1 / scale, splat(0)); }

/* Returns the index of the candidate with the least squared error. With `refit`, each candidate
 * is first replaced by the least-squares fit to the levels that it chose. The bias is kept at or
 * below zero, since the K-quants cannot store a positive one. */
INLINE int best_candidate(const float *x, candidates *all, int count, bool refit) {
  float errors[CANDIDATES];
  for (int first = 0; first < count; first += LANES) {
    vf scale = load(all->scales + first), bias = load(all->biases + first);
    vf inverse = inverses(scale), error = {0};
    vf levels = {0}, squares = {0}, residuals = {0}, products = {0};
    for (int i = 0; i < SCALE_GROUP; i++) {
      vf value = TRAITS & BIASED ? x[i] - bias : splat(x[i]);
      vf level = nearest_level(value * inverse), residual = value - level * scale;
      error += residual * residual;
      levels += level;
      squares += level * level;
      residuals += residual;
      products += residual * level;
    }
    if (refit) {
      vf scale_step = products * inverses(squares), bias_step = {0};
      if (TRAITS & BIASED) {
        vf determinant = squares * (float)SCALE_GROUP - levels * levels;
        vf free_scale_step =
            (products * (float)SCALE_GROUP - residuals * levels) * inverses(determinant);
        vf free_bias_step = (residuals - free_scale_step * levels) / (float)SCALE_GROUP;
        vi is_allowed = bias + free_bias_step <= 0;
        scale_step = blend(is_allowed, free_scale_step, scale_step);
        bias_step = blend(is_allowed, free_bias_step, bias_step);
      }
      error -= scale_step * products + bias_step * residuals;
      store(all->scales + first, scale + scale_step);
      store(all->biases + first, bias + bias_step);
    }
    store(errors + first, error);
  }
  /* If several candidates fit exactly, take the first instead of letting rounding noise decide,
   * so that similar groups get similar scales. */
  float amax = refit ? max_abs(x, SCALE_GROUP) : 0, noise = 1e-6f * amax * amax;
  int best = 0;
  for (int i = 1; i < count; i++)
    best = errors[i] < errors[best] - noise ? i : best;
  return best;
}

/* Finds the best real-valued scale and bias for one scale group. The candidates map its extreme
 * values onto, just inside, or just outside the outermost levels. */
INLINE scale_and_bias fit_scale_group(const float *x) {
  range ends = find_range(x, SCALE_GROUP);
  candidates all = {0};
  for (int i = 0; i < CANDIDATES; i++)
    if (TRAITS & BIASED) {
      /* How many steps to clip at each end of the range. The whole numbers find an exact fit for
       * weights that have been quantized before. */
      const float low_clips[] = {0, 0.3f, -0.3f, 0.6f};
      const float high_clips[] = {0, -1, 0.3f, -0.3f, 0.65f, -0.65f, -2, -3};
      float low = ends.low < 0 ? ends.low : 0, below = low_clips[i % 4], above = high_clips[i / 4];
      all.scales[i] = (ends.high - low) / (HIGHEST_LEVEL + below + above);
      all.biases[i] = fminf(low + below * all.scales[i], 0);
    } else {
      const float shifts[] = {0, 1, -1, 2, -2, 3, -3, -4};
      float extreme = ends.high > -ends.low ? ends.high : ends.low;
      float level = i % 2 ? HIGHEST_LEVEL : LOWEST_LEVEL;
      all.scales[i] = extreme / (level * (1 + shifts[i / 2] * CANDIDATE_SPACING));
    }
  int best = best_candidate(x, &all, CANDIDATES, true);
  return (scale_and_bias){all.scales[best], all.biases[best]};
}

/* weight = super_scale * scales[g] * level - super_bias * biases[g] */
typedef struct {
  uint16_t super_scale, super_bias; /* f16 */
  int scales[SCALE_GROUPS], biases[SCALE_GROUPS];
  int8_t levels[BLOCK_GROUPS * FQ_GROUP];
} fitted_block;

INLINE void choose_levels(const float *x, scale_and_bias fit, int8_t *levels) {
  vf inverse = inverses(splat(fit.scale));
  for (int i = 0; i < SCALE_GROUP; i += LANES) {
    vi level = round_to_ints(nearest_level((load(x + i) - fit.bias) * inverse));
    for (int lane = 0; lane < LANES; lane++)
      levels[i + lane] = (int8_t)level[lane];
  }
}

/* The integers nearest to `ratio`, clamped to [lowest, highest]. Steps 0, 1, 2, 3 give
 * floor(ratio) plus 0, 1, -1, 2. */
INLINE int integer_near(float ratio, int step, int lowest, int highest) {
  float below =
      floorf(ratio<(float)lowest ? (float)lowest : ratio>(float) highest ? (float)highest : ratio);
  int integer = (int)below + (step % 2 ? step / 2 + 1 : -step / 2);
  return integer < lowest ? lowest : integer > highest ? highest : integer;
}

/* Fits a whole block, with integer scales and biases in [lowest, highest]. Returns false if a
 * value is not finite, or if super_scale or super_bias overflows. */
INLINE bool fit_block(const float *x, int lowest, int highest, fitted_block *out) {
  if (!is_searchable(x))
    return false;
  scale_and_bias fits[SCALE_GROUPS], largest = {0};
  for (int g = 0; g < SCALE_GROUPS; g++) {
    fits[g] = fit_scale_group(x + g * SCALE_GROUP);
    largest.scale = fabsf(fits[g].scale) > fabsf(largest.scale) ? fits[g].scale : largest.scale;
    largest.bias = fminf(largest.bias, fits[g].bias);
  }
  float largest_integer = (float)(-lowest > highest ? lowest : highest);
  if (!store_f16(&out->super_scale, largest.scale / largest_integer) ||
      !store_f16(&out->super_bias, fabsf(largest.bias) / largest_integer))
    return false;

  const scale_and_bias super = {load_f16(&out->super_scale), -load_f16(&out->super_bias)};
  const int bias_candidates = TRAITS & BIASED ? 4 : 1;
  for (int g = 0; g < SCALE_GROUPS; g++, x += SCALE_GROUP) {
    scale_and_bias ratio = {fits[g].scale * inverse_or_zero(super.scale),
                            fits[g].bias * inverse_or_zero(super.bias)};
    int scales[CANDIDATES], biases[CANDIDATES];
    candidates all = {0};
    for (int i = 0; i < INTEGER_CANDIDATES; i++) {
      scales[i] = integer_near(ratio.scale, i / bias_candidates, lowest, highest);
      biases[i] =
          TRAITS & BIASED ? integer_near(ratio.bias, i % bias_candidates, lowest, highest) : 0;
      all.scales[i] = super.scale * (float)scales[i];
      all.biases[i] = super.bias * (float)biases[i];
    }
    int best = best_candidate(x, &all, INTEGER_CANDIDATES, false);
    out->scales[g] = scales[best];
    out->biases[g] = biases[best];
    choose_levels(x, (scale_and_bias){all.scales[best], all.biases[best]},
                  out->levels + g * SCALE_GROUP);
  }
  return true;
}
