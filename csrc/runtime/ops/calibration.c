/* Calibrated rounding, for every format.
 *
 *   for each group of a row
 *     make candidate scales from its range, and refit each by weighted least squares
 *     round them to the stored precision
 *     round the whole group with each candidate, feeding every error forward within the group
 *     keep the candidate with the least loss, and feed its errors to the later groups
 *
 * The inner loops run over the candidates, and the compiler vectorizes them. This file is compiled
 * once, so every instruction set writes the same bytes. */
#include "runtime/ops/calibration.h"

enum { CANDIDATES = 32 };

#define EACH_CANDIDATE(c) for (int c = 0; c < CANDIDATES; c++)

typedef struct {
  float scales[CANDIDATES], biases[CANDIDATES];
} candidates;

typedef struct {
  const fq_calibration *job;
  bool is_even;                     /* whether the levels are consecutive integers */
  float middles[FQ_MAX_LEVELS - 1]; /* between the levels, and then infinity */
} search;

/* One thread's scratch: what each candidate made of each weight of a group. */
typedef struct {
  float levels[FQ_MAX_BLOCK][CANDIDATES], errors[FQ_MAX_BLOCK][CANDIDATES];
} trials;
_Static_assert(sizeof(trials) <= FQ_SCRATCH_BYTES, "the trials must fit the scratch buffer");

/* NaN becomes `low`. */
static inline float clamp(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

static inline float inverse(float x) { return fabsf(x) > 1e-30f ? 1 / x : 0; }

/* Adding 1.5 * 2^23 steps leaves no bits for a fraction of a step. */
static inline float round_to_step(float x, float step) {
  return x + 0x1.8p23f * step - 0x1.8p23f * step;
}

static float nearest_stored(const fq_storage *storage, float x) {
  x = clamp(x, storage->lowest, storage->highest);
  union {
    float value;
    uint32_t bits;
  } power = {x};
  power.bits &= 0x7f800000;
  const float step = power.value / (float)(1 << storage->mantissa_bits);
  return round_to_step(x, step > storage->least_step ? step : storage->least_step);
}

static inline int nearest_code(const search *s, float steps) {
  const fq_codebook *book = &s->job->codebook;
  if (s->is_even)
    return (int)(clamp(steps - book->levels[0], 0, (float)book->level_count - 1) + 0.5f);
  int code = 0;
  for (int stride = book->level_count > 16 ? FQ_MAX_LEVELS / 2 : 8; stride; stride /= 2)
    code += stride * (steps > s->middles[code + stride - 1]);
  return code;
}

static inline void nearest_levels(const search *s, const float *restrict steps,
                                  float *restrict nearest) {
  const float *levels = s->job->codebook.levels;
  const int count = s->job->codebook.level_count;
  const float lowest = levels[0], highest = levels[count - 1];
  if (s->is_even) {
    EACH_CANDIDATE(c) {
      nearest[c] = clamp(round_to_step(steps[c], 1), lowest, highest);
    }
  } else if (count > 16) {
    EACH_CANDIDATE(c) {
      nearest[c] = levels[nearest_code(s, steps[c])];
    }
  } else {
    EACH_CANDIDATE(c) {
      nearest[c] = lowest;
    }
    for (int k = 1; k < count; k++) {
      const float middle = s->middles[k - 1], level = levels[k];
      EACH_CANDIDATE(c) {
        nearest[c] = steps[c] > middle ? level : nearest[c];
      }
    }
  }
}

/* The first candidate maps the group's range exactly onto the levels. The others clip or widen it.
 */
static candidates make_candidates(const fq_calibration *job, const float *x) {
  const fq_codebook *book = &job->codebook;
  const float lowest = book->levels[0], highest = book->levels[book->level_count - 1];
  float low = x[0], high = x[0];
  for (int i = 1; i < book->group; i++) {
    low = x[i] < low ? x[i] : low;
    high = x[i] > high ? x[i] : high;
  }
  candidates all = {0};
  if (job->biases) {
    low = low < book->bias.highest ? low : book->bias.highest;
    EACH_CANDIDATE(c) { /* the steps to clip at each end form a lattice over a square */
      const float below = c ? (float)(c * 13 % CANDIDATES) * (1.6f / CANDIDATES) - 0.5f : 0;
      const float above = c ? (float)c * (1.6f / CANDIDATES) - 0.5f : 0;
      all.scales[c] = (high - low) / (highest + below + above);
      all.biases[c] = low + below * all.scales[c];
    }
    return all;
  }
  /* A signed scale can put the extreme value on either side of the levels. */
  const bool is_signed = book->scale.lowest < 0 && lowest != -highest;
  const float extreme = high > -low ? high : low;
  const float spacing = (book->most_reach - book->least_reach) / (CANDIDATES - 1);
  EACH_CANDIDATE(c) {
    const float reach = c ? book->least_reach + (float)c * spacing : 1;
    all.scales[c] = is_signed ? extreme / (reach * (c % 4 == 3 ? highest : lowest))
                              : fabsf(extreme) / (reach * highest);
  }
  return all;
}

/* Replaces each candidate but the first by the weighted least-squares fit to the levels it chose.
 */
static void refit(const search *s, const float *x, const float *importance, candidates *all) {
  float inverses[CANDIDATES], total = 0;
  float levels[CANDIDATES] = {0}, squares[CANDIDATES] = {0};
  float residuals[CANDIDATES] = {0}, products[CANDIDATES] = {0};
  EACH_CANDIDATE(c) {
    inverses[c] = inverse(all->scales[c]);
  }
  for (int i = 0; i < s->job->codebook.group; i++) {
    float steps[CANDIDATES], level[CANDIDATES];
    EACH_CANDIDATE(c) {
      steps[c] = (x[i] - all->biases[c]) * inverses[c];
    }
    nearest_levels(s, steps, level);
    total += importance[i];
    EACH_CANDIDATE(c) {
      const float weighted = importance[i] * level[c], residual = steps[c] - level[c];
      levels[c] += weighted;
      squares[c] += weighted * level[c];
      residuals[c] += importance[i] * residual;
      products[c] += weighted * residual;
    }
  }
  for (int c = 1; c < CANDIDATES; c++) {
    float growth = products[c] * inverse(squares[c]);
    const float determinant = squares[c] * total - levels[c] * levels[c];
    if (s->job->biases && determinant > 1e-4f * squares[c] * total) {
      const float free_growth = (products[c] * total - residuals[c] * levels[c]) / determinant;
      const float shift = (residuals[c] - free_growth * levels[c]) / total * all->scales[c];
      if (all->biases[c] + shift <= s->job->codebook.bias.highest) {
        growth = free_growth;
        all->biases[c] += shift;
      }
    }
    all->scales[c] += growth * all->scales[c];
  }
}

/* Rounds the group at `col` with every candidate, and returns the one with the least loss. */
static int try_candidates(const search *s, const float *x, int64_t col, const candidates *all,
                          trials *restrict tried) {
  const fq_calibration *job = s->job;
  float inverses[CANDIDATES], losses[CANDIDATES] = {0};
  EACH_CANDIDATE(c) {
    inverses[c] = inverse(all->scales[c]);
  }
  for (int i = 0; i < job->codebook.group; i++) {
    float values[CANDIDATES], steps[CANDIDATES];
    EACH_CANDIDATE(c) {
      values[c] = x[i] - all->biases[c];
    }
    for (int k = 0; k < (job->feedback ? i : 0); k++) {
      const float share = job->feedback[(col + k) * job->cols + col + i];
      EACH_CANDIDATE(c) {
        values[c] -= share * tried->errors[k][c];
      }
    }
    EACH_CANDIDATE(c) {
      steps[c] = values[c] * inverses[c];
    }
    nearest_levels(s, steps, tried->levels[i]);
    const float importance = job->importance[col + i];
    EACH_CANDIDATE(c) {
      const float error = tried->errors[i][c] = values[c] - tried->levels[i][c] * all->scales[c];
      losses[c] += importance * error * error;
    }
  }
  int best = 0;
  EACH_CANDIDATE(c) {
    best = losses[c] < losses[best] ? c : best;
  }
  return best;
}

/* Replaces `values` by the nearest multiples of `unit` that can be stored, and sets `stored`. */
static void round_for_storage(const fq_storage *storage, float unit, float *values, float *stored) {
  const float per_unit = unit ? 1 / unit : 0;
  EACH_CANDIDATE(c) {
    stored[c] = nearest_stored(storage, values[c] * per_unit);
    values[c] = stored[c] * unit;
  }
}

static void round_group(const search *s, int64_t row, int64_t col, trials *tried) {
  const fq_calibration *job = s->job;
  const int group = job->codebook.group;
  const int64_t index = (row * job->cols + col) / group;
  float *restrict w = job->w + row * job->cols;

  candidates all = make_candidates(job, w + col), stored = {0};
  refit(s, w + col, job->importance + col, &all);
  round_for_storage(&job->codebook.scale, job->scales[index], all.scales, stored.scales);
  if (job->biases)
    round_for_storage(&job->codebook.bias, job->biases[index], all.biases, stored.biases);
  const int best = try_candidates(s, w + col, col, &all, tried);

  job->scales[index] = stored.scales[best];
  if (job->biases)
    job->biases[index] = stored.biases[best];
  for (int i = 0; i < group; i++) {
    const float error = w[col + i] = tried->errors[i][best];
    job->codes[row * job->cols + col + i] = (uint8_t)nearest_code(s, tried->levels[i][best]);
    for (int64_t later = col + group; job->feedback && later < job->cols; later++)
      w[later] -= error * job->feedback[(col + i) * job->cols + later];
  }
}

static void round_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const search *s = argument;
  for (int64_t row = begin; row < end; row++)
    for (int64_t col = 0; col < s->job->cols; col += s->job->codebook.group)
      round_group(s, row, col, scratch);
}

fq_status fq_calibrate(const fq_calibration *job, fq_context *context) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  const float *levels = job->codebook.levels;
  search s = {job, .is_even = true};
  for (int k = 1; k < FQ_MAX_LEVELS; k++) {
    const bool is_level = k < job->codebook.level_count;
    s.is_even &= !is_level || levels[k] == levels[k - 1] + 1;
    s.middles[k - 1] = is_level ? (levels[k - 1] + levels[k]) / 2 : INFINITY;
  }
  fq_parallel(context, (fq_work){round_rows, &s, job->rows, .item_ns = 80 * (double)job->cols});
  return fq_end_call(context, FQ_OK);
}
