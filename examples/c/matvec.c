/* Quantizes a matrix, multiplies it by a vector, and compares that with the exact product. */
#include <fastq4.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 512, COLS = 1024 };

static float weights[ROWS * COLS], x[COLS], y[ROWS];

static void check(fastq4_status status) {
  if (status != FASTQ4_OK) {
    fprintf(stderr, "%s\n", fastq4_last_error());
    exit(1);
  }
}

static void randomize(float *values, int count) {
  for (int i = 0; i < count; i++)
    values[i] = (float)rand() / (float)RAND_MAX - 0.5f;
}

static double relative_error(void) {
  double error = 0, size = 0;
  for (int row = 0; row < ROWS; row++) {
    double exact = 0;
    for (int col = 0; col < COLS; col++)
      exact += (double)weights[row * COLS + col] * x[col];
    error += (y[row] - exact) * (y[row] - exact);
    size += exact * exact;
  }
  return sqrt(error / size);
}

int main(void) {
  randomize(weights, ROWS * COLS);
  randomize(x, COLS);

  fastq4_tensor *w, *packed;
  check(fastq4_quantize("q4_0", 0, weights, ROWS * COLS, COLS, &w));
  check(fastq4_pack(w, &packed));
  fastq4_free(w);
  check(fastq4_matvec(packed, x, COLS, y, ROWS, FASTQ4_FAST));
  fastq4_free(packed);

  const char *isa;
  check(fastq4_get_isa(&isa));
  printf("fastq4 %s on %s: error %.1f%%\n", fastq4_version(), isa, 100 * relative_error());
  return 0;
}
