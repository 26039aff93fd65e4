/* The fastest rate of int8 multiply-adds that an instruction set allows, for the benchmarks.
 *
 *   for each round
 *     for each accumulator: sums[i] += dot4(codes, x)
 */
#pragma once

enum {
  /* Enough independent accumulators to hide the instruction's latency, and few enough to leave two
   * of x86's 16 registers for the other operand and a temporary. */
  PEAK_ACCUMULATORS = 14,
  PEAK_UNROLL = 8, /* GCC copies every accumulator once in each iteration, so iterations are long */
};

/* Multiplies in registers, with no loads, decoding or scales. Returns the multiply-adds done. */
static int64_t int8_peak(int64_t rounds) {
  volatile uint32_t opaque = 0x9e3779b9; /* hides the inputs from the compiler */
  const vu x = opaque + lane_numbers();
  dot sums[PEAK_ACCUMULATORS];
  EACH(i, PEAK_ACCUMULATORS) {
    sums[i] = dot_begin(opaque);
  }
  int per_step = sizeof x;
  for (int64_t round = 0; round < rounds; round++)
    EACH(step, PEAK_UNROLL)
      EACH(i, PEAK_ACCUMULATORS) {
        vu codes = x;
        /* Where the multiply is an instruction of its own, the compiler would hoist it out of the
         * loop. It cannot if the accumulator is also an operand. */
        if (!DOT_TAKES_BYTES)
          memcpy(&codes, &sums[i], sizeof codes);
#ifdef HAS_MATRIX_PRODUCT
        sums[i] = add_matrix_product(sums[i], x, codes);
        per_step = 2 * sizeof x;
#else
        sums[i] = dot_add(sums[i], codes, x);
#endif
      }
  EACH(i, PEAK_ACCUMULATORS) {
    volatile dot result = sums[i];
    (void)result;
  }
  return rounds * PEAK_UNROLL * PEAK_ACCUMULATORS * per_step;
}
