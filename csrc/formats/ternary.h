/* The code that TQ1_0 and TQ2_0 share: weight = scale * (code - 1), with one scale for 256. */
#include "formats/rounding.h"

enum { CODE_BITS = 4, TRAITS = SHORT_SCALES | RARE, TERNARY_WEIGHTS = 256 };

/* The scale is the largest magnitude. Returns false if that is not finite in float16. */
INLINE bool round_to_ternary(const float *x, block *out, int8_t code[TERNARY_WEIGHTS]) {
  const float scale = max_abs(x, TERNARY_WEIGHTS), inverse = inverse_or_zero(scale);
  for (int i = 0; i < TERNARY_WEIGHTS; i++)
    code[i] = (int8_t)(1 + (x[i] * inverse >= 0.5f) - (x[i] * inverse <= -0.5f));
  return store_f16(&out->scale, scale);
}
