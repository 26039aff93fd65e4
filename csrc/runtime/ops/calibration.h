/* Calibrated rounding: chooses scales and codes that lower a weighted error. It is not a primitive.
 * A format is described by data here, and python/fastq4/_calibration arranges the bytes. */
#pragma once

#include "runtime/context.h"

enum { FQ_MAX_LEVELS = 256 };

/* The numbers that a scale or a bias can be stored as: a small float type, or a range of integers.
 * They are multiples of `least_step` with at most `mantissa_bits` bits after the leading one. */
typedef struct {
  int mantissa_bits;
  float least_step, lowest, highest;
} fq_storage;

/* weight = scale * levels[code] + bias, with a scale and perhaps a bias for each `group` weights.
 * The levels ascend. Without a bias, the candidate scales put a group's extreme value at
 * `least_reach` to `most_reach` times an outermost level. */
typedef struct {
  const float *levels;
  int level_count, group; /* at most FQ_MAX_LEVELS and FQ_MAX_BLOCK */
  float least_reach, most_reach;
  fq_storage scale, bias;
} fq_codebook;

/* Rounds the columns of each row in order. A column's error, times its row of `feedback`, is taken
 * from the later columns. Each group gets the scale that gives the least sum(importance * error^2).
 */
typedef struct {
  fq_codebook codebook;
  int64_t rows, cols;
  float *w;                /* (rows, cols); each value is replaced by its error */
  const float *importance; /* (cols) */
  const float *feedback;   /* (cols, cols), or null */
  /* (rows, cols / group). Each holds the unit that the stored number is multiplied by, and is
   * replaced by that number. `biases` is null if the format has none. */
  float *scales, *biases;
  uint8_t *codes; /* (rows, cols) */
} fq_calibration;

fq_status fq_calibrate(const fq_calibration *, fq_context *);
